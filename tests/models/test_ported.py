"""Models as they are ported from Stan and BUGS, against closed forms and SciPy. All data are simulated."""

import copy

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from scipy.special import ndtr

import bayesvet as bv
from bayesvet.distributions.supports import Interval, get_bounds
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import variable
from bayesvet.models.implied_bounds import find_bounding_rows, find_implied_supports
from bayesvet.posterior.posterior import Posterior

Y, INF = np.array([0.4, 2.5, 1.1, 1.9, 0.7, 3.0]), np.inf
GROUP = np.array([0, 0, 1, 1, 0, 0])


def build_model(statement, shape=()):
    return bv.model(lambda: statement(bv.param("a", bv.Normal(0, 3), shape=shape)))()


def get_implied_bounds(model):
    support = find_implied_supports(model).get("a")
    return None if support is None else [end.value.tolist() for end in get_bounds(support)]


def observe_uniform(a):
    bv.observe("y", bv.Uniform(0, a), Y)


@pytest.mark.parametrize(
    "statement, shape, expected",
    [
        (observe_uniform, (), [3, INF]),
        (lambda a: observe_uniform(np.exp(a)), (), [np.log(3), INF]),
        (lambda a: observe_uniform(1 - a / 2), (), [-INF, -4]),
        (lambda a: observe_uniform(a[GROUP]), 3, [[3, 1.9, -INF], INF]),
        (lambda a: bv.observe("y", bv.Uniform(a - 2, a + 2), Y), (), [1, 2.4]),
        (lambda a: bv.observe("y", bv.Truncated(bv.HalfNormal(1), low=a), Y), (), [-INF, 0.4]),
        (lambda a: bv.factor("y", np.sum(bv.LogNormal(0, 1).log_probability(Y - a))), (), [-INF, 0.4]),
        (lambda a: bv.observe("y", bv.Bernoulli(p=0.5 + a * (GROUP * 2)), GROUP), (), [-0.25, 0.25]),
        (lambda a: bv.param("b", bv.Normal(0, a)), (), [0, INF]),
        (lambda a: observe_uniform(a[0] + a[1]), 2, None),
        (lambda a: bv.observe("y", bv.Normal(a, np.exp(a)), Y), (), None),
        (
            lambda a: bv.observe("y", bv.Mixture([0.5, 0.5], [bv.Uniform(0, a), bv.Normal(0, 1)]), Y),
            (),
            None,
        ),
    ],
)
def test_statement_implies_bounds(statement, shape, expected):
    actual = get_implied_bounds(build_model(statement, shape))
    assert actual is None if expected is None else all(map(np.allclose, actual, expected, strict=True))


def test_bounding_rows_are_the_group_maxima():
    by_group = build_model(lambda a: observe_uniform(a[GROUP]), 2)
    assert Y[find_bounding_rows(by_group, {"a": np.array([[3.5, 2.0]])})["y"]].tolist() == [1.9, 3.0]
    scale = build_model(lambda a: bv.observe("y", bv.Normal(0, a), Y))
    assert not find_bounding_rows(scale, {"a": np.array([1.0])})["y"].any()


def test_rows_with_zero_weight_imply_no_bound():
    model = build_model(observe_uniform)
    assert get_implied_bounds(model.with_weights({"y": Y < 3})) == [2.5, INF]
    assert get_implied_bounds(copy.replace(model, temper=0)) is None


@given(
    *[st.lists(st.sampled_from([-2.0, -0.5, 0.0, 1.0, 3.0]), min_size=6, max_size=6)] * 2, st.integers(0, 99)
)
def test_no_point_beyond_an_implied_bound_has_a_density(slope, offset, seed):
    model = build_model(lambda a: observe_uniform(4 + np.array(offset) - a[GROUP] * np.array(slope)), 2)
    if (actual := get_implied_bounds(model)) is not None:
        for point in np.random.default_rng(seed).normal(0, 2, (20, 2)):
            (values,) = evaluate([model.observed["y"].log_likelihood], {model.parameters["a"].node: point})
            assert (
                np.isfinite(values[np.nonzero(slope)]).all()
                == ((actual[0] <= point) & (point <= actual[1])).all()
            )


