"""The scan of another sampler's fit, whose model is reconstructed from its replicates and a table.

The replicates give each row's mean and variance. The columns that explain those means are taken for the model's
predictors, and a normal, Bernoulli, Poisson or negative binomial distribution with those moments for its likelihood.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse
from scipy.special import logit

from bayesvet import distributions as d
from bayesvet.checks.misfit.columns import Column, Covariates, is_response_copy, read_table_columns
from bayesvet.checks.misfit.likelihood import RowLikelihood
from bayesvet.checks.misfit.linear_form import Block, Effect, LinearForm, build_group_matrix
from bayesvet.checks.misfit.projection import Projection, compute_inverse_root
from bayesvet.checks.misfit.scan_data import ScanData, order_rows
from bayesvet.checks.misfit.scores import compute_log_p
from bayesvet.checks.misfit.working_model import WorkingModel
from bayesvet.checks.predictive.replicates import read_stored_outcome, thin_draws
from bayesvet.errors import DataError, ModelError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.sources import StoredSource
from bayesvet.graph.node import Node, variable
from bayesvet.graph.ops.elementwise import exp
from bayesvet.results.remedy import Advice

if TYPE_CHECKING:
    import pandas as pd

_MAX_ELEMENTS = 2**24
_MAX_FIXED_WIDTH = 12
_MAX_PREDICTOR_COUNT = 30
_MIN_LOG_P = np.log(1e-5)


def read_stored_data(fit: Fit, name: str, table: pd.DataFrame | None) -> ScanData:
    """Return the data of the variable `name` of a fit without a model. `table` has one row for each observation."""
    if table is None:
        advice = Advice("Pass it as data=, or load the fit with model=.", "Give it with --data.")
        raise OptionError("A fit without its model needs the table of its predictors.", advice)
    outcome = read_stored_outcome(source := StoredSource(fit), name)
    y = outcome.recorded
    if y.ndim != 1 or np.isnan(y).any() or outcome.kind in ("ordinal", "categorical"):
        raise ModelError(
            f"Without its model, `{name}` must be a complete vector of numbers, counts or indicators."
        )
    if len(table) != len(y):
        raise DataError(f"`data` has {len(table):,} rows, but `{name}` has {len(y):,}.")
    indices = thin_draws(
        source.get_replicate_shape(name), int(np.clip(_MAX_ELEMENTS // len(y), 200, 4000))
    ).ravel()
    replicates = source.read_replicates(name, indices).astype(float)
    means, variances = replicates.mean(axis=0), replicates.var(axis=0) + 1e-300
    if outcome.kind == "binary":
        predictor = logit(means := (means * len(indices) + 0.5) / (len(indices) + 1))
        slopes = means * (1 - means)
    elif outcome.is_discrete or (
        replicates.min() > 0 and np.ptp(np.log(variances / means**2)) < np.ptp(np.log(variances))
    ):
        predictor = np.log(slopes := (means := means + 0.5 / len(indices)))
    else:
        predictor, slopes = means, np.ones(len(y))
    noise_sds = np.sqrt(np.maximum(variances, outcome.is_discrete / len(indices)) / len(indices)) / slopes
    columns = [
        x for x in read_table_columns(table, set()) if not np.array_equal(x.numbers, y) and np.ptp(x.numbers)
    ]
    covariates, form = _reconstruct_form(predictor, noise_sds, columns)
    covariates.unused = [column for column in covariates.unused if not is_response_copy(column, [y])]
    rows = order_rows(y, covariates, outcome.copy_counts)
    eta = variable("eta", rows.shape)
    distribution, is_shape_known = _match_distribution(
        outcome.kind, eta, predictor is means, replicates[:, rows]
    )
    model = WorkingModel.build(
        RowLikelihood.from_distribution(distribution, eta, y[rows]), form.select_rows(rows, 1)
    )
    model = replace(model, has_free_scale=not distribution.support.discrete)
    model = model.refit() if form.blocks else model  # The variances of group effects are not known yet.
    errors = model.estimate_effects()[1]
    effects = tuple(x._replace(sd=float(sd)) for x, sd in zip(form.effects.values(), errors, strict=True))
    return ScanData(
        name, model, covariates.select_rows(rows), effects, rows, table.index, is_shape_known=is_shape_known
    )


def _reconstruct_form(
    predictor: np.ndarray, noise_sds: np.ndarray, columns: list[Column]
) -> tuple[Covariates, LinearForm]:
    """Select, one at a time, the `columns` that explain more of `predictor` than its Monte Carlo error does."""
    covariates, row_count = Covariates(unused=columns, has_table=True), len(predictor)
    weights = 1 / np.clip(noise_sds, *np.quantile(noise_sds, [0.05, 0.95]))
    response, sd = weights * predictor, float(predictor.std())

    def encode_predictor(column: Column) -> np.ndarray:
        return column.numbers[:, None] if column.is_numeric else column.encode()

    def measure_gain(column: Column) -> tuple[float, int]:
        if column.width <= _MAX_FIXED_WIDTH:
            whitened = weights[:, None] * column.encode()
            projected = projection.apply(whitened)
            components = compute_inverse_root(whitened, projected, 1e-6).T @ (projected.T @ response)
            return float(components @ components), len(components)
        sums, norms = (np.bincount(column.numbers, weights * x) for x in (residuals, weights))
        return float(np.sum(sums**2 / norms)), column.width

    def compute_selection_log_p(option: tuple[Column, Column]) -> float:
        gain, df = measure_gain(option[1])
        residual_df = max(row_count - projection.rank - df, 1)
        variance = max((residuals @ residuals - gain) / residual_df, 1)
        return compute_log_p(gain / variance, df, residual_df) if df else 0.0

    for _ in range(_MAX_PREDICTOR_COUNT):
        fixed = np.hstack([np.ones((row_count, 1)), *map(encode_predictor, covariates.predictors)])
        matrices = [build_group_matrix(x.numbers, np.ones(row_count)) for x in covariates.groupings]
        random = sparse.hstack(matrices, format="csr") * (10 * sd) if matrices else None
        whitened_random = None if random is None else sparse.csr_array(sparse.diags_array(weights) @ random)
        projection = Projection(
            weights[:, None] * (fixed - fixed.mean(axis=0) * (np.ptp(fixed, axis=0) > 0)), whitened_random
        )
        residuals = projection.apply(response)
        options = [(x, x) for x in covariates.unused if x.width <= _MAX_FIXED_WIDTH or x.is_grouping]
        options += [
            (x, replace(x, values=x.groups)) for x in covariates.unused if x.is_numeric and x.is_grouping
        ]
        if (
            not options
            or compute_selection_log_p(best := min(options, key=compute_selection_log_p)) > _MIN_LOG_P
        ):
            break
        covariates.unused = [column for column in covariates.unused if column is not best[0]]
        (covariates.predictors if best[1].width <= _MAX_FIXED_WIDTH else covariates.groupings).append(best[1])
    form = LinearForm(predictor, np.zeros(row_count), fixed)
    coefficients = projection.root @ (projection.basis.T @ response)
    names = [
        column.label if column.is_numeric else f"{column.label}[{level}]"
        for column in covariates.predictors
        for level in (["all"] if column.is_numeric else column.groups.levels[1:])
    ]
    form.effects = {
        index: Effect(name, coefficients[index], 1.0)
        for index, name in enumerate(names[: len(coefficients) - 1], 1)
    }
    effects = 10 * sd * projection.sum_by_effect(residuals) if matrices else np.empty(0)
    for column, matrix in zip(covariates.groupings, matrices, strict=False):
        own, effects = np.split(effects, [matrix.shape[1]])
        form.blocks.append(Block(matrix * own.std(), column.numbers, np.ones(row_count), is_normal=False))
        form.random_part += matrix @ own
    return covariates, form


def _match_distribution(
    kind: str, eta: Node, is_identity: bool, replicates: np.ndarray
) -> tuple[d.Distribution, bool]:
    """Return a distribution with the moments of `replicates` (draw, row), and whether it has their shape too."""
    means, variances = replicates.mean(axis=0), replicates.var(axis=0) + 1e-300
    if kind == "binary":
        return d.Bernoulli(logit=eta), True
    ratio = variances.sum() / means.sum()
    if kind == "count" and ratio > 0.9:
        if ratio < 1.15:
            return d.Poisson(log_mean=eta), True
        return d.NegativeBinomial(
            log_mean=eta, shape=np.square(means).sum() / (variances - means).sum()
        ), False
    standardised = (replicates - means) / np.sqrt(variances)
    squares = np.square(standardised)
    is_normal = abs(np.mean(squares * standardised)) < 0.05 and abs(np.mean(squares * squares) - 3) < 0.25
    sds = np.sqrt(variances if np.log(variances).std() > 0.3 else variances.mean())
    return d.Normal(eta if is_identity else exp(eta), sds), bool(is_normal and is_identity)
