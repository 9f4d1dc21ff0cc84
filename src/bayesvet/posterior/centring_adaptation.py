"""The layout of the position and centring vectors, and numerical operations on the centring."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node, substitute
from bayesvet.models.evaluation import unflatten_points
from bayesvet.posterior.centring.estimation import estimate_centring
from bayesvet.posterior.centring.joint import JointEffects
from bayesvet.posterior.centring.reparameterisation import StandardisedEffects
from bayesvet.posterior.passes import Coordinates

type DensityValues = tuple[np.ndarray, np.ndarray]  # log densities (point,) and gradients (point, dimension)


def split_vector(vectors: np.ndarray, nodes: dict[str, Node]) -> dict[str, np.ndarray]:
    """Return views of the last axis of `vectors` with the shapes of `nodes`."""
    return dict(zip(nodes, unflatten_points(vectors, list(nodes.values())), strict=True))


class Layout:
    """The input nodes, by parameter name, that make up the position (`free`) and the centring (`centrings`)."""

    def __init__(self, coordinates: dict[str, Coordinates]) -> None:
        self.coordinates = coordinates
        self.free = {name: part.node for name, part in coordinates.items()}
        self.centrings = {name: x.centring for name, x in coordinates.items() if x.centring is not None}
        self.inputs = [*self.free.values(), *self.centrings.values()]
        self.size = sum(node.size for node in self.free.values())
        self.centring_size = sum(node.size for node in self.centrings.values())

    @cached_property
    def indices(self) -> dict[str, np.ndarray]:
        """The flat indices in a position of each non-empty parameter."""
        parts = split_vector(np.arange(self.size), self.free)
        return {name: indices.ravel() for name, indices in parts.items() if indices.size}

    def bind_inputs(self, positions: np.ndarray, centring: np.ndarray) -> dict[Node, np.ndarray]:
        centrings = split_vector(np.broadcast_to(centring, (len(positions), len(centring))), self.centrings)
        values = [*split_vector(positions, self.free).values(), *centrings.values()]
        return dict(zip(self.inputs, values, strict=True))


class CentringAdapter(Layout):
    """Estimates, compares and converts between centrings. `recovery` maps the parameters to graphs over `inputs`."""

    def __init__(self, coordinates: dict[str, Coordinates], recovery: dict[Node, Node]) -> None:
        super().__init__(coordinates)
        effects = {name: coordinates[name].effects for name in self.centrings}
        self._effects = {name: value for name, value in effects.items() if value is not None}
        self._entries = substitute([x for value in self._effects.values() for x in value.entries], recovery)

    def _evaluate_effects(
        self, positions: np.ndarray, centring: np.ndarray
    ) -> dict[str, StandardisedEffects | JointEffects]:
        """Return the effects of each adjustable hierarchy at `positions`, as arrays that broadcast together."""
        entries = iter(evaluate_batch(self._entries, self.bind_inputs(positions, centring), len(positions)))
        results = {}
        for name, effects in self._effects.items():
            values = [next(entries) for _ in effects.entries]
            padded = [np.expand_dims(x, tuple(range(1, 1 + values[-1].ndim - x.ndim))) for x in values]
            results[name] = effects.with_entries(padded)
        return results

    @np.errstate(all="ignore")
    def compute_fractions(self, positions: np.ndarray, centring: np.ndarray) -> dict[str, np.ndarray]:
        """Return how centred each element is: the fraction of its precision due to the data, averaged over rows."""
        parts, effects = split_vector(centring, self.centrings), self._evaluate_effects(positions, centring)
        return {name: effects[name].compute_fraction(part) for name, part in parts.items()}

    @np.errstate(all="ignore")
    def measure_change(self, positions: np.ndarray, old: np.ndarray, new: np.ndarray) -> float:
        """Return the root mean square change of the centred fractions, at `positions` in the `old` centring."""
        old_parts, new_parts = split_vector(old, self.centrings), split_vector(new, self.centrings)
        changes = [
            effects.compute_fraction(new_parts[name]) - effects.compute_fraction(old_parts[name])
            for name, effects in self._evaluate_effects(positions, old).items()
        ]
        return float(np.sqrt(np.mean(np.concatenate(changes, axis=None) ** 2)))

    @np.errstate(all="ignore")
    def convert_positions(self, positions: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Return the positions in the centring `new` of the points that are `positions` in the centring `old`."""
        converted, new_parts = positions.copy(), split_vector(new, self.centrings)
        views = split_vector(converted, self.free)
        for name, effects in self._evaluate_effects(positions, old).items():
            views[name][...] = effects.compute_position(new_parts[name])
        return converted

    @np.errstate(all="ignore")
    def estimate_centring(
        self,
        positions: np.ndarray,
        centring: np.ndarray,
        evaluate: Callable[[np.ndarray, np.ndarray], DensityValues],
    ) -> np.ndarray:
        """Return the centring in which the density `evaluate` is closest to standard normal near `positions`."""
        indices = split_vector(np.arange(self.size), self.free)
        slots = split_vector(np.arange(len(centring)), self.centrings)

        def compute_gradient(name: str, position_part: np.ndarray, centring_part: np.ndarray) -> np.ndarray:
            points, trial_centring = positions.copy(), centring.copy()
            points[:, indices[name]], trial_centring[slots[name]] = position_part, centring_part
            return evaluate(points, trial_centring)[1][:, indices[name]]

        rng, result = np.random.default_rng(0), np.empty_like(centring)
        for name, effects in self._evaluate_effects(positions, centring).items():
            gradient = partial(compute_gradient, name)
            if isinstance(effects, JointEffects):
                result[slots[name]] = effects.estimate_centring(centring[slots[name]], gradient)
            else:
                result[slots[name]] = estimate_centring(effects, centring[slots[name]], gradient, rng)
        return result
