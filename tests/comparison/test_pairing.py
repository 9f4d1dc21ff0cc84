"""Which fits count as fits to the same rows, on simulated data."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import bayesvet as bv
from bayesvet.comparison.stacking import predict_stacked

WORDS = ["low", "medium", "high"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    rating = np.digitize(2 * x + rng.logistic(size=60), [-1, 1])
    columns = {"x": x, "rating": rating + 1, "word": np.array(WORDS)[rating], "passed": 1 * (rating > 0)}
    return pd.DataFrame(columns).assign(answer=np.where(rating > 0, "yes", "no"), y=x + rng.normal(size=60))


def fit_regression(formula, table, family="normal"):
    return bv.fit(bv.regression(formula, table, family), seed=1)


def test_levels_are_matched_by_label(table):
    fits = {
        "numbers": fit_regression("rating ~ x", table, "ordinal"),
        "words": fit_regression(f"C(word, levels={WORDS}) ~ x", table, "ordinal"),
        "alphabetical": fit_regression("word ~ x", table, "categorical"),
        "normal": fit_regression("rating ~ x", table),
    }
    scores = bv.compare(fits).table["elpd"]
    assert scores["numbers"] == pytest.approx(scores["words"], abs=0.2)
    for name in ("numbers", "words", "alphabetical"):
        pair = bv.compare({name: fits[name], "normal": fits["normal"]})
        assert pair.table.loc["normal", "elpd"] == pytest.approx(scores["normal"])
    for names, lowest in ((["words", "alphabetical"], 0), (["numbers", "normal"], 1)):
        subset = {name: fits[name] for name in names}
        (draws,) = predict_stacked(subset, dict.fromkeys(names, 0.5), None, mean=False, seed=1).values()
        assert np.corrcoef(draws.mean(axis=(0, 1)), table.x)[0, 1] > 0.95
        assert draws.mean() == pytest.approx(table.rating.mean() - 1 + lowest, abs=0.05)
    with pytest.raises(bv.DataError, match="not fits to the same data"):
        bv.compare({"a": fits["numbers"], "b": fit_regression("floor(rating / 2) ~ x", table, "poisson")})


def test_binary_words_match_numbers(table):
    fits = {
        "words": fit_regression("answer ~ x", table, "bernoulli"),
        "categorical": fit_regression('C(answer, reference="yes") ~ x', table, "categorical"),
        "numbers": fit_regression("passed ~ x", table, "bernoulli"),
    }
    assert bv.compare(fits).table["elpd_diff"].min() > -0.5


def test_equal_responses_in_different_rows_are_refused(table):
    table = table.sort_values("passed", ignore_index=True)
    fits = {row: fit_regression("passed ~ x", table.drop(row), "bernoulli") for row in (0, 5)}
    for compare in (bv.compare, lambda fits: bv.bayes_factor(*fits.values())):
        with pytest.raises(bv.DataError, match="position 0 holds the row labelled 1"):
            compare(fits)


def test_renumbered_rows_are_recognised_by_their_responses(table):
    subset = table.iloc[5:]
    fits = {"kept": fit_regression("y ~ x", subset), "reset": fit_regression("y ~ x", subset.reset_index())}
    assert bv.compare(fits).table["se_diff"].max() < 0.1


@settings(max_examples=3)
@given(st.integers(0, 99), st.sampled_from(["loo", "kfold"]))
def test_results_do_not_depend_on_the_row_order(table, seed, criterion):
    def compare_tables(second):
        fits = {
            "a": fit_regression("passed ~ 1", table, "bernoulli"),
            "b": fit_regression("passed ~ x", second),
        }
        return bv.compare(
            fits if criterion == "loo" else {name: bv.kfold(fit, 3) for name, fit in fits.items()}
        )

    expected, actual = compare_tables(table), compare_tables(table.sample(frac=1, random_state=seed))
    assert actual.winner == expected.winner and list(actual.estimates["b"].labels) == list(table.index)
    assert actual.estimates["b"].pointwise == pytest.approx(expected.estimates["b"].pointwise, abs=0.1)
    assert actual.table["se_diff"].max() == pytest.approx(expected.table["se_diff"].max(), rel=0.03)


def test_reordered_rows_are_aligned_in_predictions_and_refused_in_forecasts(table):
    fits = {"a": fit_regression("y ~ x", table), "b": fit_regression("y ~ x", table.iloc[::-1])}
    draws = predict_stacked(fits, dict.fromkeys(fits, 0.5), None, mean=True, seed=1)["y"]
    assert np.corrcoef(draws.mean(axis=(0, 1)), table.x)[0, 1] > 0.999
    with pytest.raises(bv.DataError, match="different series"):
        bv.compare({name: bv.leave_future_out(fit, 58) for name, fit in fits.items()})


def test_automatic_coordinates_are_not_labels(table):
    fit = fit_regression("passed ~ 1", table, "bernoulli")
    y, logit = table.passed.to_numpy(), fit["Intercept"][..., None]
    groups = {"log_likelihood": {"y": y * logit - np.logaddexp(0, logit)}, "observed_data": {"y": y}}
    foreign = bv.Fit(fit.draws, dims={"y": ("y_dim_0",)}, coords={"y_dim_0": np.arange(1, 61)}, groups=groups)
    assert bv.compare({"own": fit, "foreign": foreign}).table["elpd_diff"].min() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("has_coords", [True, False])
def test_transposed_dimensions_are_refused(has_coords):
    values = np.random.default_rng(0).normal(-2, 0.1, (2, 500, 3, 3)) - np.arange(3)

    def build_fit(dims, log_likelihood):
        coords = dict.fromkeys(dims, np.array(list("abc"))) if has_coords else {}
        groups = {"log_likelihood": {"y": log_likelihood}}
        return bv.Fit({"mu": values[..., 0, 0]}, dims={"y": dims}, coords=coords, groups=groups)

    fit = build_fit(("home", "away"), values)
    with pytest.raises(bv.DataError, match="dimensions are"):
        bv.compare({"a": fit, "b": build_fit(("away", "home"), values.swapaxes(2, 3))})
    assert bv.compare({"a": fit, "b": build_fit(("host", "guest"), values)}).table["se_diff"].max() == 0


def test_transposed_arrays_are_refused_and_flattened_ones_are_paired():
    values = np.random.default_rng(0).normal(-2, 0.1, (2, 500, 2, 3)) - np.arange(3)
    with pytest.raises(bv.DataError, match="shapes"):
        bv.compare({"a": values, "b": values.swapaxes(2, 3)})
    assert bv.compare({"a": values, "b": values.reshape(2, 500, 6)}).table["se_diff"].max() == 0


def test_group_labels_in_another_row_order_are_refused(table):
    fit = fit_regression("y ~ x", table.sample(frac=1, random_state=0))
    with pytest.raises(bv.DataError, match="`by` has the row labels of the fit in another order"):
        bv.kfold(fit, by=table["word"])
