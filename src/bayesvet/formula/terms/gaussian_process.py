"""`gp(x)`: a Gaussian process, approximated by a Hilbert-space basis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.distributions import LogNormal, Normal
from bayesvet.distributions.collinear import MAX_CHEAP_JOINT_SIZE, CollinearNormal
from bayesvet.formula.limits import MAX_GP_FUNCTIONS
from bayesvet.formula.priors import set_sampler_origin
from bayesvet.formula.smoothing.extrapolation import declare_prior_draw, extrapolate_process
from bayesvet.formula.smoothing.kernels import KERNELS, HilbertBasis, Kernel
from bayesvet.formula.terms.base import Nodes, TermContext
from bayesvet.formula.terms.basis import BasisDesign, BasisTerm, DrawEvaluator, SizeOptions
from bayesvet.graph.node import Node, as_node
from bayesvet.graph.ops.elementwise import sqrt
from bayesvet.models.model import Parameter

# Lengths are in multiples of the range of the variable.
DEFAULT_BOUNDARY = 1.25
MEDIAN_LENGTH_SCALE = 0.2  # of the default prior
_DEFAULT_RESOLUTION = 0.07  # the shortest length scale that the default basis represents
MAX_AUTOMATIC_SIZE = 400
MAX_AUTOMATIC_BOUNDARY = 10.0
# Of the 5% quantile of an sd to its median. Below it the process may be absent, and then has no length scale to suit.
_MIN_SD_RATIO = 0.25
_MIN_SPECTRAL_DENSITY = 1e-10  # The squared exponential's would underflow, and a prior's sd must be positive.


@dataclass(frozen=True)
class GaussianProcessTerm(BasisTerm[HilbertBasis]):
    """With an intercept or `by=`, the process is centred over the fitted rows, which leaves its mean to them."""

    has_intercept: bool = True
    option_names = ("k", "c", "cov", "by")
    max_variable_count = 1

    @property
    def kernel(self) -> Kernel:
        return KERNELS[self.read_choices("cov", list(KERNELS), "exp_quad")[0]]

    @property
    def boundary(self) -> float:
        """The half-width of the basis's domain. As in brms, `c` multiplies the whole range."""
        return self.read_numbers("c", 0.6, 100)[0] or DEFAULT_BOUNDARY

    def count_functions(self) -> int:
        default = math.ceil(self.kernel.functions_per_length_scale * self.boundary / _DEFAULT_RESOLUTION)
        return int(
            self.read_numbers("k", 3, MAX_GP_FUNCTIONS, is_integer=True)[0] or min(default, MAX_GP_FUNCTIONS)
        )

    def build_basis(
        self, variables: Sequence[np.ndarray], weights: np.ndarray, level_weights: Mapping[str, np.ndarray]
    ) -> HilbertBasis:
        (x,), width = variables, float(np.ptp(variables[0]))
        weighted_range = float(np.ptp(x[weights > 0])) / width
        basis = HilbertBasis(float(x.min()), width, weighted_range, self.boundary, self.count_functions(), {})
        values = basis.evaluate_basis(as_node(basis.standardise_values(x))).value
        is_centred = self.has_intercept or self.by is not None
        means = {suffix: is_centred * (w @ values) / (w.sum() or 1) for suffix, w in level_weights.items()}
        return replace(basis, means=means)

    def evaluate_blocks(
        self, basis: HilbertBasis, variables: Sequence[np.ndarray], multipliers: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The sines are 0 beyond the edge of `basis`, where `evaluate_rows` extrapolates."""
        positions = basis.standardise_values(variables[0])
        values = basis.evaluate_basis(as_node(positions)).value * (np.abs(positions) <= basis.edge)[:, None]
        return {
            suffix: (values - basis.means[suffix]) * multiplier[:, None]
            for suffix, multiplier in multipliers.items()
        }

    def declare_parameters(self, design: BasisDesign[HilbertBasis], context: TermContext) -> Nodes:
        median, nodes = MEDIAN_LENGTH_SCALE * design.basis.weighted_range * design.basis.width, {}
        for label, sd in self.declare_sds(design, context, "sdgp").items():
            default = set_sampler_origin(LogNormal(math.log(median), 1), median)
            nodes[f"sd {label}"] = sd
            nodes[f"length {label}"] = self.declare_scale("lscale", label, default, context)
        return nodes

    def declare_latent_parameters(
        self, design: BasisDesign[HilbertBasis], nodes: Nodes, context: TermContext
    ) -> Nodes:
        labels, result = [key.removeprefix("sd ") for key in nodes if key.startswith("sd ")], {}
        for suffix, label in zip(design.blocks, labels, strict=True):
            sd, length_scale = nodes[f"sd {label}"], nodes[f"length {label}"] / design.basis.width
            density = self.kernel.compute_spectral_density(design.basis.frequencies, length_scale)
            scale = sd * sqrt(density + _MIN_SPECTRAL_DENSITY)
            # The smaller the part of the domain that the data cover, the more alike the sines are over them.
            is_joint = design.basis.boundary > DEFAULT_BOUNDARY or design.basis.size <= MAX_CHEAP_JOINT_SIZE
            prior = (CollinearNormal if is_joint else Normal)(0, scale)
            result[suffix] = self.declare_coefficients(design, suffix, label, prior, context)
            result |= {
                f"sd{suffix}": sd,
                f"length{suffix}": length_scale,
                f"lscale{suffix}": nodes[f"length {label}"],
            }
        return result

    def extend_parameters(
        self, design: BasisDesign[HilbertBasis], nodes: Nodes, parameters: dict[str, Parameter]
    ) -> Nodes:
        if not _find_outer_rows(design).any():
            return nodes
        draws = {
            f"draw{key}": declare_prior_draw(str(nodes[key].attr), self.kernel, parameters)
            for key in design.blocks
        }
        return {**nodes, **draws}

    def evaluate_rows(self, design: BasisDesign[HilbertBasis], nodes: Nodes) -> list[Node]:
        """Slopes need a graph that is the same in every row, so the extrapolation is masked rather than indexed."""
        summands, is_outer = super().evaluate_rows(design, nodes), _find_outer_rows(design)
        positions = design.basis.standardise_values(design.variables[0])
        for suffix, multiplier in design.multipliers.items() if is_outer.any() else ():
            arguments = (nodes[part + suffix] for part in ("", "sd", "length", "draw"))
            values = extrapolate_process(positions, design.basis, self.kernel, *arguments)
            summands.append(as_node(1.0 * is_outer * multiplier) * values)
        return summands

    def find_rough_scales(self, design: BasisDesign[HilbertBasis], nodes: Nodes) -> Mapping[Node, float]:
        """The shortest length scale that the basis represents, if that is well below the default basis's."""
        basis = design.basis
        shortest = self.kernel.functions_per_length_scale * basis.boundary / basis.size
        suffixes = design.blocks if shortest < 0.75 * _DEFAULT_RESOLUTION else ()
        return {nodes[f"lscale{suffix}"]: shortest * basis.width for suffix in suffixes}

    def list_larger_sizes(self, design: BasisDesign[HilbertBasis]) -> list[tuple[float, ...]]:
        sizes = {min(design.basis.size * ratio, MAX_AUTOMATIC_SIZE) for ratio in (2, 4, 8)}
        return [(size,) for size in sorted(sizes) if size > design.basis.size]

    def propose_options(
        self, design: BasisDesign[HilbertBasis], nodes: Nodes, evaluate: DrawEvaluator
    ) -> SizeOptions | None:
        """The basis must suit the central 60% of each length scale. It cuts off tails, so a new one has a margin."""
        basis, kernel = design.basis, self.kernel
        sds = {suffix: np.quantile(evaluate(nodes[f"sd{suffix}"]), [0.05, 0.5]) for suffix in design.blocks}
        draws = [
            evaluate(nodes[f"length{key}"])
            for key, (low, median) in sds.items()
            if low > _MIN_SD_RATIO * median
        ]
        if not draws:
            return None
        shortest, short = np.quantile(draws, [0.05, 0.2], axis=1).min(axis=1)
        long, longest = np.quantile(draws, [0.8, 0.95], axis=1).max(axis=1)
        is_narrow = 0.5 + kernel.margin * long > basis.boundary
        if not is_narrow and kernel.functions_per_length_scale * basis.boundary / short <= basis.size:
            return None
        boundary = min(math.ceil(10 * (0.5 + 2 * kernel.margin * longest)) / 10, MAX_AUTOMATIC_BOUNDARY)
        boundary = boundary if is_narrow else basis.boundary
        size = math.ceil(1.2 * kernel.functions_per_length_scale * boundary / shortest)
        return {"k": (max(min(size, MAX_AUTOMATIC_SIZE), basis.size),), "c": (boundary,)}


def _find_outer_rows(design: BasisDesign[HilbertBasis]) -> np.ndarray:
    """Return whether each row is beyond an edge of the basis."""
    return np.abs(design.basis.standardise_values(design.variables[0])) > design.basis.edge
