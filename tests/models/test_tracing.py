"""The model language: the NumPy idioms that it supports, and its error messages."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.linalg
import scipy.special
import scipy.stats

import bayesvet as bv
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import as_node, variable

X = np.array([[0.3, 0.9, 0.5], [0.2, 0.7, 0.4]])
SKEW = np.array([[0, 2.0, 1], [1, 0, -3], [4, 1, 0]])


def assign_elements(x):
    copy, filled = x.copy(), np.zeros_like(x)
    copy[0, 0] = 5
    view = filled[:, 1:]
    view += copy[:, :2]
    filled[X > 0.6] *= x[1, 1]
    filled.T[0] = filled[::-1, 2] - 1
    np.add.at(filled, (np.array([0, 0]), np.array([1, 1])), x[:, 0])
    np.fill_diagonal(copy, x[1, :2])
    return filled * copy + np.sum(filled)


IDIOMS = [
    lambda x: np.array([x[0, 0], 2.0, x[1, 1]]) * x,
    lambda x: np.array([[x[0, 0], 0], [1, x[1, 2]]]) @ x * np.exp(np.array([x[0, 0]])),
    lambda x: pd.Series([1.0, 2, 3]) * x[0],
    lambda x: np.where((x > 0.3) & ~(x == 0.9) | (x <= 0.2), x**-2, 2**x),
    lambda x: np.hstack([x.mean(axis=0), x.std(ddof=1), np.var(x, axis=1), np.prod(x)]),
    lambda x: np.vstack([np.diff(x).ravel()[:3], np.cumprod(x[0]), np.roll(x[1], 1), np.flip(x[0])]),
    lambda x: np.column_stack([np.repeat(x[0], 2), np.tile(x[1], 2), np.append(x[0], x[1])]),
    lambda x: np.diag(x[0]) + np.tril(np.outer(x[0], x[1])) + np.triu(x.T.dot(x), 1) + np.trace(x @ x.T),
    lambda x: np.subtract.outer(x[0], x[1]) + np.clip(x, 0.25, 0.6).sum(axis=0),
    lambda x: (
        scipy.special.logit(x) + scipy.special.ndtr(x) + scipy.special.erf(x) + scipy.special.betaln(x, 2)
    ),
    lambda x: np.sinh(x) + np.cosh(x) + np.tan(x) + np.arctanh(x) + np.log10(x) + np.hypot(x, 1) + x % 0.25,
    lambda x: np.logaddexp.reduce(x, axis=1) + np.swapaxes(x, 0, 1)[..., None].squeeze()[-1],
    lambda x: x[[0, 1], [2, 0]] + x[X > 0.6] + sum(row[0] for row in x) + x[:, np.array([1.0]).astype(int)].T,
    lambda x: np.linalg.norm(x) + np.linalg.norm(x, axis=0) + np.einsum("ij,i,i", x, X[:, 0], x[:, 1]),
    lambda x: np.einsum("ij,kj->ik", x, x) + np.einsum("ij,ij->i", x, X) + np.inner(x[0], x[1]),
    lambda x: np.linalg.solve(x.T @ X + SKEW, x.T) + np.linalg.inv(x[:, :2])[0] + np.linalg.inv(x[:1, :1]),
    lambda x: np.hstack(
        [*np.linalg.slogdet(x[0] * SKEW), *np.linalg.slogdet(x[:, 1:]), np.linalg.det(SKEW - x[1])]
    ),
    lambda x: np.average(x, axis=0, weights=[1, 3]) + np.average(X[0], weights=x[1]) + np.average(x),
    lambda x: (
        (x > 0.4).astype(float) + (10 * x - 5.5).astype(int) + np.any(x > 0.8) + np.all(x > 0.25, axis=0)
    ),
    lambda x: np.hstack(
        [np.insert(x[0], 1, 0), np.pad(x[1], (1, 2)), np.diff(x[0], prepend=0), *np.split(x[0], [1])]
    ),
    lambda x: np.hstack([np.convolve(x.ravel(), x[0, :2], mode) for mode in ("full", "same", "valid")]),
    lambda x: np.interp(X - 0.1, [0.25, 0.5, 0.7], x[0]) + np.polyval(x[0], X) + np.bincount([2, 0, 2], x[1]),
    lambda x: np.kron(x, X[:, :2])[:, :4] + np.diag(x[0], 1) + np.diag(x[1], -1) + np.diag(x, 1).sum(),
    lambda x: (
        np.linalg.matrix_power(x[:, :2], 5) + np.linalg.matrix_power(x[:, 1:], -2) + np.prod(x, keepdims=True)
    ),
    lambda x: np.arcsinh(x - 0.5) + np.arcsin(x) + np.arccos(x) + np.cbrt(-x) + scipy.special.gamma(x),
    lambda x: (
        np.select([x > 0.6, x > 0.25], [x, -x], 7) + np.logaddexp.accumulate(x, axis=1) + x.clip(max=0.5)
    ),
    lambda x: x[0][np.arange(3) - 1] + x[1][[-1, 0, -1]] + np.take_along_axis(x, np.array([[2], [0]]), 1),
    lambda x: np.block([[x, X[:, :1]], [x[0], 1]]) + np.linspace(x[0, 0], 2, 4) + np.linalg.norm(x[0], 1),
    lambda x: np.tensordot(x, SKEW, 1) + np.tensordot(x, X) + np.tensordot(X, x, axes=([0], [0]))[:2],
    lambda x: np.add.reduce(x) + np.multiply.reduce(x) + np.maximum.reduce(x) + np.add.accumulate(x),
    lambda x: np.linalg.multi_dot([x, SKEW, x.T]) + np.vecdot(x, X) + scipy.special.beta(x[:, 0], 2),
    lambda x: assign_elements(x),
    lambda x: np.sort(x) + np.sort(x, axis=0) + np.argsort(np.floor(3 * x)) + np.sort(x, axis=None)[:3],
    lambda x: np.median(x) + np.median(x, axis=0) + np.median(x, axis=1)[:, None] + x.argsort(0).argsort(0),
    lambda x: np.argmax(x) + x.argmin(axis=0) + np.argmax(np.floor(x), axis=1)[:, None],
    lambda x: np.linalg.cholesky(x[:, None] * x[..., None] + np.eye(3)),
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_traced_idiom_matches_numpy(idiom):
    x = variable("x", X.shape)
    np.testing.assert_allclose(evaluate([as_node(idiom(x))], {x: X})[0], idiom(X), rtol=1e-12)


def import_inside_function(x):
    from scipy.special import log_softmax

    return log_softmax(x)


def assign_into_data_copy(x):
    filled = X.copy()
    filled[X.mean() < X] = x[0]
    knots = X.copy()
    knots.sort()
    return filled * np.median(X) + np.percentile(X, 30) * np.sort(X) + knots * scipy.stats.rankdata(X)[0]


def assign_through_views(x):
    table = np.full((2, 3), 1.5)
    for row in table:
        row *= x[0]
    return table


UNDISPATCHED_IDIOMS = [
    lambda x: max(x[0, 0], 0.5) + min(x[1]) + math.log(x[0, 1]) + max(1, 2),
    lambda x: (
        np.sqrt([x[0, 0], 1]) + np.logaddexp.reduce([x[0, 0], 0]) + np.linalg.inv([[1, x[0, 0]], [2, 1]])
    ),
    lambda x: scipy.linalg.toeplitz(x[:, 0], x[1]) + scipy.linalg.norm(x[0]),
    lambda x: scipy.linalg.khatri_rao(x, x[::-1]),
    lambda x: scipy.linalg.toeplitz(x[0]) + scipy.special.softmax([0, x[0, 0], 1]) + np.full(3, x[1, 1]),
    lambda x: scipy.linalg.solve_triangular(x[:, :2], x, trans="T") + scipy.linalg.solve(x[:, 1:], X),
    lambda x: scipy.stats.norm.logsf(1, x, 2) + scipy.stats.norm.pdf(x) + scipy.stats.norm(0, 1).cdf(X),
    lambda x: np.sum([np.arange(900) * element for element in x[0]], axis=0),
    lambda x: np.ones((5000, 2)) @ np.array([x[0, 0], x[1, 1]]),
    lambda x: np.c_[np.zeros(300), np.ones((300, 2)) @ x] + np.r_[0, x[0]] + np.r_[1:5],
    assign_into_data_copy,
    import_inside_function,
    assign_through_views,
]


@pytest.mark.parametrize("idiom", UNDISPATCHED_IDIOMS)
def test_functions_that_numpy_does_not_dispatch_work_in_a_model(idiom):
    @bv.model
    def example():
        bv.derived("result", idiom(bv.param("x", bv.Normal(0, 1), shape=X.shape)))

    model = example()
    (actual,) = evaluate([model.derived["result"]], {model.parameters["x"].node: X})
    np.testing.assert_allclose(actual, idiom(X), rtol=1e-12)


def test_data_frame_matmul_is_one_contraction():
    @bv.model
    def example(table):
        bv.observe("y", bv.Normal(table[[0, 1]] @ bv.param("b", bv.Normal(0, 1), shape=2), 1), table[2])

    assert example(pd.DataFrame(np.ones((100, 3)))).observed["y"].distribution.loc.op.name == "contract"


def make_observation(distribution, y):
    return lambda a: bv.observe("y", distribution(a), y)


def run_long_loop(a):
    for _ in range(100_000):
        a = np.sin(a) + 1


def assign_into_data(a):
    np.arange(3.0)[0] = a[0]


def mutate_through_alias(a):
    data = np.arange(6.0)
    part = data[:3]
    part += a
    bv.observe("y", bv.Normal(data, 1), np.zeros(6))


INVALID_STATEMENTS = [
    (
        make_observation(lambda a: bv.Binomial(np.exp(a), p=0.5), [1, 2, 3]),
        "`n` of `y` must be an integer.*logsumexp",
    ),
    (
        make_observation(lambda a: bv.Poisson(log_mean=a), [1, 2.7, 3]),
        r"`y` is 2.7 at position 1, but Poisson needs whole",
    ),
    (
        make_observation(lambda a: bv.Gamma(shape=2, rate=np.exp(a)), [1.2, 0, 3.1]),
        "`y` is 0 at position 1.*above 0",
    ),
    (make_observation(lambda a: bv.Normal(a, 1), [1, np.nan, 3]), "`y` is nan at position 1.*missing"),
    (make_observation(lambda a: bv.Normal(a, 1), [1, None, 3]), "`y` is nan at position 1"),
    (
        make_observation(lambda a: bv.Normal(a, 1), np.ma.masked_equal([1, 2, 3], 2)),
        "`y` is nan at position 1",
    ),
    (
        make_observation(lambda a: bv.Normal(a, 1), pd.array([1, None, 3], dtype="Int64")),
        "`y` is nan at position 1",
    ),
    (make_observation(lambda a: bv.Normal(a, 1), ["1", "two", "3"]), "`y` cannot be observed"),
    (make_observation(lambda a: bv.Normal(a, 1), [[1], [2], [3]]), r"shape \(3, 1\).*shape \(3,\)"),
    (make_observation(lambda a: bv.Normal(a * [1, np.nan, 1], 1), [1, 2, 3]), "NaN at position 1"),
    (make_observation(lambda a: bv.Normal(a * [1, np.inf, 1], 1), [1, 2, 3]), "`y`.*position 1"),
    (
        make_observation(lambda a: bv.Normal(a, [1, -1, 1]), [1, 2, 3]),
        "`scale` of Normal is -1 at position 1",
    ),
    (make_observation(lambda a: bv.Normal, [1, 2, 3]), "needs a distribution"),
    (lambda a: a + np.ones(4), r"\(3,\) and \(4,\)"),
    (lambda a: np.ones((5, 2)) @ a, r"\(5, 2\) and \(3,\)"),
    (lambda a: a[np.array([1, 2, 3])], "`a` is 3 at position 2.*0 to 2"),
    (lambda a: a[np.array([0, 1, -1, 2])], "`a` is -1 at position 2.*missing labels"),
    (lambda a: a[np.array([0.5])], "`a` is 0.5"),
    (lambda a: a[np.array(["north"])], "north"),
    (lambda a: a[a[0]], "used as an index"),
    (lambda a: a[0, 1], "cannot take 2 indices"),
    (lambda a: 1 if a[0] > 0 else 2, "Python `if`.*np.where"),
    (lambda a: math.atan(a[0]), "np.exp"),
    (assign_into_data, "np.stack"),
    (mutate_through_alias, r"a = a \+"),
    (lambda a: np.add(a, 1, out=np.arange(3.0)), "`out=`"),
    (lambda a: pl.Series([1.0, 2, 3]) * a, "to_numpy"),
    (lambda a: a[np.array([-1])], "`a` is -1 at position 0.*missing labels"),
    (lambda a: a[pd.Categorical(["x", None]).codes], "`a` is -1 at position 1.*missing labels"),
    (lambda a: bv.scan(lambda c, i: (c, a[i]), 0.0, np.array([0, 3])), "`a` is 3 at position 1"),
    (lambda a: bv.scan(lambda c, i: (c, a[c]), 0.0, np.array([0, 1])), "used as an index"),
    (lambda a: np.linalg.cholesky(a[0] + np.eye(2001)), "2,001 rows"),
    (lambda a: np.unique(a), "`unique` cannot be applied"),
    (lambda a: scipy.stats.gamma.logpdf(1, a), "log_probability"),
    (lambda a: bv.param("a", bv.Normal(0, 1)), "`a` is declared twice"),
    (lambda a: bv.param("k", bv.Poisson(mean=2)), "`k` has the discrete prior"),
    (lambda a: bv.param("b", bv.Normal(a, 1), shape=2), r"`b` has shape \(2,\)"),
    (lambda a: bv.param("b", bv.Normal(0, 1), shape=2.5), "2.5"),
    (lambda a: bv.param("b", bv.Normal(0, 1), shape=10**9), "parameters"),
    (lambda a: bv.param("b", bv.Normal(0, 1), shape=2, dims={"school": "abc"}), "labels"),
    (lambda a: bv.scan(lambda c, x: c + x, 0.0, a), r"\(carry, output\)"),
    (lambda a: bv.scan(lambda c, x: (c, c), 0.0, (a, np.ones(4))), "one length"),
    (lambda a: bv.scan(lambda c, x: (c, bv.param("b", bv.Normal(c, 1))), 0.0, a), "bv.scan"),
    (
        lambda a: bv.factor(
            "big", np.sum(np.exp(a[:, None, None] * np.ones(10**5)[:, None] * np.ones(10**5)))
        ),
        "elements",
    ),
    (run_long_loop, "bv.scan"),
]


@pytest.mark.parametrize(("statement", "message"), INVALID_STATEMENTS)
def test_invalid_statement_raises_before_sampling(statement, message):
    @bv.model
    def invalid_model():
        statement(bv.param("a", bv.Normal(0, 1), shape=3))

    with pytest.raises(bv.BayesvetError, match=message):
        bv.fit(invalid_model(), seed=1)


def test_statement_outside_a_model_and_unbound_model_raise():
    with pytest.raises(bv.ModelError, match="inside a function"):
        bv.param("a", bv.Normal(0, 1))
    with pytest.raises(bv.OptionError, match="with its data first"):
        bv.fit(linear_model)


@bv.model
def linear_model(x, y):
    slope = bv.param("slope", bv.Normal(0, 1), dims={"subject": ["maths", "art"]})
    bv.observe("y", bv.Normal(x @ slope, 0.5), y)


def test_data_is_copied_labels_are_kept_and_new_rows_are_predicted():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 2)), rng.normal(size=40)
    covariance = np.linalg.inv(4 * x.T @ x + np.eye(2))
    mean = covariance @ (4 * x.T @ y)
    model = linear_model(x, y)
    y[:] = 100
    fit = bv.fit(model, seed=1)
    assert fit.labels("slope") == ["slope[maths]", "slope[art]"]
    assert np.all(np.abs(fit["slope"].mean(axis=(0, 1)) - mean) < 4.5 * bv.mcse(fit["slope"]))

    new = np.array([[3.0, -1.0]])
    np.testing.assert_allclose(fit.predict({"x": new}, mean=True)["y"], fit["slope"] @ new.T)
    assert fit.predict({"x": new}, seed=1)["y"].var() == pytest.approx(
        (new @ covariance @ new.T).item() + 0.25, rel=0.06
    )
    with pytest.raises(bv.DataError, match="`z` is not one"):
        fit.predict({"z": new})


def test_a_short_python_loop_and_a_scan_give_one_density():
    y = np.random.default_rng(0).normal(size=60)

    @bv.model
    def smoothing_model(with_scan):
        weight = bv.param("weight", bv.Uniform(0, 1))

        def step(level, value):
            return weight * level + (1 - weight) * value, level

        levels, level = [], 0.0
        for value in y:
            level, previous_level = step(level, value)
            levels.append(previous_level)
        bv.observe("y", bv.Normal(bv.scan(step, 0.0, y) if with_scan else np.stack(levels), 1), y)

    looped, scanned = (bv.fit(smoothing_model(flag), seed=1)["weight"] for flag in (False, True))
    assert abs(looped.mean() - scanned.mean()) < 4.5 * np.hypot(bv.mcse(looped), bv.mcse(scanned))


def test_empty_and_single_rows_are_ordinary_data():
    assert bv.fit(linear_model(np.empty((0, 2)), np.empty(0)), seed=1)["slope"].std() == pytest.approx(
        1, abs=0.03
    )
    single_row_draws = bv.fit(linear_model(np.array([[1.0, 0.0]]), np.array([1.0])), seed=1)["slope"][..., 0]
    assert abs(single_row_draws.mean() - 0.8) < 4.5 * bv.mcse(single_row_draws)
