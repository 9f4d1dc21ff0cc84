"""Riemannian HMC: Hamiltonian dynamics under a metric that changes with the position, derived from the model.

This module selects the metric, and tunes the step size and the length of the trajectories.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import allocate_aligned
from bayesvet.errors import LimitError
from bayesvet.fits.record import Run
from bayesvet.fits.state import State
from bayesvet.inference.collector import Window
from bayesvet.inference.mcmc.nuts import HamiltonianTransition, Options as NutsOptions
from bayesvet.inference.mcmc.riemannian import generalised_leapfrog
from bayesvet.inference.mcmc.riemannian.curvature import (
    Curvature,
    build_fisher_curvature,
    build_hessian_curvature,
)
from bayesvet.inference.mcmc.riemannian.generalised_leapfrog import IntegratorState
from bayesvet.inference.mcmc.riemannian.geometry import SOFTABS_FLOOR, Geometry
from bayesvet.inference.mcmc.sampler import McmcOptions
from bayesvet.inference.mcmc.synchronous import Batch, SynchronousTransition, validate_step_count
from bayesvet.inference.mcmc.transition import Adaptation, Transition, build_record_dtype
from bayesvet.posterior.posterior import Posterior
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice, SetOption

MAX_DIMENSION, MAX_SOFTABS_DIMENSION = 100, 30
MAX_FAILURE_FRACTION = 0.1  # of the trajectories
_MAX_AUTOMATIC_STEPS = 100
_MAX_STEP_SIZE = 1.0  # the leapfrog is stable up to 2 where the metric equals the curvature
_DECOMPOSITIONS_PER_STEP = 15
_MIN_EIGENVALUE = 1e-12


@dataclass(frozen=True)
class Options(McmcOptions):
    """`steps` is the mean number of steps in a trajectory. `recentre` is off, as the metric adapts to funnels."""

    steps: int | None = None
    recentre: bool = False
    can_marginalise = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_step_count(self.steps)

    def build_transition(self, posterior: Posterior, state: State) -> Transition:
        return RiemannianTransition(posterior, state, self)


class RiemannianTransition(SynchronousTransition):
    """`state.tuning` holds the `step_size`, the trajectories' `duration`, and whether the metric is `softabs`."""

    can_diverge = True
    statistics = build_record_dtype(
        f8="lp energy acceptance_rate step_size", i8="n_steps", b1="diverging unconverged irreversible"
    )

    def __init__(self, posterior: Posterior, state: State, options: Options) -> None:
        super().__init__(posterior, state, options.target_accept or 0.9)
        _validate_dimension(posterior, MAX_DIMENSION, "")
        self._steps = options.steps
        curvature = None if state.tuning.get("softabs") else build_fisher_curvature(posterior)
        if not state.tuning:
            softabs = curvature is None or not self._is_positive_definite(curvature)
            state.tuning = {"softabs": softabs, "step_size": 0.3, "duration": 2.0}
        if curvature is None or state.tuning["softabs"]:
            _validate_dimension(posterior, MAX_SOFTABS_DIMENSION, " where it needs the SoftAbs metric")
            curvature = build_hessian_curvature(posterior)
        self.curvature = curvature

    def _evaluate_curvature(self, curvature: Curvature, positions: np.ndarray) -> np.ndarray:
        """Return the curvature at each of `positions`, as (position, dimension, dimension)."""
        count, size = positions.shape
        unit_vectors = np.tile(np.eye(size), (count, 1))
        centring = np.tile(self.state.centring, (count * size, 1))
        inputs = np.hstack([np.repeat(positions, size, axis=0), centring, unit_vectors, unit_vectors])
        return curvature.product(inputs).reshape(count, size, size)

    def _is_positive_definite(self, curvature: Curvature) -> bool:
        """Return whether `curvature` is positive definite at some position. Flat priors can make it singular."""
        with np.errstate(all="ignore"):
            matrices = self._evaluate_curvature(curvature, self.state.positions)
            sqrt_diagonal = np.sqrt(np.einsum("cii->ci", matrices))
            scaled = matrices / sqrt_diagonal[:, None] / sqrt_diagonal[..., None]
        finite = scaled[np.isfinite(scaled).all(axis=(1, 2))]
        return bool((np.linalg.eigvalsh(finite)[:, 0] > _MIN_EIGENVALUE).any())

    @property
    def step_cost(self) -> float:
        size = self.posterior.size
        column_cost = self.curvature.cost + size**2 * (20 if self.state.tuning["softabs"] else 1) + 100
        return self.posterior.cost + _DECOMPOSITIONS_PER_STEP * size * column_cost

    @property
    def mean_steps(self) -> float:
        step_count = self.state.tuning["duration"] / self.state.step_sizes.mean()
        return float(self._steps or np.clip(step_count, 2, _MAX_AUTOMATIC_STEPS))

    def advance_chains(self, iterations: int, adaptation: Adaptation, max_steps: int | None = None) -> Window:
        """Advance the chains. NUTS runs the burn-in, since implicit steps seldom converge outside the typical set."""
        if adaptation == Adaptation.PER_CHAIN:
            burn_in = HamiltonianTransition(self.posterior, self.state, NutsOptions())
            burn_in.on_progress = self.on_progress
            window = burn_in.advance_chains(iterations, adaptation, max_steps)
            self.gradient_count += burn_in.gradient_count
            return window
        if adaptation == Adaptation.FIXED:
            return super().advance_chains(iterations, adaptation)
        state = self.state
        state.step_sizes[:] = state.tuning["step_size"]  # warm-up's value assumes a constant metric
        window = super().advance_chains(iterations, adaptation)
        state.tuning["step_size"] = min(math.exp(np.log(state.step_sizes).mean()), _MAX_STEP_SIZE)
        state.tuning["duration"] = self._estimate_quarter_period(window.positions)
        state.step_sizes[:] = state.tuning["step_size"]
        return window

    def _estimate_quarter_period(self, positions: np.ndarray) -> float:
        """Return a quarter period of the slowest coordinate, given its posterior variance and velocity covariance G^-1.

        That is pi / 2 for a normal posterior, and about 10 for a funnel of ten dimensions.
        """
        points = positions.reshape(-1, self.posterior.size)
        matrices = self._evaluate_curvature(self.curvature, points[:: len(points) // 100 + 1])
        matrices = matrices[np.isfinite(matrices).all(axis=(1, 2))]
        if not len(matrices):
            return self.state.tuning["duration"]
        basis = self._get_whitening_basis()
        eigenvalues, vectors = np.linalg.eigh(basis @ matrices @ basis.T)
        floor = SOFTABS_FLOOR if self.state.tuning["softabs"] else _MIN_EIGENVALUE
        inverses = 1 / np.maximum(np.abs(eigenvalues), floor)
        velocity_variances = np.mean(np.square(basis.T @ vectors) @ inverses[..., None], axis=0)[:, 0]
        return math.pi / 2 * math.sqrt(max((points.var(axis=0) / velocity_variances).max(), 1))

    def _get_whitening_basis(self) -> np.ndarray:
        """Return the rows of a basis in which the pooled metric is the identity."""
        metric = replace(self.state.metric, centre=np.zeros(self.posterior.size))
        return metric.to_position(np.eye(self.posterior.size))

    def create_workspace(self, start: np.ndarray) -> tuple[Geometry, IntegratorState, list[np.ndarray]]:
        """Allocate for eight chains at `start`. The caller must keep the returned scratch buffers alive."""
        size, metric = self.posterior.size, self.state.metric
        kernels = (self.curvature.product, self.curvature.derivative, self.posterior.kernel)
        scratches = [kernel.allocate_scratch() for kernel in kernels]
        product, derivative, density = (k.get_addresses(s) for k, s in zip(kernels, scratches, strict=True))
        inputs = self.build_kernel_inputs(start, extra_row_count=2 * size)
        vectors, matrices = allocate_aligned(15, size, LANES), allocate_aligned(4, size, size, LANES)
        whitening = replace(metric, centre=np.zeros(size)).to_whitened(np.eye(size))
        position, right, left = inputs[:size], inputs[-2 * size : -size], inputs[-size:]
        buffers = [inputs, position, right, left, *vectors[:4], *matrices, allocate_aligned(2, LANES)]
        geometry = Geometry(bool(self.state.tuning["softabs"]), product, derivative, *buffers)
        geometry.basis[...] = self._get_whitening_basis()[..., None]
        geometry.pooled[...] = (whitening @ whitening.T)[..., None]
        outputs, lane_status = allocate_aligned(size + 1, LANES), np.zeros(LANES, np.int64)
        integrator = IntegratorState(
            density, outputs, lane_status, *allocate_aligned(3, 1, LANES), *vectors[4:]
        )
        integrator.draw[...] = start.T
        return geometry, integrator, scratches

    def advance_batch(self, batch: Batch) -> None:
        geometry, integrator, _scratches = self.create_workspace(batch.start)
        generalised_leapfrog.run_trajectories(geometry, integrator, self.mean_steps, batch)

    def record_tuning(self, run: Run, stats: dict[str, np.ndarray]) -> None:
        softabs = self.state.tuning["softabs"]
        if "steps" not in run.tuned:
            source = "SoftAbs of the Hessian" if softabs else "Fisher information plus the priors' curvature"
            run.notes.append(f"The metric was the {source}.")
        run.tuned |= {"metric": "softabs" if softabs else "fisher", "steps": self.mean_steps}
        finding = check_implicit_steps(stats["unconverged"], stats["irreversible"])
        run.findings = [*(other for other in run.findings if other.check != finding.check), finding]


def check_implicit_steps(unconverged: np.ndarray, irreversible: np.ndarray) -> Finding:
    """Report failed implicit steps. Rejections preserve the posterior, but many of them indicate poor mixing."""
    unconverged_count, irreversible_count = int(unconverged.sum()), int(irreversible.sum())
    failure_count = float(unconverged_count + irreversible_count)
    evidence = (
        f"Of {unconverged.size:,} trajectories, {unconverged_count:,} were rejected because a step did not "
        f"converge, and {irreversible_count:,} because one was not reversible."
    )
    if failure_count <= MAX_FAILURE_FRACTION * unconverged.size:
        return Finding(
            "implicit_steps", "ok", failure_count, "Implicit integration rarely failed.", evidence=evidence
        )
    headline = "Implicit integration often failed, so the chains may miss part of the posterior."
    advice = Advice("Raise `target_accept`.", "Raise `target_accept` of bv.fit in Python.")
    remedies = [advice, SetOption("method", ("nuts",), condition="otherwise")]
    return Finding("implicit_steps", "warn", failure_count, headline, remedies, evidence=evidence)


def _validate_dimension(posterior: Posterior, limit: int, condition: str) -> None:
    if posterior.size > limit:
        raise LimitError(
            f"`{posterior.model.name}` has {posterior.size:,} parameters, and Riemannian HMC takes at most "
            f"{limit}{condition}, because its cost grows as their cube.",
            SetOption("method", ("nuts",)),
        )
