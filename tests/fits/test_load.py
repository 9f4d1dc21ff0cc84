import json
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bayesvet as bv
from bayesvet.fits.fit import Fit
from bayesvet.fits.record import Run

DATA = Path(__file__).parents[1] / "data"
FOREIGN = DATA / "foreign"
SOURCES = {
    "cmdstan": sorted(FOREIGN.glob("cmdstan_?.csv")),
    "cmdstan_thinned": sorted(FOREIGN.glob("cmdstan_thinned_?.csv")),
} | {name: FOREIGN / f"{name}.nc" for name in ("pymc", "nutpie", "numpyro")}
TABLE = pd.DataFrame({"y": [1, 0, 3, 2, 5, 4, 8, 6], "x": np.arange(8.0), "班/级": list("甲乙" * 4)})


@bv.model
def clashing_names(y, scale=1.0):
    a = bv.param("a/b", bv.Normal(0, 1), dims={"chain": ["甲", "x/y"]})
    b = bv.param("a_b", bv.Normal(0, 1))
    bv.derived("draw", a + b)
    bv.observe("chain", bv.Normal(a + b, scale), y)


@pytest.fixture(scope="module")
def fit():
    return bv.fit(clashing_names([0.5, 1.0]), seed=1)


@pytest.mark.filterwarnings("ignore:LOO is unreliable")
@pytest.mark.parametrize("name", SOURCES)
def test_other_samplers_output_gives_the_statistics_of_r(name):
    expected, loaded = json.loads((FOREIGN / "expected.json").read_text())[name], bv.load(SOURCES[name])
    for variable, statistics in expected["parameters"].items():
        for column, values in statistics.items():
            np.testing.assert_allclose(bv.summary(loaded, variable)[column], values, rtol=1e-8)
    np.testing.assert_allclose(np.ravel(bv.loo(loaded).pointwise), expected["loo"]["pointwise"], atol=1e-7)
    diagnosis = bv.diagnose(loaded)
    assert diagnosis["divergences"].value == expected["divergences"]
    assert diagnosis["tree_depth"].value == expected["saturated"]
    assert not diagnosis.ok


def test_stan_data_file_gives_the_observed_values():
    loaded = bv.load(SOURCES["cmdstan"], observed=FOREIGN / "schools.json")
    assert bv.ppc(loaded, np.max).observed == 28


@pytest.mark.parametrize("spelling", ["true", "1"])
def test_stan_warm_up_thinning_and_column_order(tmp_path, spelling):
    lines = ["# num_warmup = 10", "# num_samples = 10", "# thin = 3", f"# save_warmup = {spelling}"]
    lines += [
        "lp__,a,m.1.1,m.2.1,m.1.2,m.2.2,m.1.3,m.2.3",
        *["0,100,0,0,0,0,0,0"] * 4,
        "# Adaptation terminated",
    ]
    (tmp_path / "a.csv").write_text("\n".join(lines + [f"0,{a},11,21,12,22,13,23" for a in (1, 2, 3, 4)]))
    loaded = bv.load(tmp_path / "a.csv")
    assert loaded["a"].tolist() == [[1, 2, 3, 4]]
    assert loaded["m"][0, 0].tolist() == [[11, 12, 13], [21, 22, 23]]


def test_damaged_stan_files_load_completely_or_give_a_clear_error(tmp_path):
    rng, original, error_count = np.random.default_rng(1), SOURCES["cmdstan"][0].read_bytes(), 0
    for _ in range(200):
        index = rng.integers(rng.choice([2500, len(original)]))
        noise = bytes(rng.choice(list(b"#,.=\n019a\xff"), rng.integers(4)).tolist())
        (tmp_path / "a.csv").write_bytes(
            original[:index] + noise + original[index + rng.choice([0, 1, 9, 10**6]) :]
        )
        try:
            assert bv.load(tmp_path / "a.csv").shape == (1, 200)
        except bv.DataError:
            error_count += 1
    assert 50 < error_count < 200


