"""Reads a fitted linear predictor from the graph as X b + Z u, with flat b and standard normal u.

Rows of the matrices are stacked: index i K + k holds channel k of row i, where K is 1 unless the response is
categorical. The prior covariance of a set of group effects is their posterior mean square.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesvet.checks.misfit.likelihood import MEAN_ARGUMENTS, unwrap_distribution
from bayesvet.distributions import Distribution, MultivariateNormal, Normal
from bayesvet.distributions.supports import REAL
from bayesvet.errors import ModelError
from bayesvet.fits.fit import Fit
from bayesvet.graph.analysis.affine import AffineForm, decompose_affine
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.graph.node import Node, find_inputs, substitute, variable
from bayesvet.graph.ops import elementwise as e
from bayesvet.graph.ops.structure import TAKE
from bayesvet.models.evaluation import count_draws, get_input_values
from bayesvet.models.model import Draws, Model
from bayesvet.models.roles import Role

_MAX_DENSE_LEVEL_COUNT = 100
_MAX_COMPONENT_COUNT = 20  # principal components that stand for a non-linear term
_FLAT_PRIOR_MULTIPLIER = 100.0
_MAX_NAMED_SIZE = 2000


class Effect(NamedTuple):
    """A coefficient: its name, and its posterior mean and sd."""

    name: str
    mean: float
    sd: float


@dataclass(frozen=True, eq=False)
class Block:
    """Columns of Z that share one variance. Group effects also have the group (`codes`) and `slope` of each row."""

    matrix: sparse.csr_array
    codes: np.ndarray | None = None
    slope: np.ndarray | None = None
    is_normal: bool = True

    def select_rows(self, rows: np.ndarray, stacked_rows: np.ndarray) -> Block:
        codes, slope = (None if x is None else x[rows] for x in (self.codes, self.slope))
        return Block(self.matrix[stacked_rows], codes, slope, self.is_normal)


@dataclass(eq=False)
class LinearForm:
    """`predictor` and its `random_part` Z u are posterior means. `effects` names some columns of `fixed`, by index.

    `is_nonlinear` says whether some columns only approximate a term that is not linear in its parameters.
    """

    predictor: np.ndarray
    random_part: np.ndarray
    fixed: np.ndarray
    blocks: list[Block] = field(default_factory=list)
    effects: dict[int, Effect] = field(default_factory=dict)
    is_nonlinear: bool = False

    def select_rows(self, rows: np.ndarray, channel_count: int) -> LinearForm:
        stacked = (rows[:, None] * channel_count + np.arange(channel_count)).ravel()
        blocks = [block.select_rows(rows, stacked) for block in self.blocks]
        arrays = self.predictor[stacked], self.random_part[stacked], self.fixed[stacked]
        return LinearForm(*arrays, blocks, self.effects, self.is_nonlinear)


def build_group_matrix(codes: np.ndarray, values: np.ndarray, level_count: int = 0) -> sparse.csr_array:
    """Return the matrix whose row i has `values[i]` in the column `codes[i]`."""
    shape = len(codes), level_count or int(codes.max()) + 1
    return sparse.csr_array((np.asarray(values, float), codes, np.arange(len(codes) + 1)), shape=shape)


def find_predictor(distribution: Distribution, row_count: int) -> Node:
    """Return the linear predictor of a model function: the argument that sets the mean, less its inverse link."""
    inner = unwrap_distribution(distribution)
    arguments = {name: vars(inner)[name] for name in MEAN_ARGUMENTS if name in inner.arguments}
    for name, argument in arguments.items():
        if inner.arguments[name].ndim or argument.is_constant:
            continue
        node = e.strip_broadcast(argument)
        while node.op.is_elementwise and node.op not in (e.add.op, e.subtract.op):
            operands = [arg for arg in node.args if not arg.is_constant]
            if name in ("rate", "a"):  # These also hold a factor for the dispersion.
                operands = [arg for arg in operands if arg.size > 1] or operands
            if len(operands) != 1 or operands[0].shape != node.shape:
                break
            if node.op is e.multiply.op and operands[0].op is TAKE:  # a varying slope
                break
            node = operands[0]
        return e.broadcast(node, (row_count,))
    raise ModelError(f"No argument of {type(inner).__name__} is a linear predictor of the mean.")


def build_linear_form(fit: Fit, nodes: Sequence[Node], draws: Draws, has_cutpoints: bool) -> LinearForm:
    """Return the form of the linear predictors `nodes`, from a subset `draws` of the parameter draws of `fit`."""
    model = fit.require_model("The misfit scan")
    reader = _FormReader(model, draws)
    effects, forms = _index_effects(fit, model, draws), []
    for node in nodes:
        form, coefficient_draws = reader.read(node, has_cutpoints)
        for index, values in enumerate(coefficient_draws):
            if (effect := effects.get(values[:3].tobytes())) and np.ptp(form.fixed[:, index]) > 0:
                form.effects[index] = effect
        forms.append(form)
    return forms[0] if len(forms) == 1 else _stack_channels(forms)


def _index_effects(fit: Fit, model: Model, draws: Draws) -> dict[bytes, Effect]:
    """Return each element of the top-level parameters, keyed by its first `draws`, which identify it in a graph."""
    top_level = {name: draws[name] for name in model.metadata.top_level_names}
    effects = {}
    for name, values in model.split_named_elements(top_level).items():
        if not name.startswith("_") and values[0].size <= _MAX_NAMED_SIZE:
            all_draws = fit[name].reshape(-1, values[0].size)
            keys, means, sds = values[:3].reshape(-1, values[0].size).T, all_draws.mean(0), all_draws.std(0)
            for key, label, mean, sd in zip(keys, fit.labels(name), means, sds, strict=True):
                if sd > 0:
                    effects[key.tobytes()] = Effect(label, float(mean), float(sd))
    return effects


def _stack_channels(forms: Sequence[LinearForm]) -> LinearForm:
    units, blocks, effects, start = np.eye(len(forms))[..., None], [], dict[int, Effect](), 0
    for form, unit in zip(forms, units, strict=True):
        blocks += [replace(x, matrix=sparse.csr_array(sparse.kron(x.matrix, unit))) for x in form.blocks]
        effects |= {start + index: effect for index, effect in form.effects.items()}
        start += form.fixed.shape[1]
    return LinearForm(
        np.column_stack([form.predictor for form in forms]).ravel(),
        np.column_stack([form.random_part for form in forms]).ravel(),
        np.hstack([np.kron(form.fixed, unit) for form, unit in zip(forms, units, strict=True)]),
        blocks,
        effects,
    )


class _FormReader:
    """Evaluates the terms of affine forms at `draws`. A latent parameter is split into its prior mean and the rest."""

    def __init__(self, model: Model, draws: Draws) -> None:
        self.draw_count, self.values = count_draws(draws), get_input_values(model, draws)
        self.roles = {
            model.parameters[name].node: entry.role for name, entry in model.metadata.parameters.items()
        }
        self.replacements: dict[Node, Node] = {}
        self.normal_inputs: set[Node] = set()
        for parameter in model.parameters.values():
            form = parameter.prior.hierarchy() if parameter.prior.support is REAL else None
            deviation = parameter.node
            is_group_effect = self.roles[parameter.node] is Role.GROUP_EFFECT
            if form and is_group_effect and not (form.loc.is_constant and not form.loc.value.any()):
                deviation = variable(parameter.name, parameter.shape)
                self.values[deviation] = self._evaluate(parameter.node - form.loc)
                self.roles[deviation] = Role.GROUP_EFFECT
                self.replacements[parameter.node] = substitute([form.loc], self.replacements)[0] + deviation
            if isinstance(parameter.prior, Normal | MultivariateNormal):
                self.normal_inputs.add(deviation)

    def _evaluate(self, node: Node) -> np.ndarray:
        return evaluate_batch([node], self.values, self.draw_count)[0]

    def _find_latent_inputs(self, node: Node) -> Mapping[Node, Role]:
        latent_roles = (Role.GROUP_EFFECT, Role.LATENT_PROCESS, Role.BASIS_COEFFICIENTS)
        return {x: self.roles[x] for x in find_inputs([node]) if self.roles[x] in latent_roles}

    def read(self, node: Node, has_cutpoints: bool) -> tuple[LinearForm, list[np.ndarray]]:
        """Return the form of `node`, and the draws of the coefficients of its leading fixed columns."""
        affine = decompose_affine(substitute([node], self.replacements)[0], expand=True)
        if affine is None:
            raise ModelError("The linear predictor has too many terms to be decomposed.")
        row_count = len(affine.offset)
        form = LinearForm(affine.offset.copy(), np.zeros(row_count), np.empty((row_count, 0)))
        columns, coefficient_draws = [form.fixed], []
        for design, coefficients in affine.shared:
            values = self._evaluate(coefficients)
            form.predictor += (summand := design @ values.mean(axis=0))
            if self._find_latent_inputs(coefficients) and design.shape[1] > 1:
                variances = np.square(values).mean(axis=0)
                sds = np.sqrt(np.maximum(variances, np.median(variances)))
                form.blocks.append(Block(sparse.csr_array(design * sds)))
                form.random_part += summand
            else:
                columns.append(design)
                coefficient_draws += list(np.array(values.T))
        columns += self._read_grouped_terms(affine, form)
        form.fixed = np.hstack([*columns, np.ones((row_count, int(has_cutpoints)))])
        return form, coefficient_draws

    def _read_grouped_terms(self, affine: AffineForm, form: LinearForm) -> list[np.ndarray]:
        """Add the grouped terms of `affine` to `form`. Return the fixed columns of those that are not random."""
        row_count, columns = len(affine.offset), []
        by_grouping: dict[tuple[bytes, bool], list[tuple[sparse.csr_array, np.ndarray]]] = defaultdict(list)
        for effects, matrix in _merge_memberships(affine):
            used = np.unique(matrix.indices)
            matrix, values = matrix[:, used], self._evaluate(effects)[:, used]
            form.predictor += (summand := matrix @ values.mean(axis=0))
            latent_inputs, is_per_row = self._find_latent_inputs(effects), len(used) == row_count
            is_exchangeable = set(latent_inputs.values()) == {Role.GROUP_EFFECT}
            if is_exchangeable and (not is_per_row or all(x.size >= row_count for x in latent_inputs)):
                is_normal = self.normal_inputs.issuperset(latent_inputs)
                by_grouping[matrix.indices.tobytes(), is_normal].append((matrix, values))
                form.random_part += summand
            elif is_per_row and latent_inputs:
                raise ModelError("The mean has a latent process, or is not linear in its group effects.")
            elif is_per_row:
                count = min(sum(x.size for x in find_inputs([effects])), _MAX_COMPONENT_COUNT)
                columns.append(matrix @ _compute_components(values, count))
                form.is_nonlinear = True
            elif len(used) <= _MAX_DENSE_LEVEL_COUNT:
                columns.append(matrix.toarray())
            else:
                form.blocks.append(Block(matrix * (_FLAT_PRIOR_MULTIPLIER * values.std())))
        for (_, is_normal), terms in by_grouping.items():
            form.blocks += [replace(block, is_normal=is_normal) for block in _build_group_blocks(terms)]
        return columns


def _merge_memberships(affine: AffineForm) -> list[tuple[Node, sparse.csr_array]]:
    """Return each vector of effects with its design. Terms that read the same elements, as in `mm`, are summed."""
    terms: list[tuple[Node, sparse.csr_array]] = []
    for column, effects, codes in affine.grouped:
        matrix = build_group_matrix(codes, column, effects.size)
        for index, (other_effects, other) in enumerate(terms):
            if other_effects is effects and np.isin(codes, other.indices).any():
                terms[index] = effects, other + matrix
                break
        else:
            terms.append((effects, matrix))
    return terms


def _compute_components(values: np.ndarray, count: int) -> np.ndarray:
    """Return `count` principal components of `values` (draw, row), which span their Jacobian to first order."""
    deviations = values[: 8 * count] - values.mean(axis=0)
    _, singular_values, components = np.linalg.svd(deviations, full_matrices=False)
    return components[:count][singular_values[:count] > 1e-8 * singular_values[0]].T


def _build_group_blocks(terms: Sequence[tuple[sparse.csr_array, np.ndarray]]) -> list[Block]:
    """Return one block for each of the correlated `terms` of a grouping, by a square root that ignores their order."""
    matrices, values = [matrix for matrix, _ in terms], np.stack([draws.ravel() for _, draws in terms])
    covariance = values @ values.T / values.shape[1]
    sds = np.sqrt(np.diag(covariance))
    eigenvalues, vectors = np.linalg.eigh(covariance / np.outer(sds, sds))
    root = sds[:, None] * (vectors * np.sqrt(np.maximum(eigenvalues, 0))) @ vectors.T
    blocks = []
    for own, loadings in zip(matrices, root.T, strict=True):
        matrix = sum(
            (other * x for other, x in zip(matrices[1:], loadings[1:], strict=True)),
            matrices[0] * loadings[0],
        )
        is_single_membership = (np.diff(own.indptr) == 1).all()
        blocks.append(Block(matrix, own.indices, own.data) if is_single_membership else Block(matrix))
    return blocks
