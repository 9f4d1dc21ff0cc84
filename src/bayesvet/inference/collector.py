"""Stores the draws of a run on the constrained scale, within a memory limit."""

from dataclasses import dataclass

import numpy as np

from bayesvet.errors import LimitError
from bayesvet.fits.fit import Fit
from bayesvet.fits.record import Run
from bayesvet.fits.state import State
from bayesvet.graph.node import Node, find_dependents, sort_nodes
from bayesvet.inference.effect_draws import EffectDraws
from bayesvet.models.evaluation import GraphFunction, flatten_points
from bayesvet.posterior.centring_adaptation import split_vector
from bayesvet.posterior.posterior import Posterior
from bayesvet.runtime.threads import split_row_blocks, thread_map
from bayesvet.stats.convergence import MAX_RHAT, MIN_ESS, Convergence, compute_convergence
from bayesvet.stats.screening import screen_convergence

MAX_DRAW_BYTES = 8 * 2**30
_EVENT_STATISTICS = ("diverging", "reached_max_treedepth", "unconverged", "irreversible")


@dataclass
class Window:
    """Consecutive draws of every chain: arrays (chain, draw, dimension) and statistics (chain, draw)."""

    positions: np.ndarray
    gradients: np.ndarray | None
    stats: dict[str, np.ndarray]


