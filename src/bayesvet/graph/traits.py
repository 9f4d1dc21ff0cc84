"""The algebraic properties and the cost of an operation, which analyses and passes query."""

from enum import Flag, auto
from typing import NamedTuple


class Trait(Flag):
    """A property of an operation. Index arguments do not count as operands."""

    NONE = 0
    MOVES_DATA = auto()  # each output element is a copy of an element of the first argument
    LINEAR = auto()  # in all operands jointly
    BILINEAR = auto()  # linear in each of two operands, with the other fixed
    REDUCTION = auto()  # over the axes in `node.attr`
    SELECTS = auto()  # may ignore an operand element, whose NaN must then not reach the gradient
    PIECEWISE_CONSTANT = auto()
    NON_NEGATIVE = auto()
    UNIT_INTERVAL = auto()  # the result lies in [0, 1]
    CUBIC = auto()  # the cost per output element is multiplied by the row count


class Cost(NamedTuple):
    """The approximate cost of one output element, or one product of a contraction, relative to an addition."""

    compiled: float = 1
    numpy: float = 1


UNIT_COST = Cost()
