"""The linear predictors of one formula: its terms, with their designs and parameters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bayesvet.formula.effect_sizes import widen_intercept
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.limits import MAX_DESIGN_CELLS, check_limit
from bayesvet.formula.terms.base import Nodes, Term, TermContext
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import broadcast
from bayesvet.models.model import Parameter


@dataclass(frozen=True)
class LinearPredictor:
    """`designs` and `nodes` have one entry for each of `terms`. `nodes` is empty until parameters are declared."""

    terms: Sequence[Term]
    designs: Sequence[object]
    row_count: int
    nodes: Sequence[Nodes] = ()

    @classmethod
    def build(
        cls, terms: Sequence[Term], evaluator: Evaluator, fitted: LinearPredictor | None = None
    ) -> Self:
        designs, cell_count = [], 0
        for index, term in enumerate(terms):
            designs.append(term.build_design(evaluator, None if fitted is None else fitted.designs[index]))
            cell_count += term.count_cells(designs[-1])
            check_limit(
                cell_count,
                MAX_DESIGN_CELLS,
                "cells in its group terms and smooths",
                "Let fewer slopes vary, or use smaller bases.",
            )
        return cls(terms, designs, len(evaluator.rows))

    def __iter__(self) -> Iterator[tuple[Term, object, Nodes]]:
        return zip(self.terms, self.designs, self.nodes, strict=True)

    def compute_offset(self) -> np.ndarray:
        offsets = (term.get_offset(design) for term, design in zip(self.terms, self.designs, strict=True))
        return sum((offset for offset in offsets if offset is not None), start=np.zeros(self.row_count))

    def declare_parameters(self, context: TermContext) -> Self:
        pairs = list(zip(self.terms, self.designs, strict=True))
        contexts = [context] * len(pairs)
        if size := math.hypot(*(term.estimate_mean_size(design, context) for term, design in pairs)):
            rule = widen_intercept(context.effect_size_rule, size)
            contexts[0] = replace(context, effect_size_rule=rule)  # The first term has the intercept.
        nodes = [
            term.declare_parameters(design, x) for (term, design), x in zip(pairs, contexts, strict=True)
        ]
        return replace(self, nodes=nodes)

    def declare_latent_parameters(self, context: TermContext) -> Self:
        nodes = [term.declare_latent_parameters(design, nodes, context) for term, design, nodes in self]
        return replace(self, nodes=nodes)

    def extend_to_rows(self, new_rows: LinearPredictor, parameters: dict[str, Parameter]) -> Self:
        """Return this predictor with the designs of `new_rows`. Add the effects of new groups to `parameters`."""
        moved = replace(self, designs=new_rows.designs, row_count=new_rows.row_count)
        return replace(
            moved, nodes=[term.extend_parameters(design, nodes, parameters) for term, design, nodes in moved]
        )

    def evaluate_rows(self) -> Node:
        return self.node

    @cached_property
    def node(self) -> Node:
        """The value of each row. It is cached, so that checks can find this same node in the likelihood."""
        value = as_node(offset if (offset := self.compute_offset()).any() else 0.0)
        for term, design, nodes in self:
            for summand in term.evaluate_rows(design, nodes):
                value = value + summand
        return broadcast(value, (self.row_count,))
