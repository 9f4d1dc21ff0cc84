"""The stopping rule of an automatic run: sample until R-hat and ESS pass, or more draws cannot make them pass."""

import math
from collections.abc import Iterator

import numpy as np

from bayesvet.inference.collector import DrawCollector
from bayesvet.inference.effect_draws import EFFECT_COST
from bayesvet.inference.mcmc.transition import Transition
from bayesvet.models.evaluation import estimate_cost
from bayesvet.stats.convergence import MAX_RHAT, MIN_ESS

MAX_SD_ERROR = 0.05  # relative; heavy tails may never reach it, so it causes at most two doublings
MIN_TOTAL_DRAWS = 4000
MAX_ITERATIONS = 10_000  # per chain
AUTOMATIC_DRAW_BYTES = 280 * 2**20  # above this, the draws are thinned
CHEAP_RUN_COST = 8e8  # operations, about 50 ms on each core


def count_min_draws(chain_count: int) -> int:
    return math.ceil(MIN_TOTAL_DRAWS / chain_count)


def choose_initial_draw_count(transition: Transition, collector: DrawCollector) -> int:
    """Return the draws per chain for 4,000 in all, or up to four times as many if they and their checks are cheap.

    The largest of many R-hats exceeds 1.01 by chance in short chains, so a large model starts with at least 500.
    Once effects are marginalised the draws are nearly independent, and more than 4,000 are not made for being cheap.
    """
    cost = transition.step_cost * transition.steps_per_iteration + 300 * collector.element_count
    cost += 8 * estimate_cost([y.log_likelihood for y in transition.posterior.model.observed.values()])
    max_multiplier = 1 if transition.posterior.marginalised_names else 4
    multiplier = int(np.clip(CHEAP_RUN_COST // (cost * MIN_TOTAL_DRAWS / 16), 1, max_multiplier))
    is_large = collector.sampled_element_count > 20 and collector.count_bytes(500) < AUTOMATIC_DRAW_BYTES
    return max(multiplier * count_min_draws(collector.chain_count), 500 if is_large else 0)


def generate_draw_counts(transition: Transition, collector: DrawCollector, notes: list[str]) -> Iterator[int]:
    """Yield each draw count that `collector` should reach next. If it ends unconverged, add the reason to `notes`.

    R-hat - 1 and 1 / ESS decay as 1 / draws, unless the chains never mix. The shortfall is the factor by which
    the worse of them exceeds its limit.
    """
    min_draws, shortfall = count_min_draws(collector.chain_count), math.inf
    while True:
        (rhat, ess), previous_shortfall = collector.measure_mixing(transition.state), shortfall
        rhat_excess = rhat - 1
        shortfall = max(rhat_excess / (MAX_RHAT - 1), MIN_ESS / ess)
        if shortfall < 1:
            draw_count, shortfall = 2 * collector.count, math.inf
            if not (
                draw_count <= 4 * choose_initial_draw_count(transition, collector)
                and collector.count_bytes(draw_count) < AUTOMATIC_DRAW_BYTES
                and collector.estimate_sd_error() > MAX_SD_ERROR
            ):
                return
        else:
            iterations, limit = collector.count * collector.thinning, max(MAX_ITERATIONS, 4 * min_draws)
            is_slow = shortfall > 0.8 * previous_shortfall or shortfall * iterations > 5 * limit
            if (has_stalled := rhat_excess > 0.1 and is_slow) or iterations >= limit:
                reason = "R-hat was not converging" if has_stalled else "that is the limit"
                notes.append(f"Sampling stopped after {iterations:,} iterations in each chain: {reason}.")
                return
            effect_cost = EFFECT_COST * (collector.element_count - collector.sampled_element_count)
            is_storage_costly = effect_cost > transition.step_cost * transition.steps_per_iteration
            growth = max(1.2 * shortfall, 2 if is_storage_costly else 1.5)
            draw_count = math.ceil(collector.count * min(growth, 3, limit / iterations))
            while draw_count // 2 >= min_draws and (
                is_storage_costly or collector.count_bytes(draw_count) > AUTOMATIC_DRAW_BYTES
            ):
                collector.thin_draws()
                draw_count = math.ceil(draw_count / 2)
        yield draw_count
