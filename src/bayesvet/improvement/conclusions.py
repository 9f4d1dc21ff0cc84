"""Whether an effect holds, changes in size or reverses between two models."""

from typing import Literal, NamedTuple

import numpy as np

from bayesvet.results.formatting import format_with_common_precision

type Kind = Literal["holds", "changes in size", "reverses"]

KINDS: tuple[Kind, ...] = ("holds", "changes in size", "reverses")
_MIN_SHIFT = 0.25  # of the wider interval, which is about one sd
_MIN_CROSSING_SHIFT = 0.12  # An end of an interval can cross zero by Monte Carlo error alone.
_MIN_RELATIVE_SHIFT = 0.1
_MIN_WIDTH_RATIO = 1.2


class Interval(NamedTuple):
    median: float
    lower: float
    upper: float

    @property
    def width(self) -> float:
        return self.upper - self.lower

    @property
    def sign(self) -> int:
        """1 or -1 if the interval excludes zero, and otherwise 0."""
        return int(self.lower > 0) - int(self.upper < 0)


class Conclusion(NamedTuple):
    """What becomes of the effect `label`, as its `kind` and as a `sentence` with the figures."""

    label: str
    kind: Kind
    sentence: str

    @property
    def severity(self) -> int:
        return KINDS.index(self.kind)


def draw_conclusion(label: str, old: Interval, new: Interval, model_name: str) -> Conclusion:
    """Compare the effect `label` in the original model, `old`, with `new` in `model_name`.

    It reverses if the intervals lie on opposite sides of zero. It changes in size if only one excludes zero, or if
    the median moves by a quarter of the wider interval and a tenth of its size. Otherwise it holds.
    """
    width, shift = max(old.width, new.width), abs(new.median - old.median)
    has_crossed = old.sign != new.sign and np.abs(np.subtract(old, new)).max() > _MIN_CROSSING_SHIFT * width
    has_moved = shift > max(_MIN_SHIFT * width, _MIN_RELATIVE_SHIFT * abs(old.median))
    kind: Kind = (
        "reverses" if old.sign * new.sign < 0 else "changes in size" if has_crossed or has_moved else "holds"
    )
    remark, ratio = "", new.width / old.width if old.width else 1.0
    if has_crossed and kind != "reverses":
        remark = f", and its interval now {'excludes' if new.sign else 'includes'} zero"
    elif not 1 / _MIN_WIDTH_RATIO < ratio < _MIN_WIDTH_RATIO:
        remark = f", with an interval {ratio:.2g} times as wide"
    before, after = (
        "{} ({} to {})".format(*format_with_common_precision(x, min(old.width, new.width) / 4))
        for x in (old, new)
    )
    sentence = f"The effect `{label}` {kind}{remark}: from {before} to {after} in {model_name}."
    return Conclusion(label, kind, sentence)
