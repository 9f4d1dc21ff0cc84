"""Gibbs sampling: exact draws from the conditionals that are recognised as conjugate, and slice updates for the rest.

`conjugacy` finds the forms and `conditionals` makes the draws. This module plans the sweep.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bayesvet.compiler.ir import LANES
from bayesvet.compiler.kernel import Kernel, allocate_aligned
from bayesvet.errors import OptionError
from bayesvet.fits.record import Run
from bayesvet.fits.state import State
from bayesvet.graph.node import Node, index_node
from bayesvet.graph.ops.elementwise import add, guarded_multiply
from bayesvet.graph.ops.structure import scatter, take
from bayesvet.inference.density import build_density_kernel
from bayesvet.inference.mcmc import conditionals
from bayesvet.inference.mcmc.conditionals import BETA, GAMMA, JOINT_NORMAL, NORMAL, SLICE
from bayesvet.inference.mcmc.conjugacy import SOFTPLUS, U_SQUARED, Monomial, U, find_dependencies, infer_form
from bayesvet.inference.mcmc.sampler import McmcOptions
from bayesvet.inference.mcmc.synchronous import Batch, SynchronousTransition
from bayesvet.inference.mcmc.transition import Transition, build_record_dtype
from bayesvet.posterior.posterior import Posterior

MAX_BLOCK_SIZE = 100  # normal coordinates in one joint draw
_MIN_VECTORISED_SLICE_SIZE = 5  # independent coordinates for which a separate kernel is compiled


@dataclass(frozen=True)
class Options(McmcOptions):
    """`recentre` is off by default, because the variances of hierarchies are conjugate only as written."""

    recentre: bool = False
    can_marginalise = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_accept is not None:
            raise OptionError("Gibbs sampling accepts every draw, so it has no `target_accept`; omit it.")

    def build_transition(self, posterior: Posterior, state: State) -> Transition:
        return GibbsTransition(posterior, state)


@dataclass(frozen=True)
class Update:
    """One step of the sweep, for some coordinates of the position."""

    kind: int
    coordinates: np.ndarray
    kernel: Kernel
    rate: float = 0.0  # for GAMMA, the k for which exp(k u) is gamma

    @property
    def label(self) -> str:
        if self.kind == GAMMA:
            return {1.0: "gamma", -1.0: "inverse-gamma"}.get(self.rate, "generalised gamma")
        return {BETA: "beta", SLICE: "slice"}.get(self.kind, "normal")


class SweepPlan:
    """The `updates` of one sweep, and in `labels` the kind of update of each parameter."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior, self.density = posterior, build_density_kernel(posterior)
        self.updates: list[Update] = []
        self.labels: dict[str, str] = {}
        self._terms = [node for node, _ in posterior.terms.values()]
        blocks: list[dict[Node, np.ndarray]] = []  # jointly normal parameters, with their coordinates
        for name, coordinates in posterior.indices.items():
            free = posterior.free[name]
            if self._is_normal_block([free]):
                block = next((block for block in blocks if self._is_normal_block([*block, free])), None)
                if block is None:
                    blocks.append(block := {})
                block[free], self.labels[name] = coordinates, "normal"
            else:
                self._add_updates(free, coordinates)
                self.labels[name] = self.updates[-1].label
        for block in blocks:
            self.updates.append(Update(JOINT_NORMAL, np.concatenate(list(block.values())), posterior.kernel))

    def _is_normal_block(self, sources: list[Node]) -> bool:
        """Return whether `sources` are jointly normal given the rest, and few enough for one blocked draw."""
        form = infer_form(self._terms, sources) if sum(x.size for x in sources) <= MAX_BLOCK_SIZE else None
        return form is not None and U_SQUARED in form and form <= {U, U_SQUARED}

    def _add_updates(self, free: Node, coordinates: np.ndarray) -> None:
        """Add one update for all elements of `free` if they are independent, else one per column or per element."""
        elements = np.arange(free.size)
        subsets = [(elements, find_dependencies(self._terms, free, elements))]
        kind, rate = self._classify_conditional(free, independent=subsets[0][1] is not None)
        if subsets[0][1] is None and free.ndim > 1 and free.shape[-1] ** 2 <= free.size:
            columns = elements.reshape(-1, free.shape[-1]).T
            subsets = [(column, find_dependencies(self._terms, free, column)) for column in columns]
        kernel = self.density if kind == SLICE else self.posterior.kernel
        for subset, dependencies in subsets:
            indices = coordinates[subset]
            is_small = len(indices) < _MIN_VECTORISED_SLICE_SIZE or not dependencies
            if dependencies is None or (kind == SLICE and is_small):
                self.updates += [Update(kind, index, kernel, rate) for index in indices[:, None]]
            elif kind == SLICE:
                densities = self._compile_conditional_densities(dependencies, len(indices))
                self.updates.append(Update(kind, indices, densities))
            else:
                self.updates.append(Update(kind, indices, kernel, rate))

    def _classify_conditional(self, free: Node, independent: bool) -> tuple[int, float]:
        monomials = (infer_form(self._terms, [free], independent) or frozenset()) - {U}
        if len(monomials) == 1:
            (monomial,) = monomials
            if monomial == U_SQUARED:
                return NORMAL, 0.0
            if monomial == SOFTPLUS:
                return BETA, 0.0
            if monomial == Monomial(rate=monomial.rate):
                return GAMMA, float(monomial.rate)
        return SLICE, 0.0

    def _compile_conditional_densities(self, dependencies: dict[Node, np.ndarray], count: int) -> Kernel:
        """Compile, for each of `count` independent coordinates, the sum of the terms that depend on it."""
        sums = []
        for term, weights in self.posterior.terms.values():
            if term in dependencies:
                rows = np.flatnonzero(dependencies[term] >= 0)
                values = take(guarded_multiply(weights, term), rows)
                sums.append(scatter([values, index_node(dependencies[term].ravel()[rows])], (count,)))
        return Kernel(self.posterior.inputs, [reduce(add, sums)])


