"""Optimisation of a normal approximation: multiple starts, growing minibatches, centring and convergence."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from bayesvet.compiler.ir import LANES
from bayesvet.errors import InferenceError
from bayesvet.inference.approximate.elbo import AscentResult, Preconditioner, maximise_elbo
from bayesvet.inference.approximate.gaussians import (
    Gaussian,
    draw_antithetic_noise,
    get_hierarchy_indices,
    order_by_size,
)
from bayesvet.inference.approximate.minibatches import generate_minibatches
from bayesvet.inference.density import Density
from bayesvet.inference.initialisation import draw_initial_positions
from bayesvet.posterior.posterior import Posterior
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice, Remedy, SetOption
from bayesvet.runtime.progress import Progress

CONVERGENCE_TOLERANCE = 0.15  # standard deviations by which new draws may move a converged approximation
MAX_STARTS = 6
_FINE_TOLERANCE, _NEWTON_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.02, 0.1  # nats
_ASCENT_STEPS = 40  # of one ascent
_MAX_PAIRS = 4096
_ESTIMATE_BUDGET = 1e7  # operations
_USE_NUTS = SetOption("method", ("nuts",), condition="otherwise")


@dataclass(frozen=True)
class Candidate:
    """An approximation, the centring of its coordinates, and its ELBO."""

    q: Gaussian
    centring: np.ndarray
    elbo: float = -math.inf


class ElboOptimiser:
    """One optimisation. `find_initial` finds a coarse approximation, and `refine_approximation` refines it."""

    def __init__(self, posterior: Posterior, rng: Generator, progress: Progress) -> None:
        if not posterior.size:
            name = posterior.model.name
            raise InferenceError(f"Every parameter of `{name}` is empty: there is nothing to approximate.")
        self.posterior, self.rng = posterior, rng
        self.full_density = Density(posterior, self._report_progress)
        self.label = "Optimising"
        self.trace: list[float] = []  # the ELBO after each step on all the data
        self.batch_rows: list[int] = []
        self.findings: list[Finding] = []
        self.sample_count = 0  # in the latest estimate of the ELBO
        self._progress, self._evaluation_count = progress, 0
        self._cache: Preconditioner | None = None
        self._order, self._indices = order_by_size(posterior), posterior.indices

    def _report_progress(self) -> None:
        self._evaluation_count += 1
        self._progress.update(self.label, self._evaluation_count, None)

    def find_initial(self, full_rank: bool) -> Gaussian:
        """Return the best of several starts, optimised on growing minibatches. Set the centring of `full_density`."""
        best = None
        for density in generate_minibatches(self.full_density, self.rng):
            if best is None:
                best = self._select_best_start(density, full_rank)
            elif density.row_count or self.posterior.centring_size:
                best = self._optimise_coarsely(density, best, full_rank)
            if density.row_count:
                self.batch_rows.append(density.row_count)
        assert best is not None
        self.full_density.centring = best.centring
        return best.q

    def _select_best_start(self, density: Density, full_rank: bool) -> Candidate:
        posterior, centring = density.posterior, np.zeros(self.posterior.centring_size)
        cost = density.cost * self._count_pairs(density, full_rank, 8)
        count = int(np.clip(2 * _ESTIMATE_BUDGET / cost, 1, MAX_STARTS))
        starts = draw_initial_positions(posterior, LANES, centring, self.rng)[:count]
        gradient_sizes = np.abs(posterior.value_and_gradient(starts, centring)[1])
        candidates, traces = [], []
        for start, gradient_size in zip(starts, gradient_sizes, strict=True):
            self.trace = []
            narrow = Gaussian(start, 0.1 / np.sqrt(np.maximum(gradient_size, 1)))
            candidates.append(self._optimise_coarsely(density, Candidate(narrow, centring), full_rank))
            traces.append(self.trace)
        if self._detect_multimodality(density, candidates):
            candidates = self._refine_candidates(density, candidates)
            self.findings += self._detect_multimodality(density, candidates)
        best = int(np.argmax([candidate.elbo for candidate in candidates]))
        self.trace = traces[best]
        return candidates[best]

    def _optimise_coarsely(self, density: Density, start: Candidate, full_rank: bool) -> Candidate:
        """Alternate coarse ascents with centring updates until the centring converges."""
        q, density.centring = start.q, start.centring
        tolerance = _COARSE_TOLERANCE + self.posterior.size / (100 if density.row_count else 1000)
        if self.posterior.centring_size:
            if q.is_full_rank:
                q = Gaussian(q.mean, 1 / np.linalg.norm(np.linalg.inv(q.factor), axis=0))
            noise = self._draw_noise(self._count_pairs(density, False, 8))
            for _ in range(6):
                ascent = self._run_ascent(density, q, noise, tolerance, _ASCENT_STEPS // 2)
                old_centring = density.centring
                q, density.centring = _recentre_mean_field(density, ascent.q, self.rng)
                if ascent.is_stationary and _is_centring_close(density, q, old_centring):
                    break
            if not full_rank:
                return Candidate(q, density.centring, ascent.trace[-1])
        if full_rank and not q.is_full_rank:
            q = Gaussian(q.mean, np.diag(q.factor))
        noise = self._draw_noise(self._count_pairs(density, full_rank, 8))
        for _ in range(3):
            ascent = self._run_ascent(density, q, noise, tolerance, _ASCENT_STEPS)
            q = ascent.q
            if ascent.is_stationary:
                break
        return Candidate(q, density.centring, ascent.trace[-1])

    def refine_approximation(self, q: Gaussian, max_steps: int) -> Gaussian:
        """Maximise the ELBO for successive sets of draws until the optimum is stable, and add a finding.

        The distance between two optima estimates their Monte Carlo error. If it is too large, the draws are doubled.
        """
        density, size = self.full_density, self.posterior.size
        pairs = self._count_pairs(density, q.is_full_rank, 128)
        max_pairs = max(4 * pairs, min(_MAX_PAIRS, 2**21 // size, int(1e10 / density.cost)))
        # Newton's last step realises nearly all of its predicted gain; that of L-BFGS may not.
        is_costly_newton = q.is_full_rank and density.cost > _ESTIMATE_BUDGET
        tolerance = (_NEWTON_TOLERANCE if is_costly_newton else _FINE_TOLERANCE) + 1e-6 * size
        is_first_set, steps = True, 0
        while True:
            noise, start, is_stationary = self._draw_noise(pairs), q, False
            while not is_stationary and steps < max_steps:
                ascent = self._run_ascent(density, q, noise, tolerance, min(_ASCENT_STEPS, max_steps - steps))
                q, is_stationary, steps = ascent.q, ascent.is_stationary, steps + len(ascent.trace)
                if len(ascent.trace) == 1:
                    break
            name, distance = self._find_largest_change(start, q)
            if not is_stationary:
                self.findings.append(_report_non_convergence(name, distance, steps, steps >= max_steps))
                return q
            if not is_first_set and (distance < CONVERGENCE_TOLERANCE or 2 * pairs > max_pairs):
                self.findings.append(_check_monte_carlo_error(name, distance, 2 * pairs))
                return q
            pairs, is_first_set = pairs if is_first_set else 2 * pairs, False

    def _run_ascent(
        self, density: Density, q: Gaussian, noise: np.ndarray, tolerance: float, steps: int
    ) -> AscentResult:
        ascent = maximise_elbo(density, q, noise, tolerance, steps, self._get_preconditioner(density, q))
        if density is self.full_density:
            self.trace += ascent.trace
            self.sample_count = len(noise)
        return ascent

    def _get_preconditioner(self, density: Density, q: Gaussian) -> Preconditioner | None:
        """Return a mean field's preconditioner. A costly one is reused while `q` and the centring change little."""
        if q.is_full_rank:
            return None
        cached = self._cache if density.cost > _ESTIMATE_BUDGET else None
        is_current = cached and cached.density is density and _is_centring_close(density, q, cached.centring)
        if not (cached and is_current and self._find_largest_change(cached.q, q)[1] < 3):
            self._cache = Preconditioner.estimate(density, q)
        return self._cache

    def _count_pairs(self, density: Density, full_rank: bool, preferred: int) -> int:
        """Return the number of antithetic pairs, a multiple of LANES: the minimum, or up to `preferred` if cheap."""
        min_pairs = self.posterior.size + 2 if full_rank else LANES
        pairs = max(min_pairs, min(preferred, int(_ESTIMATE_BUDGET / density.cost)))
        return LANES * math.ceil(pairs / LANES)

    def _draw_noise(self, pairs: int) -> np.ndarray:
        return draw_antithetic_noise(pairs, self._order, self.rng)

    def _find_largest_change(self, old: Gaussian, new: Gaussian) -> tuple[str, float]:
        """Return the parameter whose means (in sds) or log sds changed most, and their root mean square change."""
        posterior_sd = new.sd.copy()
        if not new.is_full_rank and self._cache is not None:  # a mean field underestimates marginal sds
            posterior_sd[self._cache.indices] *= np.sqrt(np.diag(self._cache.inverse))
        changes = np.maximum(np.abs(new.mean - old.mean) / posterior_sd, np.abs(np.log(new.sd / old.sd)))
        rms_changes = {name: math.sqrt(np.mean(changes[i] ** 2)) for name, i in self._indices.items()}
        return max(rms_changes.items(), key=lambda item: item[1])

    def _refine_candidates(self, density: Density, candidates: list[Candidate]) -> list[Candidate]:
        """Optimise all `candidates` on the same draws, so that those on one curved ridge converge to one point."""
        noise = self._draw_noise(self._count_pairs(density, candidates[0].q.is_full_rank, 128))
        refined = []
        for candidate in candidates:
            q, density.centring = candidate.q, candidate.centring
            preconditioner = self._get_preconditioner(density, q)
            ascent = maximise_elbo(density, q, noise, _FINE_TOLERANCE, 5 * _ASCENT_STEPS, preconditioner)
            refined.append(Candidate(ascent.q, candidate.centring, ascent.trace[-1]))
        return refined

    def _detect_multimodality(self, density: Density, candidates: list[Candidate]) -> list[Finding]:
        """Return a failure if a distant candidate has an ELBO near the best and low density lies between them."""
        best = max(candidates, key=lambda candidate: candidate.elbo)
        density.centring = best.centring
        for other in candidates:
            if other is best or not other.elbo > best.elbo - 4:
                continue
            other_mean = _convert_mean_field(self.posterior, other.q, other.centring, best.centring).mean
            distances = np.abs(other_mean - best.q.mean) / best.q.sd
            if not distances.max() > 3:
                continue
            path_lp = density.evaluate_log_density(np.linspace(best.q.mean, other_mean, 2 * LANES))
            if path_lp.min() < min(path_lp[0], path_lp[-1]) - 2:
                name = next(name for name, indices in self._indices.items() if distances.argmax() in indices)
                return [_report_multimodality(name, float(distances.max()))]
        return []


