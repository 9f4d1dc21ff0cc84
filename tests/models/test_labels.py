"""Labelled operands give the result that pandas or xarray would give, or are refused."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import xarray as xr
from hypothesis import given, settings, strategies as st

import bayesvet as bv

ROW_COUNT = 30
rng = np.random.default_rng(0)
FIRST, SECOND = (pd.Series(rng.normal(size=ROW_COUNT), index=np.arange(ROW_COUNT) * 2) for _ in range(2))
SLOPES = np.array([2.0, -1.0])


@bv.model
def combine(first, second, expression, y=None):
    mean = expression(first, second, bv.param("b", bv.Normal(0, 1), shape=2))
    bv.observe("y", bv.Normal(mean, 1), np.zeros(np.shape(mean)) if y is None else y)


def predict_mean(model, new_data=None):
    return model.predict({"b": SLOPES[None]}, new_data, mean=True, rng=rng)["y"][0]


def add_in_place(first, second, b):
    mean = b[0] * first
    mean += second
    return mean


EXPRESSIONS = {
    "sum": lambda first, second, b: first * b[0] + second,
    "two slopes": lambda first, second, b: b[0] * first + b[1] * second,
    "link": lambda first, second, b: scipy.special.expit(1 - np.exp(b[0] * first)) / second,
    "ufunc": lambda first, second, b: np.maximum(first + b[0], second),
    "in place": add_in_place,
    "row sum": lambda first, second, b: (pd.DataFrame({"u": first, "v": 1}) * b).sum(axis=1) - second,
}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from(list(EXPRESSIONS)), st.permutations(range(ROW_COUNT)))
def test_permuted_labels_are_refused_and_the_remedy_gives_the_pandas_result(name, order):
    expression, second = EXPRESSIONS[name], SECOND.iloc[order]
    if order != sorted(order):
        with pytest.raises(bv.DataError, match="`second`.*not aligned.*reindex_like.*to_numpy"):
            combine(FIRST, second, expression)
    actual = predict_mean(combine(FIRST, second.reindex_like(FIRST), expression))
    np.testing.assert_allclose(actual, expression(FIRST, second, SLOPES).loc[FIRST.index])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (FIRST, SECOND[::-1]),
        (FIRST.drop(4), SECOND.drop(10)),
        (FIRST.drop(4), SECOND.drop(6)),
        (FIRST.set_axis(FIRST.index // 4), SECOND.set_axis(FIRST.index[::-1] // 4)),
        (FIRST.to_xarray(), SECOND[::-1].to_xarray()),
    ],
    ids=["reversed", "other rows dropped", "adjacent rows dropped", "duplicate labels", "xarray"],
)
def test_the_error_names_both_arguments(first, second):
    with pytest.raises(bv.DataError, match="labels of `first` and `second` are not aligned"):
        combine(first, second, EXPRESSIONS["two slopes"])
    with pytest.raises(bv.DataError, match="labels of `y` and `first` are not aligned"):
        combine(first, None, lambda first, _, b: b[0] * first, second)


def test_columns_group_codes_and_dimensions_must_match():
    table = pd.DataFrame({"u": FIRST, "v": SECOND})
    with pytest.raises(bv.DataError, match="position 0 has 'u' and 'v'"):
        combine(table, table.std()[::-1], lambda table, scales, b: table @ (b / scales))
    with pytest.raises(bv.DataError, match=r"labels of `DataFrame\(u, v, ...\)` and `second`"):
        combine(table, SECOND[::-1], lambda table, offset, b: table @ b + offset)
    with pytest.raises(bv.DataError, match="not aligned"):
        combine(FIRST, (SECOND[::-1] > 0).astype(int), lambda x, codes, b: b[0] * x + b[codes])
    with pytest.raises(bv.DataError, match="labels of `second` and `first`"):
        combine(FIRST.to_xarray(), SECOND[::-1].to_xarray(), lambda first, second, b: second + b[0] * first)
    square = xr.DataArray(rng.normal(size=(3, 3)), dims=["site", "year"])
    with pytest.raises(bv.DataError, match="'site' of `first` would be paired with 'year' of `second`"):
        combine(square, square.T, EXPRESSIONS["two slopes"])


@pytest.mark.parametrize(
    "expression",
    [
        lambda first, second, b: b[0] * first + second.to_numpy(),
        lambda first, second, b: (b[0] * first)[::-1] + second,
        lambda first, second, b: b[0] * first.iloc[1:] + b[1] * first.iloc[:-1],
        lambda first, second, b: b[0] * first.iloc[:15] + first.iloc[15:],
        lambda first, second, b: np.sum(b[0] * first) + b[0] * first.to_numpy() + second,
    ],
    ids=["to_numpy", "reordered", "lag", "disjoint", "equal expression without labels"],
)
def test_pairing_by_position_is_accepted_where_labels_cannot_be_meant(expression):
    class PlainSeries(np.ndarray):
        iloc = property(lambda self: self)

        def to_numpy(self):
            return self

    arrays = (series.to_numpy().view(PlainSeries) for series in (FIRST, SECOND[::-1]))
    actual = predict_mean(combine(FIRST, SECOND[::-1], expression))
    np.testing.assert_allclose(actual, expression(*arrays, SLOPES))


def test_new_data_must_be_aligned_unless_it_has_no_labels():
    model, first = combine(FIRST, SECOND, EXPRESSIONS["sum"], SECOND), FIRST.iloc[[3, 0, 1]]
    with pytest.raises(bv.DataError, match="not aligned"):
        predict_mean(model, {"first": first, "second": first.sort_index()})
    np.testing.assert_allclose(
        predict_mean(model, {"first": first, "second": [1, 2, 3]}), 2 * first + [1, 2, 3]
    )
    np.testing.assert_allclose(predict_mean(model, {"first": np.ones(ROW_COUNT)}), 2 + SECOND)


def test_a_series_passed_directly_to_a_distribution_must_be_aligned():
    @bv.model
    def weighted(x, sd, y):
        bv.observe("y", bv.Normal(bv.param("b", bv.Normal(0, 1), shape=2)[0] * x, sd), y)

    sd = np.exp(SECOND)
    with pytest.raises(bv.DataError, match="labels of `y` and `sd` are not aligned"):
        weighted(FIRST.to_numpy(), sd[::-1], SECOND)
    with pytest.raises(bv.DataError, match="labels of `x` and `sd` are not aligned"):
        predict_mean(weighted(FIRST, sd, SECOND), {"x": FIRST.iloc[:3], "sd": sd.iloc[[2, 0, 1]]})
    np.testing.assert_allclose(predict_mean(weighted(FIRST, sd[::-1].to_numpy(), SECOND)), 2 * FIRST)


def test_the_trials_of_a_multinomial_are_aligned_with_its_rows():
    @bv.model
    def multinomial(n, y):
        bv.observe("y", bv.Multinomial(n, p=bv.param("p", bv.Dirichlet(np.ones(2)))), y)

    counts = pd.DataFrame([[1, 2], [3, 0], [2, 1]])
    assert multinomial(counts.sum(axis=1), counts).observed["y"].value.shape == (3, 2)
    with pytest.raises(bv.DataError, match="labels of `y` and `n` are not aligned"):
        multinomial(counts.sum(axis=1)[::-1], counts)
