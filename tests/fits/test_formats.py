"""Files of each format keep the model that they were fitted with."""

import dataclasses
import json
from importlib import import_module

import numpy as np
import pytest
import xarray as xr
from saved_fits import (
    DATA,
    FORMAT_3_MODELS,
    FORMULAS,
    TABLE,
    WEIGHTS,
    build_mixed_model,
    list_prior_arguments,
)

import bayesvet as bv
from bayesvet.checks.sensitivity.tempering import Temperature
from bayesvet.fits.io import migrations, serialisation
from bayesvet.inference.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")


def read_tree(name):
    with xr.open_datatree(DATA / name, engine="h5netcdf") as tree:
        return tree.load()


@pytest.mark.parametrize("family", FORMULAS)
def test_format_1_defaults_equal_those_recorded_from_its_release(family):
    model = bv.regression(FORMULAS[family], TABLE, family)
    actual = list_prior_arguments(model.reset_default_priors(None, migrations.get_format_1_effect_sizes))
    expected = json.loads((DATA / "format_1_priors.json").read_text())[family]
    assert list(actual) == list(expected)
    for name, arguments in expected.items():
        np.testing.assert_allclose(actual[name], arguments, rtol=1e-9, atol=1e-12, err_msg=name)


def test_format_1_keeps_its_priors_with_and_without_a_model_and_when_saved_again():
    path, current = DATA / "format_1_tempered.nc", build_mixed_model()
    loaded = bv.load(path)
    expected = [0, 2 * 2.5 / TABLE["z"].std(ddof=0)]
    assert list_prior_arguments(current)["z"] != pytest.approx(expected)
    for fit in (loaded, bv.load(path, model=current), bv.load(loaded.to_datatree())):
        assert list_prior_arguments(fit.model)["z"] == pytest.approx(expected)
        assert fit.model.temper == 0.5
    assert bv.extend(loaded, 5).shape == (2, 25)
    assert "Patient" not in loaded.to_datatree().attrs["bayesvet"]


def test_format_1_with_lost_weights_opens_but_gives_no_refit_or_score():
    path, model = DATA / "format_1_weighted.nc", build_mixed_model()
    with pytest.warns(bv.BayesvetWarning, match="other weights") as caught:
        loaded = bv.load(path)
    assert caught[0].filename == __file__
    assert loaded.model is None and "z" in bv.summary(loaded).index
    with pytest.raises(bv.BayesvetError):
        bv.loo(loaded)
    for wrong_model in (model, model.with_weights({"count": WEIGHTS[::-1]})):
        with pytest.raises(bv.DataError, match="other weights"):
            bv.load(path, model=wrong_model)
    attached = bv.load(path, model=model.with_weights({"count": WEIGHTS}))
    np.testing.assert_array_equal(attached.model.observed["count"].weights, WEIGHTS)


def test_format_1_says_so_when_weights_cannot_be_detected():
    tree = read_tree("format_1_weighted.nc")
    del tree["sample_stats"]
    with pytest.warns(bv.BayesvetWarning, match="does not show whether"):
        assert bv.load(tree).model is not None


def test_a_rebuilt_model_that_disagrees_with_the_file_is_left_out():
    tree = read_tree("format_1_tempered.nc")
    tree.attrs["bayesvet"] = tree.attrs["bayesvet"].replace("+ x +", "+ x + offset(z) +")
    with pytest.warns(bv.BayesvetWarning, match="without its model. The log likelihood"):
        loaded = bv.load(tree)
    assert loaded.model is None and loaded.groups["log_likelihood"]["count"].shape == (2, 20, 24)


def test_a_format_1_formula_keeps_its_meaning_also_when_saved_again():
    loaded = bv.load(DATA / "format_1_algebra.nc")
    z, n = TABLE["z"].to_numpy(), TABLE["n"].to_numpy()
    slopes = {name: loaded[name][..., None] for name in loaded.names}
    expected = slopes["Intercept"] + slopes["z:n"] * z * n + slopes["z:I(n > 30)"] * z * (n > 30) + 2 * z
    for fit in (loaded, bv.load(loaded.to_datatree())):
        np.testing.assert_allclose(fit.predict(TABLE, mean=True)["y"], expected)


def test_format_2_does_not_depend_on_the_defaults(monkeypatch):
    expected = list_prior_arguments(bv.load(DATA / "format_2.nc").model)
    monkeypatch.setattr("bayesvet.formula.terms.population.PRIOR_WIDTH", 1.0)
    current = build_mixed_model().with_weights({"count": WEIGHTS}).with_priors({"x": "StudentT(4, 0, 1)"})
    assert list_prior_arguments(current) != expected
    for model in (None, current):
        loaded = bv.load(DATA / "format_2.nc", model=model)
        assert list_prior_arguments(loaded.model) == expected
        np.testing.assert_array_equal(loaded.model.observed["count"].weights, WEIGHTS)
    assert bv.extend(loaded, 5).shape == (2, 25)


@pytest.mark.filterwarnings("ignore:These draws cannot be trusted")
@pytest.mark.parametrize("name", FORMAT_3_MODELS)
def test_format_3_opens_whole(name):
    """Loading compares the rebuilt model with the stored log likelihood and log prior."""
    loaded = bv.load(DATA / f"format_3_{name}.nc")
    assert loaded.model.formula == FORMAT_3_MODELS[name][0]
    assert bool(loaded.unadjusted_draws) == (name == "survey")
    assert bv.extend(loaded, 5).shape == (2, 25)


def test_a_format_1_column_may_be_called_pi():
    assert "pi" in bv.load(DATA / "format_1_pi.nc").model.priors


def test_stored_options_and_temperatures_map_to_fields_that_exist():
    classes = [import_module(method.module).Options for method in METHODS.values()]
    assert set(serialisation.OPTION_FIELDS.values()) <= {
        field.name for cls in classes for field in dataclasses.fields(cls)
    }
    assert set(serialisation.TEMPERATURE_FIELDS.values()) <= {
        field.name for field in dataclasses.fields(Temperature)
    }
