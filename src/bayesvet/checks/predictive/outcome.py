"""The observed variable of a predictive check, and its covariates."""

import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesvet import distributions as d
from bayesvet.checks.predictive.frequency_weights import expand_weights, get_copy_counts, repeat_rows
from bayesvet.checks.predictive.sample import Covariate, Groups
from bayesvet.errors import DataError, OptionError
from bayesvet.fits.survey import refuse_survey_weights
from bayesvet.models.censoring import (
    find_unknown_limits,
    get_constant_limits,
    has_unknown_inspections,
    impute_censoring_limits,
)
from bayesvet.models.metadata import (
    Categories,
    RegressionDescription,
    ResponseKind,
    ResponseMetadata,
    SeriesIndex,
)
from bayesvet.models.model import Model
from bayesvet.models.variables import Observed
from bayesvet.results.formatting import format_list

MIN_GROUP_SIZE = 5


def build_replicable_model(model: Model, names: Iterable[str] | None = None) -> Model:
    """Return a model with the same posterior, whose simulated `names` (default: all) are recorded as the data were."""
    refuse_survey_weights(model, "Simulating data like the sample")
    return impute_censoring_limits(expand_weights(model, names))


@dataclass(frozen=True, eq=False)
class Outcome:
    """The observations of one variable, as every predictive check and plot sees them.

    Attributes:
        recorded: one value for each row of the table, NaN where missing; indices into `levels`, if there are any.
        model: None for stored replicates.
        copy_counts: the frequency weight of each row, or None if all are 1.
    """

    name: str
    recorded: np.ndarray
    model: Model | None = None
    copy_counts: np.ndarray | None = None
    levels: tuple[str, ...] = ()

    @classmethod
    def from_model(cls, model: Model, name: str) -> Outcome:
        refuse_survey_weights(model, "A predictive check")
        observed = model.observed[name]
        return cls(name, observed.value, model, get_copy_counts(name, observed.weights), observed.levels)

    @cached_property
    def _expanded_indices(self) -> np.ndarray:
        indices = np.arange(self.recorded.size).reshape(self.recorded.shape)
        return indices if self.copy_counts is None else repeat_rows(indices, self.copy_counts)

    @cached_property
    def indices(self) -> np.ndarray:
        """The flat index in `recorded` of each observation that is not missing."""
        indices = self._expanded_indices.ravel()
        return indices[~np.isnan(self.recorded.ravel()[indices])]

    @cached_property
    def values(self) -> np.ndarray:
        return self.decode_levels(self.recorded.ravel()[self.indices])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in which a user's function receives a data set: flat if some values are missing."""
        is_complete = self.values.size == self._expanded_indices.size
        return self._expanded_indices.shape if is_complete else self.values.shape

    @cached_property
    def level_values(self) -> np.ndarray | None:
        """The number that `fit.predict` gives for each level; None if that is the level's index."""
        if not self.levels or self.kind == "binary":
            return None
        values = Observed(self.name, d.Flat(), self.recorded, levels=self.levels).level_values
        return None if np.array_equal(values, np.arange(len(values))) else values

    def decode_levels(self, codes: np.ndarray) -> np.ndarray:
        """Replace `codes` by their `level_values`. NaN stays NaN."""
        if self.level_values is None:
            return codes
        return np.append(self.level_values, np.nan)[np.nan_to_num(codes, nan=-1).astype(np.intp)]

    def encode_levels(self, values: np.ndarray) -> np.ndarray:
        """Invert `decode_levels`."""
        if self.level_values is None:
            return values
        order = np.argsort(self.level_values)
        return np.append(order, np.nan)[np.searchsorted(self.level_values[order], values)]

    @cached_property
    def distribution(self) -> d.Distribution | None:
        """The distribution of the observations, with weighted rows repeated and unknown censoring limits imputed."""
        return self._observed.distribution if self._observed else None

    @cached_property
    def _observed(self) -> Observed | None:
        return build_replicable_model(self.model, [self.name]).observed[self.name] if self.model else None

    @cached_property
    def censoring_limits(self) -> np.ndarray | None:
        """The lower and upper limit of each observation, as (2, observation); None unless they are censored data."""
        limits = get_constant_limits(self._observed) if self._observed else None
        return None if limits is None else limits.reshape(2, -1)

    @cached_property
    def has_unknown_limits(self) -> bool:
        """Whether the data record censoring limits for the censored rows alone, as a status column does."""
        observed = self.model.observed[self.name] if self.model else None
        return observed is not None and (
            bool(find_unknown_limits(observed)) or has_unknown_inspections(observed)
        )

    @property
    def regression(self) -> RegressionDescription | None:
        return self.model.metadata.regression if self.model else None

    @cached_property
    def _metadata(self) -> ResponseMetadata:
        """Without a model, the kind of response is inferred from the values."""
        if self.model is not None:
            return self.model.metadata.responses[self.name]
        values = self.recorded.ravel()[self.indices]
        if len(self.levels) > 2:
            return ResponseMetadata("ordinal", {}, {})
        if np.isin(values, (0, 1)).all():
            return ResponseMetadata("binary", {}, {})
        is_count = (values == values.round()).all() and values.min() >= 0
        return ResponseMetadata("count" if is_count else "real", {}, {})

    @property
    def kind(self) -> ResponseKind:
        return self._metadata.kind

    @property
    def series_index(self) -> SeriesIndex | None:
        return self._metadata.series_index

    @property
    def is_discrete(self) -> bool:
        return self.kind not in ("real", "bounded")

    @property
    def columns(self) -> Mapping[str, np.ndarray | Categories]:
        """What `by=` can name: a regression's predictors and grouping factors, or a model function's arguments."""
        return self._metadata.covariates

    def get_covariate(self, by: object) -> Covariate:
        """Return the value at each observation of `by`, which is one of `columns` or has a value for each row."""
        if isinstance(by, str):
            if by not in self.columns:
                raise OptionError(
                    f"The model has no variable `{by}` (it has {', '.join(self.columns) or 'none'}); pass the "
                    "values themselves as `by=`."
                )
            if isinstance(column := self.columns[by], np.ndarray):
                return Covariate(by, self._align_rows(by, column))
            return Covariate(by, Groups(column.codes[self.indices], column.levels).drop_unused_levels())
        name, row_labels = str(getattr(by, "name", None) or "by"), self._metadata.row_labels
        pandas, is_column = sys.modules.get("pandas"), False
        series = by if pandas and isinstance(by, pandas.Series) and by.index.is_unique else None
        if series is not None and row_labels is not None and row_labels.isin(series.index).all():
            # A series with the name of a column in use may be a function of that column.
            used_names = self.regression.column_names if self.regression else ()
            by, is_column = series.loc[row_labels], isinstance(series.name, str) and name not in used_names
        try:
            array = np.asarray(by)
        except ValueError:
            raise DataError("`by` has parts of unequal length; give one value for each row.") from None
        values, is_categorical = self._align_rows(name, array), str(getattr(by, "dtype", "")) == "category"
        return Covariate(name, Groups.from_values(values) if is_categorical else values, is_column)

    @cached_property
    def covariates(self) -> list[Covariate]:
        """The `columns` that are not derived from an outcome, sorted by name. Discrete ones are `Groups`."""
        covariates = []
        for name in sorted(self.columns):
            with suppress(DataError):  # an argument with missing values, which the likelihood does not use
                values = self.get_covariate(name).values
                if isinstance(values, np.ndarray) and self._is_factor(values):
                    values = Groups.from_values(values)
                if self.regression or not self._is_derived_from_outcome(name, values):
                    covariates.append(Covariate(name, values))
        return covariates

    def _is_factor(self, values: np.ndarray) -> bool:
        """Return whether `values` are labels, at most three numbers, or the group indices of a model function."""
        if values.dtype.kind not in "iuf":
            return True
        may_be_index = not self.regression and values.dtype.kind in "iu"
        return len(np.unique(values)) <= max(3, self.shape[0] / MIN_GROUP_SIZE if may_be_index else 0)

    def _is_derived_from_outcome(self, name: str, values: Groups | np.ndarray) -> bool:
        """Return whether the argument `name` is an outcome, a censoring status, or marks ranges of this outcome."""
        assert self.model is not None
        if any(np.array_equal(np.asarray(self.columns[name]), y.value) for y in self.model.observed.values()):
            return True
        if not isinstance(values, Groups):
            return False
        if (limits := self.censoring_limits) is not None and len(values.levels) <= 4:
            status = 1 + (self.values >= limits[1]) - (self.values <= limits[0])
            if len(np.unique(3 * values.codes + status)) == len(values.levels) and np.ptp(status):
                return True
        low, high = (f.reduceat(self.values[values.order], values.starts) for f in (np.minimum, np.maximum))
        order = np.lexsort((high, low))
        return bool((high[order][:-1] <= low[order][1:]).all())

    def _align_rows(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return `values` broadcast to `recorded`, at `indices`. Raise `DataError` if any is missing."""
        shape = self.recorded.shape
        if values.ndim == 1 and values.shape == shape[:1]:
            values = np.expand_dims(values, tuple(range(1, len(shape))))
        axes = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.ndim not in (1, len(shape)) or any(size not in (expected, 1) for size, expected in axes):
            raise DataError(
                f"`{name}` has shape {values.shape}, but `{self.name}` has shape {shape}; give one value for each row."
            )
        values = np.broadcast_to(values, shape).ravel()[self.indices]
        if (is_missing := _detect_missing(values)).any():
            index = self.indices[is_missing.argmax()]
            raise DataError(f"`{name}` is missing at position {index}; give a value for each row.")
        return values


def _detect_missing(values: np.ndarray) -> np.ndarray:
    if values.dtype == object:
        from pandas import isna

        return isna(values)
    return ~np.isfinite(values) if values.dtype.kind == "f" else np.zeros(len(values), dtype=bool)


def describe_missing_values(name: str, values: np.ndarray) -> list[str]:
    """Return a note on the NaNs among `values`, if there are any."""
    indices = np.argwhere(np.isnan(np.atleast_1d(values))).tolist()
    labels = [str(index[0] if len(index) == 1 else tuple(index)) for index in indices]
    note = f"`{name}` is missing at position {format_list(labels, max_count=6)}, which the check leaves out."
    return [note] if labels else []


def choose_variable(names: Collection[str], variable: str | None) -> str:
    """Return `variable` if it is among `names`, or the only name if it is None."""
    if not names:
        raise OptionError("The model observes nothing, so there is no data to replicate; use bv.observe.")
    if variable is None and len(names) == 1:
        return next(iter(names))
    if variable is None or variable not in names:
        problem = "Several variables are observed" if variable is None else f"`{variable}` is not observed"
        raise OptionError(f"{problem}; set `variable=` to one of {', '.join(names)}.")
    return variable