def _is_centring_close(density: Density, q: Gaussian, other: np.ndarray) -> bool:
    """Return whether the centred fractions of `density.centring` and `other` agree at `q.mean`."""
    adapter = density.posterior.centring_adapter
    return not other.size or adapter.measure_change(q.mean[None], density.centring, other) <= 0.05


def _convert_mean_field(posterior: Posterior, q: Gaussian, old: np.ndarray, new: np.ndarray) -> Gaussian:
    """Convert `q` from centring `old` to `new`: transform the mean, and each hierarchy's conditional sds."""
    if np.array_equal(old, new):
        return Gaussian(q.mean, q.sd)
    blocks, sd = get_hierarchy_indices(posterior), q.sd.copy()
    probes = np.tile(q.mean, (1 + len(blocks), 1))
    for probe, indices in zip(probes[1:], blocks, strict=True):
        probe[indices] += sd[indices]
    converted = posterior.centring_adapter.convert_positions(probes, old, new)
    for probe, indices in zip(converted[1:], blocks, strict=True):
        sd[indices] = np.abs(probe[indices] - converted[0, indices])
    return Gaussian(converted[0], sd)


def _recentre_mean_field(density: Density, q: Gaussian, rng: Generator) -> tuple[Gaussian, np.ndarray]:
    """Return the mean field `q` converted to its optimal centring, and that centring."""
    points = q.mean + q.sd * rng.standard_normal((LANES, len(q.mean)))
    centring, _ = density.posterior.recentre_positions(points, density.centring, slice(None))
    new = _convert_mean_field(density.posterior, q, density.centring, centring)
    return (new, centring) if math.isfinite(new.entropy + new.mean.sum()) else (q, density.centring)


