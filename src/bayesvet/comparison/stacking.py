"""Stacked predictions: draws from a weighted mixture of posterior predictive distributions."""

from collections.abc import Mapping

import numpy as np

from bayesvet.comparison.scoring.observations import Observations, parse_levels
from bayesvet.comparison.scoring.pairing import pair_rows
from bayesvet.errors import DataError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.sources import get_source
from bayesvet.models.variables import Observed
from bayesvet.results.remedy import Advice

_PREDICT_DRAWS = Advice("Use mean=False.")


def predict_stacked(
    fits: Mapping[str, Fit], weights: Mapping[str, float], new_data: object, *, mean: bool, seed: int | None
) -> dict[str, np.ndarray]:
    """Return shuffled draws (1, draw, ...) from sum_k w_k p(y | model k), as many as the smallest fit has.

    Fitted rows are in the order of the first of `fits`. Text levels are coded as in the first model that is drawn.
    """
    if missing := [name for name in weights if name not in fits]:
        raise OptionError(f"Stacked predictions need the fits, but `{missing[0]}` was compared by its score.")
    rng = np.random.default_rng(seed)
    total_count = min(fit.shape[0] * fit.shape[1] for fit in fits.values())
    draw_counts = np.diff(np.round(total_count * np.cumsum([0, *weights.values()])).astype(int))
    counts = {name: int(count) for name, count in zip(weights, draw_counts, strict=True) if count}
    models = {name: fits[name].require_model("A stacked prediction") for name in counts}
    responses = {name: [observed for _, observed in sorted(m.observed.items())] for name, m in models.items()}
    orders = pair_rows(
        {name: Observations.from_source(get_source(fit)) for name, fit in fits.items() if fit.model}
    )
    first = next(iter(counts))
    parts = []
    for name, count in counts.items():
        recoding = _match_levels(responses[name][0], responses[first][0], mean)
        actual, expected = (_get_predicted_values(responses[key], orders[key]) for key in (name, first))
        actual = actual if recoding is None else [recoding[actual[0].astype(int)]]
        if not (len(actual) == len(expected) and all(map(np.array_equal, actual, expected, strict=True))):
            raise DataError(
                f"`{first}` and `{name}` predict the response on different scales, so their predictions cannot "
                "be mixed. Use the lognormal family in place of a logarithm of the response."
            )
        fit = fits[name]
        draw_indices = rng.choice(fit.shape[0] * fit.shape[1], count, replace=False)
        draws = {key: values[draw_indices] for key, values in fit.parameter_draws.items()}
        parts.append(dict(sorted(models[name].predict(draws, new_data, mean=mean, rng=rng).items())))
        for key, values in parts[-1].items():
            values = values if recoding is None else recoding[values.astype(int)]
            is_reordered = new_data is None and (np.diff(orders[name]) < 0).any()
            parts[-1][key] = values[:, orders[name]] if is_reordered else values
        if [x.shape[1:] for x in parts[-1].values()] != [x.shape[1:] for x in parts[0].values()]:
            raise DataError(
                f"`{first}` and `{name}` give predictions of different shapes, as the mean of an ordinal and of "
                "a categorical response have, so they cannot be mixed.",
                _PREDICT_DRAWS,
            )
    order = rng.permutation(total_count)
    by_variable = zip(*(part.values() for part in parts), strict=True)
    return {name: np.concatenate(x)[order][None] for name, x in zip(parts[0], by_variable, strict=True)}


def _get_predicted_values(variables: list[Observed], order: np.ndarray) -> list[np.ndarray]:
    """Return the data of `variables` on the scale of their predictions, with the rows in `order`."""
    values = [y.level_values[y.value.astype(int)] if y.levels else y.value for y in variables]
    return [values[0][order]] if (np.diff(order) < 0).any() else values


def _match_levels(observed: Observed, reference: Observed, mean: bool) -> np.ndarray | None:
    """Return the index in `reference` of each level of `observed`, if their text levels differ only in order."""
    is_permuted = observed.levels != reference.levels and set(observed.levels) == set(reference.levels)
    if not is_permuted or np.isfinite(parse_levels(observed.levels)).all():
        return None
    if mean:
        raise DataError(
            f"The models order the levels of `{observed.name}` differently, so their means cannot be mixed.",
            _PREDICT_DRAWS,
        )
    return np.array([reference.levels.index(level) for level in observed.levels], dtype=float)
