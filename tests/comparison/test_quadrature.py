import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import integrate, stats

import bayesvet as bv
from bayesvet.comparison.cross_validation.marginalisation import find_effects
from bayesvet.comparison.cross_validation.quadrature import Quadrature
from bayesvet.graph.elements import select_elements
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import variable


def compute_log_integral(log_integrand):
    x = variable("x")
    return Quadrature(log_integrand(x), x, 1)({}, np.zeros(1), np.ones(1))[0]


@given(st.floats(-40, 40), st.floats(-4, 3), st.sampled_from([bv.Normal, bv.Cauchy, bv.Logistic]))
def test_densities_integrate_to_one_from_poor_initial_values(loc, log_scale, family):
    assert compute_log_integral(family(loc, 10**log_scale).log_density) == pytest.approx(0, abs=2e-3)


def test_bimodal_integrand():
    exact, _ = integrate.quad(lambda x: stats.t.pdf(x, 3) * stats.t.pdf(x, 3, 15), -200, 200, points=[0, 15])
    actual = compute_log_integral(
        lambda x: bv.StudentT(3, 0, 1).log_density(x) + bv.StudentT(3, 15, 1).log_density(x)
    )
    assert actual == pytest.approx(np.log(exact), abs=2e-3)


@given(st.lists(st.integers(0, 11), min_size=1, max_size=9))
def test_selected_elements_match_full_array(positions):
    a, b, rng = variable("a", (4, 3)), variable("b", (5,)), np.random.default_rng(0)
    output = np.exp(a.T) * b[[4, 0, 0, 2]] + (np.ones((3, 5)) @ b)[:, None] + a.reshape(3, 4)[::-1] * b[1]
    values = {a: rng.normal(size=(4, 3)), b: rng.normal(size=5)}
    full, selected = evaluate([output, select_elements(output, np.array(positions))], values)
    assert selected == pytest.approx(full.ravel()[positions])


@pytest.mark.parametrize(
    ("mean", "found"),
    [
        (lambda z: 2 * z + np.exp(z), True),
        (lambda z: z - z.mean(), False),
        (lambda z: z + z[::-1], False),
        (np.cumsum, False),
    ],
)
def test_only_elementwise_effects_are_found(mean, found):
    model = bv.model(
        lambda: bv.observe("y", bv.Normal(mean(bv.param("z", bv.Normal(0, 1), 4)), 1), np.ones(4))
    )
    assert bool(find_effects(model(), "y")) == found
