"""How often a report fails a correct model, and leads with a simulated misspecification. Run with -m slow -s."""

import warnings

import pytest
from misfit_study import FAMILIES, FAULTS, simulate_table

import bayesvet as bv

pytestmark = pytest.mark.slow
DATA_SET_COUNT = 20  # of each family, and with each fault
# By fault, its check. The rows of this serial correlation have no time column, so only their order shows it.
MISSPECIFICATIONS = {
    "overdispersion": "misfit.overdispersion",
    "excess zeros": "misfit.zero_inflation",
    "heavy tails": "misfit.heavy_tails",
    "variance by group": "misfit.heteroscedasticity",
    "serial correlation": "ppc.autocorrelation",
}


def check_simulated_fit(case, family, seed, priors=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bv.BayesvetWarning)
        fit = bv.fit(bv.regression("y ~ x + g", simulate_table(case, seed), family, priors=priors), seed=seed)
    return bv.vet(fit).models[family]


def test_few_correct_models_fail():
    seeds = iter(range(len(FAMILIES) * DATA_SET_COUNT))
    problems = [
        check_simulated_fit(family, family, next(seeds)).problems
        for family in FAMILIES
        for _ in range(DATA_SET_COUNT)
    ]
    failed = [
        entries[0].finding.check for entries in problems if entries and entries[0].finding.level == "fail"
    ]
    print(
        f"\nOf {len(problems)} reports, {sum(map(bool, problems))} warn or fail; the failures are {failed}."
    )
    assert len(failed) <= 0.05 * len(problems)


@pytest.mark.parametrize("fault", [*MISSPECIFICATIONS, "prior conflict"])
def test_a_simulated_misspecification_is_among_the_leading_findings(fault):
    if fault == "prior conflict":  # the slope is 0.4, with a standard error of 0.07
        check = "sensitivity.prior"
        models = [
            check_simulated_fit("normal", "normal", seed, {"x": "Normal(-0.3, 0.1)"})
            for seed in range(DATA_SET_COUNT)
        ]
    else:
        family, check = FAULTS[fault][0], MISSPECIFICATIONS[fault]
        models = [check_simulated_fit(fault, family, seed) for seed in range(DATA_SET_COUNT)]
    levels = [finding.level for model in models for finding in model.leading if finding.check == check]
    print(f"\n{fault}: named in {len(levels)} of {DATA_SET_COUNT}, as a failure in {levels.count('fail')}.")
    assert len(levels) >= 0.9 * DATA_SET_COUNT