def _report_multimodality(name: str, distance: float) -> Finding:
    headline = "Multimodality: the approximation covers only one of several modes."
    evidence = (
        f"The starts found modes of comparable mass, {distance:.0f} standard deviations apart in `{name}`."
    )
    remedies = [Advice("For label switching, give the components an ordered prior (bv.Ordered)."), _USE_NUTS]
    return Finding("modes", "fail", distance, headline, remedies, evidence=evidence, subject=(name,))


def _report_non_convergence(name: str, distance: float, steps: int, reached_max_steps: bool) -> Finding:
    reason = "was still increasing" if reached_max_steps else "stopped increasing at a non-zero gradient"
    evidence = f"After {steps:,} steps the ELBO {reason}; `{name}` moved most."
    advice = Advice("Check for a discontinuity in the density, or a boundary that is not a declared support.")
    if reached_max_steps:
        identify = f"Check that the data or the prior identify `{name}`"
        advice = Advice(f"{identify}, and raise `max_steps`.", f"{identify}.")
    return _build_convergence_failure(name, distance, evidence, advice, _USE_NUTS)


def _check_monte_carlo_error(name: str, distance: float, sample_count: int) -> Finding:
    change = f"{sample_count:,} new draws moved the optimum by {distance:.3f} standard deviations"
    if distance < CONVERGENCE_TOLERANCE:
        return Finding("advi.convergence", "ok", distance, "ADVI converged.", evidence=f"{change} at most.")
    evidence = (
        f"{change} in `{name}`, and the limit is {CONVERGENCE_TOLERANCE}. The posterior is far from normal."
    )
    return _build_convergence_failure(name, distance, evidence, SetOption("method", ("nuts",)))


def _build_convergence_failure(name: str, distance: float, evidence: str, *remedies: Remedy) -> Finding:
    headline = "Non-convergence: ADVI has not converged to the maximum of the ELBO."
    return Finding(
        "advi.convergence", "fail", distance, headline, remedies, evidence=evidence, subject=(name,)
    )
