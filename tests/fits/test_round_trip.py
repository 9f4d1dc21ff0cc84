"""A save and load changes nothing, and the file holds nothing that the model does not use."""

import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from saved_fits import FORMULAS, TABLE, WEIGHTS

import bayesvet as bv
from bayesvet.fits.fit import Fit
from bayesvet.graph.node import as_node
from bayesvet.models.evaluation import evaluate_log_priors

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
CHANGES = ("weights", "mask", "priors", "values", "temper")


def simulate_fit(model, seed=0):
    """Return a fit of arbitrary parameter values in the support: a round trip needs no posterior."""
    rng, draws = np.random.default_rng(seed), {}
    for name, parameter in model.parameters.items():
        support = parameter.prior.support
        free_values = rng.normal(0, 0.1, (60, *support.get_free_shape(parameter.shape)))
        values = [support.constrain(as_node(free))[0].value for free in free_values]
        draws[name] = np.reshape(values, (2, 30, *parameter.shape))
    return Fit(model.split_named_elements(draws), model=model, dims=model.dims, coords=model.coords)


def apply_changes(model, changes):
    ((name, observed),), prior_name = model.observed.items(), next(iter(model.parameters))
    for change in changes:
        if change == "weights":
            model = model.with_weights({name: WEIGHTS})
        elif change == "mask":
            model = model.with_mask({name: np.arange(24) > 1})
        elif change == "priors":
            model = model.with_priors({prior_name: bv.StudentT(5, 0, 1 / 3)})
        elif change == "values":
            model = model.with_values({name: observed.value[::-1]})
        else:
            model = copy.replace(model, temper=0.7)
    return model


def assert_same_results(loaded, fit, new_data):
    np.testing.assert_equal(loaded.draws, fit.draws)
    np.testing.assert_equal(
        evaluate_log_priors(loaded.model, fit.parameter_draws),
        evaluate_log_priors(fit.model, fit.parameter_draws),
    )
    np.testing.assert_equal(loaded.predict(new_data, seed=1), fit.predict(new_data, seed=1))
    assert loaded.model.temper == fit.model.temper
    for name, observed in fit.model.observed.items():
        np.testing.assert_array_equal(loaded.model.observed[name].powers, observed.powers)
    np.testing.assert_array_equal(*(bv.loo(result, repair=False).pointwise for result in (loaded, fit)))
    assert repr(loaded.model) == repr(fit.model)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(list(FORMULAS)), st.lists(st.sampled_from(CHANGES), unique=True), st.floats(0.3, 3))
def test_a_generated_regression_survives_a_round_trip(family, changes, prior_scale):
    fit = simulate_fit(
        apply_changes(bv.regression(FORMULAS[family], TABLE, family, prior_scale=prior_scale), changes)
    )
    loaded = bv.load(fit.to_datatree())
    assert_same_results(loaded, fit, TABLE[:3])
    np.testing.assert_array_equal(loaded.model.table, fit.model.table)
    assert list(map(repr, loaded.model.alternatives().values())) == list(
        map(repr, fit.model.alternatives().values())
    )


