"""The registry of inference methods. A method's module is imported on first use."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import TYPE_CHECKING

from bayesvet.errors import OptionError

if TYPE_CHECKING:  # listing the methods must not load the compiler
    from bayesvet.fits.fit import Fit
    from bayesvet.fits.record import Run
    from bayesvet.models.model import Model


@dataclass(frozen=True)
class MethodOptions(ABC):
    """The base of each method's `Options`, whose fields are the keyword arguments of `bv.fit` for that method."""

    @abstractmethod
    def fit_model(self, model: Model, run: Run, start: Fit | None, progress: bool | None) -> Fit:
        """Fit `model` with the seed `run.seed`, and record the tuning, notes and findings in `run`."""


@dataclass(frozen=True)
class Method:
    """An inference method, whose `module` defines `Options`.

    `supports_warm_start` means that NUTS refits can continue from its chains. `ignored_options` are accepted but have
    no effect; `Run.options` records the values given here.
    """

    title: str
    module: str
    is_approximate: bool = False
    supports_warm_start: bool = False
    ignored_options: Mapping[str, object] = field(default_factory=dict)

    def parse_options(self, arguments: Mapping[str, object]) -> MethodOptions:
        """Return the validated options. An argument of None takes its default."""
        options_class: type[MethodOptions] = import_module(self.module).Options
        names = [option.name for option in fields(options_class)]
        if name := min(set(arguments) - {*names, *self.ignored_options}, default=None):
            raise OptionError(f"bv.fit has no option `{name}` for {self.title}; it has {', '.join(names)}.")
        return options_class(**{key: arguments[key] for key in names if arguments.get(key) is not None})


_TREE = {"max_tree_depth": 10}  # documented as accepted by every MCMC method
METHODS = {
    "nuts": Method("NUTS", "bayesvet.inference.mcmc.nuts", supports_warm_start=True),
    "hmc": Method("HMC", "bayesvet.inference.mcmc.hmc", supports_warm_start=True, ignored_options=_TREE),
    "metropolis": Method("Metropolis sampling", "bayesvet.inference.mcmc.metropolis", ignored_options=_TREE),
    "gibbs": Method("Gibbs sampling", "bayesvet.inference.mcmc.gibbs", ignored_options=_TREE),
    "rmhmc": Method("Riemannian HMC", "bayesvet.inference.mcmc.riemannian.rmhmc", ignored_options=_TREE),
    "advi": Method(
        "variational inference (ADVI)", "bayesvet.inference.approximate.advi", is_approximate=True
    ),
    "laplace": Method(
        "Laplace's approximation", "bayesvet.inference.approximate.laplace", is_approximate=True
    ),
}
