"""Marginalised densities and conditional draws, against dense linear algebra on the model as written."""

import copy

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import stats

import bayesvet as bv
from bayesvet.graph.differentiate import gradient
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.ops.structure import reduce_sum
from bayesvet.graph.passes.weighted_sums import sum_weighted
from bayesvet.models.evaluation import flatten_points, unflatten_points
from bayesvet.posterior.marginalisation import reduction
from bayesvet.posterior.passes import TermKey, TermKind
from bayesvet.posterior.posterior import Posterior


def evaluate_likelihood(posterior, position):
    inputs = posterior.bind_inputs(position, np.zeros(posterior.centring_size))
    terms = [posterior.terms[TermKey(TermKind.LIKELIHOOD, name)] for name in posterior.eliminations]
    return sum(evaluate_batch([term.log_density for term in terms], inputs, 1))[0]


def assert_matches_dense_algebra(model, expected_names, seed=0):
    """The joint log density is quadratic in the effects, so its gradient at 0 and the unit vectors determines it."""
    posterior, rng = Posterior(model, marginalise=True), np.random.default_rng(seed)
    assert set(posterior.marginalised_names) == set(expected_names)
    position, centring = rng.normal(0, 0.5, (1, posterior.size)), np.zeros(posterior.centring_size)
    values = posterior.constrain(position, centring)
    effects = [model.parameters[name] for name in posterior.marginalised_names]
    nodes, terms = [parameter.node for parameter in effects], model.get_likelihood_terms()
    joint = sum(reduce_sum(parameter.log_prior) for parameter in effects)
    for name in posterior.eliminations:
        joint += sum_weighted(terms[name].log_density, model.temper * terms[name].powers)

    size = sum(node.size for node in nodes)
    inputs = {x.node: np.repeat(values[name], size + 1, axis=0) for name, x in model.parameters.items()}
    inputs |= zip(nodes, unflatten_points(np.eye(size + 1, size, -1), nodes), strict=True)
    log_joint, *gradients = evaluate_batch([joint, *gradient(joint, nodes)], inputs, size + 1)
    gradients = flatten_points(gradients, size + 1)
    covariance = np.linalg.inv(gradients[0] - gradients[1:])
    mean = covariance @ gradients[0]
    expected = log_joint[0] + (gradients[0] @ mean + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    assert evaluate_likelihood(posterior, position) == pytest.approx(expected, rel=1e-8)

    inputs = posterior.bind_inputs(np.repeat(position, size + 1, axis=0), centring)
    inputs |= zip(posterior.noise, unflatten_points(np.eye(size + 1, size, -1), posterior.noise), strict=True)
    outputs = [posterior.values[parameter.name] for parameter in effects]
    draws = flatten_points(evaluate_batch(outputs, inputs, size + 1), size + 1)
    np.testing.assert_allclose(draws[0], mean, atol=1e-7 * np.abs(mean).max())
    factor = draws[1:] - draws[0]
    np.testing.assert_allclose(factor.T @ factor, covariance, atol=1e-7 * covariance.max())

    for name, elimination in posterior.eliminations.items():
        rows, observed = elimination.mixed.rows, model.observed[name]
        outputs = [observed.distribution.loc, *elimination.build_row_moments(np.arange(len(rows)))]
        means, residuals, variances = evaluate_batch(
            posterior.substitute_parameters(outputs), inputs, size + 1
        )
        means = means.reshape(size + 1, -1)[:, rows]
        np.testing.assert_allclose(residuals[0], elimination.mixed.response - means[0], atol=1e-9)
        np.testing.assert_allclose(variances[0], np.sum((means[1:] - means[0]) ** 2, axis=0), atol=1e-9)


def simulate_table(rng, pupil_count=24, max_row_count=4, is_discrete=True):
    """Simulated pupils in classes in schools in regions, crossed with raters and items, in random row order."""
    pupil = rng.permutation(
        np.repeat(np.arange(pupil_count), rng.integers(1, max_row_count + 1, pupil_count))
    )
    count = len(pupil)
    x, w = rng.integers(0, 3, (2, count)).astype(float) if is_discrete else rng.normal(2, 1, (2, count))
    codes = {"pupil": pupil, "room": pupil // 3, "school": pupil // 6, "region": pupil // 12}
    codes |= {"rater": rng.permutation(count) % 3, "item": rng.permutation(count) % 4}
    columns = {"x": x, "w": w, "age": pupil % 5 + 0.0, "y": np.exp(rng.normal(size=count) + pupil % 3)}
    return columns | {name: [f"{name}{code}" for code in values] for name, values in codes.items()}


def list_effect_names(slopes, factor):
    names = {"1": ["Intercept"], "0 + x": ["x"], "age": ["Intercept+age"], "x + w": ["Intercept+x+w"]}
    names |= {"x": ["Intercept+x"], "x |": ["Intercept", "x"], None: []}
    return [f"{name}|{factor}" for name in names[slopes]]


SLOPES = ["1", "0 + x", "x", "x |", "age", "x + w"]


@settings(max_examples=40)
@given(
    st.integers(0, 1000),
    st.tuples(st.sampled_from(SLOPES), *[st.sampled_from([None, None, *SLOPES])] * 3),
    st.sampled_from(["", " + (1 | rater)", " + (x | rater) + (1 | item)"]),
    st.sampled_from(["none", "weights", "rows", "groups", "temper"]),
    st.sampled_from(["normal", "lognormal"]),
    st.booleans(),
    st.sampled_from(["", "", "; sigma ~ w", "; sigma ~ (1 | item)"]),
)
def test_nested_and_crossed_formulas(seed, slopes, crossed, powers, family, is_discrete, sigma):
    rng, factors = np.random.default_rng(seed), ("pupil", "room", "school", "region")
    table = simulate_table(rng, is_discrete=is_discrete)
    terms = "".join(f" + ({x}| {factor})" for x, factor in zip(slopes, factors, strict=True) if x)
    model, count = bv.regression(f"y ~ x + age{terms}{crossed}{sigma}", table, family), len(table["y"])
    if powers == "weights":
        model = model.with_weights({"y": rng.integers(1, 3, count)})
    elif powers in ("rows", "groups"):
        is_kept = rng.random(count) < 0.8 if powers == "rows" else np.array(table["room"]) != "room1"
        model = model.with_mask({"y": is_kept})
    elif powers == "temper":
        model = copy.replace(model, temper=0.3)
    expected = [
        name for x, factor in zip(slopes, factors, strict=True) for name in list_effect_names(x, factor)
    ]
    assert_matches_dense_algebra(model, expected, seed)


@pytest.mark.parametrize("min_cost", [0, np.inf], ids=["subtracted", "projected"])
@pytest.mark.parametrize("nested", ["", " + (w | school)"])
def test_both_forms_of_the_crossed_sum_of_squares(monkeypatch, min_cost, nested):
    monkeypatch.setattr(reduction, "_MIN_SUBTRACTED_COST", min_cost)
    table = simulate_table(np.random.default_rng(0), 60, 6)
    model = bv.regression(f"y ~ x + (1 | pupil) + (x | rater) + (1 | item){nested}", table)
    model = model.with_weights({"y": 1 + table["w"]})
    assert_matches_dense_algebra(model, ["Intercept|pupil", *["Intercept+w|school"] * bool(nested)])


GROUP_COUNT = 16
RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(GROUP_COUNT - 1), RNG.integers(1, 5, GROUP_COUNT - 1))  # the last has no rows
PARENT = np.arange(GROUP_COUNT) // 4
X, Y = RNG.normal(size=(2, len(GROUP)))


def declare_effects(prior, shape=GROUP_COUNT, name="u"):
    return bv.param(name, prior, shape=shape)


def declare_factor():
    return bv.param("sds", bv.HalfNormal(1), shape=2)[:, None] * bv.param("factor", bv.LKJCholesky(2, 2))


def sum_columns(u):
    return u[GROUP, 0] + u[GROUP, 1] * X


def build_nested_mean(a, s):
    parents = declare_effects(bv.Normal(a, s), 4, "v")
    return declare_effects(bv.Normal(parents[PARENT] + a * PARENT, s))[GROUP]


def build_non_centred_nested_mean(a, s):
    parents = a + s * declare_effects(bv.Normal(0, 1), 4, "v")
    return (parents[PARENT] + s * declare_effects(bv.Normal(0, 1)))[GROUP]


MEANS = {
    "centred": lambda a, s: declare_effects(bv.Normal(a, s))[GROUP],
    "group-level predictor": lambda a, s: declare_effects(bv.Normal(a * np.arange(GROUP_COUNT), s))[GROUP],
    "scaled before indexing": lambda a, s: (a + s * declare_effects(bv.Normal(0, 1)))[GROUP],
    "scaled after indexing": lambda a, s: a - s * declare_effects(bv.Normal(0, 1))[GROUP] / 2,
    "constant prior": lambda a, s: declare_effects(bv.Normal(1, 3))[GROUP] + a * X,
    "known relative sds": lambda a, s: declare_effects(bv.Normal(0, s * (1 + PARENT)))[GROUP],
    "used twice": lambda a, s: (u := declare_effects(bv.Normal(a, s)))[GROUP] + a * X * u[GROUP],
    "nonlinear rest": lambda a, s: np.exp(a * X) + declare_effects(bv.Normal(0, s))[GROUP],
    "one per row": lambda a, s: declare_effects(bv.Normal(a, s), len(X)),
    "correlated": lambda a, s: sum_columns(
        declare_effects(bv.MultivariateNormal([a, s], cholesky=declare_factor()), (GROUP_COUNT, 2))
    ),
    "covariance": lambda a, s: sum_columns(
        declare_effects(bv.MultivariateNormal(0, cov=s * (np.eye(2) + 1)), (GROUP_COUNT, 2))
    ),
    "component by row": lambda a, s: declare_effects(
        bv.MultivariateNormal(0, cholesky=declare_factor()), (GROUP_COUNT, 2)
    )[GROUP, (X > 0).astype(int)],
    "z @ L.T": lambda a, s: sum_columns(
        a + declare_effects(bv.Normal(0, 1), (GROUP_COUNT, 2)) @ declare_factor().T
    ),
    "L @ z": lambda a, s: sum_columns(
        (declare_factor() @ declare_effects(bv.Normal(0, 1), (2, GROUP_COUNT))).T
    ),
    "independent columns": lambda a, s: sum_columns(
        declare_effects(bv.Normal(a, [s, 2 * s]), (GROUP_COUNT, 2))
    ),
    "row products": lambda a, s: np.sum(
        np.column_stack([X, X**2]) * (a + declare_effects(bv.Normal(0, s), (GROUP_COUNT, 2)))[GROUP], axis=1
    ),
    "sd by stratum": lambda a, s: declare_effects(bv.Normal(0, np.stack([s, np.exp(a)])[PARENT % 2]))[GROUP],
    "nested": build_nested_mean,
    "non-centred nested": build_non_centred_nested_mean,
}


@bv.model
def build_model(build_mean, build_likelihood=bv.Normal, y=Y):
    a, s, sigma = (
        bv.param("a", bv.Normal(0, 1)),
        bv.param("s", bv.HalfNormal(1)),
        bv.param("sigma", bv.HalfNormal(1)),
    )
    bv.observe("y", build_likelihood(build_mean(a, s), sigma), y)


@pytest.mark.parametrize("name", MEANS)
def test_model_functions(name):
    assert_matches_dense_algebra(build_model(MEANS[name]), ["u", "v"] if "nested" in name else ["u"])


@pytest.mark.parametrize(
    "build_scale",
    [
        lambda s: 1 + X**2,
        lambda s: s * (1 + X**2),
        lambda s: s / (1 + X**2),
        lambda s: np.sqrt(s**2 + X**2),
        lambda s: s + (X > 0),
    ],
)
def test_sds_of_rows(build_scale):
    assert_matches_dense_algebra(
        build_model(MEANS["centred"], lambda m, s: bv.Normal(m, build_scale(s))), ["u"]
    )


def test_matrix_of_observations():
    def build_mean(a, s):
        return declare_effects(bv.Normal(a, s))[:, None] + declare_effects(bv.Normal(0, s), 3, "v")

    y = np.random.default_rng(1).normal(size=(GROUP_COUNT, 3))
    assert_matches_dense_algebra(build_model(build_mean, y=y), ["u"])


def test_each_response_has_its_own_effects_and_their_common_mean_is_sampled():
    @bv.model
    def two_responses():
        s, common = bv.param("s", bv.HalfNormal(1)), declare_effects(bv.Normal(0, 1), 4, "common")
        for name, y in {"first": X, "second": Y}.items():
            bv.observe(
                f"y_{name}", bv.Normal(declare_effects(bv.Normal(common[PARENT], s), name=name)[GROUP], 1), y
            )

    assert_matches_dense_algebra(two_responses(), ["first", "second"])


def add_factor(a, s):
    bv.factor("constraint", -((u := declare_effects(bv.Normal(a, s))).sum() ** 2))
    return u[GROUP]


def add_observation(a, s):
    bv.observe("counts", bv.Poisson(log_mean=(u := declare_effects(bv.Normal(a, s)))), np.ones(GROUP_COUNT))
    return u[GROUP]


def add_dependent_prior(a, s):
    bv.param("child", bv.StudentT(3, u := declare_effects(bv.Normal(a, s)), 1))
    return u[GROUP]


UNTREATABLE = {
    "nonlinear": (lambda a, s: np.exp(declare_effects(bv.Normal(a, s)))[GROUP], bv.Normal),
    "partly nonlinear": (
        lambda a, s: (u := declare_effects(bv.Normal(a, s)))[GROUP] + u[GROUP] ** 2,
        bv.Normal,
    ),
    "less their mean": (
        lambda a, s: (u := declare_effects(bv.Normal(a, s)))[GROUP] - u.mean(),
        bv.Normal,
    ),
    "two groups in a row": (
        lambda a, s: (u := declare_effects(bv.Normal(a, s)))[GROUP] - u[GROUP + 1],
        bv.Normal,
    ),
    "times one of them": (lambda a, s: (u := declare_effects(bv.Normal(a, s)))[GROUP] * u[0], bv.Normal),
    "sd by group": (lambda a, s: declare_effects(bv.Normal(0, np.exp(a * PARENT)))[GROUP], bv.Normal),
    "heavy-tailed effects": (lambda a, s: declare_effects(bv.StudentT(4, a, s))[GROUP], bv.Normal),
    "factor": (add_factor, bv.Normal),
    "second response": (add_observation, bv.Normal),
    "dependent prior": (add_dependent_prior, bv.Normal),
    "heavy-tailed errors": (MEANS["centred"], lambda m, s: bv.StudentT(4, m, s)),
    "truncated": (MEANS["centred"], lambda m, s: bv.Truncated(bv.Normal(m, s), low=-5, high=5)),
    "sd from the mean": (MEANS["centred"], lambda m, s: bv.Normal(m, np.exp(m.mean()))),
}


@pytest.mark.parametrize("name", UNTREATABLE)
def test_effects_without_an_exact_marginal_are_sampled(name):
    assert Posterior(build_model(*UNTREATABLE[name]), marginalise=True).marginalised_names == []


def test_compiled_density_is_the_multivariate_normal_density_times_the_priors():
    posterior = Posterior(build_model(build_nested_mean), marginalise=True)

    def compute_log_density(a, log_s, log_sigma):
        same_group, same_parent = (np.equal.outer(x, x).astype(float) for x in (GROUP, PARENT[GROUP]))
        covariance = np.exp(2 * log_s) * (same_group + same_parent) + np.exp(2 * log_sigma) * np.eye(len(Y))
        log_prior = stats.norm.logpdf(a) + sum(
            stats.halfnorm.logpdf(np.exp(x)) + x for x in (log_s, log_sigma)
        )
        return log_prior + stats.multivariate_normal(a + a * PARENT[GROUP], covariance).logpdf(Y)

    for position in np.array(
        [[0.3, 0.2, -0.5], [-1, -40, 0.3], [0, -800, 0]]
    ):  # the sd underflows in the last
        (value,), (derivatives,) = posterior.value_and_gradient(position[None], np.zeros(0))
        assert value == pytest.approx(compute_log_density(*position), rel=1e-12)
        ups, downs = ([compute_log_density(*x) for x in position + h * np.eye(3)] for h in (1e-5, -1e-5))
        np.testing.assert_allclose(derivatives, np.subtract(ups, downs) / 2e-5, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("offset", "origin", "sd", "crossed_sd"), [(1e9, 0, 1, 1), (0, 1e6, 1, 1), (0, 0, 1e6, 1), (0, 0, 1, 1e7)]
)
def test_precision_with_large_offsets_uncentred_slopes_and_large_sds(
    monkeypatch, offset, origin, sd, crossed_sd
):
    """Sums of squares of these data would lose every digit. The reference has 60."""
    monkeypatch.setattr(reduction, "_MIN_SUBTRACTED_COST", 0)
    rng, rater = np.random.default_rng(2), np.arange(len(X)) % 3
    x, raters = origin + X, offset + crossed_sd * rng.normal(size=3)
    y = raters[rater] + sd * (rng.normal(size=GROUP_COUNT) + rng.normal(size=4)[PARENT])[GROUP] + Y
    factor = np.array([[np.hypot(sd, origin), 0], [-origin, sd] / np.hypot(sd, origin)])

    @bv.model
    def lines():
        crossed = declare_effects(bv.Flat(), 3, "raters")
        u, v = (
            declare_effects(bv.MultivariateNormal(0, cholesky=factor), (n, 2), f"u{n}")
            for n in (GROUP_COUNT, 4)
        )
        coefficients = u[GROUP] + v[PARENT[GROUP]]
        bv.observe("y", bv.Normal(crossed[rater] + coefficients[:, 0] + coefficients[:, 1] * x, 1), y)

    posterior = Posterior(lines(), marginalise=True)
    assert posterior.marginalised_names == ["u16", "u4"]
    with mpmath.workdps(60):
        loadings = mpmath.matrix(np.column_stack([np.ones(len(x)), x])) * mpmath.matrix(factor)
        counts = sum(np.equal.outer(codes, codes).astype(int) for codes in (GROUP, PARENT[GROUP]))
        covariance = mpmath.matrix(np.array((loadings * loadings.T).tolist()) * counts) + mpmath.eye(len(x))
        residuals = mpmath.matrix(y) - mpmath.matrix(raters[rater])
        squares = (residuals.T * mpmath.lu_solve(covariance, residuals))[0]
        expected = float(-(squares + mpmath.log(mpmath.det(2 * mpmath.pi * covariance))) / 2)
    assert evaluate_likelihood(posterior, raters[None]) == pytest.approx(expected, abs=1e-3)


def test_gradient_cost_depends_on_the_number_of_designs_and_not_of_groups():
    def estimate_cost(pupil_count):
        rng, pupil = np.random.default_rng(0), np.repeat(np.arange(pupil_count), 3)
        table = {
            "y": rng.normal(size=len(pupil)),
            "x": np.arange(len(pupil)) % 3,
            "age": rng.normal(size=len(pupil)),
        }
        table |= {"pupil": pupil, "school": pupil % 5}
        return Posterior(
            bv.regression("y ~ x + age + (x | pupil) + (x | school)", table), marginalise=True
        ).cost

    assert estimate_cost(2000) == estimate_cost(100)
