"""Initial positions of chains, and gradient ascent for those that start far from the typical set."""

import math

import numpy as np
from numpy.random import Generator

from bayesvet.compiler.ir import LANES
from bayesvet.errors import InferenceError
from bayesvet.fits.state import Metric, State
from bayesvet.inference.density import describe_non_finite_term
from bayesvet.models.model import Draws
from bayesvet.posterior.posterior import Posterior

# Initial positions are uniform on (-radius, radius): small radii for large predictors, large for distant supports.
_INITIAL_RADII = (2.0, 0.2, 2e-2, 2e-4, 2e-6, 2e-9, 2e-12, 0.0)
_RETRY_RADII = (2.0, 5.0, 10.0, 30.0, 1e3, 1e6)
_MAX_ATTEMPTS = 60


def _evaluate_finite_density(
    posterior: Posterior, positions: np.ndarray, centring: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log density, as minus infinity where it or its gradient overflows, and the gradient."""
    lp, gradients = posterior.value_and_gradient(positions, centring)
    return np.where(np.isfinite(lp) & (np.abs(gradients) < 1e100).all(axis=1), lp, -np.inf), gradients


def draw_initial_positions(
    posterior: Posterior, count: int, centring: np.ndarray, rng: Generator
) -> np.ndarray:
    """Draw `count` positions, each at the largest radius at which the density is not extremely low."""
    directions = rng.uniform(-1, 1, (count, posterior.size))
    lp = np.array([_evaluate_finite_density(posterior, r * directions, centring)[0] for r in _INITIAL_RADII])
    max_lp = lp.max(axis=0)
    is_acceptable = lp >= max_lp - 1000 * (np.abs(max_lp) + posterior.size)
    positions = np.array(_INITIAL_RADII)[is_acceptable.argmax(axis=0), None] * directions
    is_valid = np.isfinite(max_lp)
    for attempt in range(_MAX_ATTEMPTS):
        if is_valid.all():
            return positions
        candidates = _RETRY_RADII[attempt % len(_RETRY_RADII)] * rng.uniform(-1, 1, positions.shape)
        if attempt % 2 and is_valid.any():  # near a valid position
            centres = positions[rng.choice(np.flatnonzero(is_valid), count)]
            candidates = centres + 0.7 ** (attempt // 2) * rng.uniform(-1, 1, positions.shape)
        is_finite = ~is_valid & np.isfinite(_evaluate_finite_density(posterior, candidates, centring)[0])
        positions[is_finite], is_valid = candidates[is_finite], is_valid | is_finite
    if is_valid.any():
        return np.where(is_valid[:, None], positions, positions[is_valid.argmax()])
    if posterior.marginalised_names:  # the model as written can name the observation
        posterior = Posterior(posterior.model)
        directions, centring = rng.uniform(-1, 1, (1, posterior.size)), np.zeros(posterior.centring_size)
    reason = describe_non_finite_term(posterior, directions[0], centring)
    raise InferenceError(
        f"No starting point has a finite density: at a typical one, {reason}. "
        "Check that the priors keep that term's arguments in range (a scale positive, a probability below 1)."
    )


def spawn_generators(seed: int | list[int], count: int) -> list[np.random.Generator]:
    return [np.random.Generator(np.random.SFC64(x)) for x in np.random.SeedSequence(seed).spawn(count)]


def build_initial_state(
    posterior: Posterior, chain_count: int, seed: int, draws: Draws | None = None
) -> State:
    """Return whole batches of chains, with non-centred hierarchies and a metric from the initial gradients.

    The chains start at random positions, or each at a draw of its own chain in `draws` (chain, draw, ...).
    """
    batch_count = math.ceil(chain_count / LANES)
    rng, *generators = spawn_generators(seed, batch_count + 1)
    centring = np.zeros(posterior.centring_size)
    positions = draw_initial_positions(posterior, batch_count * LANES, centring, rng)
    if draws is not None:
        source_count, draw_count = next(iter(draws.values())).shape[:2]
        indices = np.arange(len(positions)) % source_count, rng.integers(0, draw_count, len(positions))
        supplied = posterior.unconstrain({name: values[indices] for name, values in draws.items()}, centring)
        is_finite = np.isfinite(_evaluate_finite_density(posterior, supplied, centring)[0])
        positions[is_finite] = supplied[is_finite]
    gradient_size = np.median(np.abs(posterior.value_and_gradient(positions, centring)[1]), axis=0)
    scale = 1 / np.sqrt(np.maximum(np.nan_to_num(gradient_size), 1e-2))
    metric = Metric.diagonal(np.zeros(posterior.size), scale)
    return State(positions, centring, metric, np.full(len(positions), 0.25), generators)


@np.errstate(all="ignore")
def run_gradient_ascent(posterior: Posterior, state: State, steps: int) -> bool:
    """Run gradient ascent in whitened coordinates, with secant step lengths. Return whether any chain moved.

    Hamiltonian dynamics loses excess energy slowly. A chain in the typical set can gain only about half the dimension
    in log density, and is not moved, so the chains remain dispersed.

    A log or logit coordinate changes by at most 1 per step. Otherwise the gain in other coordinates could offset a
    jump to a scale of exp(-50) or a correlation of 1, where the density is flat and mixing is slow.
    """
    max_step = np.where(posterior.nonlinear_mask, 1.0, np.inf)
    metric, threshold = state.metric, 20 + 2 * posterior.size

    def evaluate(whitened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lp, gradients = _evaluate_finite_density(posterior, metric.to_position(whitened), state.centring)
        return lp, metric.to_whitened_gradient(gradients)

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ci,ci->c", a, b)[:, None]

    position = metric.to_whitened(state.positions)
    lp, gradient = evaluate(position)
    length, has_moved = np.ones((len(position), 1)), np.zeros(len(position), dtype=bool)
    for _ in range(steps):
        is_active = (length * dot(gradient, gradient))[:, 0] > threshold
        if not is_active.any():
            break
        current = metric.to_position(position)
        step = metric.to_position(position + length * gradient) - current
        trial = metric.to_whitened(current + np.clip(step, -max_step, max_step))
        trial_lp, trial_gradient = evaluate(trial)
        is_improved = is_active & (trial_lp > lp + threshold / 4)
        change = gradient - trial_gradient
        secant = np.abs(length * dot(gradient, change) / dot(change, change))
        secant = np.clip(np.nan_to_num(secant), length / 4, length * 8)
        length = np.where(is_improved[:, None], secant, length / 4)
        for values, trial_values in ((position, trial), (lp, trial_lp), (gradient, trial_gradient)):
            values[is_improved] = trial_values[is_improved]
        has_moved |= is_improved
    state.positions[has_moved] = metric.to_position(position[has_moved])
    return bool(has_moved.any())