@bv.model
def grouped(x, y, group, family):
    slope, sd = bv.param("slope", bv.Normal(0, 1)), bv.param("sd", bv.HalfNormal(1))
    eta = slope * x + bv.param("effect", bv.Normal(0, sd), shape=4)[group]
    bv.observe("y", {"normal": bv.Normal(eta, 1), "poisson": bv.Poisson(log_mean=eta)}[family], y)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    st.sampled_from(["normal", "poisson"]),
    st.lists(st.sampled_from(CHANGES), unique=True),
    st.integers(0, 99),
)
def test_a_generated_model_function_survives_a_round_trip(tmp_path_factory, family, changes, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("fits") / "fit.nc"
    data = rng.normal(size=24), rng.poisson(2, 24), rng.integers(4, size=24), family
    fit = simulate_fit(apply_changes(grouped(*data), changes), seed)
    fit.save(path)
    assert_same_results(bv.load(path, model=apply_changes(grouped(*data), changes)), fit, None)
    without_model = bv.load(bv.load(path).to_datatree())
    assert without_model.top_level_names == ("slope", "sd")
    np.testing.assert_equal(
        without_model.groups.get("weights"), {"y": WEIGHTS} if "weights" in changes else None
    )
    with pytest.raises(bv.DataError, match="weights of `y` differ"):
        bv.load(path, model=fit.model.with_weights({"y": 2 * WEIGHTS}))


def test_a_weighted_fit_is_extended_as_if_it_had_not_been_saved(tmp_path):
    model = bv.regression("y ~ z", TABLE).with_weights({"y": WEIGHTS})
    fit = bv.fit(model, seed=1, chains=4, draws=60)
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(bv.extend(bv.load(tmp_path / "fit.nc"), 20)["z"], bv.extend(fit, 20)["z"])
    for selection in ({"draw": slice(30, None)}, {"draw": slice(0, 30, 2)}, {"chain": [3, 1]}):
        tree = fit.to_datatree().isel(selection)
        longer, expected = bv.extend(bv.load(tree), 20), tree["posterior"]["z"].data
        np.testing.assert_array_equal(longer["z"][:, :-20], expected)
    tree = fit.to_datatree()
    tree["posterior"] = tree["posterior"].isel(draw=slice(10, None))
    np.testing.assert_array_equal(bv.load(tree).stats["lp"], fit.stats["lp"][:, 10:])


@pytest.mark.parametrize("labels", [TABLE.index, 987_650_000 + np.arange(24)])
@pytest.mark.parametrize("functions", [None, {"same": lambda x: x}])
def test_row_labels_and_unused_columns_are_saved_only_on_request(tmp_path, labels, functions):
    table = TABLE[["y", "z"]].assign(diagnosis=1, z=TABLE["z"].mask(np.arange(24) == 2)).set_axis(labels)
    fit = simulate_fit(bv.regression("y ~ I(0.5 * z)", table, functions=functions))
    fit.save(tmp_path / "labelled.nc", row_labels=True)
    labelled = bv.load(tmp_path / "labelled.nc")
    assert labelled.coords["row"].tolist() == table.dropna().index.tolist()
    for source in (fit, labelled):
        source.save(tmp_path / "fit.nc")
        content = (tmp_path / "fit.nc").read_bytes()
        for secret in (b"Patient", b"98765000", b"diagnosis", np.int64(987_650_001).tobytes()):
            assert secret not in content
        loaded = bv.load(tmp_path / "fit.nc")
        assert loaded.coords["row"].tolist() == [0, 1, *range(3, 24)]
        assert functions or not loaded.model.row_labels.isin(pd.RangeIndex(24)).any()


def test_labels_that_hdf5_cannot_hold_and_response_levels_survive(tmp_path):
    table = TABLE.assign(g=["a\0b", "a", "\x1b[2J"] * 8)
    fit = simulate_fit(bv.regression("grade ~ (1 | g)", table, "ordinal", functions={"same": abs}))
    fit.save(tmp_path / "fit.nc")
    loaded = bv.load(tmp_path / "fit.nc")
    assert loaded.coords["g"].tolist() == fit.coords["g"].tolist()
    assert loaded.levels == {"grade": ("0", "1", "2")}
    named = simulate_fit(bv.regression("y ~ g", table))
    assert "\x1b" not in repr(named) + repr(named.model)


SAVE_UNDER_LIMITS = """
import resource, sys
import numpy as np
import bayesvet as bv
from bayesvet.fits.fit import Fit

model = bv.model(lambda y: bv.observe("y", bv.Normal(bv.param("mean", bv.Normal(0, 1)), 1), y))(np.zeros(50))
fit = Fit({"mean": np.zeros((4, 500))}, model=model)
fit.save(sys.argv[1])
content = open(sys.argv[1], "rb").read()
for limit in (0, 3000, 30_000, len(content) // 2, len(content) - 1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        fit.save(sys.argv[1])
    except bv.DataError:
        print(open(sys.argv[1], "rb").read() == content)
"""


def test_a_failed_write_is_one_error_and_leaves_the_earlier_file(tmp_path):
    pytest.importorskip("resource")
    command = [sys.executable, "-B", "-c", SAVE_UNDER_LIMITS, tmp_path / "fit.nc"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout.split(), process.stderr) == (0, ["True"] * 5, "")
    assert [path.name for path in tmp_path.iterdir()] == ["fit.nc"]


@pytest.mark.parametrize(
    ("formula", "family", "value_count"),
    [
        ("secret ~ z", "normal", 5),
        ("log(secret) ~ z", "normal", 5),
        ("secret > 7010 ~ z", "bernoulli", 2),
        ("cbind(secret, failures) ~ z", "binomial", 5),
        ("C(grade) ~ z", "categorical", 2),  # The new values lack a level.
        ("grade ~ z", "ordinal", 2),
    ],
)
def test_the_original_response_is_not_saved_after_with_values(formula, family, value_count):
    secret = 7000.0 + np.arange(24)
    table = TABLE.assign(secret=secret, failures=9000 - secret)
    model = bv.regression(formula, table, family)
    ((name, original),) = model.observed.items()
    fit = simulate_fit(model.with_values({name: np.arange(24) // 2 % value_count}))
    tree = fit.to_datatree()
    for column in tree["regression_table"].data_vars.values():
        assert not any(np.array_equal(column, x) for x in (secret, table["failures"], original.value))
    loaded = bv.load(bv.load(tree).to_datatree())
    assert_same_results(loaded, fit, table[:3])
    assert list(loaded.model.alternatives()) == list(fit.model.alternatives())


@pytest.mark.parametrize("labels", [TABLE.index, 500 + np.arange(24), np.arange(24)[::-1]])
@pytest.mark.parametrize("functions", [None, {"same": lambda x: x}])
def test_a_fit_without_row_labels_is_compared_by_row_position(labels, functions):
    def simulate_without_row(index):
        table = pd.DataFrame(
            {"y": np.arange(24) // 8 % 2, "z": TABLE["z"].mask(np.arange(24) == index).array}
        )
        return simulate_fit(bv.regression("y ~ z", table.set_axis(labels), "bernoulli", functions=functions))

    fit = simulate_without_row(2)
    loaded = bv.load(fit.to_datatree())
    table = bv.compare({"memory": fit, "file": loaded}, criterion="waic").table
    np.testing.assert_allclose(table["se_diff"], 0, atol=1e-9)
    with pytest.raises(bv.DataError, match="holds the row labelled"):  # The responses are equal.
        bv.compare({"memory": simulate_without_row(3), "file": loaded}, criterion="waic")
