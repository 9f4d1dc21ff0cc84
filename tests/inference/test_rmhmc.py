import warnings

import numpy as np
import posteriors
import pytest
from scipy import stats

import bayesvet as bv
from bayesvet.errors import BayesvetWarning, LimitError
from bayesvet.graph.evaluate import evaluate
from bayesvet.graph.node import as_node, variable
from bayesvet.inference.initialisation import build_initial_state
from bayesvet.inference.mcmc.riemannian import generalised_leapfrog, geometry, rmhmc
from bayesvet.posterior.posterior import Posterior

SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SMALL_TAU = 0.1012  # Pr(tau < 0.5), by quadrature


@bv.model
def funnel(size=9, as_factor=False):
    """Neal's funnel. A factor has no Fisher information, so `as_factor` selects the SoftAbs metric."""
    v = bv.param("v", bv.Normal(0, 3))
    bv.param("x", bv.Normal(0, np.exp(v / 2)), shape=size)
    if as_factor:
        bv.factor("nothing", 0 * v)


def compute_z_score(event, probability):
    """Return the error of the frequency of `event`, in between-chain standard errors."""
    error = max(event.mean(axis=1).std(ddof=1) / np.sqrt(len(event)), np.sqrt(probability / event.size) / 2)
    return abs(event.mean() - probability) / error


class Dynamics:
    """Eight trajectories on a small funnel, whose pooled metric is not the identity."""

    def __init__(self, softabs, step):
        posterior = Posterior(funnel(2, softabs), recentre=False)
        state = build_initial_state(posterior, 8, seed=1)
        self.transition = rmhmc.Options().build_transition(posterior, state)
        self.start, self.momentum = np.random.default_rng(1).normal(size=(2, 8, 3))
        self.metric, self.integrator, self._scratches = self.transition.create_workspace(self.start)
        self.integrator.step_sizes[:], self.integrator.momentum[:] = step, self.momentum.T
        geometry.reset_frame(self.metric)

    def compute_energy(self, position=None):
        if position is not None:
            self.metric.position[:] = position.T
        geometry.decompose_metric(self.metric)
        generalised_leapfrog.set_force(self.metric, self.integrator)
        generalised_leapfrog.set_energy(self.metric, self.integrator)
        return self.integrator.energy[0].copy()

    def integrate(self, steps):
        """Take `steps` leapfrog steps, and return the change of energy."""
        before = self.compute_energy()
        for _ in range(steps):
            generalised_leapfrog.take_leapfrog_step(self.metric, self.integrator)
        return self.compute_energy() - before

    def compute_inverse_metric(self):
        self.compute_energy()
        return np.einsum("kil,kjl,kl->lij", self.metric.frame, self.metric.frame, 1 / self.metric.eigenvalues)


def test_the_fisher_metric_of_the_funnel_is_its_closed_form():
    dynamics = Dynamics(False, 0.1)
    exact = [np.diag([1 / (1 / 9 + 1), np.exp(v), np.exp(v)]) for v in dynamics.start[:, 0]]
    np.testing.assert_allclose(dynamics.compute_inverse_metric(), exact, atol=1e-12)


def test_the_softabs_metric_is_that_of_the_closed_form_hessian():
    dynamics = Dynamics(True, 0.1)
    scale = dynamics.transition.state.metric.scale
    for (v, *x), inverse in zip(dynamics.start, dynamics.compute_inverse_metric(), strict=True):
        hessian = np.exp(-v) * np.diag([np.dot(x, x) / 2 + np.exp(v) / 9, 1, 1])
        hessian[0, 1:] = hessian[1:, 0] = -np.exp(-v) * np.array(x)
        values, vectors = np.linalg.eigh(hessian * np.outer(scale, scale))
        exact = (
            (vectors * np.tanh(values / geometry.SOFTABS_FLOOR) / values) @ vectors.T * np.outer(scale, scale)
        )
        np.testing.assert_allclose(inverse, exact, atol=1e-8)