def test_uniform_upper_bound_has_a_pareto_posterior():
    fit = bv.fit(bv.model(lambda: observe_uniform(bv.param("a", bv.Flat(0))))(), seed=1)
    assert bv.diagnose(fit).ok
    probabilities = stats.pareto(len(Y) - 1, scale=Y.max()).cdf(fit.draws["a"].ravel())
    assert stats.kstest(probabilities, "uniform").statistic < 0.04  # 1.95 / sqrt(2,400 effective draws)


def test_unconstrained_prior_integrates_to_the_truncated_mass():
    posterior, grid = Posterior(build_model(observe_uniform)), np.linspace(-25, 4, 600)
    density = [np.exp(evaluate([posterior.log_prior], {posterior.free["a"]: z})[0]) for z in grid]
    assert np.trapezoid(density, grid) == pytest.approx(stats.norm(0, 3).sf(3))


@pytest.mark.parametrize("low, high", [([0, -INF], None), (None, [1, INF]), ([0, -INF], [INF, 2])])
def test_single_elements_may_lack_a_bound(low, high):
    support, free, point = Interval(low, high), variable("free", (2,)), np.array([0.3, -1.2])
    value, log_jacobian = support.constrain(free)
    constrained, recovered, log_slope = evaluate(
        [value, support.unconstrain(value), log_jacobian], {free: point}
    )
    np.testing.assert_allclose(recovered, point)
    slope = (evaluate([value], {free: point + 1e-7})[0] - constrained) / 1e-7
    np.testing.assert_allclose(np.abs(slope), np.exp(log_slope), rtol=1e-5)


def assert_density(statement, point, expected):
    """The compiled density and gradient, against `expected` and its central differences."""
    posterior = Posterior(build_model(statement, len(point)))
    (value,), (gradient,) = posterior.value_and_gradient(point[None], np.empty(0))

    def compute_log_density(a):
        return expected(a) + stats.norm(0, 3).logpdf(a).sum()

    assert value == pytest.approx(compute_log_density(point), rel=1e-10)
    steps = 1e-6 * np.eye(len(point))
    np.testing.assert_allclose(
        gradient,
        [(compute_log_density(point + h) - compute_log_density(point - h)) / 2e-6 for h in steps],
        rtol=1e-6,
    )


def test_an_ordered_probit_with_infinite_outer_cutpoints():
    def compute_log_likelihood(a, norm):
        cuts, answer = np.concatenate([[-INF], a[:2], [INF]]), np.array([0, 2, 1, 1, 0, 2])
        upper, lower = (norm((cuts[k] - a[2] * Y) / np.exp(a[3])) for k in (answer + 1, answer))
        return np.sum(np.log(upper - lower))

    assert_density(
        lambda a: bv.factor("y", compute_log_likelihood(a, ndtr)),
        np.array([-0.2, 0.9, 0.4, 0.1]),
        lambda a: compute_log_likelihood(a, stats.norm.cdf),
    )


def test_a_probit_keeps_its_lower_tail():
    x = variable("x")
    assert evaluate([np.log(ndtr(x))], {x: -60.0})[0] == pytest.approx(stats.norm.logcdf(-60))


def test_a_meta_analysis_with_a_covariance_matrix_for_each_study():
    rng = np.random.default_rng(0)
    roots, y = rng.normal(size=(30, 3, 3)), rng.normal(size=(30, 3))
    within = roots @ roots.transpose(0, 2, 1)

    def compute_covariances(a):
        return within + np.outer(a, a) + np.eye(3)

    assert_density(
        lambda a: bv.observe("y", bv.MultivariateNormal(a, cov=compute_covariances(a)), y),
        np.array([0.5, -0.3, 0.8]),
        lambda a: sum(
            stats.multivariate_normal(a, v).logpdf(row)
            for v, row in zip(compute_covariances(a), y, strict=True)
        ),
    )
