"""Affine analysis: decomposes a vector into fixed-effect columns and random effects indexed by group."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from bayesvet.graph.analysis.row_dependence import select_rows
from bayesvet.graph.node import Node, Op, as_node
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.structure import CONTRACT, SUM, TAKE, TRANSPOSE, apply_movement, reshape
from bayesvet.graph.traits import Trait

_MAX_TERM_COUNT = 2000


@dataclass
class AffineForm:
    """offset + sum(columns @ coefficients) + sum(column * effects[groups]).

    `shared` holds (columns, coefficients) pairs, and `grouped` holds (column, effects, groups) triples.
    """

    offset: np.ndarray
    shared: list[tuple[np.ndarray, Node]] = field(default_factory=list)
    grouped: list[tuple[np.ndarray, Node, np.ndarray]] = field(default_factory=list)


def decompose_affine(vector: Node, expand: bool = False) -> AffineForm | None:
    """Return the affine form of `vector`, or None if it has too many terms.

    A non-linear term is an effect with one group per row. With `expand`, `(a + u)[g]` is split into two terms.
    """
    form = AffineForm(np.zeros(vector.shape))
    stack = [(vector, np.ones(vector.shape), as_node(1.0))]  # `vector` is the sum of these products
    for _ in range(_MAX_TERM_COUNT):
        if not stack:
            return form
        node, column, scalar = stack.pop()
        node = e.strip_broadcast(node)
        op, args = node.op, node.args
        if node.is_constant and scalar.is_constant:
            form.offset += column * node.value * scalar.value
        elif node.is_constant:
            form.shared.append(((column * node.value)[:, None], reshape(scalar, 1)))
        elif node.size == 1:
            form.shared.append((column[:, None], reshape(node * scalar, 1)))
        elif op is e.add.op or op is e.subtract.op:
            stack += [(args[0], column, scalar), (args[1], column if op is e.add.op else -column, scalar)]
        elif op is e.negative.op:
            stack.append((args[0], -column, scalar))
        elif op is e.multiply.op and (pair := _match_operands(args, lambda arg: arg.is_constant)):
            data, operand = pair
            stack.append((operand, column * data.value, scalar))
        elif op is e.multiply.op and (pair := _match_operands(args, lambda arg: not arg.shape)):
            coefficient, operand = pair
            stack.append((operand, column, scalar * coefficient))
        elif expand and op is TAKE and args[0].ndim == 1 and _is_sum_or_product(args[0].op):
            stack.append((select_rows([args[0]], args[1].value)[0], column, scalar))
        elif op is TAKE:
            source, indices = _resolve_gather(node)
            form.grouped.append((column, reshape(source, -1) * scalar, indices))
        elif not _add_row_products(form, node, column, scalar):
            form.grouped.append((column, node * scalar, np.arange(len(column))))
    return None


def _is_sum_or_product(op: Op) -> bool:
    return Trait.BILINEAR in op.traits or (op.is_elementwise and Trait.LINEAR in op.traits)


def _resolve_gather(node: Node) -> tuple[Node, np.ndarray]:
    """Return the source array of a chain of gathers (u in `u[g][:, 0]`) and the flat indices read from it."""
    chain = [node]
    while (source := chain[-1].args[0]).ndim > 1 and source.op in (TAKE, TRANSPOSE):
        chain.append(source)
    indices = np.arange(source.size).reshape(source.shape)
    for step in reversed(chain):
        indices = apply_movement(step, indices)
    return source, indices


def _match_operands(args: tuple[Node, ...], predicate: Callable[[Node], bool]) -> tuple[Node, Node] | None:
    """Return the two `args` with one that satisfies `predicate` first, or None if neither does."""
    return next(((a, b) for a, b in (args, args[::-1]) if predicate(a)), None)


def _add_row_products(form: AffineForm, node: Node, column: np.ndarray, scalar: Node) -> bool:
    """Add `node` to `form` if it matches X @ b or sum(Z * u[g], axis=1), and return whether it does."""
    if node.op is SUM and node.args[0].op is e.multiply.op:
        operands = node.args[0].args
    elif node.op is CONTRACT:
        operands = node.args
    else:
        return False
    pair = _match_operands(operands, lambda arg: arg.is_constant and arg.shape[:-1] == column.shape)
    if pair is None or node.attr != (1,):
        return False
    design, other = column[:, None] * pair[0].value, pair[1]
    if other.shape == (1, design.shape[1]):  # the form that differentiation produces
        other = reshape(other, -1)
    if other.shape == design.shape[1:]:
        form.shared.append((design, other * scalar))
    elif other.op is TAKE and other.attr == 0 and other.shape == design.shape and other.args[0].ndim == 2:
        effects, groups = other.args
        form.grouped += [(z, effects[:, k] * scalar, groups.value) for k, z in enumerate(design.T)]
    else:
        return False
    return True