@pytest.mark.parametrize("softabs", [False, True])
def test_force_is_the_negative_gradient_of_the_energy(softabs):
    dynamics = Dynamics(softabs, 0.1)
    dynamics.compute_energy()
    kinetic = np.zeros((3, 8))
    geometry.compute_kinetic_force(dynamics.metric, dynamics.integrator.momentum, kinetic)
    force = dynamics.integrator.force + kinetic
    start, offsets = dynamics.start, 1e-5 * np.eye(3)
    gradients = [
        (dynamics.compute_energy(start + offset) - dynamics.compute_energy(start - offset)) / 2e-5
        for offset in offsets
    ]
    np.testing.assert_allclose(-force, gradients, atol=1e-4)


@pytest.mark.parametrize("softabs", [False, True])
def test_the_integrator_is_reversible_and_of_second_order(softabs):
    coarse, fine = Dynamics(softabs, 0.04), Dynamics(softabs, 0.02)
    assert np.median(coarse.integrate(20) / fine.integrate(40)) == pytest.approx(4, rel=0.05)
    coarse.integrator.momentum[:] *= -1
    coarse.integrate(20)
    np.testing.assert_allclose(coarse.metric.position.T, coarse.start, atol=1e-4)
    assert (coarse.integrator.lane_status == generalised_leapfrog.ACTIVE).all()


def test_failed_steps_are_rejected_and_counted_without_bias():
    with warnings.catch_warnings(action="ignore", category=BayesvetWarning):
        fit = bv.fit(funnel(1), method="rmhmc", seed=1, target_accept=0.5, steps=3, draws=3000)
    unconverged, irreversible = fit.stats["unconverged"], fit.stats["irreversible"]
    has_failed = unconverged | irreversible
    assert unconverged.any() and irreversible.any()
    assert (np.diff(fit["v"], axis=1)[has_failed[:, 1:]] == 0).all()
    finding = bv.diagnose(fit)["implicit_steps"]
    assert (finding.level, finding.value) == ("warn", has_failed.sum())
    assert compute_z_score(fit["v"] < -3, stats.norm.cdf(-1)) < 4


def test_the_centred_funnel_has_the_right_marginal_where_plain_hmc_does_not():
    fit = bv.fit(funnel(), method="rmhmc", seed=1, recentre=False, warmup=200, draws=1000)
    assert fit.run.tuned["metric"] == "fisher"
    for z in (-2, -1, 0, 1, 2):
        assert compute_z_score(fit["v"] < 3 * z, stats.norm.cdf(z)) < 4
    with pytest.warns(BayesvetWarning):
        hmc_fit = bv.fit(funnel(), method="hmc", seed=1, recentre=False, warmup=200, draws=1000)
    assert (hmc_fit["v"] < -6).mean() < stats.norm.cdf(-2) / 2


def test_centred_eight_schools_has_the_right_tau_where_plain_hmc_does_not():
    model = posteriors.eight_schools(*SCHOOLS)
    fit = bv.fit(model, method="rmhmc", seed=1, recentre=False, draws=1500)
    assert compute_z_score(fit["tau"] < 0.5, SMALL_TAU) < 4
    with pytest.warns(BayesvetWarning):
        hmc_fit = bv.fit(model, method="hmc", seed=1, recentre=False, warmup=200, draws=1500)
    assert (hmc_fit["tau"] < 0.5).mean() < SMALL_TAU / 2


def test_softabs_samples_a_heavy_tailed_density_given_as_a_factor():
    @bv.model
    def heavy():
        x = bv.param("x", bv.Flat(), shape=2)
        bv.factor("t", -3.5 * np.log1p(np.sum(x**2) / 5))

    fit = bv.fit(heavy(), method="rmhmc", seed=1, draws=1000)
    assert fit.run.tuned["metric"] == "softabs"
    for probability in (0.05, 0.3, 0.9):
        assert compute_z_score(fit["x"][..., 0] < stats.t(5).ppf(probability), probability) < 4


