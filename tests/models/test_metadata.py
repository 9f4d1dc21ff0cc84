import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bayesvet as bv
from bayesvet.models.roles import Role

GROUP = np.arange(24) % 6
DISTANCE = np.subtract.outer(np.arange(6.0), np.arange(6.0)) ** 2


def standard(shape=6):
    return bv.param("u", bv.Normal(0, 1), shape)


def kernel(tau):
    return np.exp(-DISTANCE / tau) + 1e-6 * np.eye(6)


def intrinsic_walk(tau):
    u = bv.param("u", bv.Flat(), 6)
    bv.factor("walk", bv.Normal(u[:-1], tau).log_probability(u[1:]), prior=True)
    return u


def autoregress(innovations, rho=0.5):
    return bv.scan(lambda state, value: (rho * state + value,) * 2, 0.0, innovations)


EFFECTS = {
    "centred": (lambda tau: bv.param("u", bv.Normal(0, tau), 6)[GROUP], Role.GROUP_EFFECT, False),
    "non-centred": (lambda tau: (tau * standard())[GROUP], Role.GROUP_EFFECT, True),
    "indicator matrix": (lambda tau: np.eye(6)[GROUP] @ (tau * standard()), Role.GROUP_EFFECT, True),
    "correlated": (
        lambda tau: (standard((6, 2)) @ (tau * bv.param("L", bv.LKJCholesky(2, 2))).T)[GROUP, 0],
        Role.GROUP_EFFECT,
        True,
    ),
    "groups in a recurrence": (lambda tau: autoregress((tau * standard())[GROUP]), Role.GROUP_EFFECT, True),
    "centred walk": (
        lambda tau: np.cumsum(bv.param("u", bv.Normal(0, tau), 6))[GROUP],
        Role.LATENT_PROCESS,
        False,
    ),
    "walk, then scale": (lambda tau: (np.cumsum(standard()) * tau)[GROUP], Role.LATENT_PROCESS, True),
    "scale, then walk": (lambda tau: np.cumsum(standard() * tau)[GROUP], Role.LATENT_PROCESS, True),
    "walk by matrix": (lambda tau: (tau * (np.tri(6) @ standard()))[GROUP], Role.LATENT_PROCESS, True),
    "autoregression": (lambda tau: autoregress(standard(), tau)[GROUP], Role.LATENT_PROCESS, True),
    "intrinsic walk": (lambda tau: intrinsic_walk(tau)[GROUP], Role.LATENT_PROCESS, False),
    "centred process": (
        lambda tau: bv.param("u", bv.MultivariateNormal(np.zeros(6), cov=kernel(tau)))[GROUP],
        Role.LATENT_PROCESS,
        False,
    ),
    "non-centred process": (
        lambda tau: (np.linalg.cholesky(kernel(tau)) @ standard())[GROUP],
        Role.LATENT_PROCESS,
        True,
    ),
    "fixed effects": (lambda tau: standard()[GROUP] + tau, Role.POPULATION, False),
    "change point": (lambda tau: standard()[0] * np.maximum(GROUP - tau, 0), Role.POPULATION, False),
}


def build_model(effect):
    @bv.model
    def example(y, x):
        bv.observe("y", bv.Normal(effect(bv.param("tau", bv.HalfNormal(1))), 1), y[1:])

    return example(np.arange(25.0), list(range(24)))


@pytest.fixture(scope="module")
def regression():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": rng.lognormal(size=24), "x": rng.normal(size=24), "g": GROUP})
    return bv.regression("log(y) ~ x + (1 + x | g)", table.set_axis(range(100, 124)), priors={"x": "Flat()"})


@pytest.mark.parametrize(("effect", "role", "is_non_centred"), EFFECTS.values(), ids=EFFECTS)
def test_roles_are_inferred_from_the_graph(effect, role, is_non_centred):
    parameters = build_model(effect).metadata.parameters
    assert (parameters["u"].role, parameters["u"].is_non_centred) == (role, is_non_centred)
    assert parameters["u"].is_top_level == (role is Role.POPULATION)
    assert parameters["tau"].is_top_level


def test_model_function_has_covariates_and_series():
    metadata = build_model(EFFECTS["centred"][0]).metadata
    response = metadata.responses["y"]
    assert (response.kind, list(response.covariates), list(response.series)) == ("real", ["x"], ["y"])
    assert metadata.get_names(Role.SCALE) == metadata.scalable_priors == ["tau"]
    assert metadata.regression is None


def test_regression_states_its_structure(regression):
    metadata = regression.metadata
    assert metadata.get_names(Role.COEFFICIENTS, Role.GROUP_EFFECT) == ["coefficients", "Intercept+x|g"]
    assert metadata.get_names(Role.SCALE) == ["sd(Intercept|g)", "sd(x|g)"]
    assert metadata.scalable_priors == ["Intercept", "sd(Intercept|g)", "sd(x|g)", "sigma"]
    np.testing.assert_array_equal(metadata.grouping_factors["g"].column.codes, GROUP)
    (response,) = metadata.responses.values()
    assert (list(response.covariates), list(response.row_labels)) == (["x", "g"], list(range(100, 124)))
    np.testing.assert_allclose(response.transformation(np.full(24, np.e)), 1)
    assert eval(metadata.regression.call, {"bv": bv, "table": regression.table}).priors["x"].from_user


def test_prior_width_changes_only_the_named_coefficient(regression):
    before, after = (
        model.metadata.regression.priors
        for model in (regression, regression.with_prior_width(3, ["Intercept"]))
    )
    assert after["Intercept"].scale.value == pytest.approx(3 * before["Intercept"].scale.value)
    assert repr(after["sigma"]) == repr(before["sigma"])


def test_copies_do_not_inherit_cached_metadata(regression):
    assert "sigma" in regression.metadata.data_scaled_priors
    assert "sigma" not in regression.with_priors({"sigma": "HalfNormal(1)"}).metadata.data_scaled_priors
    for duplicate in (copy.replace(regression, temper=0.5), pickle.loads(pickle.dumps(regression))):
        assert duplicate.metadata is not regression.metadata
        assert duplicate.metadata.parameters == regression.metadata.parameters


def test_model_function_metadata_does_not_import_pandas():
    code = (
        "import sys, bayesvet as bv\n"
        "model = bv.model(lambda y: bv.observe('y', bv.Normal(bv.param('m', bv.Normal(0, 1)), 1), y))([1.0])\n"
        "model.metadata.parameters, model.metadata.responses\n"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
