"""The arguments of means, contrasts and predictions, and their invariances."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy.special import expit
from synthetic_fits import assert_draws_equal, create_fit, get_draws

import bayesvet as bv
from bayesvet.effects import averaging
from bayesvet.effects.defaults import estimate_default_effects

STATISTICS = ["mean", "median", "sd", "lower", "upper", "p_positive", "ess_bulk", "rhat"]


@pytest.fixture(scope="module")
def fit(table):
    return create_fit(bv.regression("binary ~ arm * x + flag + (1 | g)", table, "bernoulli"))


def predict_probabilities(fit, table, **changes):
    return fit.predict(table.assign(**changes), mean=True)["binary"].reshape(-1, len(table))


def test_table_has_identifiers_then_statistics(fit, table):
    result = bv.estimate_contrasts(fit, "arm", by="flag", grid={"x": [0, 9]}, level=0.8)
    assert list(result.table) == ["contrast", "x", "flag", *STATISTICS]
    rows = [(arm, x, flag) for arm in "bc" for x in (0, 9) for flag in (False, True)]
    assert result.identifiers.to_numpy().tolist() == [[f"{arm} - a", x, flag] for arm, x, flag in rows]
    expected = np.transpose(
        [
            (
                predict_probabilities(fit, table, arm=arm, x=x)
                - predict_probabilities(fit, table, arm="a", x=x)
            )[:, table.flag == flag].mean(axis=1)
            for arm, x, flag in rows
        ]
    )
    assert_draws_equal(result, expected)
    np.testing.assert_allclose(result.table[["lower", "upper"]].T, np.quantile(expected, [0.1, 0.9], axis=0))
    np.testing.assert_allclose(result.table["p_positive"], (expected > 0).mean(axis=0))
    for phrase in (
        "60 fitted rows",
        "equal weights",
        "response scale",
        "`g` are the fitted",
        "`x` at 9 is outside",
    ):
        assert phrase in " ".join(repr(result).split())


def test_kinds_and_pairs(fit, table):
    a, b, c = (predict_probabilities(fit, table, arm=arm).mean(axis=1) for arm in "abc")
    ratios = bv.estimate_contrasts(fit, "arm", kind="ratio", pairs="all")
    assert list(ratios.table["contrast"]) == ["b / a", "c / a", "c / b"]
    assert_draws_equal(ratios, np.transpose([b / a, c / a, c / b]))
    assert_draws_equal(bv.estimate_contrasts(fit, "arm", pairs="sequential"), np.transpose([b - a, c - b]))
    odds_ratio = bv.estimate_contrasts(fit, "arm", kind="odds_ratio", grid={"arm": ["c", "b"]})
    assert_draws_equal(odds_ratio, b / (1 - b) * (1 - c) / c)


def test_numbers_booleans_and_references(table):
    data = table.assign(dose=np.where(table.binary, 10, 40))
    fit = create_fit(bv.regression('real ~ dose + flag + x + C(arm, reference="b") + C(count)', data))
    expected = {"dose": ("40 - 10", 30), "flag": ("1 - 0", 1), "x": ("+1", 1)}
    for name, (label, change) in expected.items():
        result = bv.estimate_contrasts(fit, name)
        assert list(result.table["contrast"]) == [label]
        assert_draws_equal(result, change * get_draws(fit, name))
    assert_draws_equal(bv.estimate_contrasts(fit, "dose", step=-2), -2 * get_draws(fit, "dose"))
    assert list(bv.estimate_contrasts(fit, "arm").table["contrast"]) == ["a - b", "c - b"]
    assert list(bv.estimate_contrasts(fit, "count").table["contrast"]) == ["1 - 0", "2 - 0", "3 - 0"]


def test_post_stratification_needs_only_the_columns_that_matter(fit):
    cells = pd.DataFrame({"x": [0.0, 1, 2], "flag": False, "size": [1, 3, 5], "region": ["n", "n", "s"]})
    result = bv.estimate_means(fit, data=cells, grid={"arm": "a"}, weights="size", by="region", groups="zero")
    p = expit(get_draws(fit, "Intercept") + get_draws(fit, "x") * cells.x.to_numpy())
    assert_draws_equal(result, p @ [[0.25, 0], [0.75, 0], [0, 1]])
    assert "3 rows of `data`, with the weights `size`" in result.description


def test_columns_of_the_source_table_serve_as_subgroups_and_weights(fit, table):
    expected = bv.estimate_means(fit, data=table, by="h", weights=table.z).draws
    assert_draws_equal(bv.estimate_means(fit, by="h", weights="z"), expected)


def test_binomial_rows_count_as_their_trials(table):
    expanded = table.loc[table.index.repeat(table.n)]
    fit = create_fit(bv.regression("count | trials(n) ~ x", table, "binomial"))
    single = bv.Fit(fit.draws, model=bv.regression("binary ~ x", expanded, "bernoulli"))
    assert_draws_equal(bv.estimate_contrasts(fit, "x"), bv.estimate_contrasts(single, "x").draws)
    assert bv.estimate_means(fit, data={"x": [0.0]}).draws.max() < 1


def test_exposure_is_set_but_not_contrasted(table):
    fit = create_fit(bv.regression("count ~ x + offset(log(z))", table, "poisson"))
    assert_draws_equal(bv.estimate_means(fit, grid={"z": 1, "x": 0}), np.exp(get_draws(fit, "Intercept")))
    assert list(estimate_default_effects(fit).table["variable"]) == ["x"]
    with pytest.raises(bv.OptionError, match="An exposure"):
        bv.estimate_contrasts(fit, "z")


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3), min_size=60, max_size=60).filter(any), st.permutations(range(60)))
def test_weights_equal_repeated_rows_in_any_order(fit, table, weights, order):
    rows = table.iloc[np.repeat(order, np.array(weights)[order])]
    expected = bv.estimate_contrasts(fit, "x", data=rows, by="arm")
    assert_draws_equal(bv.estimate_contrasts(fit, "x", weights=weights, by="arm"), expected.draws)


def test_frequency_weights_are_the_default(fit, table):
    weighted = bv.Fit(fit.draws, model=fit.model.with_weights({"binary": table.n}))
    result = bv.estimate_means(weighted)
    assert_draws_equal(result, bv.estimate_means(fit, weights=table.n).draws)
    assert "frequency weights" in result.description


@settings(max_examples=8)
@given(
    st.sampled_from(["fitted", "marginal", "zero", "new"]),
    st.sampled_from(["response", "link"]),
    st.sampled_from([None, "g", "x"]),
    st.integers(17, 200),
)
def test_blocks_do_not_change_the_result(fit, groups, scale, by, length):
    options = {"groups": groups, "scale": scale, "by": by}
    expected = bv.estimate_means(fit, grid={"arm": ["a", "c"]}, **options).draws
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(averaging.StackedTable, "_choose_block_length", lambda *_: length)
        actual = bv.estimate_contrasts(fit, "arm", grid={"arm": ["a", "c"]}, **options)
    assert_draws_equal(actual, np.diff(expected.reshape(24, 2, -1), axis=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variable": "age"}, "'age'.*'arm', 'x' and 'flag'"),
        ({"by": "age"}, "'age'.*'arm'"),
        ({"by": 3}, "`by` is 3"),
        ({"grid": {"x": "mean"}}, "needs numbers.*with a mean of"),
        ({"grid": pd.DataFrame({"x": [1]})}, "pass it as data="),
        ({"grid": {"age": [1]}}, "'age'.*'arm'"),
        ({"grid": {"g": ["k"]}}, "level 'k'.*'p', 'q'"),
        ({"grid": {"x": []}}, "a list of values"),
        ({"grid": {"x": [np.nan]}}, "a list of values"),
        ({"grid": {"arm": "a"}}, "needs two"),
        ({"grid": {"x": range(3000), "flag": range(3000)}}, "the limit is"),
        ({"weights": [1, 2]}, "each of the 60 rows"),
        ({"weights": -np.ones(60)}, "-1 at position 0"),
        ({"weights": np.zeros(60)}, "0 in every row"),
        ({"data": {"x": [1.0], "g": ["p"]}}, "no column 'flag'"),
        ({"data": {"x": [1.0], "flag": [True]}}, "no column 'g'.*groups=\"marginal\""),
        ({"groups": "all"}, "'marginal'"),
        ({"scale": None}, "'link'"),
        ({"scale": "median"}, "symmetric"),
        ({"parameter": "sigma"}, "'mu'"),
        ({"kind": "lift"}, "'odds_ratio'"),
        ({"kind": "odds_ratio", "scale": "link"}, "needs probabilities"),
        ({"pairs": "some"}, "'all'"),
        ({"step": 2}, "categorical"),
        ({"variable": "x", "step": 0}, "other than 0"),
        ({"level": 95}, "between 0 and 1"),
    ],
)
def test_invalid_arguments(fit, options, message):
    with pytest.raises(bv.BayesvetError, match=message):
        bv.estimate_contrasts(fit, **{"variable": "arm"} | options)


def test_loaded_fit_gives_the_same_effects(table, tmp_path):
    fit = bv.fit(bv.regression("log(positive) ~ arm + (1 | g)", table), seed=1)
    fit.save(tmp_path / "fit.nc")
    expected, actual = (
        bv.estimate_contrasts(x, "arm", groups="new") for x in (fit, bv.load(tmp_path / "fit.nc"))
    )
    assert_draws_equal(actual, expected.draws)
    with pytest.raises(bv.ModelError, match="needs the model"):
        bv.estimate_means(bv.Fit(fit.draws))


def test_model_function(table):
    @bv.model
    def logistic(x, group, y, dose=1.0):
        slope, effects = bv.param("slope", bv.Normal(0, 1)), bv.param("effects", bv.Normal(0, 1), shape=5)
        bv.observe("y", bv.Bernoulli(logit=effects[group] + dose * slope * (x - x.mean())), y)

    x, group = table.x.to_numpy(), table.g.factorize()[0]
    fit = create_fit(logistic(x, group, table.binary.to_numpy(), 1.0))
    slope, effects = get_draws(fit, "slope"), get_draws(fit, "effects")

    def compute_mean(x_value=x, dose=1.0):
        return expit(effects[:, group] + dose * slope * (x_value - x.mean()))

    assert_draws_equal(bv.estimate_means(fit, grid={"x": 2}), compute_mean(2).mean(axis=1))
    assert_draws_equal(bv.estimate_means(fit, grid={"dose": 2.5}), compute_mean(dose=2.5).mean(axis=1))
    assert_draws_equal(bv.estimate_contrasts(fit, "x"), (compute_mean(x + 1) - compute_mean()).mean(axis=1))
    assert_draws_equal(
        bv.estimate_slopes(fit, "x"), (slope * compute_mean() * (1 - compute_mean())).mean(axis=1)
    )
    assert_draws_equal(
        bv.estimate_means(fit, grid={"group": range(5), "x": x.mean()}, parameter="logit"), effects
    )
    with pytest.raises(bv.OptionError, match="need a formula"):
        bv.estimate_means(fit, groups="marginal")


def test_model_function_of_a_table(table):
    @bv.model
    def counts(rows):
        b = bv.param("b", bv.Normal(0, 1), shape=2)
        log_mean = b[0] * np.log(rows["z"].to_numpy()) + b[1] * (rows["arm"] == "a").to_numpy()
        bv.observe("count", bv.Poisson(log_mean=log_mean), rows["count"].to_numpy())

    fit = create_fit(counts(table))
    power, log_ratio = get_draws(fit, "b").T
    assert_draws_equal(
        bv.estimate_contrasts(fit, "arm", kind="ratio", grid={"arm": ["b", "a"]}), np.exp(log_ratio)
    )
    assert_draws_equal(
        bv.estimate_slopes(fit, "z", data={"z": [0.01], "arm": ["b"]}), power * 0.01 ** (power - 1)
    )
    with pytest.raises(bv.FormulaError, match="no column 'z'"):
        bv.estimate_slopes(fit, "z", data={"arm": ["b"]})


def test_default_effects_equal_separate_contrasts(fit, table):
    result = estimate_default_effects(fit)
    assert list(result.table["variable"]) == ["arm", "arm", "x", "flag"]
    separate = [bv.estimate_contrasts(fit, name).draws for name in ("arm", "x", "flag")]
    assert_draws_equal(result, np.concatenate(separate, axis=2))
    assert_draws_equal(estimate_default_effects(fit, draws_per_chain=2), result.draws[:, [0, -1]])
    assert estimate_default_effects(create_fit(bv.regression("real ~ (1 | g)", table))).table.empty
    robust = estimate_default_effects(
        create_fit(bv.regression("log(positive) ~ fraction", table, "student_t"))
    )
    assert (robust.question.scale, list(robust.table["contrast"])) == ("median", ["+0.1"])


def test_prediction_options(fit, table):
    rows = table[["arm", "x", "flag"]]
    for groups in ("zero", "marginal", "new"):
        predicted = fit.predict(rows, mean=True, groups=groups)["binary"]
        assert_draws_equal(bv.estimate_means(fit, groups=groups), predicted.mean(axis=2))
    np.testing.assert_allclose(expit(fit.predict(scale="link")["binary"]), fit.predict(mean=True)["binary"])

    ordinal = create_fit(bv.regression("rating ~ x + (1 | g)", table, "ordinal"))
    probabilities = ordinal.predict(mean=True, scale="response")["rating"]
    np.testing.assert_allclose(probabilities @ [0, 1, 2], ordinal.predict(mean=True)["rating"])
    expected = ordinal.predict(mean=True, scale="response", groups="zero")["rating"] @ [0, 1, 2]
    np.testing.assert_allclose(ordinal.predict(mean=True, groups="zero")["rating"], expected)


def test_simulated_outcomes_follow_the_groups_and_the_scale(table):
    values = {"Intercept": 1, "sigma": 0.3, "sd(Intercept|g)": 0.4}
    fit = create_fit(bv.regression("log(positive) ~ (1 | g)", table), shape=(2, 200), values=values)
    for groups, within, between in (("zero", 0.3, 0), ("marginal", 0.5, 0), ("new", 0.3, 0.4)):
        outcomes = fit.predict(groups=groups, seed=1)["log(positive)"]
        assert outcomes.std(axis=2, ddof=1).mean() == pytest.approx(within, rel=0.03)
        assert outcomes.mean(axis=2).std() == pytest.approx(np.hypot(between, within / 60**0.5), rel=0.15)
        original = fit.predict(groups=groups, scale="response", seed=1)["log(positive)"]
        np.testing.assert_allclose(original, np.exp(outcomes))
    np.testing.assert_allclose(fit.predict(parameter="sigma")["sigma"], 0.3)


def test_memory_does_not_grow_with_draws_times_rows(fit):
    rng, count = np.random.default_rng(0), 200_000
    rows = pd.DataFrame({"x": rng.normal(size=count), "flag": True, "g": pd.Categorical(["p"] * count)})
    many = bv.Fit({name: np.repeat(x, 10, axis=1) for name, x in fit.draws.items()}, model=fit.model)
    tracemalloc.start()
    bv.estimate_contrasts(many, "arm", data=rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * count * 240 / 5


@pytest.mark.parametrize("kind", ["ratio", "odds_ratio"])
def test_p_positive_of_a_ratio_is_that_of_the_difference(fit, kind):
    expected = bv.estimate_contrasts(fit, "arm").table["p_positive"]
    result = bv.estimate_contrasts(fit, "arm", kind=kind)
    assert expected.min() < 1 and list(result.table["p_positive"]) == list(expected)
    assert "ratio above 1" in repr(result)


def test_by_may_repeat_a_grid_column_and_a_set_is_sorted(fit):
    expected = bv.estimate_means(fit, grid={"arm": ["a", "b", "c"]}).table
    assert bv.estimate_means(fit, grid={"arm": {"c", "a", "b"}}, by="arm").table.equals(expected)
    contrasts = bv.estimate_contrasts(fit, "arm", grid={"arm": ["a", "b"]}, by="arm")
    assert list(contrasts.table["arm"]) == ["a", "b", "c"]


def test_notes_name_unseen_groups_and_omitted_subgroups(fit, table):
    cells = table[:4].assign(g=["p", "k", "q", "m"], region=list("aabb"), size=[1, 1, 0, 0])
    notes = bv.estimate_means(fit, data=cells, weights="size", by="region").notes
    assert "omits 1 value of `region`" in notes[0] and notes[1].endswith("distribution: 'k'.")
    assert "not fitted" not in repr(bv.estimate_means(fit, data=table))


def test_by_takes_dates(fit, table):
    dated = table.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(table.flag * 1, unit="D"))
    assert_draws_equal(
        bv.estimate_means(fit, data=dated, by="day"), bv.estimate_means(fit, by="flag").draws.reshape(24, 2)
    )


def test_an_exposure_does_not_extrapolate(table):
    fit = create_fit(bv.regression("count ~ x + offset(log(z))", table, "poisson"))
    assert "extrapolates" not in repr(bv.estimate_means(fit, grid={"z": 1000}))


def test_a_parameter_needs_only_the_columns_of_its_formula(table):
    fit = create_fit(bv.regression("real ~ arm + (1 | g); sigma ~ x", table))
    expected = np.exp(get_draws(fit, "sigma_Intercept") + 2 * get_draws(fit, "sigma_x"))
    assert_draws_equal(bv.estimate_means(fit, data={"x": [2.0]}, parameter="sigma"), expected)
    np.testing.assert_allclose(fit.predict({"x": [2.0]}, parameter="sigma")["sigma"].reshape(-1, 1), expected)


def test_a_series_of_weights_is_aligned_by_its_index(table):
    incomplete = table.assign(x=table.x.mask(table.index == 7)).sample(frac=1, random_state=0)
    with pytest.warns(bv.BayesvetWarning, match="Dropped"):
        fit = create_fit(bv.regression("real ~ x", incomplete))
    expected = bv.estimate_means(fit, weights="z", by=pd.Index(["arm"])).draws.reshape(24, -1)
    assert_draws_equal(bv.estimate_means(fit, weights=table.z, by=np.array(["arm"])), expected)
