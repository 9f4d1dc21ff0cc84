"""The linear mixed model that approximates a fit near its posterior mean, and that can be expanded without sampling.

With scores d and information W = L L', the whitened working response z = L'(eta + W⁻¹d) has

    z = X b + Z u + e,   u, e standard normal,   P = V⁻¹ - V⁻¹X (X'V⁻¹X)⁺ X'V⁻¹,   V = I + Z Z'.

The residual r = P z has covariance P, which holds the Var[U] term of every score test. Scores are averaged over the
posterior sd of the group effects by a two-point rule, which removes the leading bias of a Laplace approximation.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from bayesvet.checks.misfit.likelihood import RowLikelihood
from bayesvet.checks.misfit.linear_form import Block, LinearForm
from bayesvet.checks.misfit.projection import Projection, orthonormalise

_MAX_PREDICTOR_SD = 1.5
_MAX_STEP = 1.5  # in a row's linear predictor, on the scale of a log or a logit
_MAX_ITERATION_COUNT = 6
_MIN_RESIDUAL_VARIANCE = 0.05  # Below it, the model interpolates a row.


def rank_values(values: np.ndarray) -> np.ndarray:
    """Return the mid-rank of each of `values`, as a fraction. Values that differ only by rounding are tied."""
    rounded = np.round((values - values.min()) / (np.ptp(values) or 1), 11)
    _, codes, counts = np.unique(rounded, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts / 2) / len(values))[codes]


def _build_block_diagonal(blocks: np.ndarray) -> sparse.csr_array:
    row_count, size, _ = blocks.shape
    indices = np.broadcast_to(np.arange(row_count * size).reshape(row_count, 1, size), blocks.shape)
    return sparse.csr_array((blocks.ravel(), indices.ravel(), np.arange(0, blocks.size + 1, size)))


def _factorise(information: np.ndarray) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return L' and L⁻¹, where L L' is the `information` (row, channel, channel) with a small ridge."""
    information = np.nan_to_num(information, posinf=0)
    ridge = 1e-9 * (np.median(np.trace(information, axis1=1, axis2=2)) or 1)
    if information.shape[1] == 1:
        factor = np.sqrt(np.maximum(information, ridge))
        return _build_block_diagonal(factor), _build_block_diagonal(1 / factor)
    factor = np.linalg.cholesky(information + ridge * np.eye(information.shape[1]))
    return _build_block_diagonal(factor.mT), _build_block_diagonal(np.linalg.inv(factor))