def test_names_labels_and_chains_survive_saving(fit, tmp_path):
    fit.save(tmp_path / "a.nc")
    loaded = bv.load(tmp_path / "a.nc")
    pd.testing.assert_frame_equal(bv.summary(loaded), bv.summary(fit))
    assert set(loaded.groups) == {"log_likelihood", "log_prior", "posterior_predictive", "observed_data"}
    attached = bv.load(tmp_path / "a.nc", model=fit.model)
    np.testing.assert_array_equal(bv.extend(attached, 20)["a/b"], bv.extend(fit, 20)["a/b"])


@pytest.mark.parametrize(
    ("y", "scale", "message"), [([0.5, 2], 1, "observed data"), ([0.5, 1], 2, "likelihood")]
)
def test_a_model_of_other_data_is_refused(fit, y, scale, message):
    with pytest.raises(bv.DataError, match=message):
        bv.load(fit.to_datatree(), model=clashing_names(y, scale))


def test_a_loaded_regression_predicts_as_before(tmp_path):
    fitted = bv.fit(bv.regression("y ~ x + `班/级`", TABLE, family="poisson"), seed=1)
    fitted.save(tmp_path / "a.nc")
    np.testing.assert_array_equal(
        bv.load(tmp_path / "a.nc").predict(TABLE[:2], seed=1)["y"], fitted.predict(TABLE[:2], seed=1)["y"]
    )


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_format_1_stays_readable():
    loaded = bv.load(DATA / "format_1.nc")
    expected = np.exp(loaded["Intercept"] + loaded["x"] * 2)
    np.testing.assert_allclose(loaded.predict(TABLE[2:3], mean=True)["y"][..., 0], expected)
    assert bv.extend(loaded, 10).shape == (2, 60)
    assert bv.extend(loaded, 10).run.notes == loaded.run.notes


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
def test_a_fit_saved_in_other_coordinates_keeps_its_draws_and_is_extended_from_them():
    loaded = bv.load(DATA / "format_1_slopes.nc")  # simulated data; saved by 0.1.0
    longer, refit = bv.extend(loaded, 2000), bv.fit(loaded.model, seed=1)
    assert longer.run.notes[-1] == "The chains warmed up again after draw 20."
    assert bv.extend(longer, 5).run.notes == longer.run.notes
    for name in refit.names:
        np.testing.assert_array_equal(longer[name][:, :20], loaded[name])
        error = np.hypot(bv.mcse(longer[name]), bv.mcse(refit[name]))
        assert (np.abs(longer[name].mean(axis=(0, 1)) - refit[name].mean(axis=(0, 1))) < 4.5 * error).all()


@bv.model
def line(x, y):
    bv.observe("y", bv.Normal(bv.param("slope", bv.Normal(0, 1)) * x, 0.01), y)


@pytest.mark.parametrize("block", [24, 400, 10**6])
def test_draws_by_rows_are_written_in_blocks_whatever_their_size(tmp_path, monkeypatch, block):
    monkeypatch.setattr("bayesvet.fits.io.save.MAX_REDUNDANT_BYTES", 100)
    monkeypatch.setattr("bayesvet.models.evaluation.BLOCK_ELEMENTS", block)
    x, slope = np.array([[1.0, 2.0]]), np.random.default_rng(0).normal(size=(5, 21))
    fit = Fit({"slope": slope}, model=line(x, x))
    fit.save(tmp_path / "a.nc")
    groups, mean = bv.load(tmp_path / "a.nc").groups, slope[..., None, None] * x
    np.testing.assert_allclose(groups["log_likelihood"]["y"], stats.norm.logpdf(x, mean, 0.01))
    np.testing.assert_allclose(groups["posterior_predictive"]["y"], mean, atol=0.05)  # 5 sd
    with xr.open_datatree(tmp_path / "a.nc", engine="h5netcdf") as stored:
        xr.testing.assert_identical(stored, fit.to_datatree())


def test_a_regression_that_can_be_rebuilt_is_saved_without_large_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("bayesvet.fits.io.save.MAX_REDUNDANT_BYTES", 100)
    fitted = bv.fit(bv.regression("y ~ x", TABLE, family="poisson"), seed=1)
    with pytest.warns(bv.BayesvetWarning, match="left out") as caught:
        fitted.save(tmp_path / "a.nc")
    assert caught[0].filename == __file__
    assert bv.loo(bv.load(tmp_path / "a.nc"), seed=1).elpd == pytest.approx(bv.loo(fitted, seed=1).elpd)
    assert "log_likelihood" in fitted.to_datatree().children
    with_function = bv.regression("y ~ same(x)", TABLE, family="poisson", functions={"same": lambda x: x})
    bv.fit(with_function, seed=1).save(tmp_path / "a.nc")
    assert "log_likelihood" in bv.load(tmp_path / "a.nc").groups


