"""`s(x)` and `t2(x, z)`: penalised splines. Their unpenalised part joins the population-level coefficients."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from bayesvet.distributions import Normal
from bayesvet.distributions.collinear import MAX_CHEAP_JOINT_SIZE, CollinearNormal
from bayesvet.errors import DataError, FormulaError
from bayesvet.formula.limits import MAX_BASIS_COLUMNS
from bayesvet.formula.parsing.algebra import Product
from bayesvet.formula.smoothing.splines import Margin, SplineKind, build_margin, infer_period
from bayesvet.formula.smoothing.tensor_product import build_block_transforms, evaluate_product
from bayesvet.formula.terms.base import Nodes, TermContext
from bayesvet.formula.terms.basis import BasisDesign, BasisTerm, DrawEvaluator, SizeOptions
from bayesvet.graph.node import Node, as_node

DEFAULT_SIZE = 10
DEFAULT_MARGIN_SIZE = 5
MAX_AUTOMATIC_SIZE = 160
MAX_AUTOMATIC_PRODUCT_SIZE = 400
# A basis is exhausted if the data determine this fraction of the prior variance of its roughest quarter.
MAX_DETERMINED_FRACTION = 0.6


@dataclass(frozen=True)
class SplineBasis:
    """`transforms` maps the product of the `margins` to each block, by level of `by=` and then by block suffix."""

    margins: Sequence[Margin]
    transforms: Mapping[str, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class SmoothTerm(BasisTerm[SplineBasis]):
    """`s(x, z)` is the tensor product too, since an isotropic smooth would depend on the units of x and z."""

    option_names = ("k", "bs", "by", "period")
    max_variable_count = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(self.periods) and "cc" not in self.kinds:
            raise FormulaError(f'{self.call.source} has a period, so it needs bs="cc".')

    @property
    def kinds(self) -> list[SplineKind]:
        default = "tp" if len(self.variables) == 1 else "cr"
        return cast(list[SplineKind], self.read_choices("bs", ("tp", "cr", "cc"), default))

    @property
    def periods(self) -> list[float | None]:
        return self.read_numbers("period", 1e-300, 1e300)

    @property
    def sizes(self) -> list[int]:
        """The size of each margin. As in mgcv, the one `k` of `s(x, z)` is that of the whole basis."""
        count = len(self.variables)
        sizes = self.read_numbers("k", 3, MAX_BASIS_COLUMNS, is_integer=True)
        if self.call.function == "s" and self.has_scalar_option("k"):
            sizes = [size and max(math.ceil(size ** (1 / count) - 1e-9), 3) for size in sizes]
        return [int(size or (DEFAULT_SIZE if count == 1 else DEFAULT_MARGIN_SIZE)) for size in sizes]

    def list_implied_products(self) -> list[Product]:
        """Return the products of the non-cyclic variables and `by=`, which the penalty leaves free."""
        linear = [variable for variable, kind in zip(self.variables, self.kinds, strict=True) if kind != "cc"]
        by = () if self.by is None else (self.by,)
        counts = range(0 if by else 1, len(linear) + 1)
        return [(*subset, *by) for count in counts for subset in itertools.combinations(linear, count)]

    def count_functions(self) -> int:
        return math.prod(self.sizes)

    def build_basis(
        self, variables: Sequence[np.ndarray], weights: np.ndarray, level_weights: Mapping[str, np.ndarray]
    ) -> SplineBasis:
        margins, is_used = [], weights > 0
        for values, kind, size, period in zip(variables, self.kinds, self.sizes, self.periods, strict=True):
            values = values[is_used]
            period = (period or infer_period(values)) if kind == "cc" else None
            if period and not np.any(np.round((values - values.min()) / period, 12) % 1):
                raise DataError(
                    f"With the period {period:g}, all rows are at one point of the cycle of {self.call.source}. "
                    "Set period= to the length of the cycle."
                )
            margins.append(build_margin(values, weights[is_used], kind, size, period))
        product = evaluate_product(margins, variables)
        rows_by_level = [level if level.any() else weights for level in level_weights.values()]
        transforms = build_block_transforms(margins, product, weights, rows_by_level)
        return SplineBasis(
            margins,
            {
                level: {level + self._format_block(kind): block for kind, block in blocks.items()}
                for level, blocks in zip(level_weights, transforms, strict=True)
            },
        )

    def _format_block(self, kind: str) -> str:
        """Name a block of a tensor product by the variables in which it is curved."""
        curved = [
            variable.source for variable, letter in zip(self.variables, kind, strict=True) if letter == "r"
        ]
        return "" if len(kind) == 1 else f"[{','.join(curved)}]"

    def evaluate_blocks(
        self, basis: SplineBasis, variables: Sequence[np.ndarray], multipliers: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        product = evaluate_product(basis.margins, variables)
        return {
            suffix: product @ transform * multipliers[level][:, None]
            for level, transforms in basis.transforms.items()
            for suffix, transform in transforms.items()
        }

    def declare_parameters(self, design: BasisDesign[SplineBasis], context: TermContext) -> Nodes:
        if not design.blocks:
            context.notes.append(
                f"{self.call.source} has only two distinct values, so it is a straight line."
            )
        return self.declare_sds(design, context, "sds")

    def declare_latent_parameters(
        self, design: BasisDesign[SplineBasis], nodes: Nodes, context: TermContext
    ) -> Nodes:
        result = {"unit": as_node(self.compute_unit(design, context))}
        for (suffix, block), (label, sd) in zip(design.blocks.items(), nodes.items(), strict=True):
            # The columns are orthogonal only if all rows are equally informative.
            is_joint = (
                context.mean
                and context.mean.has_auxiliary_formulas
                and block.shape[1] <= MAX_CHEAP_JOINT_SIZE
            )
            prior = (CollinearNormal if is_joint else Normal)(0, sd)
            result |= {
                suffix: self.declare_coefficients(design, suffix, label, prior, context),
                f"sd{suffix}": sd,
            }
        return result

    def find_rough_scales(self, design: BasisDesign[SplineBasis], nodes: Nodes) -> Mapping[Node, float]:
        """The sd at which a function in the roughest quarter of a block has a tenth of the predictor's unit."""
        scales = {}
        for suffix, block in design.blocks.items() if max(self.sizes) > DEFAULT_SIZE else ():
            first, rough = np.linalg.norm(block[:, [0, 3 * block.shape[1] // 4]], axis=0)
            if rough > 0:
                scales[nodes[f"sd{suffix}"]] = 0.1 * float(nodes["unit"].value) * min(first / rough, 1e4)
        return scales

    def list_larger_sizes(self, design: BasisDesign[SplineBasis]) -> list[tuple[float, ...]]:
        """Each step about doubles the basis, until a margin has a function for each distinct value."""
        counts = [max(len(margin.positions), 3) for margin in design.basis.margins]
        ratio, ladder = 2 ** (1 / len(counts)), [tuple(map(min, self.sizes, counts, strict=True))]
        while True:
            sizes = tuple(
                min(round(ratio * size), count) for size, count in zip(ladder[-1], counts, strict=True)
            )
            if (
                sizes == ladder[-1]
                or max(sizes) > MAX_AUTOMATIC_SIZE
                or math.prod(sizes) > MAX_AUTOMATIC_PRODUCT_SIZE
            ):
                return [*ladder[1:]]
            ladder.append(sizes)

    def propose_options(
        self, design: BasisDesign[SplineBasis], nodes: Nodes, evaluate: DrawEvaluator
    ) -> SizeOptions | None:
        """1 - Var(u_j) / sd^2 is the effective degrees of freedom of coefficient j."""
        if all(
            size >= len(margin.positions)
            for size, margin in zip(self.sizes, design.basis.margins, strict=True)
        ):
            return None
        for suffix, block in design.blocks.items():
            roughest = evaluate(nodes[suffix])[:, 3 * block.shape[1] // 4 :]
            prior_variance = np.median(evaluate(nodes[f"sd{suffix}"])) ** 2
            if 1 - roughest.var(axis=0).mean() / prior_variance > MAX_DETERMINED_FRACTION:
                return {"k": sizes[0]} if (sizes := self.list_larger_sizes(design)) else {}
        return None
