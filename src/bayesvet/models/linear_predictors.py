"""How a regression's response depends on its linear predictors, as graphs over the fitted rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bayesvet.graph.node import Node
from bayesvet.models.random_effects import RandomEffect


@dataclass(frozen=True)
class PredictorGraph:
    """A linear predictor: `fitted`, as the likelihood has it, and `population`, without its `random_effects`."""

    fitted: Node
    population: Node
    random_effects: Sequence[RandomEffect]


@dataclass(frozen=True)
class ResponseStructure:
    """The parts of a response's distribution.

    Attributes:
        predictors: by distributional parameter, "" for the mean. Only a categorical mean has more than one.
        auxiliaries: the value of each other parameter of the family, a scalar or one for each row.
    """

    family: str
    link: str
    inverse_link: Callable[[Node], Node]
    predictors: Mapping[str, Sequence[PredictorGraph]]
    auxiliaries: Mapping[str, Node]