def test_a_file_without_its_log_likelihood_still_refuses_another_model(fit, tmp_path, monkeypatch):
    monkeypatch.setattr("bayesvet.fits.io.save.MAX_POINTWISE_BYTES", 100)
    with pytest.warns(bv.BayesvetWarning, match="left out.*model=model"):
        fit.save(tmp_path / "a.nc")
    bv.load(tmp_path / "a.nc").save(tmp_path / "b.nc")
    for name in ("a.nc", "b.nc"):
        assert bv.load(tmp_path / name, model=fit.model).model is fit.model
        with pytest.raises(bv.DataError, match="log likelihood"):
            bv.load(tmp_path / name, model=clashing_names([0.5, 1], 2))


def test_the_repr_of_a_run_truncates_long_lists():
    text = repr(Run("nuts", 1, tuned={"centring": {"effect": [0.5] * 5000}, "step_size": 0.25}))
    assert len(text) < 300 and "'step_size': 0.25" in text and "seed=1" in text


def test_truncated_foreign_and_newer_files_are_refused(fit, tmp_path):
    (tmp_path / "partial.nc").write_bytes(SOURCES["pymc"].read_bytes()[:20_000])
    xr.Dataset({"rain": ("day", [1.0])}).to_netcdf(tmp_path / "rain.nc", engine="h5netcdf")
    xr.Dataset(coords={"day": [1, 2]}).to_netcdf(tmp_path / "nested.nc", "w", engine="h5netcdf")
    with h5netcdf.File(tmp_path / "nested.nc", "r+") as file:
        file.create_group("inner").dimensions["day"] = 3
        file["inner"].create_variable("day", ("day",), data=np.arange(3))
    newer = fit.to_datatree()
    newer.attrs["bayesvet_format"] = 99
    for source, message in (
        (tmp_path / "partial.nc", "truncated"),
        (tmp_path / "rain.nc", "no fit"),
        (tmp_path / "nested.nc", "no fit in ArviZ's layout"),
        (newer, "format 99"),
    ):
        with pytest.raises(bv.DataError, match=message):
            bv.load(source)


def test_an_interrupted_save_leaves_the_earlier_file(fit, tmp_path, monkeypatch):
    def write_then_interrupt(tree, stream, **options):
        stream.write(b"half")
        raise KeyboardInterrupt

    (tmp_path / "a.nc").write_text("earlier")
    monkeypatch.setattr(xr.DataTree, "to_netcdf", write_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit.save(tmp_path / "a.nc")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_arviz_reads_the_datatree():
    import arviz as az

    fitted = bv.fit(bv.regression("y ~ x", TABLE), seed=1)
    tree = fitted.to_datatree()
    assert az.loo(tree).elpd == pytest.approx(bv.loo(fitted, repair=False).elpd, abs=0.05)
    assert set(az.summary(tree).index) == set(az.psense_summary(tree).index) == set(fitted.names)
    assert not az.diagnose(tree)
    assert az.plot_ppc_dist(tree, backend="matplotlib") is not None


def test_a_vector_outcome_is_saved_with_one_log_likelihood_per_row(tmp_path):
    y = np.random.default_rng(0).normal(size=(5, 3))

    @bv.model
    def vectors():
        bv.observe("y", bv.MultivariateNormal(bv.param("m", bv.Normal(0, 1), shape=3), cov=np.eye(3)), y)

    means = np.random.default_rng(1).normal(size=(2, 10, 3))
    Fit({"m": means}, model=vectors()).save(tmp_path / "fit.nc")
    groups = bv.load(tmp_path / "fit.nc").groups
    np.testing.assert_allclose(groups["log_likelihood"]["y"], stats.norm.logpdf(y, means[:, :, None]).sum(-1))
    assert groups["posterior_predictive"]["y"].shape == (2, 10, 5, 3)
