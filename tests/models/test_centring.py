"""Correlated effects, however they are written, against the closed form of a normal likelihood."""

import numpy as np
import pytest
from change_of_variables import assert_a_random_centring_keeps_the_posterior
from hypothesis import given, settings, strategies as st

import bayesvet as bv
from bayesvet.inference.initialisation import build_initial_state, run_gradient_ascent
from bayesvet.posterior.posterior import Posterior

GROUPS = 7
INDEPENDENT = ("independent", "independent by rows", "sd * z")
FORMS = ("centred", "z @ L.T", "L @ z", "scaled afterwards", "with its mean", *INDEPENDENT)


@bv.model
def lines(form, size, by_columns=False):
    """Simulated. The predictors lie far from 0, and some groups have fewer rows than effects."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(GROUPS), [1, 2, 3, 8, 8, 20, 20])
    X = np.column_stack([np.ones(len(group)), rng.normal(5, 1, (len(group), size - 1))])
    b, sd = bv.param("b", bv.Normal(0, 5), shape=size), bv.param("sd", bv.HalfNormal(1), shape=size)
    factor = bv.param("factor", bv.LKJCholesky(size, 2))
    shape = (size, GROUPS) if form in ("L @ z", "independent by rows") else (GROUPS, size)
    if form in ("centred", "with its mean"):
        mean = b if form == "with its mean" else np.zeros(size)
        u = bv.param("z", bv.MultivariateNormal(mean, cholesky=sd[:, None] * factor), shape=shape)
    elif form == "independent":
        u = bv.param("z", bv.Normal(0, sd), shape=shape)
    elif form == "independent by rows":
        u = bv.param("z", bv.Normal(0, sd[:, None]), shape=shape).T
    else:
        z = bv.param("z", bv.Normal(0, 1), shape=shape)
        if form in ("scaled afterwards", "sd * z"):
            u = (z if form == "sd * z" else z @ factor.T) * sd
        else:
            u = z @ (sd[:, None] * factor).T if form == "z @ L.T" else (np.diag(sd) @ factor @ z).T
    b = 0 * np.ones(size) if form == "with its mean" else b
    if by_columns:
        mean = sum((b[k] + u[group, k]) * X[:, k] for k in range(size))
    else:
        mean = X @ b + sum(u[group][:, k] * X[:, k] for k in range(size))
    bv.observe("y", bv.Normal(mean, 0.5), rng.normal(size=len(group)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("size", "by_columns"), [(2, True), (3, False), (4, True)])
def test_under_a_normal_likelihood_the_effects_become_standard_normal_at_any_scale(form, size, by_columns):
    posterior, rng = Posterior(lines(form, size, by_columns)), np.random.default_rng(1)
    start = rng.normal(0, 0.5, (32, posterior.size))
    centring, _ = posterior.recentre_positions(start, np.zeros(posterior.centring_size), slice(None))
    test_points = rng.normal(0, 1, (5, posterior.size))
    gradients = posterior.value_and_gradient(test_points, centring)[1]
    np.testing.assert_allclose(gradients[:, -GROUPS * size :], -test_points[:, -GROUPS * size :], atol=1e-2)


@settings(max_examples=16)
@given(st.sampled_from(FORMS), st.sampled_from([2, 3, 6]), st.integers(0, 1000))
def test_any_centring_of_correlated_effects_is_a_change_of_variables(form, size, seed):
    assert_a_random_centring_keeps_the_posterior(lines(form, size), np.random.default_rng(seed))


def test_scale_near_zero_at_one_point_does_not_change_the_centring():
    posterior = Posterior(lines("centred", 3))
    points, non_centred = (
        np.random.default_rng(2).normal(0, 0.5, (32, posterior.size)),
        np.zeros(posterior.centring_size),
    )
    expected, _ = posterior.recentre_positions(points, non_centred, slice(None))
    points[0, 3:6] = -90

    estimated, _ = posterior.recentre_positions(points, non_centred, slice(None))
    np.testing.assert_allclose(
        estimated.reshape(4, GROUPS, 3)[:, 3:], expected.reshape(4, GROUPS, 3)[:, 3:], atol=1e-3
    )


def test_gradient_ascent_from_a_poor_start_does_not_collapse_a_scale():
    posterior = Posterior(lines("centred", 4))
    state = build_initial_state(posterior, 64, seed=0)
    assert run_gradient_ascent(posterior, state, steps=12)
    assert posterior.constrain(state.positions, state.centring)["sd"].min() > np.exp(-14)


def test_slopes_of_an_uncentred_predictor_need_no_long_run():
    rng = np.random.default_rng(3)
    school, score = np.repeat(np.arange(60), 15), rng.normal(12, 2, 900)
    y = rng.normal(0, 2, 60)[school] + rng.normal(1, 0.4, 60)[school] * (score - 12) + rng.normal(0, 3, 900)
    fit = bv.fit(
        bv.regression("y ~ score + (score | school)", {"y": y, "score": score, "school": school}), seed=1
    )
    assert bv.diagnose(fit).ok
    assert fit.run.tuned["gradients"] < 50 * min(np.min(bv.ess(fit[name])) for name in fit.names)


@bv.model
def three_levels(inner_first, centred):
    """Simulated: five scores from each of four pupils in each of six schools."""
    pupil, sizes = np.arange(120) // 5, {"school": 6, "pupil": 24}
    mean, sd = bv.param("mean", bv.Normal(0, 5)), bv.param("sd", bv.HalfNormal(1), shape=2)
    effects = {}
    for k, name in enumerate(sorted(sizes, reverse=not inner_first)):
        u = bv.param(name, bv.Normal(0, sd[k] if name in centred else 1), shape=sizes[name])
        effects[name] = u if name in centred else sd[k] * u
    mean = mean + effects["school"][pupil // 4] + effects["pupil"][pupil]
    bv.observe("y", bv.Normal(mean, 0.5), np.random.default_rng(0).normal(size=120))


@pytest.mark.parametrize("centred", [(), ("school",), ("pupil",), ("school", "pupil")])
@pytest.mark.parametrize("inner_first", [False, True])
def test_nested_effects_become_independent_whichever_is_declared_first(inner_first, centred):
    model, rng = three_levels(inner_first, centred), np.random.default_rng(1)
    assert_a_random_centring_keeps_the_posterior(model, rng)
    posterior = Posterior(model)
    points, centring = rng.normal(0, 0.5, (32, posterior.size)), np.zeros(posterior.centring_size)
    points[:, 1:3] = 0  # a school's precision depends on its pupils' sd
    for _ in range(2):
        centring, points = posterior.recentre_positions(points, centring, slice(None))
    gradients = posterior.value_and_gradient(points, centring)[1]
    np.testing.assert_allclose(gradients[:, 3:], -points[:, 3:], atol=1e-2)


def test_an_effect_with_few_groups_may_depend_on_one_with_many():
    @bv.model
    def inverted_hierarchy():
        sd = bv.param("sd", bv.HalfNormal(1))
        many = bv.param("many", bv.Normal(0, sd), shape=6)
        few = bv.param("few", bv.Normal(many.mean(), sd), shape=2)
        rows = np.arange(12)
        bv.observe("y", bv.Normal(many[rows // 2] + few[rows // 6], 1), np.sin(rows))

    assert_a_random_centring_keeps_the_posterior(inverted_hierarchy(), np.random.default_rng(0))


def simulate_independent_lines():
    """Simulated: twelve children, each measured at the same four ages, with uncorrelated intercepts and slopes."""
    rng, child, age = np.random.default_rng(0), np.arange(48) // 4, 8.0 + np.arange(48) % 4
    y = rng.normal(0, 1, 12)[child] + rng.normal(0.5, 0.1, 12)[child] * age + rng.normal(0, 0.3, 48)
    priors = dict.fromkeys(["Intercept", "age"], "Normal(0, 5)") | dict.fromkeys(
        ["sd", "sigma"], "HalfNormal(1)"
    )
    return bv.regression("y ~ age + (age || child)", {"y": y, "age": age, "child": child}, priors=priors), y


def test_an_uncorrelated_slope_is_centred_on_its_groups_intercept():
    model, rng = simulate_independent_lines()[0], np.random.default_rng(1)
    assert_a_random_centring_keeps_the_posterior(model, rng)
    posterior = Posterior(model)
    points, centring = rng.normal(0, 0.5, (32, posterior.size)), np.zeros(posterior.centring_size)
    points[:, :-24] = points[0, :-24]
    for _ in range(2):
        centring, points = posterior.recentre_positions(points, centring, slice(None))
    gradients = posterior.value_and_gradient(points, centring)[1]
    np.testing.assert_allclose(gradients[:, -24:], -points[:, -24:], atol=1e-2)


def test_the_sds_of_uncorrelated_lines_match_quadrature():
    """Given the sds, the children's mean and their deviations from it are independent normal vectors."""
    model, y = simulate_independent_lines()
    y, age = y.reshape(12, 4), 8.0 + np.arange(4)
    midpoints = (np.arange(60) + 0.5) / 60
    sds = np.stack(np.meshgrid(4 * midpoints, 0.5 * midpoints, 0.7 * midpoints), -1).reshape(-1, 3)
    parts = np.array([np.ones((4, 4)), np.outer(age, age), np.eye(4)])
    within_covariance = np.tensordot(sds**2, parts, 1)
    log_density = -0.5 * np.sum(sds**2, axis=1)
    for covariance, rows, count in (
        (within_covariance, y - y.mean(axis=0), 11),
        (within_covariance / 12 + 25 * (parts[0] + parts[1]), y.mean(axis=0)[None], 1),
    ):
        squares = np.sum(np.linalg.inv(covariance) * (rows.T @ rows), axis=(1, 2))
        log_density -= 0.5 * (count * np.linalg.slogdet(covariance)[1] + squares)
    expected = np.average(sds, axis=0, weights=np.exp(log_density - log_density.max()))
    fit = bv.fit(model, seed=1, draws=10_000)
    for name, mean in zip(["sd(Intercept|child)", "sd(age|child)", "sigma"], expected, strict=True):
        assert abs(fit[name].mean() - mean) < 4 * bv.mcse(fit[name])


@pytest.mark.parametrize("shape", [(6, 1), (1, 3), (2, 2), (6, 3), (3, 6)])
@pytest.mark.parametrize("scales", ["one", "by column", "by row", "each"])
def test_a_matrix_of_independent_effects_keeps_its_posterior_whatever_its_scales(shape, scales):
    rng = np.random.default_rng(0)
    group, X = np.arange(18) % shape[0], rng.normal(2, 1, (18, shape[1]))
    sd_shape = {"one": (), "by column": shape[1:], "by row": (shape[0], 1), "each": shape}[scales]

    @bv.model
    def matrix():
        sd = bv.param("sd", bv.HalfNormal(1), shape=sd_shape)
        u = bv.param("u", bv.StudentT(5, bv.param("m", bv.Normal(0, 1)), sd), shape=shape)
        bv.observe("y", bv.Normal((u[group] * X).sum(axis=1) + u[group, 0], 1), np.sin(group))

    assert_a_random_centring_keeps_the_posterior(matrix(), rng)
