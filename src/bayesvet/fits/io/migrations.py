"""Reads files of format 1, which record neither the default priors nor the weights of their regression."""

import re

import numpy as np
import pandas as pd

from bayesvet.fits.io.serialisation import Json
from bayesvet.fits.record import FitRecord
from bayesvet.formula.column_scales import ColumnScales, find_related_columns
from bayesvet.formula.design import DesignMatrix
from bayesvet.formula.effect_sizes import PredictorScale
from bayesvet.formula.parsing.migration import migrate_format_1_formula
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.models.model import Model
from bayesvet.posterior.posterior import Posterior

type Arrays = dict[str, np.ndarray]

_COMPARED_DRAWS = 8  # The last of each chain.


def migrate_format_1(description: Json, table: Arrays, row_dim: str) -> tuple[Json, Arrays]:
    """Return the `description` and `table` of a regression's file in format 2, with its default priors unresolved.

    Every rewrite of a format-1 formula or of its columns belongs here.
    """
    stored = description["regression"]
    used_names = [column["name"] for column in stored["columns"]]
    table_columns = stored["table_columns"] or used_names  # They were stored only for a formula with `.`.
    regression: Json = {key: stored[key] for key in ("family", "priors", "prior_scale", "functions")} | {
        "formula": migrate_format_1_formula(stored["formula"], table_columns),
        "format_1_coding": True,
        "dot_columns": [name for name in table_columns if name in used_names],
        "resolved_priors": {},
        "predictor_means": {},
        "parameter_priors": {},
        "columns": stored["columns"],
        "row_dim": row_dim,
        "note": stored["dropped"],
        "anonymous_note": stored["dropped"].partition(" Their labels are ")[0],
        "are_labels_withheld": False,
        "has_replaced_values": False,
    }
    positions = _infer_positions(pd.Index(table["row_labels"]), stored["dropped"])
    return description | {"regression": regression, "row_positions": {row_dim: positions}}, table


def _infer_positions(labels: pd.Index, note: str) -> np.ndarray:
    """Return `labels` if they can be positions in the table that `note` counts, and otherwise 0, 1, ..."""
    counts = re.match(r"Dropped [\d,]+ of ([\d,]+) rows", note)
    row_count = int(counts[1].replace(",", "")) if counts else len(labels)
    are_positions = (
        labels.is_unique and labels.is_monotonic_increasing and labels.isin(range(row_count)).all()
    )
    return labels.to_numpy() if are_positions else np.arange(len(labels))


def get_format_1_effect_sizes(
    matrix: DesignMatrix, scales: ColumnScales, predictor: PredictorScale, weights: np.ndarray | None
) -> np.ndarray:
    """The `EffectSizeRule` of format 1: one unit per sd of a column, given its related, non-redundant columns."""
    sizes = 1 / scales.sd
    for related in find_related_columns(matrix):
        related = related[~scales.is_redundant[related] & ~scales.is_indicator[related]]
        sizes[related] *= np.sqrt(np.diag(np.linalg.inv(scales.correlation[np.ix_(related, related)])))
    return np.concatenate([[1.0], np.where(scales.is_indicator, 1, sizes)])


def detect_other_weights(fit: FitRecord, model: Model) -> bool | None:
    """Return whether the stored `lp` shows that `fit` had other weights than `model`, which matches it otherwise.

    With group effects, `lp` depends on the sampler's centring. Return None if the file lacks that.
    """
    posterior = Posterior(model, fit.run.options.get("recentre", True))
    centring = np.zeros(0) if fit.state is None else fit.state.centring
    if "lp" not in fit.stats or len(centring) != posterior.centring_size:
        return None
    last_draws = {name: draws[:, -_COMPARED_DRAWS:] for name, draws in fit.draws.items()}
    values = {name: np.concatenate(draws) for name, draws in model.join_named_elements(last_draws).items()}
    positions = posterior.unconstrain(values, centring)
    if fit.state is not None and len(centring):
        last_position = positions[min(_COMPARED_DRAWS, fit.shape[1]) - 1]
        if fit.state.positions[0].shape != last_position.shape or not np.allclose(
            fit.state.positions[0], last_position, 1e-6, 1e-6
        ):
            return None
    (computed,) = evaluate_batch(
        [posterior.log_density], posterior.bind_inputs(positions, centring), len(positions)
    )
    differences = fit.stats["lp"][:, -_COMPARED_DRAWS:].ravel() - computed
    differences = differences[np.isfinite(differences)]
    return bool(differences.size and np.ptp(differences) > 1e-3 + 1e-7 * np.median(np.abs(computed)))
