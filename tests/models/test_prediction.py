"""Prediction for new data from a model function."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings, strategies as st
from scipy import stats

import bayesvet as bv

rng = np.random.default_rng(0)
x, y = rng.normal(5, 1, 40), rng.normal(size=40)
DRAWS = {"b": np.array([2.0, 3.0])}


def predict_mean(model, new):
    return model.predict(DRAWS, new, mean=True, rng=rng)["y"]


@bv.model
def linear_model(x, y, transform=np.asarray, shift=0):
    bv.observe("y", bv.Normal(bv.param("b", bv.Normal(0, 1)) * transform(x) + shift, 1), y)


def apply_standardised_quadratic(values, reference):
    z = (values - reference.mean()) / reference.std()
    return z + z**2


# Each takes the rows to transform, and the rows from which it computes its statistics.
RESTORABLE = {
    "identity": lambda values, reference: values,
    "mean": lambda values, reference: values - reference.mean(),
    "z_score": lambda values, reference: (values - np.mean(reference)) / np.std(reference),
    "maximum": lambda values, reference: values / max(reference),
    "range": lambda values, reference: (values - reference.min()) / np.ptp(reference),
    "first_value": lambda values, reference: values - reference[0],
    "last_value": lambda values, reference: values - reference[-1],
    "median": lambda values, reference: np.log(values / np.median(reference)),
    "length": lambda values, reference: values / len(reference),
    "sum": lambda values, reference: values / np.sum(reference),
}
NONLINEAR = {
    "median_split": lambda values, reference: 1.0 * (values > np.median(reference)),
    "quantile_bins": lambda values, reference: np.digitize(values, np.quantile(reference, [0.3, 0.6])),
    "knot": lambda values, reference: np.maximum(values - np.quantile(reference, 0.5), 0),
    "rank": lambda values, reference: (values[:, None] > reference).sum(axis=1),
    "period": lambda values, reference: np.sin(6 * values / reference.max()),
    "winsorised": lambda values, reference: np.minimum(values, np.quantile(reference, 0.9)),
    "quadratic": apply_standardised_quadratic,
}
TRANSFORMS = RESTORABLE | NONLINEAR
CONTAINERS = {"dict": dict, "pandas": pd.DataFrame, "polars": pl.DataFrame}


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    names=st.lists(st.sampled_from(list(TRANSFORMS)), min_size=1, max_size=3),
    container=st.sampled_from(list(CONTAINERS)),
    new_count=st.sampled_from([1, 2, 5, 24, 30]),
    new_range=st.sampled_from([(3, 4), (1, 9), (9, 20)]),
    seed=st.integers(0, 1000),
)
def test_generated_functions_use_the_fitted_statistics_or_are_refused(
    names, container, new_count, new_range, seed
):
    generator = np.random.default_rng(seed)

    def simulate_columns(count, low, high):
        columns = {f"x{index}": generator.uniform(low, high, count) for index in range(len(names))}
        return columns | {"g": np.resize(generator.permutation(["p", "q", "r"]), count), "y": np.zeros(count)}

    @bv.model
    def generated(data):
        labels, codes = np.unique(np.asarray(data["g"]), return_inverse=True)
        mean = bv.param("a", bv.Normal(0, 1), dims={"g": labels.astype(str)})[codes]
        slopes = bv.param("b", bv.Normal(0, 1), shape=len(names))
        for index, name in enumerate(names):
            column = np.asarray(data[f"x{index}"])
            mean = mean + slopes[index] * TRANSFORMS[name](column, column)
        bv.observe("y", bv.Normal(mean, 1), data["y"])

    fitted, new = simulate_columns(24, 2, 8), simulate_columns(new_count, *new_range)
    model = generated(CONTAINERS[container](fitted))
    draws = {"a": generator.normal(size=(3, 3)), "b": generator.normal(size=(3, len(names)))}
    design = [TRANSFORMS[name](new[f"x{index}"], fitted[f"x{index}"]) for index, name in enumerate(names)]
    reference = draws["a"][:, np.searchsorted(["p", "q", "r"], new["g"])] + draws["b"] @ design
    for rows in (slice(None), slice(-1, None)):
        table = CONTAINERS[container]({name: column[rows] for name, column in new.items()})
        try:
            actual = model.predict(draws, {"data": table}, mean=True, rng=generator)["y"]
        except bv.DataError as error:
            assert NONLINEAR.keys() & set(names) and "other rows of `data`" in str(error)
        else:
            np.testing.assert_allclose(actual, reference[:, rows], rtol=1e-7, atol=1e-8)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    terms=st.lists(
        st.sampled_from(
            [
                *(
                    "scale(x)",
                    "center(z):f",
                    "poly(x, 3)",
                    "bs(z, df=5)",
                    "ns(x, df=3)",
                    "f",
                    "scale(log(z))",
                ),
                *("(1 | g)", "(0 + scale(z) | g:f)", "I(scale(x)^2)", "offset(center(z))", "poly(z, 2):f"),
            ]
        ),
        min_size=1,
        max_size=4,
        unique=True,
    ),
    seed=st.integers(0, 1000),
)
@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_generated_regressions_predict_a_row_alone_as_among_others(terms, seed):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.uniform(1, 5, (42, 3)), columns=["x", "z", "y"])
    table = table.assign(f=np.resize(["u", "v"], 42), g=np.resize(["p", "q", "r"], 42))
    model = bv.regression(f"y ~ {' + '.join(terms)}", table[:36])
    draws = {
        name: generator.uniform(0.5, 1, (2, *parameter.shape)) for name, parameter in model.parameters.items()
    }
    new = table[36:].assign(x=table.x[36:] + 2)
    together = model.predict(draws, pd.concat([new, table[:36]]), mean=True, rng=generator)["y"]
    alone = [model.predict(draws, new[row : row + 1], mean=True, rng=generator)["y"] for row in range(6)]
    fitted = model.predict(draws, None, mean=True, rng=generator)["y"]
    np.testing.assert_allclose(together, np.hstack([*alone, fitted]), atol=1e-9)


@pytest.mark.parametrize("new", [x[:2] + 0.01, x + 1, np.linspace(3, 9, 100), np.array([20.0, 30.0])])
@pytest.mark.parametrize(
    "transform",
    [
        stats.rankdata,
        lambda x: np.unique(x, return_inverse=True)[1],
        lambda x: x + np.arange(len(x)),
        np.sort,
    ],
)
def test_ranks_and_positions_are_refused(transform, new):
    model = linear_model(x, y, transform)
    with pytest.raises(bv.DataError, match="other rows of `x`.*outside the model function"):
        predict_mean(model, {"x": new})
    np.testing.assert_allclose(predict_mean(model, {"x": x}), np.outer(DRAWS["b"], transform(x)))


def test_powers_of_a_standardised_column_and_symbolic_means_use_the_fitted_statistics():
    @bv.model
    def quadratic(x, weeks, y):
        b, z = bv.param("b", bv.Normal(0, 1)), stats.zscore(x)
        bv.observe("y", bv.Normal(b * z + b * z**2 * weeks - np.mean(b * x), 1), y)

    model = quadratic(x, np.ones(40), y)
    for new in ({"x": np.array([9.0]), "weeks": [1]}, {"x": x + 1}):
        reference = np.outer(DRAWS["b"], apply_standardised_quadratic(new["x"], x) - x.mean())
        np.testing.assert_allclose(predict_mean(model, new), reference)


@pytest.mark.parametrize(
    "encode",
    [
        lambda b, g: b[pd.factorize(g, sort=False)[0]],
        lambda b, g: b[g.astype("category").cat.codes.to_numpy()],
        lambda b, g: pd.get_dummies(g).to_numpy(float) @ b,
    ],
)
@pytest.mark.parametrize("dtype", [str, "category"])
def test_labels_keep_their_fitted_codes_and_unseen_labels_are_refused(encode, dtype):
    @bv.model
    def groups(g, y):
        bv.observe("y", bv.Normal(encode(bv.param("b", bv.Normal(0, 1), shape=3), g), 1), y)

    def predict_labels(labels):
        draws, new = {"b": np.array([[10.0, 20, 30]])}, pd.DataFrame({"g": labels}, dtype=dtype)
        return groups(pd.Series(list("bcd") * 4, dtype=dtype), y[:12]).predict(
            draws, new, mean=True, rng=rng
        )["y"]

    np.testing.assert_array_equal(predict_labels(["d", "c"]), [[30, 20]])
    for labels in (["a", "b", "c"], ["e"]):
        with pytest.raises(bv.DataError, match="`g`"):
            predict_labels(labels)


def test_a_latent_vector_is_reused_only_for_the_fitted_units():
    @bv.model
    def latent(x, y, kind):
        z = bv.param("z", bv.Normal(x if kind == "prior" else 0, 1), shape=len(x) if kind == "sized" else 40)
        kernel = np.exp(-np.abs(x[:, None] - x)) if kind == "process" else np.eye(len(x))
        bv.observe("y", bv.Normal(x + np.linalg.cholesky(kernel) @ z, 1), y)

    def predict_kind(kind, new):
        return latent(x, y, kind).predict({"z": y[None]}, new, mean=True, rng=rng)["y"]

    np.testing.assert_allclose(predict_kind("units", {"x": 2 * x}), [2 * x + y])
    for kind, message in {"sized": "shape of `z`", "process": "other rows", "prior": "prior of `z`"}.items():
        with pytest.raises(bv.DataError, match=message):
            predict_kind(kind, {"x": 2 * x})
    with pytest.raises(bv.DataError, match="fitted units"):
        predict_kind("units", pd.DataFrame({"x": 2 * x}))


def test_new_data_that_would_be_ignored_or_paired_with_fitted_rows_is_refused():
    @bv.model
    def captured(z, y, use_z, prior_sd=1):
        bv.observe("y", bv.Normal(bv.param("b", bv.Normal(0, prior_sd)) * x + (z if use_z else 0), 1), y)

    for count in (1, 40):
        with pytest.raises(bv.DataError, match="would be ignored"):
            predict_mean(captured(x, y, False), {"z": np.ones(count)})
        with pytest.raises(bv.DataError, match="outer variable"):
            predict_mean(captured(x, y, True), {"z": np.ones(count)})
    with pytest.raises(bv.DataError, match="changes the prior of `b`"):
        predict_mean(captured(x, y, True), {"prior_sd": 2})
    with pytest.raises(bv.DataError, match="leaves y, shift as fitted"):
        predict_mean(linear_model(x, y, shift=x), pd.DataFrame({"x": x + 1}))


def test_changes_in_place_do_not_alter_the_fitted_arguments():
    def centre_in_place(values):
        values -= values.mean()
        return values

    fitted, new = x.copy(), np.array([7.0, 9.0])
    model = linear_model(fitted, y, centre_in_place)
    fitted[:] = 0
    np.testing.assert_allclose(predict_mean(model, {"x": new}), np.outer(DRAWS["b"], [7, 9] - x.mean()))
    np.testing.assert_array_equal(new, [7, 9])

    outer = {"factor": 1}
    model = linear_model(x, y, lambda values: outer["factor"] * values)
    outer["factor"] = 2
    with pytest.raises(bv.DataError, match="no longer gives the fitted model"):
        predict_mean(model, {"x": new})


def test_row_counts_masks_loops_and_data_dependent_priors_are_predicted():
    @bv.model
    def counted(count, x, y):
        b = bv.param("b", bv.Normal(0, y.std() + 1))
        bv.observe("y", bv.Normal((np.zeros(count) + b * x)[x > 0], 1), y[x > 0])

    @bv.model
    def looped(x, y):
        b = bv.param("b", bv.Normal(0, 1))
        for index, value in enumerate(x):
            bv.observe(f"y{index}", bv.Normal(b * value, 1), y[index])

    new = {"x": [1.0, -1.0, 4.0], "y": np.zeros(3)}
    np.testing.assert_allclose(predict_mean(counted(40, x - 5, y), new | {"count": 3}), [[2, 8], [3, 12]])
    np.testing.assert_allclose(looped(x, y).predict(DRAWS, new, mean=True, rng=rng)["y2"], [8, 12])


@pytest.mark.parametrize("trend", [lambda t: t - t[0], lambda t: np.arange(len(t)), lambda t: t / t.max()])
def test_a_series_with_a_trend_is_continued_but_not_restarted(trend):
    @bv.model
    def trending(t, y):
        b = bv.param("b", bv.Normal(0, 1))
        bv.observe("y", bv.Normal(b * y[:-1] + b * trend(t), 1), y[1:])

    t, series = np.arange(1.0, 40), y
    model, step = trending(t[:29], series[:30]), np.diff(trend(t[:29]))[0]
    reference = np.outer(DRAWS["b"], series[:-1] + trend(t[:29])[0] + step * np.arange(39))
    np.testing.assert_allclose(predict_mean(model, {"t": t, "y": series}), reference)
    with pytest.raises(bv.DataError, match="pass the fitted rows followed by the new rows"):
        predict_mean(model, {"t": t[29:], "y": series[29:]})


def test_one_column_is_replaced_beside_fitted_rows_groups_and_lags():
    @bv.model
    def panel(x, g, u, y):
        b = bv.param("b", bv.Normal(0, 1))
        bv.observe("y", bv.Normal(b * (x + u[g] + y[:-1]), 1), y[1:])

    g, u, series = np.arange(40) % 4, np.arange(4.0), np.r_[0, y]
    for new in ({"x": x + 1}, {"u": 2 * u}, {"x": x + 1, "u": 2 * u}):
        reference = np.outer(DRAWS["b"], new.get("x", x) + new.get("u", u)[g] + series[:-1])
        np.testing.assert_allclose(predict_mean(panel(x, g, u, series), new), reference)
    table = pd.DataFrame({"x": x + 1, "shift": x})
    np.testing.assert_allclose(
        predict_mean(linear_model(x, y, shift=x), table), np.outer(DRAWS["b"], x + 1) + x
    )


def test_a_new_series_with_a_padded_lag_is_refused_only_if_its_labels_get_other_codes():
    @bv.model
    def seasonal(season, y):
        b = bv.param("b", bv.Normal(0, 1))
        bv.observe("y", bv.Normal(b * np.r_[0, y[:-1]] + b * pd.factorize(season)[0], 1), y)

    model, new = seasonal(np.array(list("pqr") * 3), np.ones(9)), np.array([4.0, 5, 6])
    np.testing.assert_allclose(predict_mean(model, {"season": list("pqr"), "y": new})[0], [0, 10, 14])
    with pytest.raises(bv.DataError, match="other rows"):
        predict_mean(model, {"season": list("qpr"), "y": new})


def test_a_scan_restarts_from_the_first_new_value():
    @bv.model
    def smoothing(y):
        b = bv.param("b", bv.Normal(0, 1))
        bv.observe("y", bv.Normal(bv.scan(lambda level, value: ((level + value) / b, level), y[0], y), 1), y)

    np.testing.assert_allclose(predict_mean(smoothing(y), {"y": [3.0, 5, 0]}), [[3, 3, 4], [3, 2, 7 / 3]])


@pytest.mark.parametrize("length", [0, 1, 7, 40, 90])
@pytest.mark.parametrize("transform", [np.log, np.cumsum])
def test_rows_that_depend_only_on_earlier_ones_are_predicted(transform, length):
    new = np.linspace(1, 2, length)
    np.testing.assert_allclose(
        predict_mean(linear_model(x, y, transform), {"x": new, "shift": 1}),
        np.outer(DRAWS["b"], transform(new)) + 1,
    )


def test_a_series_with_lags_is_predicted():
    @bv.model
    def lagged(y):
        bv.observe("y", bv.Normal(bv.param("b", bv.Normal(0, 1)) * (y[:-2] + y[1:-1]), 1), y[2:])

    for new in (x, x[:3]):
        np.testing.assert_allclose(predict_mean(lagged(y), {"y": new})[0], 2 * (new[:-2] + new[1:-1]))


def test_axes_along_which_the_distribution_is_repeated_keep_their_length():
    wide = np.zeros((40, 3))
    assert predict_mean(linear_model(x[:, None], wide), {"x": x[:5, None]}).shape == (2, 5, 3)
    assert predict_mean(linear_model(x[:3], wide), {"x": x[3:6]}).shape == (2, 40, 3)
    assert predict_mean(linear_model(x[:3], wide), {"y": wide[:7]}).shape == (2, 7, 3)
    assert predict_mean(linear_model(x, y), {"x": [1.0], "y": None}).shape == (2, 1)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_a_table_replaces_the_table_of_a_model(table):
    @bv.model
    def from_table(data, centre):
        column = data["x"] - data["x"].mean() if centre else data["x"]
        bv.observe("y", bv.Normal(bv.param("b", bv.Normal(0, 1)) * column, 1), data["y"])

    old, new = table({"x": x, "y": y}), table({"x": [1.0, 4.0], "y": [0.0, 0.0]})
    np.testing.assert_allclose(predict_mean(from_table(old, False), new), [[2, 8], [3, 12]])
    np.testing.assert_allclose(predict_mean(from_table(old, True), new), np.outer([2, 3], [1, 4] - x.mean()))


def test_a_column_replaces_an_argument_beside_the_table_only_if_it_did_so_in_the_fit():
    @bv.model
    def mixed(data, z, y, shift):
        bv.observe("y", bv.Normal(bv.param("b", bv.Normal(0, 1)) * data["x"].to_numpy() + z + shift, 1), y)

    old, new = pd.DataFrame({"x": x, "z": x}), pd.DataFrame({"x": [1.0], "z": 10.0, "y": 0.0, "shift": 5.0})
    np.testing.assert_allclose(predict_mean(mixed(old, x, y, 0), new), [[12], [13]])
    with pytest.raises(bv.DataError, match="leaves z as fitted"):
        predict_mean(mixed(old, np.log(x), y, 0), new)


def test_statistics_stay_fitted_across_containers_and_for_default_arguments():
    fitted, new = {"x": x}, {"x": np.array([1.0, 4.0])}

    @bv.model
    def centred(data=fitted):
        bv.observe("y", bv.Normal(bv.param("b", bv.Normal(0, 1)) * (data["x"] - data["x"].mean()), 1), y)

    for model in (centred(), centred(fitted), centred(pd.DataFrame(fitted))):
        for data in (new, pd.DataFrame(new)):
            np.testing.assert_allclose(
                predict_mean(model, {"data": data}), np.outer([2, 3], new["x"] - x.mean())
            )
    with pytest.raises(bv.DataError, match="same structure"):
        predict_mean(centred(), {"data": new["x"]})


def run_loop(b, inputs, storage):
    """Return the states of `state = b / 4 * state + input`, collected in a list or assigned into an array."""
    states, state = [0.0] * len(inputs) if storage == "list" else np.zeros(len(inputs)), 0.0
    for index, value in enumerate(inputs):
        states[index] = state = b / 4 * state + value
    return np.stack(states) if storage == "list" else states


LOOP_INPUTS = {
    "none": lambda b, t, x: [b * value for value in x],
    "indexed vector": lambda b, t, x: b * x,
    "elapsed time": lambda b, t, x: [b * x[row] + b * (t[row] - t[0]) for row in range(len(x))],
    "row number": lambda b, t, x: [b * value + b * row for row, value in enumerate(x)],
    "vector trend": lambda b, t, x: b * x + b * (t - t[0]),
    "symbolic origin": lambda b, t, x: [b * x[row] + b * t[row] - b * t[0] for row in range(len(x))],
    "season": lambda b, t, x: [b * value + b * (row % 7) for row, value in enumerate(x)],
}


@pytest.mark.parametrize("new_count", [1, 6])
@pytest.mark.parametrize("storage", ["list", "array"])
@pytest.mark.parametrize("name", LOOP_INPUTS)
def test_a_recurrence_in_a_loop_restarts_only_if_it_has_no_trend(name, storage, new_count):
    def compute_mean(b, t, x):
        return run_loop(b, LOOP_INPUTS[name](b, t, x), storage)

    @bv.model
    def recurrence(t, x):
        bv.observe("y", bv.Normal(compute_mean(bv.param("b", bv.Normal(0, 1)), t, x), 1), np.zeros(len(x)))

    t, values = np.arange(2000.0, 2010 + new_count), x[: 10 + new_count]
    model, new = recurrence(t[:10], values[:10]), {"t": t[10:], "x": values[10:]}
    np.testing.assert_allclose(predict_mean(model, {"t": t, "x": values})[0], compute_mean(2, t, values))
    if name in ("none", "indexed vector"):
        np.testing.assert_allclose(predict_mean(model, new)[0], compute_mean(2, **new))
    else:
        with pytest.raises(bv.DataError, match="pass the fitted rows followed by the new rows"):
            predict_mean(model, new)


def standardise(table, fitted, name):
    return (table[name] - fitted[name].mean()) / fitted[name].std()


def get_group_means(table, fitted):
    return table["g"].map(fitted.groupby("g")["u"].mean())


MERGED_STATISTICS = {
    "sum of z-scores": lambda table, fitted: (
        standardise(table, fitted, "u") + standardise(table, fitted, "v")
    ),
    "group-mean centring": lambda table, fitted: table["u"] - get_group_means(table, fitted),
    "group mean": get_group_means,
    "both": lambda table, fitted: (
        table["u"] - get_group_means(table, fitted) + standardise(table, fitted, "v")
    ),
}


@bv.model
def composite(table, transform):
    bv.observe("y", bv.Normal(bv.param("b", bv.Normal(0, 1)) * transform(table, table), 1), table["y"])


@pytest.mark.parametrize("labels", [list("pqrstuvw"), range(8)])
@pytest.mark.parametrize("name", MERGED_STATISTICS)
def test_statistics_merged_into_one_column_keep_their_fitted_values(name, labels):
    transform = MERGED_STATISTICS[name]
    fitted = pd.DataFrame({"u": x, "v": np.exp(y), "g": np.resize(list(labels), 40), "y": y})
    new = pd.DataFrame(
        {"u": [9.0, 1, 4], "v": [0.0, 7, 2], "g": fitted["g"][[2, 2, 5]].to_numpy(), "y": np.nan}
    )
    for table in (new, new[:1]):
        actual = predict_mean(composite(fitted, transform), table)
        np.testing.assert_allclose(actual, np.outer(DRAWS["b"], transform(table, fitted)))


def test_a_merged_column_that_is_linear_only_in_the_fitted_rows_is_refused():
    def transform(table, fitted):
        return standardise(table, fitted, "u") + standardise(table, fitted, "v") ** 2

    fitted = pd.DataFrame({"u": x, "v": np.resize([0.0, 1, 1], 40), "y": y})
    with pytest.raises(bv.DataError, match="other rows"):
        predict_mean(composite(fitted, transform), pd.DataFrame({"u": [5.0], "v": 3.0, "y": 0.0}))


@pytest.mark.parametrize("weight", [0, 1])
def test_a_column_that_was_constant_in_the_fitted_rows_is_not_ignored(weight):
    def transform(table, fitted):
        return weight * standardise(table, fitted, "u") + table["v"] - fitted["v"].mean()

    fitted = pd.DataFrame({"u": x, "v": 1.0, "y": y})
    with pytest.raises(bv.DataError, match="other rows"):
        predict_mean(composite(fitted, transform), pd.DataFrame({"u": [5.0, 6], "v": [3.0, 4], "y": 0.0}))


@bv.model
def table_model(table, get_offset=lambda table: 0):
    predictor, response = np.asarray(table["x"]), np.asarray(table["y"])
    slope = bv.param("b", bv.Normal(0, response.std()))
    bv.observe(
        "y", bv.Normal(slope * (predictor - predictor.mean()) + np.asarray(get_offset(table)), 1), response
    )


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize("row_count", [1, 3, len(x)])
def test_a_new_table_may_omit_the_response_and_unused_columns(container, row_count):
    model, new = table_model(container({"y": y, "unused": -x, "x": x})), np.arange(row_count) + 1.0
    for new_data in (container({"x": new}), {"table": container({"x": new})}, {"x": new}):
        np.testing.assert_allclose(predict_mean(model, new_data), np.outer(DRAWS["b"], new - x.mean()))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize(
    ("name", "get_offset"),
    [
        ("z", lambda table: table["z"]),
        ("z", lambda table: np.asarray(table["z"]) == 7),
        ("z", lambda table: np.asarray(table["z"]) > 100),
        ("constant", lambda table: table["constant"]),
        ("y", lambda table: np.r_[0, np.asarray(table["y"])[:-1]]),
    ],
    ids=["linear", "one level", "threshold outside the fitted range", "constant", "lagged response"],
)
def test_a_missing_predictor_column_is_named(container, name, get_offset):
    table = container({"x": x, "y": y, "z": np.arange(len(x)), "constant": np.ones(len(x))})
    with pytest.raises(bv.DataError, match=f"lacks the column.*`{name}` of `table`"):
        predict_mean(table_model(table, get_offset), container({"x": np.array([3.0])}))


def test_the_error_for_sorted_rows_names_sorting():
    with pytest.raises(bv.DataError, match="sorting.*outside the model function"):
        predict_mean(linear_model(x, y, np.sort), {"x": np.array([6.0, 4.0])})