class DrawCollector:
    """Holds the parameters and derived quantities as (chain, draw, element), and the sampler statistics.

    One draw in `thinning` is stored. It is marked divergent if any draw of its thinning interval diverged.
    `values` lacks the variables that depend on marginalised effects; `draw_effects` adds those to `effects`.
    """

    def __init__(self, posterior: Posterior, chain_count: int, expected_draw_count: int) -> None:
        self.posterior, self.chain_count, self.thinning = posterior, chain_count, 1
        variables, self._call_count = posterior.variables, chain_count * expected_draw_count
        marginalised = [variables[name] for name in posterior.marginalised_names]
        dependents = find_dependents(sort_nodes(variables.values()), marginalised) if marginalised else set()
        self._nodes = {name: node for name, node in variables.items() if node not in dependents}
        self.effects = EffectDraws(
            posterior, {name: x for name, x in variables.items() if x in dependents}, chain_count
        )
        self.element_count = sum(node.size for node in variables.values())
        self.sampled_element_count = sum(node.size for node in self._nodes.values())
        self._constrain: GraphFunction | None = None
        self.clear()
        self.reserve_draws(expected_draw_count)  # raises before any sampling if the run is too large

    def clear(self) -> None:
        self._values, self.count = np.empty((self.chain_count, 0, self.sampled_element_count)), 0
        self.effects.select_draws(slice(0))
        self.stats: dict[str, np.ndarray] = {}
        self.convergence: dict[str, Convergence] = {}  # of the current draws, where it has been computed

    @property
    def values(self) -> np.ndarray:
        return self._values[:, : self.count]

    @property
    def divergence_rate(self) -> float:
        return float(self.stats["diverging"].mean())

    def count_bytes(self, draw_count: int) -> int:
        return 8 * self.chain_count * draw_count * self.element_count

    def reserve_draws(self, draw_count: int) -> None:
        if (byte_count := self.count_bytes(draw_count)) > MAX_DRAW_BYTES:
            raise LimitError(
                f"{self.chain_count} chains of {draw_count:,} draws of {self.element_count:,} values need "
                f"{byte_count / 2**30:.0f} GB, and the limit is {MAX_DRAW_BYTES // 2**30} GB. "
                "Ask for fewer draws or chains, or record fewer derived quantities."
            )
        if draw_count > self._values.shape[1]:
            buffer = np.empty((self.chain_count, draw_count, self.sampled_element_count))
            buffer[:, : self.count] = self.values
            self._values = buffer

    def restore_fit(self, fit: Fit, capacity: int) -> None:
        """Replace the stored draws by those of `fit`, and reserve `capacity` draws per chain."""
        self.clear()
        self.reserve_draws(capacity)
        self.stats, self.count, self.thinning = dict(fit.stats), fit.shape[1], fit.run.tuned["thinning"]
        point_count, derived = self.chain_count * self.count, self.posterior.model.derived
        draws = fit.parameter_draws | {name: fit[name].reshape(-1, *x.shape) for name, x in derived.items()}
        sampled, effects = (
            flatten_points([draws[name] for name in nodes], point_count)
            for nodes in (self._nodes, self.effects.nodes)
        )
        self.values[...] = sampled.reshape(self.values.shape)
        self.effects.restore_values(effects.reshape(*fit.shape, effects.shape[1]))

    def add_window(self, window: Window, centring: np.ndarray) -> None:
        """Store the draws of `window`. `centring` must be the same in every call."""
        positions = window.positions[: self.chain_count, self.thinning - 1 :: self.thinning]
        posterior, length = self.posterior, positions.shape[1]
        self.reserve_draws(end := self.count + length)
        if self._constrain is None:
            self._constrain = GraphFunction(
                posterior.build_outputs(list(self._nodes.values()), centring), self._call_count
            )
        constrain, width = self._constrain, self.sampled_element_count

        def store_chains(chains: slice) -> None:
            points = positions[chains].reshape(-1, posterior.size)
            values = constrain.flat(posterior.bind_inputs(points, centring), len(points))
            self._values[chains, self.count : end] = values.reshape(-1, length, width)

        thread_map(store_chains, split_row_blocks(self.chain_count, length * width))
        if self.effects.nodes:
            self.effects.positions = np.hstack([self.effects.positions[:, : self.count], positions])
        stats = _thin_stats({name: x[: self.chain_count] for name, x in window.stats.items()}, self.thinning)
        if self.stats:
            stats = {name: np.hstack([self.stats[name], values]) for name, values in stats.items()}
        self.stats, self.count, self.convergence = stats, end, {}  # one statement, in case of an interrupt

    def draw_effects(self, state: State) -> None:
        """Draw the marginalised effects of all stored draws that lack them, with a generator of `state`."""
        if self.effects.nodes:
            self.effects.complete_draws(self.count, state.centring, state.generators[0])

    def thin_draws(self) -> None:
        stats, count = _thin_stats(self.stats, 2), self.count // 2
        for chain in self._values:
            chain[:count] = chain[1 : self.count : 2].copy()
        self.effects.select_draws(slice(1, None, 2))
        self.stats, self.count, self.thinning = stats, count, self.thinning * 2

    def _split_variables(self, values: np.ndarray, nodes: dict[str, Node]) -> dict[str, np.ndarray]:
        """Split an array (..., element) into the reported variables."""
        return self.posterior.model.split_named_elements(split_vector(values, nodes))

    def build_fit(self, run: Run, state: State | None = None) -> Fit:
        model, values = self.posterior.model, split_vector(self.values, self._nodes)
        if state is not None:
            self.draw_effects(state)
        values |= split_vector(self.effects.values, self.effects.nodes)
        draws = model.split_named_elements({name: values[name] for name in self.posterior.variables})
        fit = Fit(draws, self.stats, model, run, model.dims, model.coords, state=state)
        if self.convergence:
            fit.cache["convergence"] = dict(self.convergence)
        return fit

    def estimate_sd_error(self) -> float:
        """Return the largest relative Monte Carlo error of a standard deviation, from between-chain variation."""

        def compute_variances(chains: slice) -> np.ndarray:
            with np.errstate(all="ignore"):
                deviations = self.values[chains] - self.values[chains, :1]
                means = np.einsum("cti->ci", deviations) / self.count
                return np.einsum("cti,cti->ci", deviations, deviations) / self.count - means**2

        blocks = split_row_blocks(self.chain_count, self.count * self.sampled_element_count)
        variances = np.vstack(thread_map(compute_variances, blocks))
        with np.errstate(all="ignore"):
            errors = variances.std(axis=0) / variances.mean(axis=0) / (2 * np.sqrt(self.chain_count))
        # A hidden variable, such as a horseshoe's local scale, is not reported and may have no variance.
        is_reported = np.repeat(
            [not name.startswith("_") for name in self._nodes], [x.size for x in self._nodes.values()]
        )
        return float(np.fmax.reduce(errors[is_reported], initial=0.0))

    def measure_mixing(self, state: State) -> tuple[float, float]:
        """Return the largest R-hat and the smallest ESS. The effects are drawn, and count, once the rest pass."""
        columns = [self._split_variables(column, self._nodes) for column in compute_convergence(self.values)]
        self.convergence = {name: Convergence(*(column[name] for column in columns)) for name in columns[0]}
        rhat, ess = self._find_extremes()
        if self.effects.nodes and rhat < MAX_RHAT and ess > MIN_ESS:
            self.draw_effects(state)
            for name, draws in self._split_variables(self.effects.values, self.effects.nodes).items():
                is_exact = name in self.posterior.marginalised_names
                self.convergence[name] = (screen_convergence if is_exact else compute_convergence)(draws)
            return self._find_extremes()
        return rhat, ess

    def _find_extremes(self) -> tuple[float, float]:
        rhat, bulk, tail, *_ = (
            np.concatenate(x, axis=None) for x in zip(*self.convergence.values(), strict=True)
        )
        return float(np.fmax.reduce(rhat, initial=1.0)), float(
            np.fmin.reduce(np.fmin(bulk, tail), initial=np.inf)
        )


def _thin_stats(stats: dict[str, np.ndarray], thinning: int) -> dict[str, np.ndarray]:
    thinned = {}
    for name, values in stats.items():
        intervals = values[:, : values.shape[1] // thinning * thinning].reshape(len(values), -1, thinning)
        thinned[name] = np.any(intervals, axis=2) if name in _EVENT_STATISTICS else intervals[:, :, -1]
    return thinned