@dataclass(frozen=True, eq=False)
class Linearisation:
    """The `likelihood` near `predictor`. Both arrays are stacked; `sd` is that of the predictor's group effects."""

    likelihood: RowLikelihood
    predictor: np.ndarray
    sd: np.ndarray | None = None

    @property
    def eta(self) -> np.ndarray:
        return self.predictor.reshape(len(self.likelihood.y), -1, 1)

    @cached_property
    def quadrature_points(self) -> np.ndarray:
        """The values of eta over which scores are averaged, as (row, channel, point)."""
        if self.sd is None:
            return self.eta
        return self.eta + np.minimum(self.sd, _MAX_PREDICTOR_SD).reshape(self.eta.shape) * [-1, 1]

    @cached_property
    def factors(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """L' and L⁻¹ of the averaged information."""
        points = np.split(self.quadrature_points, self.quadrature_points.shape[-1], axis=-1)
        return _factorise(np.mean([self.likelihood.compute_information(eta) for eta in points], axis=0))

    @cached_property
    def information(self) -> np.ndarray:
        return self.factors[0].diagonal() ** 2

    @cached_property
    def scores(self) -> np.ndarray:
        """L⁻¹d of the data."""
        scores = self.likelihood.compute_scores(self.quadrature_points).mean(axis=-1)
        return self.factors[1] @ np.nan_to_num(scores.ravel(), posinf=0, neginf=0)

    @cached_property
    def _plug_in_inverse(self) -> sparse.csr_array:
        return self.factors[1] if self.sd is None else replace(self, sd=None).factors[1]

    def whiten_replicates(self, replicates: np.ndarray) -> np.ndarray:
        """Return the standardised scores of `replicates` that were simulated at `eta`."""
        scores = self.likelihood.compute_scores(self.eta, replicates)
        return self._plug_in_inverse @ scores.reshape(len(self.predictor), -1)

    @cached_property
    def normal_scores(self) -> np.ndarray | None:
        return self.likelihood.compute_normal_scores(self.eta)


@dataclass(frozen=True, eq=False)
class WorkingModel:
    """An immutable working model. An expansion replaces some fields, and calls `refit`.

    Attributes:
        fixed: X before whitening. `effect_map` turns coefficients of its leading columns into the named effects.
        random_part: Z u at the point of linearisation, before whitening.
        row_scales: multiply the whitened rows. They model the residual sd, and 0 deletes a row.
        effect_shifts: how far `refit` has moved the named effects.
        is_quadratic: whether the log likelihood is quadratic in eta, so that one linearisation is exact.
        has_free_scale: whether a common factor of V is estimated from the residuals.
        innovation_filter: turns serially correlated whitened rows into independent ones.
        is_ranked: whether the residuals are replaced by their normal scores, which removes skewness and heavy tails.
    """

    linearisation: Linearisation
    fixed: np.ndarray
    effect_map: np.ndarray
    blocks: tuple[Block, ...]
    random_part: np.ndarray
    row_scales: np.ndarray
    effect_shifts: np.ndarray
    is_quadratic: bool
    has_free_scale: bool
    innovation_filter: sparse.csr_array | None = None
    is_ranked: bool = False

    @classmethod
    def build(cls, likelihood: RowLikelihood, form: LinearForm) -> Self:
        basis, coefficient_map = orthonormalise(form.fixed)
        linearisation = Linearisation(likelihood, form.predictor)
        step = 1 / np.sqrt(linearisation.information).reshape(linearisation.eta.shape)
        scores = likelihood.compute_scores(linearisation.eta + step * [-1, 0, 1]) * step
        is_quadratic = bool(np.allclose(np.diff(scores), -1, atol=1e-5))
        model = cls(
            linearisation,
            basis,
            coefficient_map[list(form.effects)],
            tuple(form.blocks),
            form.random_part,
            np.ones(len(form.predictor)),
            np.zeros(len(form.effects)),
            is_quadratic,
            has_free_scale=not likelihood.is_discrete
            and likelihood.has_dispersion
            and likelihood.graphs.accepts_responses,
        )
        if is_quadratic or not form.blocks:
            return model
        return replace(model, linearisation=replace(linearisation, sd=model._compute_predictor_sd()))

    @property
    def likelihood(self) -> RowLikelihood:
        return self.linearisation.likelihood

    @property
    def channel_count(self) -> int:
        return len(self.fixed) // len(self.likelihood.y)

    @cached_property
    def is_active(self) -> np.ndarray:
        return self.row_scales > 0

    def _transform(self, values: np.ndarray | sparse.csr_array) -> np.ndarray | sparse.csr_array:
        scaled = _build_block_diagonal(self.row_scales[:, None, None]) @ values
        return scaled if self.innovation_filter is None else self.innovation_filter @ scaled

    @cached_property
    def whitening(self) -> sparse.csr_array:
        """Maps columns on the scale of eta to whitened ones."""
        return self._transform(self.linearisation.factors[0])

    def stack_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return `columns` (row, column) with a separate coefficient for each channel."""
        return columns if self.channel_count == 1 else np.kron(columns, np.eye(self.channel_count))

    def stack_matrix(self, matrix: sparse.csr_array) -> sparse.csr_array:
        count = self.channel_count
        return matrix if count == 1 else sparse.csr_array(sparse.kron(matrix, sparse.eye_array(count)))

    @cached_property
    def _random_design(self) -> sparse.csr_array | None:
        return sparse.hstack([block.matrix for block in self.blocks], format="csr") if self.blocks else None

    @cached_property
    def projection(self) -> Projection:
        random = None if self._random_design is None else self.whitening @ self._random_design
        return Projection(self.whitening @ self.fixed, random)

    @cached_property
    def block_slices(self) -> list[slice]:
        ends = np.cumsum([block.matrix.shape[1] for block in self.blocks], dtype=int)
        return [slice(end - block.matrix.shape[1], end) for block, end in zip(self.blocks, ends, strict=True)]

    @cached_property
    def block_diagonals(self) -> list[np.ndarray]:
        """The diagonal of Z Z' for each block, after whitening."""
        return [(self.whitening @ block.matrix).power(2).sum(axis=1) for block in self.blocks]

    @cached_property
    def residual_variances(self) -> np.ndarray:
        """The diagonal of P, or 0 in a row that is deleted."""
        return np.maximum(self.projection.diagonal, 0) * self.is_active

    @cached_property
    def standardisers(self) -> np.ndarray:
        """1 / sd of each residual, or 0 if the model interpolates or deletes the row."""
        variances = self.residual_variances
        return (variances > _MIN_RESIDUAL_VARIANCE) / np.sqrt(np.maximum(variances, _MIN_RESIDUAL_VARIANCE))

    @cached_property
    def response(self) -> np.ndarray:
        """z, less the current X b."""
        response = self.whitening @ self.random_part + self._transform(self.linearisation.scores)
        if not self.is_ranked:
            return response
        residuals, is_used = self.projection.apply(response), self.standardisers > 0
        standardised = (residuals * self.standardisers)[is_used]
        scale = np.ptp(np.quantile(standardised, [0.2, 0.8])) / (2 * ndtri(0.8)) or standardised.std()
        response[is_used] += (scale * ndtri(rank_values(standardised)) - standardised) / self.standardisers[
            is_used
        ]
        return response

    @cached_property
    def residuals(self) -> np.ndarray:
        return self.projection.apply(self.response)

    @cached_property
    def unranked(self) -> Self:
        return replace(self, is_ranked=False)

    @cached_property
    def shape_residuals(self) -> np.ndarray:
        """Residuals that are normal under a continuous model: `residuals`, with quantile residuals for scores."""
        linearisation = self.linearisation
        if self.is_quadratic or self.likelihood.is_discrete or linearisation.normal_scores is None:
            return self.residuals
        if self.is_ranked:
            ranks = ndtri(rank_values(self.unranked.shape_residuals))
            return ranks * np.sqrt(self.residual_variances)
        difference = self._transform(linearisation.normal_scores - linearisation.scores)
        return self.residuals + self.projection.apply(difference)

    @property
    def degrees_of_freedom(self) -> int:
        return int(self.is_active.sum()) - self.projection.rank

    @cached_property
    def sum_of_squares(self) -> float:
        return float(self.residuals @ self.response)

    @property
    def scale(self) -> float:
        """The estimated sd of a whitened error."""
        return (
            float(np.sqrt(self.sum_of_squares / max(self.degrees_of_freedom, 1)))
            if self.has_free_scale
            else 1.0
        )

    @property
    def fixed_predictor(self) -> np.ndarray:
        """The linear predictor without its group effects, as (row, channel)."""
        return (self.linearisation.predictor - self.random_part).reshape(-1, self.channel_count)

    @cached_property
    def effect_loadings(self) -> np.ndarray:
        """E such that the effects move by E G'z and have covariance E E'. G is `projection.basis`."""
        return self.effect_map @ self.projection.root[: self.effect_map.shape[1]]

    def estimate_effects(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the named effects, relative to their posterior means, and their standard errors."""
        shifts = self.effect_shifts + self.effect_loadings @ (self.projection.basis.T @ self.response)
        return shifts, self.scale * np.linalg.norm(self.effect_loadings, axis=1)

    def maximise_likelihood(self, basis: np.ndarray) -> float:
        """Return the maximum log likelihood over the scalar auxiliaries and the orthonormal whitened columns `basis`.

        The model must have no group effects, and no modified rows.
        """
        eta, scores, inverse = (
            self.linearisation.eta,
            self.linearisation.scores,
            self.linearisation.factors[1],
        )
        for iteration in range(3):
            if iteration:
                scores = inverse @ np.nan_to_num(self.likelihood.compute_scores(eta).ravel())
            step = inverse @ (basis @ (basis.T @ scores))
            eta = eta + (step if self.likelihood.kind == "real" else step.clip(-1, 1)).reshape(eta.shape)
        return self.likelihood.update_auxiliaries(eta, self.is_active)[1]

    @cached_property
    def maximum_log_likelihood(self) -> float:
        return self.maximise_likelihood(self.projection.basis)

    def _compute_predictor_sd(self) -> np.ndarray | None:
        if self._random_design is None:
            return None
        return np.sqrt(self.projection.compute_random_variances(self._random_design))

    def add_columns(self, columns: np.ndarray) -> Self:
        """Return the model with further fixed `columns`, which are stacked, refitted."""
        return replace(self, fixed=np.hstack([self.fixed, columns])).refit()

    def delete_rows(self, rows: np.ndarray) -> Self:
        if self.innovation_filter is not None:  # A deleted row would still enter its successor's innovation.
            return self.add_columns(
                self.stack_columns(1.0 * (np.arange(len(self.likelihood.y))[:, None] == rows))
            )
        row_scales = self.row_scales.reshape(-1, self.channel_count).copy()
        row_scales[rows] = 0
        return replace(self, row_scales=row_scales.ravel()).refit()

    def refit(self) -> Self:
        """Return the model after Fisher scoring, with Fellner-Schall updates of its variances."""
        model = self
        for iteration in range(_MAX_ITERATION_COUNT):
            model, change = model._take_step(updates_auxiliaries=iteration == 1)
            if change < 0.15:
                break
        return model

    def _take_step(self, updates_auxiliaries: bool) -> tuple[Self, float]:
        """Return the next iterate, and the largest change in a log variance or in a standardised predictor."""
        projection, residuals, blocks, row_scales = (
            self.projection,
            self.residuals,
            self.blocks,
            self.row_scales,
        )
        random_step, change = -self.random_part, 0.0
        if projection.random is not None:
            effects, traces = projection.random.T @ residuals, projection.compute_random_traces()
            ratios = [
                effects[x] @ effects[x] / np.maximum(traces[x].sum(), 0.005 * len(traces[x]))
                for x in self.block_slices
            ]
            ratios = np.clip(ratios, 0.05, 20).tolist()
            blocks = tuple(replace(x, matrix=x.matrix * r**0.5) for x, r in zip(blocks, ratios, strict=True))
            random_step = self._random_design @ effects - self.random_part
            change = float(np.abs(np.log(ratios)).max())
            if self.has_free_scale:
                ratio = max(residuals @ residuals / self.residual_variances.sum(), 1e-6)
                row_scales, change = row_scales / np.sqrt(ratio), max(change, abs(np.log(ratio)))
        model = replace(self, blocks=blocks, row_scales=row_scales)
        if self.is_quadratic or self.is_ranked:
            return model, change
        coefficients = projection.root @ (projection.basis.T @ self.response)
        step = self.fixed @ coefficients + random_step
        standardised_step = np.abs(step * np.sqrt(self.linearisation.information))[self.is_active].max()
        largest_step = np.abs(step[self.is_active]).max()
        fraction = (
            min(1.0, _MAX_STEP / largest_step) if largest_step and self.likelihood.kind != "real" else 1.0
        )
        linearisation = Linearisation(
            self.likelihood, self.linearisation.predictor + fraction * step, self._compute_predictor_sd()
        )
        if updates_auxiliaries:
            is_active = self.is_active[:: self.channel_count]
            likelihood = self.likelihood.update_auxiliaries(linearisation.quadrature_points, is_active)[0]
            linearisation = replace(linearisation, likelihood=likelihood)
        if not np.isfinite(self.likelihood.compute_log_density(linearisation.eta)).all():
            return model, 0.0  # The step leaves the domain of the link.
        shifts = self.effect_shifts + fraction * self.effect_map @ coefficients[: self.effect_map.shape[1]]
        random_part = self.random_part + fraction * random_step
        model = replace(model, linearisation=linearisation, random_part=random_part, effect_shifts=shifts)
        return model, max(change, float(standardised_step))
