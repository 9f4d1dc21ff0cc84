"""Parameters that only their priors determine, and the verdict of a fit that is loaded without its model."""

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.checks.sensitivity.identifiability import find_unidentified
from bayesvet.models.simulation import sample_prior

rng = np.random.default_rng(0)
GROUPS, X = np.arange(200) % 20, rng.normal(size=200)
Y = 1 + X + rng.normal(size=20)[GROUPS] + rng.normal(size=200)
MEANS = {
    "identified": lambda a, b: a + b * X,
    "unused": lambda a, b: a + X,
    "tiny_predictor": lambda a, b: a + X + 1e-6 * b * X,
    "sum": lambda a, b: 1 + (a + b) * X,
    "product": lambda a, b: 1 + a * b * X,
    "change_point": lambda a, b: np.where(b < X, a, 0),
}


@bv.model
def two_parameters(kind, prior, has_groups=False):
    mean = MEANS[kind](bv.param("a", prior), bv.param("b", prior))
    if has_groups:
        mean = mean + bv.param("effect", bv.Normal(0, bv.param("tau", bv.HalfNormal(5))), shape=20)[GROUPS]
    bv.observe("y", bv.Normal(mean, 1), Y)


def reload_without_model(fit, directory):
    fit.save(directory / "fit.nc")
    return bv.load(directory / "fit.nc")


def list_unidentified(model):
    draws = model.split_named_elements({name: x[None] for name, x in sample_prior(model, 200, rng).items()})
    return find_unidentified(bv.Fit(draws, model=model), model, model.metadata.top_level_names)


@pytest.mark.parametrize(
    ("kind", "prior", "has_groups", "level"),
    [
        ("identified", bv.Normal(0, 5), True, "ok"),
        ("identified", bv.Uniform(-5, 5), True, "ok"),
        ("identified", bv.Normal(1, 0.07), False, "ok"),  # half of the precision comes from the prior
        ("unused", bv.Normal(0, 5), True, "warn"),
        ("unused", bv.Uniform(-5, 5), True, "warn"),
        ("tiny_predictor", bv.Uniform(-5, 5), False, "warn"),
        ("sum", bv.Normal(0, 2), False, "warn"),
        ("sum", bv.Beta(1.2, 1.2), True, "warn"),
    ],
)
def test_only_a_prior_only_parameter_warns_and_loading_never_changes_the_verdict(
    kind, prior, has_groups, level, tmp_path
):
    fit = bv.fit(two_parameters(kind, prior, has_groups), seed=1, draws=500)
    (finding,) = bv.sensitivity(fit).findings
    assert finding.level == level
    assert level == "ok" or "b" in finding.subject
    (loaded,) = bv.sensitivity(reload_without_model(fit, tmp_path)).findings
    assert loaded.level == level or (loaded.level == "skipped" and "model=" in loaded.advice)


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("identified", []),
        ("unused", ["b"]),
        ("sum", ["a", "b"]),
        ("product", ["a", "b"]),
        ("change_point", []),
    ],
)
def test_null_directions_of_the_likelihood(kind, expected, has_groups):
    assert list_unidentified(two_parameters(kind, bv.Uniform(-2, 2), has_groups)) == expected


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_null_directions_of_regressions_allow_for_correlations_scales_and_zero_weights():
    table = {"y": Y, "x": X, "year": 2000 + GROUPS, "w": X + GROUPS, "g": GROUPS, "rare": 1.0 * (GROUPS == 0)}
    assert list_unidentified(bv.regression("y ~ x + year + I(year^2) + (1 + x | g)", table)) == []
    assert list_unidentified(bv.regression("y ~ x + g + w + rare", table)) == ["x", "g", "w"]
    assert list_unidentified(bv.regression("y ~ x + rare", table).with_mask({"y": GROUPS > 0})) == ["rare"]


def test_null_directions_pass_through_random_effects_and_factors():
    @bv.model
    def two_intercepts(is_factor):
        a, mean, tau = (bv.param(name, bv.Uniform(0, 5)) for name in ("a", "mean", "tau"))
        if is_factor:
            bv.factor("likelihood", -((Y - a - mean - tau * X) ** 2).sum() / 2)
        else:
            bv.observe("y", bv.Normal(a + bv.param("effect", bv.Normal(mean, tau), shape=20)[GROUPS], 1), Y)

    assert [list_unidentified(two_intercepts(flag)) for flag in (False, True)] == [["a", "mean"]] * 2


def test_stored_totals_are_split_into_terms_or_else_the_check_is_skipped():
    @bv.model
    def line(prior):
        b = bv.param("b", prior, shape=2)
        bv.observe("y", bv.Normal(b[0] + b[1] * X, 1.4), Y)

    def compute_levels(prior):
        fit = bv.fit(line(prior), seed=1, draws=500)
        tree = fit.to_datatree()
        groups = {"log_prior": {"b": tree["log_prior"]["b"].values}}
        groups["log_likelihood"] = {"y": tree["log_likelihood"]["y"].values}
        return [bv.sensitivity(x).findings[0].level for x in (fit, bv.Fit(fit.draws, groups=groups))]

    assert compute_levels(bv.Normal(0, 0.2)) == ["fail", "fail"]
    assert compute_levels(bv.StudentT(30, 0, 0.2))[1] == "skipped"


@pytest.mark.parametrize("is_centred", [True, False])
def test_a_loaded_hierarchy_keeps_its_top_level_priors_weights_and_temperature(is_centred, tmp_path):
    @bv.model
    def hierarchy():
        tau = bv.param("tau", bv.HalfNormal(5))
        effect = bv.param("effect", bv.Normal(0, tau if is_centred else 1), shape=20)
        bv.observe("y", bv.Normal(X + (effect if is_centred else tau * effect)[GROUPS], 1), Y)

    fit = bv.fit(hierarchy().with_weights({"y": np.arange(200) % 3}), temper=0.7, seed=1, draws=500)
    before, after = (bv.sensitivity(x) for x in (fit, reload_without_model(fit, tmp_path)))
    np.testing.assert_allclose(after.table[["prior", "likelihood"]], before.table[["prior", "likelihood"]])
    assert after.findings[0].level == before.findings[0].level == "ok"


def test_a_skipped_check_is_not_ok():
    fit = bv.fit(two_parameters("identified", bv.Flat()), seed=1, draws=500)
    for result in (bv.sensitivity(fit), bv.sensitivity(bv.Fit(fit.draws), alternatives={"same": fit})):
        assert (result.findings[-1].level, result.ok) == ("skipped", False)
