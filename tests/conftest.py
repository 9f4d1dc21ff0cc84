import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(scope="session")
def reference_directory():
    """The reference posteriors, which are kept beside the checkout and not in it."""
    directory = Path(__file__).parents[2] / "shared" / "reference"
    if not directory.is_dir():
        reason = "the reference data is not beside this checkout"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return directory
