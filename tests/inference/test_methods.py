"""The method registry and the `Transition` interface."""

import subprocess
import sys
from dataclasses import dataclass, fields
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import bayesvet as bv
from bayesvet.inference.collector import Window
from bayesvet.inference.mcmc.sampler import McmcOptions
from bayesvet.inference.mcmc.transition import Transition
from bayesvet.inference.methods import METHODS, Method

MODEL = bv.model(lambda: bv.param("x", bv.LogNormal(0, 1)))()


class ExactTransition(Transition):
    """Independent draws from a standard normal, which is the unconstrained posterior of `MODEL`."""

    def advance_chains(self, iterations, adaptation, max_steps=None):
        shape = (len(self.state.positions), iterations)
        positions = self.state.generators[0].standard_normal((*shape, 1))
        self.state.positions = positions[:, -1].copy()
        lp = stats.norm.logpdf(positions[..., 0])
        return Window(positions, -positions, {"lp": lp, "n_steps": np.ones(shape)})


@dataclass(frozen=True)
class ExactOptions(McmcOptions):
    label: str = "default"

    def build_transition(self, posterior, state):
        return ExactTransition(posterior, state, target_accept=1.0)


def test_new_method_needs_only_a_module_and_a_registry_row(monkeypatch):
    monkeypatch.setitem(sys.modules, "exact_method", SimpleNamespace(Options=ExactOptions))
    monkeypatch.setitem(METHODS, "exact", Method("exact sampling", "exact_method"))
    fit = bv.extend(bv.fit(MODEL, method="exact", seed=1, label="custom"), 10)
    assert (fit.run.method, fit.run.options["label"]) == ("exact", "custom")
    assert stats.kstest(fit["x"].ravel(), stats.lognorm(1).cdf).pvalue > 1e-4
    with pytest.raises(bv.OptionError, match="no option `max_tree_depth` for exact sampling"):
        bv.fit(MODEL, method="exact", max_tree_depth=3)


@pytest.mark.parametrize("name", ["hmc", "metropolis", "gibbs", "rmhmc"])
def test_max_tree_depth_is_accepted_and_saved_but_is_an_option_of_nuts_only(name):
    assert "max_tree_depth" not in {field.name for field in fields(METHODS[name].parse_options({}))}
    default, shallow = (bv.fit(MODEL, method=name, seed=1, max_tree_depth=depth) for depth in (None, 1))
    np.testing.assert_array_equal(shallow["x"], default["x"])
    assert "max_tree_depth" in default.run.options


def test_listing_the_methods_imports_neither_a_method_nor_numba():
    script = (
        "import sys; from bayesvet.inference.methods import METHODS\n"
        "print(sorted({'numba', *(method.module for method in METHODS.values())} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