@pytest.mark.parametrize("recentre", [False, True])
def test_a_multilevel_regression_gets_the_fisher_metric_and_agrees_with_nuts(recentre):
    rng, group = np.random.default_rng(1), np.arange(120) % 6
    x = rng.normal(size=120)
    table = {"x": x, "g": group, "y": x + rng.normal(size=6)[group] + rng.normal(size=120)}
    model = bv.regression("y ~ x + (1 | g)", table)
    fit, nuts = bv.fit(model, method="rmhmc", seed=1, recentre=recentre), bv.fit(model, seed=1)
    assert fit.run.tuned["metric"] == "fisher"
    assert any("was raised" in note for note in fit.run.notes) == (fit.run.tuned["target_accept"] > 0.9)
    assert posteriors.find_mismatches(fit, posteriors.summarise_draws(nuts, nuts.names)) == []


FAMILIES = [
    (bv.Normal, [1.0, 2.0]),
    (lambda m, s: bv.StudentT(4, m, s), [1.0, 2.0]),
    (bv.Cauchy, [1.0, 2.0]),
    (bv.Laplace, [1.0, 2.0]),
    (bv.Logistic, [1.0, 2.0]),
    (bv.LogNormal, [1.0, 0.5]),
    (bv.HalfNormal, [2.0]),
    (bv.HalfCauchy, [2.0]),
    (lambda s: bv.HalfStudentT(4, s), [2.0]),
    (lambda r: bv.Exponential(rate=r), [2.0]),
    (lambda a, r: bv.Gamma(shape=a, rate=r), [3.0, 2.0]),
    (lambda a, s: bv.InverseGamma(shape=a, scale=s), [3.0, 2.0]),
    (lambda p: bv.Bernoulli(p=p), [0.3]),
    (lambda eta: bv.Binomial(7, logit=eta), [0.3]),
    (lambda m: bv.Poisson(mean=m), [2.0]),
    (lambda eta: bv.NegativeBinomial(log_mean=eta, shape=3), [1.0]),
    (lambda a, b: bv.MultivariateNormal([a, b], cov=[[2, 1], [1, 3]]), [1.0, 2.0]),
]


@pytest.mark.parametrize(("family", "point"), FAMILIES)
def test_a_familys_information_is_the_covariance_of_its_score(family, point):
    numeric = family(*point).map_arguments(lambda node, ndim: node.value)
    size = (100_000, *family(*point).event_shape)
    x, theta = as_node(numeric.sample(np.random.default_rng(1), size)), variable("theta", (len(point),))
    distribution = family(*theta)

    def differentiate(node):
        ends = [[evaluate([node], {theta: point + sign * h})[0] for sign in (1, -1)] for h in offsets]
        return np.array([np.ravel(up - down) / 2e-6 for up, down in ends])

    offsets = 1e-6 * np.eye(len(point))
    scores = differentiate(distribution.log_density(x))
    information = sum(
        evaluate([as_node(weight)], {theta: point})[0] * differentiate(c) @ differentiate(c).T
        for c, weight in distribution.information(x[0])
    )
    products = scores[:, None] * scores
    error = products.std(axis=2) / np.sqrt(size[0])
    assert (np.abs(products.mean(axis=2) - information) < 4.5 * error + 1e-5).all()


@pytest.mark.parametrize(("model", "limit"), [(funnel(100), "100,"), (funnel(30, True), "30 where")])
def test_dimension_limit_raises(model, limit):
    with pytest.raises(LimitError, match=f"at most {limit}"):
        bv.fit(model, method="rmhmc")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["absences", "ar5", "arma", "garch", "germination", "mixture", "wells"])
def test_references_are_matched(name, reference_directory):
    posterior = posteriors.load_posterior(reference_directory, name)
    assert (
        posteriors.find_mismatches(bv.fit(posterior.model(), method="rmhmc", seed=1), posterior.reference)
        == []
    )
