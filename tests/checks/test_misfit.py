"""The misfit scan on simulated data: its tests, its invariances, its entry points and its place in a report."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy import sparse, stats

import bayesvet as bv
from bayesvet.checks.misfit.projection import Projection
from bayesvet.checks.misfit.scan_data import read_model_data
from bayesvet.checks.misfit.scores import ColumnTest
from bayesvet.checks.misfit.selection import MAX_SUBJECT_COUNT
from bayesvet.results.remedy import Advice

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")


def simulate_table(row_count=240, seed=0):
    """Return predictors, and in `e` and `u` standard normal errors by row and by the groups `g` of 8 occasions `t`."""
    rng = np.random.default_rng(seed)
    x, z, e = rng.normal(size=(3, row_count))
    codes, t = np.divmod(np.arange(row_count), 8)
    u = rng.normal(size=codes.max() + 1)[codes]
    return pd.DataFrame({"x": x, "z": z, "g": [f"g{code}" for code in codes], "t": t, "e": e, "u": u}), rng


def fit_model(model):
    return bv.fit(model, seed=1, chains=8, draws=100)


def fit_regression(formula, table, y, family="normal"):
    return fit_model(bv.regression(formula, table.drop(columns=["e", "u"]).assign(y=y), family))


def list_causes(scan):
    return [misfit.finding.check.removeprefix("misfit.") for misfit in scan.misfits]


def simulate_series(d, rng):
    errors = d.e.to_numpy(copy=True).reshape(-1, 8)
    for time in range(1, 8):
        errors[:, time] = 0.6 * errors[:, time - 1] + 0.8 * errors[:, time]
    return d.x + d.u + errors.ravel()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 4), st.sampled_from([0, 3, 12]))
def test_the_projection_is_that_of_generalised_least_squares(seed, column_count, effect_count):
    rng = np.random.default_rng(seed)
    fixed, random = rng.normal(size=(20, column_count)), rng.normal(size=(20, effect_count))
    inverse = np.linalg.inv(np.eye(20) + random @ random.T)
    expected = inverse - inverse @ fixed @ np.linalg.solve(fixed.T @ inverse @ fixed, fixed.T @ inverse)
    projection = Projection(
        np.hstack([fixed, fixed[:, :1]]), sparse.csr_array(random) if effect_count else None
    )
    np.testing.assert_allclose(projection.apply(np.eye(20)), expected, atol=1e-9)
    np.testing.assert_allclose(projection.diagonal, np.diag(expected), atol=1e-9)


def test_the_score_of_a_column_in_a_linear_model_is_its_t_test():
    d, _ = simulate_table(40)
    y = d.x + 0.3 * d.z + d.e
    data = read_model_data(fit_regression("y ~ x", d, y), "y", None)
    score = ColumnTest(data.model, d.z.to_numpy()[data.rows, None]).compute_score(is_robust=False)
    residuals = [v - np.polyval(np.polyfit(d.x, v, 1), d.x) for v in (y, d.z)]
    correlation = np.corrcoef(residuals)[0, 1]
    expected = stats.f.logsf(37 * correlation**2 / (1 - correlation**2), 1, 37)
    assert score.log_p == pytest.approx(expected, rel=1e-6)


# fmt: off
PLANTED = {
    "nonlinearity": ("y ~ x + z", "bernoulli", lambda d, rng: 2.5 * np.sin(2.5 * d.x) + rng.logistic(size=240) > 0),
    "interaction": ("y ~ x + z", "categorical", lambda d, rng: np.digitize(2 * d.x * d.z + d.e, [-0.5, 0.5])),
    "link": ("y ~ x + z", "poisson", lambda d, rng: rng.poisson((30 + 9 * d.x + 9 * d.z).clip(1))),
    "clustering": ("y ~ x + z", "poisson", lambda d, rng: rng.poisson(np.exp(1 + 0.3 * d.x + 0.6 * d.u))),
    "varying_slope": ("y ~ x + z + (1 | g)", "normal", lambda d, rng: d.x * (1 + d.u) + d.e),
    "serial_correlation": ("y ~ x + z + (1 | g)", "normal", simulate_series),
    "heteroscedasticity": ("y ~ x + z", "normal", lambda d, rng: d.x + d.e * np.exp(0.6 * d.z)),
    "heavy_tails": ("y ~ x + z", "normal", lambda d, rng: d.x + rng.standard_t(3, 240)),
    "skewness": ("y ~ x + z", "normal", lambda d, rng: d.x + rng.exponential(size=240)),
    "censoring": ("y ~ x + z", "normal", lambda d, rng: np.minimum(d.x + d.e, 0.75)),
    "overdispersion": ("y ~ x + z", "poisson", lambda d, rng: rng.poisson(rng.gamma(2, np.exp(1 + 0.3 * d.x)))),
    "underdispersion": ("y ~ x + z", "poisson", lambda d, rng: rng.binomial(10, np.exp(0.1 * d.x - 0.5))),
    "zero_inflation": ("y ~ x + z", "poisson", lambda d, rng: rng.poisson(np.exp(1.5 + 0.3 * d.x)) * (d.e > -0.7)),
    "proportional_odds": (
        "y ~ x + z", "ordinal", lambda d, rng: np.digitize(rng.logistic(0, np.exp(0.8 * d.x)), [-1, 0, 1])
    ),
}
# fmt: on


@pytest.mark.parametrize("cause", PLANTED)
def test_one_cause_gives_one_finding_with_a_plot_and_remedies_that_apply(cause):
    from matplotlib.figure import Figure

    formula, family, simulate = PLANTED[cause]
    d, rng = simulate_table()
    fit = fit_regression(formula, d, simulate(d, rng), family)
    scan = bv.scan_misfit(fit)
    assert list_causes(scan) == [cause]
    assert scan.plot(ax=Figure().add_subplot()).get_lines()
    for remedy in scan.misfits[0].finding.remedies:
        assert not isinstance(remedy, Advice)
        repaired = fit.model.apply_remedy(remedy, fit.model.metadata.select_table_rows(None))
        assert repaired.formula == (remedy.formula or formula)


@pytest.mark.parametrize(
    ("cause", "formula"),
    [("serial_correlation", "y ~ x + z + (1 | g) + ar(t, g)"), ("censoring", "y | cens(upper=0.75) ~ x + z")],
)
def test_a_repaired_model_passes(cause, formula):
    d, rng = simulate_table()
    assert list_causes(bv.scan_misfit(fit_regression(formula, d, PLANTED[cause][2](d, rng)))) == []


def test_one_outlying_group_is_named():
    d, _ = simulate_table()
    y = d.x * (1 + 0.2 * d.u + 6 * (d.g == "g7")) + d.e
    finding = bv.scan_misfit(fit_regression("y ~ x + (1 + x | g)", d, y)).misfits[0].finding
    assert (finding.check, finding.subject) == ("misfit.influential_rows", ("g", "g7"))


def test_the_order_of_rows_and_terms_changes_no_result():
    d, rng = simulate_table()
    d["y"] = simulate_series(d, rng) + 0.3 * d.x * d.z
    shuffled = d.sample(frac=1, random_state=1)
    first, second = (
        bv.scan_misfit(fit_regression(formula, table, table.y))
        for formula, table in [("y ~ x + z + (1 | g)", d), ("y ~ (1 | g) + z + x", shuffled)]
    )
    assert [(x.check, x.level, x.subject) for x in first.findings] == [
        (x.check, x.level, x.subject) for x in second.findings
    ]
    assert first.scanned == second.scanned
    assert sorted(list_causes(first)) == ["interaction", "serial_correlation"]


def test_a_misfit_too_small_to_matter_is_no_failure():
    d, _ = simulate_table(20_000)
    model = bv.regression("y ~ x + z", d[["x", "z"]].assign(y=d.x + 0.035 * d.z**2 + d.z + d.e))
    (misfit,) = bv.scan_misfit(fit_model(model)).misfits
    assert (misfit.finding.check, misfit.finding.level) == ("misfit.nonlinearity", "warn")
    assert "too small to matter" in misfit.finding.headline


def test_identifiers_and_copies_of_the_response_are_not_suggested():
    d, _ = simulate_table()
    y = d.x + d.e
    table = d.assign(
        id=y.rank(), high=y > 0, rounded=y.round(1), gain=y - 3 * d.x, grade=pd.qcut(y, 6, labels=False)
    )
    assert list_causes(bv.scan_misfit(fit_regression("y ~ x", table, y))) == []


def test_unused_columns_reach_no_file_and_a_loaded_fit_needs_the_table(tmp_path):
    d, _ = simulate_table()
    table = d[["x"]].assign(y=d.x + d.u + d.e, private_column="private " + d.g)
    fit = fit_model(bv.regression("y ~ x", table))
    assert list_causes(bv.scan_misfit(fit)) == ["clustering"]
    fit.save(tmp_path / "fit.nc")
    assert b"private" not in pickle.dumps(fit) + (tmp_path / "fit.nc").read_bytes()
    loaded = bv.load(tmp_path / "fit.nc")
    assert {x.check for x in bv.scan_misfit(loaded).findings if x.level != "ok"} == {"misfit.unused_column"}
    assert not bv.scan_misfit(loaded).ok
    assert list_causes(bv.scan_misfit(loaded, data=table)) == ["clustering"]
    with pytest.raises(bv.DataError, match="does not hold the model's rows"):
        bv.scan_misfit(loaded, data=table[::-1])


def test_the_candidates_are_capped_and_the_rest_counted():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 14))).add_prefix("x").assign(y=rng.normal(size=200))
    scan = bv.scan_misfit(fit_model(bv.regression("y ~ .", table)))
    assert len(scan.scanned["interaction"]) == MAX_SUBJECT_COUNT
    assert (
        f"Another {91 - MAX_SUBJECT_COUNT} "
        in next(x for x in scan.findings if "interaction" in x.check).message
    )


@bv.model
def grouped_counts(x, z, group, y):
    b = bv.param("b", bv.Normal(0, 2), shape=2)
    prior = bv.Normal(bv.param("mu", bv.Normal(0, 2)), bv.param("tau", bv.HalfNormal(1)))
    effects = bv.param("effects", prior, shape=30)
    bv.observe("y", bv.Poisson(mean=np.exp(effects[group] + b[0] * x + b[1] * z)), y)


@pytest.mark.parametrize(("cause", "size"), [([], 0), (["interaction"], 0.25)])
def test_a_model_function_and_its_stored_replicates_give_the_same_cause(cause, size):
    d, rng = simulate_table()
    y = rng.poisson(np.exp(1.5 + 0.3 * d.x - 0.3 * d.z + 0.5 * d.u + size * d.x * d.z))
    fit = bv.fit(grouped_counts(d.x.to_numpy(), d.z.to_numpy(), np.arange(240) // 8, y), seed=1, draws=100)
    groups = {"observed_data": {"y": y}, "posterior_predictive": fit.predict(seed=1)}
    stored = bv.Fit(fit.draws, groups=groups)
    for scan in (bv.scan_misfit(fit), bv.scan_misfit(stored, data=d[["x", "z", "g"]].assign(y=y))):
        assert list_causes(scan) == cause
        assert {"varying_slope", "nonlinearity"} <= set(scan.scanned)
        assert all(isinstance(remedy, Advice) for finding in scan.findings for remedy in finding.remedies)
    with pytest.raises(bv.OptionError, match="needs the table"):
        bv.scan_misfit(stored)


def test_a_report_leads_with_the_cause_and_no_symptom_contradicts_it():
    d, rng = simulate_table()
    report = bv.vet(fit_regression("y ~ x + z", d, PLANTED["overdispersion"][2](d, rng), "poisson"))
    (model,) = report.models.values()
    assert model.leading[0].check == "misfit.overdispersion"
    assert report.verdicts[1].message == "No. It fails on overdispersion."
    zeros = next(finding for finding in model.findings if finding.check == "ppc.zeros")
    assert zeros.level == "fail"
    assert zeros.headline.startswith("A likely symptom of overdispersion")
    assert zeros.remedies == model.leading[0].remedies
    assert "Residual sd as a multiple" in report.to_html()


def test_a_winner_that_memorises_clusters_is_no_winner():
    d, rng = simulate_table(480)
    codes = np.arange(480) // 40
    noise = {f"w{index}": rng.normal(size=12)[codes] for index in range(4)}
    d = d.assign(g=[f"g{code}" for code in codes], **noise)
    y = d.x + rng.normal(size=12)[codes] + d.e
    fits = {
        "small": fit_regression("y ~ x", d, y),
        "large": fit_regression("y ~ x + w0 + w1 + w2 + w3", d, y),
    }
    assert bv.compare({name: bv.loo(fit) for name, fit in fits.items()}).winner == "large"
    for comparison in (bv.compare(fits), bv.vet(fits).comparison):
        assert (comparison.winner, comparison.findings[0].level) == (None, "warn")
        assert "clustering by `g`" in comparison.verdict
