"""The interface between a Markov transition kernel and the warm-up and sampling loops."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from bayesvet.fits.record import Run
from bayesvet.fits.state import State
from bayesvet.inference.collector import Window
from bayesvet.posterior.posterior import Posterior

OPERATIONS_PER_SLICE = 2e8  # about 50 ms, after which Python can report progress or be interrupted
MIN_THREAD_COST = 3e5  # operations


class Adaptation(IntEnum):
    """How the step size adapts: not at all, in each chain separately (burn-in), or pooled over a batch."""

    FIXED, PER_CHAIN, POOLED = range(3)


def build_record_dtype(**fields: str) -> np.dtype:
    """Return an aligned record type. Each keyword is a NumPy type code, and its value lists the field names."""
    return np.dtype([(name, code) for code, names in fields.items() for name in names.split()], align=True)


def estimate_step_cost(gradient_cost: float, size: int, rank: int | np.ndarray) -> Any:
    """Return the operations per leapfrog step: the gradient, the tree, and a metric of each `rank`."""
    return gradient_cost + 1500 + size * (30 + 2.5 * np.minimum(rank, size / 2))


class Transition(ABC):
    """A Markov kernel that preserves `posterior`. It updates `state` in place, in batches of eight chains."""

    can_diverge: ClassVar[bool] = False  # whether it reports `diverging`, which a smaller step size reduces

    def __init__(self, posterior: Posterior, state: State, target_accept: float) -> None:
        self.posterior, self.state, self.target_accept = posterior, state, target_accept
        self.on_progress: Callable[[float], None] = lambda iteration_count: (
            None
        )  # within one `advance_chains`
        self.gradient_count = 0  # per chain, warm-up included
        self.steps_per_iteration = 8.0

    @property
    def step_cost(self) -> float:
        """The approximate operations per step and chain."""
        rank = len(self.state.metric.stretches)
        return float(estimate_step_cost(self.posterior.cost, self.posterior.size, rank))

    @abstractmethod
    def advance_chains(self, iterations: int, adaptation: Adaptation, max_steps: int | None = None) -> Window:
        """Return `iterations` draws per chain, with `lp` and `n_steps`, and gradients unless `adaptation` is FIXED.

        A kernel whose cost per iteration is adaptive takes at most about `max_steps` steps in each.
        """

    def record_tuning(self, run: Run, stats: dict[str, np.ndarray]) -> None:  # noqa: B027
        """Add the method's own tuning, notes and findings to a finished or extended `run`."""
