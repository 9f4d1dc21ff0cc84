"""The selection bound, the conclusions and the warm start."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import stats
from synthetic_fits import create_fit

import bayesvet as bv
from bayesvet.improvement.acceptance import compute_selection_bound
from bayesvet.improvement.conclusions import Interval, draw_conclusion
from bayesvet.inference.nested_start import build_nested_start
from bayesvet.inference.refit import WarmStart


def test_the_selection_bound_is_the_expected_maximum_of_normal_gains():
    gains = 5 * stats.norm.ppf((np.arange(200) + 0.5) / 200)
    assert compute_selection_bound(gains, 200) == pytest.approx(5 * stats.norm.isf(1 / 400), rel=0.02)
    assert compute_selection_bound([], 2) == pytest.approx(stats.norm.ppf(0.75))


@pytest.mark.parametrize(
    ("new", "kind", "remark"),
    [
        ((2.1, 1.1, 3.1), "holds", "holds: from"),
        ((2, 0.2, 3.8), "holds", "1.8 times as wide"),
        ((2, -1, 5), "changes in size", "now includes zero"),
        ((4, 3, 5), "changes in size", "size: from"),
        ((-0.5, -2, 1), "changes in size", "now includes zero"),
        ((-2, -3, -1), "reverses", "reverses: from"),
    ],
)
def test_conclusions(new, kind, remark):
    conclusion = draw_conclusion("x", Interval(2, 1, 3), Interval(*new), "the final model")
    assert conclusion.kind == kind and remark in conclusion.sentence


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(0.1, 9)), min_size=2, max_size=2), st.integers(-20, 20))
def test_a_conclusion_does_not_depend_on_the_unit_or_the_sign(estimates, exponent):
    def conclude(unit):
        old, new = (
            Interval(unit * x, *sorted([unit * (x - half), unit * (x + half)])) for x, half in estimates
        )
        return draw_conclusion("x", old, new, "").kind

    assert conclude(1) == conclude(-(2.0**exponent))


def test_a_nested_start_keeps_shared_draws_and_puts_new_parameters_in_their_support():
    rng = np.random.default_rng(0)
    table = {"y": rng.normal(size=40), "x": rng.normal(size=40), "g": np.arange(40) % 5}
    start = WarmStart.from_fit(create_fit(bv.regression("y ~ x + (1 | g)", table)))
    draws = build_nested_start(start, bv.regression("y ~ x + I(x^2) + (1 + x | g)", table, "student_t"), 1)
    for name in "x", "sigma", "sd(Intercept|g)":
        np.testing.assert_array_equal(draws[name], start.draws[name])
    assert not draws["I(x^2)"].any() and (draws["sd(x|g)"] > 0).all() and np.ptp(draws["nu"]) > 0