class GibbsTransition(SynchronousTransition):
    statistics = build_record_dtype(f8="lp", i8="n_steps")

    def __init__(self, posterior: Posterior, state: State) -> None:
        super().__init__(posterior, state, target_accept=1.0)
        self.plan = SweepPlan(posterior)
        self._coordinates = np.concatenate([update.coordinates for update in self.plan.updates])
        self.steps_per_iteration = 8.0 * len(self.plan.updates)

    def advance_batch(self, batch: Batch) -> None:
        plan, size = self.plan, self.posterior.size
        kernels = {plan.density, *(update.kernel for update in plan.updates)}
        scratches = {kernel: kernel.allocate_scratch() for kernel in kernels}
        addresses = {kernel: kernel.get_addresses(scratch) for kernel, scratch in scratches.items()}
        updates, end = np.zeros(len(plan.updates), conditionals.UPDATE), 0
        for row, update in enumerate(plan.updates):
            first, end = end, end + len(update.coordinates)
            updates[row] = (update.kind, first, end, *addresses[update.kernel], update.rate)
        block_size = min(size, MAX_BLOCK_SIZE)
        workspace = conditionals.Workspace(
            self.build_kernel_inputs(batch.start),
            allocate_aligned(size + 1, LANES),
            np.ascontiguousarray(self.state.metric.scale),
            np.zeros((size, LANES)),
            np.zeros((LANES, block_size, block_size)),
            np.zeros((size, LANES), conditionals.SLICE_STATE),
        )
        conditionals.run_sweeps(updates, self._coordinates, addresses[plan.density], workspace, batch)

    def record_tuning(self, run: Run, stats: dict[str, np.ndarray]) -> None:
        del run.tuned["step_size"]
        if "updates" in run.tuned:  # an extended fit
            return
        del run.tuned["target_accept"]
        run.tuned["updates"] = dict(self.plan.labels)
        names = defaultdict(list)
        for name, label in self.plan.labels.items():
            names[label].append(f"`{name}`")
        for label, parameter_names in names.items():
            description = "Slice updates" if label == "slice" else f"Exact {label} conditionals"
            run.notes.append(f"{description}: {', '.join(parameter_names)}.")
