"""A new term, family, link or response modifier needs only its definition and its registration."""

import pickle
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import bayesvet as bv
from bayesvet.distributions.supports import POSITIVE, REAL
from bayesvet.formula.families import FAMILIES, auxiliary
from bayesvet.formula.families.base import Family
from bayesvet.formula.families.links import LINKS, UNIT_INTERVAL, Link
from bayesvet.formula.parsing.syntax import Call
from bayesvet.formula.priors import create_sd_prior
from bayesvet.formula.response import MODIFIER_TYPES
from bayesvet.formula.response.base import ResponseModifier
from bayesvet.formula.response.numeric import RealResponse
from bayesvet.formula.terms import TERM_TYPES
from bayesvet.formula.terms.base import Term
from bayesvet.graph.node import as_node
from bayesvet.graph.ops.functions import ndtr
from bayesvet.models.evaluation import evaluate_at_draws
from bayesvet.results.remedy import ChangeLink

_rng = np.random.default_rng(0)
_x = _rng.uniform(0, 6, 200)
SIMULATED = pd.DataFrame(
    {
        "x": _x,
        "y": np.sin(_x) + _rng.laplace(0, 0.3, 200),
        "passed": 0.5 * _x - 1 + _rng.normal(size=200) > 0,
        "floor": -3.0 - _x / 10,
    }
)
NEW_TABLE = pd.DataFrame({"x": [1.0, 4.0], "floor": [2.0, 1.0]})


def compute_cosine_basis(x, maximum):
    return np.cos(np.pi * np.outer(x / maximum, [1, 2, 3]))


@dataclass(frozen=True)
class CosineTerm(Term):
    """A penalised smooth, with state from the fitted rows, a scale and latent weights."""

    call: Call

    def get_variables(self):
        return self.call.arguments

    def build_design(self, evaluator, fitted):
        x = evaluator.evaluate_vector(self.call.arguments[0])
        maximum = x.max() if fitted is None else fitted[0]
        return maximum, compute_cosine_basis(x, maximum)

    def declare_parameters(self, design, context):
        name = context.format_name(f"sd({self.call.source})")
        default = partial(create_sd_prior, context.scale.unit)
        return {"sd": bv.param(name, context.priors.resolve_prior((name,), default, support=POSITIVE).prior)}

    def declare_latent_parameters(self, design, nodes, context):
        name = context.format_name(self.call.source)
        return {"weights": bv.param(name, bv.Normal(np.zeros(3), nodes["sd"]))}

    def evaluate_rows(self, design, nodes):
        return [design[1] @ nodes["weights"]]


@dataclass(frozen=True)
class LowerTruncation(ResponseModifier):
    call: Call

    def get_variables(self):
        return self.call.arguments

    def modify_likelihood(self, observed, evaluator):
        low = evaluator.evaluate_vector(self.call.arguments[0])
        return replace(observed, distribution=bv.Truncated(observed.distribution, low=low))


@pytest.fixture(autouse=True)
def register_extensions(monkeypatch):
    laplace = Family(
        "laplace",
        RealResponse(REAL),
        {"identity": "mean"},
        lambda mean, sigma: bv.Laplace(mean, sigma),
        (auxiliary.SIGMA,),
    )
    monkeypatch.setitem(FAMILIES, "laplace", laplace)
    link = Link("normit", UNIT_INTERVAL, lambda p: as_node(special.ndtri(p.value)), ndtr)
    monkeypatch.setitem(LINKS, "normit", link)
    monkeypatch.setitem(TERM_TYPES, "cosine", CosineTerm)
    monkeypatch.setitem(MODIFIER_TYPES, "above", LowerTruncation)


def fit_and_reload(model, path):
    """Return the fit of `model` after saving and loading, which must not change its model or its predictions."""
    fit = bv.fit(model, seed=1)
    fit.save(path / "fit.nc")
    loaded = bv.load(path / "fit.nc")
    assert repr(loaded.model) == repr(model) == repr(pickle.loads(pickle.dumps(model)))
    np.testing.assert_equal(loaded.predict(NEW_TABLE, seed=1), fit.predict(NEW_TABLE, seed=1))
    return loaded


def test_a_new_term_family_and_modifier_work_together(tmp_path):
    model = bv.regression(
        "y | above(floor) ~ cosine(x)", SIMULATED, "laplace", priors={"sd(cosine(x))": "HalfNormal(2)"}
    )
    assert list(model.parameters) == ["coefficients", "sd(cosine(x))", "sigma", "cosine(x)"]
    fit = fit_and_reload(model, tmp_path)
    draws = fit.parameter_draws

    def get_distribution(x):
        mean = draws["coefficients"] + draws["cosine(x)"] @ compute_cosine_basis(x, _x.max()).T
        return stats.laplace(mean, draws["sigma"][:, None])

    expected = get_distribution(_x).logpdf(SIMULATED["y"]) - get_distribution(_x).logsf(SIMULATED["floor"])
    np.testing.assert_allclose(
        evaluate_at_draws(fit.model, [fit.model.observed["y"].log_likelihood], draws)[0], expected
    )
    predictions = fit.predict(NEW_TABLE, seed=1)["y"].reshape(-1, 2)
    distribution = get_distribution(NEW_TABLE["x"].to_numpy())
    tail_probabilities = distribution.sf(predictions) / distribution.sf(NEW_TABLE["floor"])
    assert stats.kstest(tail_probabilities.ravel(), "uniform").pvalue > 1e-3


def test_a_new_link_agrees_with_maximum_likelihood(tmp_path):
    logistic = bv.regression("passed ~ x", SIMULATED, "bernoulli", priors={"x": "Normal(0, 0.01)"})
    fit = fit_and_reload(logistic.apply_remedy(ChangeLink("normit")), tmp_path)
    assert "normit link" in repr(fit.model) and not fit.model.priors["x"].from_user
    signs = np.where(SIMULATED["passed"], 1, -1)
    expected = optimize.minimize(lambda b: -special.log_ndtr(signs * (b[0] + b[1] * _x)).sum(), [0, 0]).x
    draws = fit.parameter_draws["coefficients"]
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - expected), 0.4 * draws.std(axis=0))
    means = special.ndtr(draws @ [[1, 1], NEW_TABLE["x"]])
    np.testing.assert_allclose(fit.predict(NEW_TABLE, mean=True)["passed"].reshape(-1, 2), means)


@pytest.mark.parametrize("family", ["ordinal", "categorical", "normal"])
def test_a_link_is_refused_by_a_family_that_cannot_convert_it(family):
    with pytest.raises(bv.OptionError, match=f"The {family} family has no link 'normit'"):
        bv.regression("passed ~ x", SIMULATED, family).apply_remedy(ChangeLink("normit"))
