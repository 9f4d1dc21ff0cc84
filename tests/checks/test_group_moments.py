import numpy as np
from hypothesis import given, strategies as st

from bayesvet.checks.predictive.heteroscedasticity import (
    compute_fitted_variance_ratio,
    compute_variance_ratio,
)
from bayesvet.checks.predictive.sample import Groups, Sample


def compute_reference_ratio(values, codes):
    variances = [values[codes == code].var(ddof=1) for code in np.unique(codes) if (codes == code).sum() > 1]
    return max(variances) / min(variances) if len(variances) > 1 else np.nan


@given(st.integers(2, 60), st.integers(1, 6), st.integers(0, 1000))
def test_variance_ratio_equals_reference(row_count, group_count, seed):
    rng = np.random.default_rng(seed)
    values, codes = 1e6 + rng.normal(size=(3, row_count)), rng.integers(group_count, size=row_count)
    with np.errstate(all="ignore"):
        actual = compute_variance_ratio(
            Groups(codes, tuple("abcdef"[:group_count])), Sample(values, (row_count,))
        )
    np.testing.assert_allclose(actual, [compute_reference_ratio(row, codes) for row in values], rtol=1e-8)


def test_tied_tertiles_form_a_separate_group():
    values, fitted = np.random.default_rng(0).normal(size=(3, 40)), np.repeat([0.0, 1, 2], [5, 30, 5])
    actual = compute_fitted_variance_ratio(Sample(values, (40,), fitted[None], np.ones((1, 1))))
    np.testing.assert_allclose(actual, [compute_reference_ratio(row, fitted) for row in values])
