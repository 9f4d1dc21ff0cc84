"""The interface of a test quantity, and the remedies that misfits of simulated data suggest."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import sound_models
from misfit_study import FAULTS, simulate_table

import bayesvet as bv
from bayesvet.checks.predictive.outcome import Outcome
from bayesvet.checks.predictive.quantities import QUANTITIES
from bayesvet.checks.predictive.quantity import COUNTS, Misfit, Quantity
from bayesvet.checks.predictive.replicates import SimulatedReplicates
from bayesvet.checks.predictive.standard_checks import run_standard_checks
from bayesvet.models.simulation import sample_prior
from bayesvet.results.remedy import AddTerm, Advice, ChangeFamily

pytestmark = pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")


def fit_regression(formula, table, family="normal"):
    return bv.fit(bv.regression(formula, table, family), chains=8, draws=125, seed=1)


def get_findings(fit):
    return {result.findings[0].check: result.findings[0] for result in run_standard_checks(fit, seed=1)}


def test_registered_quantity_is_used_by_ppc_and_vet(monkeypatch):
    parity = Quantity(
        "even",
        "proportion of even values",
        lambda sample: (sample.values % 2 == 0).mean(axis=-1),
        title="parity",
        response_kinds=COUNTS,
        side="above",
        priority=0,
        plot_kind="residuals",
        above=Misfit("Heaping", "has too many even values", lambda outcome: [Advice("Model the rounding.")]),
    )
    monkeypatch.setitem(QUANTITIES, parity.name, parity)
    y = np.random.default_rng(0).poisson(20, 200) // 2 * 2
    fit = fit_regression("y ~ 1", {"y": y}, "poisson")
    check = bv.ppc(fit, "even", seed=1)
    assert (check.observed, check.level, check.title, check.plot_kind) == (1, "fail", "parity", "residuals")
    (finding,) = (finding for finding in bv.vet(fit, seed=1).findings if finding.check == "ppc.even")
    assert (finding.level, finding.subject, finding.advice) == ("fail", ("y",), "Model the rounding.")
    assert finding.headline == "Heaping: `y` has too many even values."
    assert "ppc.even" not in get_findings(fit_regression("y ~ 1", {"y": y + 0.5}))
    with pytest.raises(dataclasses.FrozenInstanceError):
        check.bias = 1


@pytest.mark.parametrize(
    ("fault", "term", "remedy"),
    [
        ("overdispersion", "Overdispersion", ChangeFamily("negative_binomial")),
        ("excess zeros", "Zero inflation", ChangeFamily("zero_inflated_poisson")),
        ("heavy tails", "Non-normality", ChangeFamily("student_t")),
        ("variance by group", "Heteroscedasticity", AddTerm("C(g)", "sigma")),
        ("curvature", "Nonlinearity", AddTerm("I(x^2)")),
    ],
)
def test_first_remedy_removes_the_misfit(fault, term, remedy):
    (family, check), table = FAULTS[fault], simulate_table(fault, 0)
    fit = fit_regression("y ~ x + g", table, family)
    finding = get_findings(fit)[check]
    assert finding.headline.startswith(f"{term}: `y` ") and finding.remedies[0] == remedy
    assert (
        get_findings(bv.fit(fit.model.apply_remedy(remedy, table), chains=8, draws=125, seed=1))[check].level
        == "ok"
    )


def collect_model_changes(model):
    """Return the remedies that change `model`, for every variant of every quantity and either side."""
    draws = sample_prior(model, 8, np.random.default_rng(0))
    source = SimulatedReplicates(model, "y", draws, (1, 8), np.random.SeedSequence(0))
    remedies = set()
    for quantity in QUANTITIES.values():
        variants = quantity.build_variants(source) if quantity.suits_outcome(source.outcome) else []
        for variant in pickle.loads(pickle.dumps(variants)) if isinstance(variants, list) else []:
            for is_above in (True, False):
                remedies.update(variant.get_misfit(source.outcome, is_above).suggest_remedies(source.outcome))
    return {remedy for remedy in remedies if not isinstance(remedy, Advice)}


@pytest.mark.parametrize("family", sound_models.RESPONSES)
def test_every_remedy_applies_to_its_regression_once(family):
    model = sound_models.simulate_regression(family, "intercept", 120)
    remedies = collect_model_changes(model)
    assert ChangeFamily(family) not in remedies and (remedies or family == "categorical")
    for remedy in remedies:
        changed = model.apply_remedy(remedy, model.table)
        assert changed.metadata.regression.call != model.metadata.regression.call
        assert remedy not in collect_model_changes(changed)


def test_terms_quote_column_names_and_name_only_table_columns():
    table = simulate_table("curvature", 0).rename(columns={"x": "dose (mg)"}).assign(site=list("pqrst") * 40)
    table["y"] += 2 * (table.site == "p")
    fit = fit_regression("y ~ `dose (mg)`", table)
    (square,) = get_findings(fit)["ppc.residual_correlation"].remedies
    (site,), (transformed,) = (
        bv.ppc(fit, "residual_correlation", by=by, seed=1).findings[0].remedies
        for by in (table.site, table["dose (mg)"] ** 2)
    )
    assert (square, site) == (AddTerm("I(`dose (mg)`^2)"), AddTerm("(1 | site)"))
    assert isinstance(transformed, Advice)
    changed = fit.model.apply_remedy(square, table).apply_remedy(site, table)
    assert {"I(`dose (mg)`^2)", "sd(Intercept|site)"} <= changed.metadata.regression.priors.keys()


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (bv.Poisson(mean=3), ["Try a negative binomial distribution."]),
        (bv.NegativeBinomial(mean=3, shape=2), []),
        (bv.ZeroInflated(bv.Poisson(mean=3), p=0.1), ["Try a zero-inflated negative binomial distribution."]),
    ],
)
def test_model_function_gets_advice_on_another_distribution(distribution, expected):
    @bv.model
    def counts():
        bv.param("unused", bv.Normal(0, 1))
        bv.observe("y", distribution, np.arange(10))

    remedies = QUANTITIES["variance"].above.suggest_remedies(Outcome.from_model(counts(), "y"))
    assert [remedy.text for remedy in remedies[:-1]] == expected


def test_checks_of_a_model_function_do_not_import_pandas():
    script = """
import sys, numpy as np, bayesvet as bv
from bayesvet.checks.predictive.standard_checks import run_standard_checks
@bv.model
def means(y, g):
    bv.observe("y", bv.Normal(bv.param("mu", bv.Normal(0, 1), shape=2)[g], 1), y)
rng = np.random.default_rng(0)
fit = bv.Fit({"mu": rng.normal(size=(1, 50, 2))}, model=means(rng.normal(size=20), np.arange(20) % 2))
assert all(result.findings for result in run_standard_checks(fit)) and "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
