"""Fit a Bayesian model, then ask whether the draws, the model and the conclusions can be trusted."""

import lazy_loader

from bayesvet.runtime import forks  # noqa: F401

__version__ = "0.2.0"
_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Import `name` on first use. By this frame, `runtime/forks.py` recognises the import as bayesvet's."""
    return _import_attribute(name)
