"""An estimate of the expected log predictive density (elpd), by any method."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bayesvet.comparison.scoring.likelihood import Likelihood
from bayesvet.comparison.scoring.observations import Observations
from bayesvet.errors import BayesvetWarning
from bayesvet.results.annotations import DataFrame
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_count, format_list
from bayesvet.results.remedy import Advice, Remedy
from bayesvet.results.result import CheckResult

NEW_ROW_TARGET = "a new row"
TIGHTER_PRIORS = Advice(
    "Without some rows the posterior may be improper or hard to sample; try tighter priors."
)


def compute_standard_error(
    pointwise: np.ndarray, clusters: np.ndarray | None = None, weights: np.ndarray | None = None
) -> float:
    """Return the cluster jackknife standard error of a sum: sqrt((G - 1) / G sum_g (r_g / (1 - h_g))^2).

    Cluster g has the fraction h_g of the frequency `weights` and the summed residual r_g. The sandwich estimator is
    biased low if one cluster dominates. Without clusters the result is sqrt(n var); for a single cluster, NaN.
    """
    weights = np.ones(pointwise.size) if weights is None else weights.ravel()
    n = weights.sum()
    residuals = pointwise.ravel() - weights @ pointwise.ravel() / n
    if clusters is None:
        return float(np.sqrt(n / (n - 1) * (weights @ residuals**2))) if n > 1 else np.nan
    residuals, sizes = np.bincount(clusters, weights * residuals), np.bincount(clusters, weights)
    G = np.count_nonzero(sizes)
    return float(np.sqrt((G - 1) / G) * np.linalg.norm(residuals / (1 - sizes / n))) if G > 1 else np.nan


def renumber_groups(codes: np.ndarray) -> np.ndarray:
    """Return `codes` numbered from 0 in order of first appearance."""
    _, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[inverse]


def format_rows(labels: tuple[str, ...], noun: str = "row") -> str:
    return f"{format_count(len(labels), noun)} ({format_list(labels, max_count=5)})"


def build_refit_finding(
    check: str, refit_count: int, failure_count: int, unreliable: np.ndarray, noun: str = "row"
) -> Finding:
    """Return the reliability finding of a refit-based estimate. `unreliable` holds the label of each such `noun`."""
    name, value, labels = f"{check}.refits", float(len(unreliable)), tuple(map(str, unreliable))
    if failure_count:
        headline = (
            f"Non-convergence: {failure_count:,} of {format_count(refit_count, 'refit')} did not converge."
        )
        return Finding(name, "fail", value, headline, [TIGHTER_PRIORS], subject=labels)
    if labels:
        headline = f"High Monte Carlo error in {format_rows(labels, noun)}."
        remedy = Advice("Hold out less at a time, or use heavier tails.")
        return Finding(name, "fail", value, headline, [remedy], subject=labels)
    return Finding(name, "ok", value, f"Every refit converged ({refit_count:,} in all).")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate(CheckResult):
    """An elpd estimate. `pointwise` is the log predictive density of one copy of each row, on the recorded scale.

    It is 0 for a row of weight 0. `mcse` is its Monte Carlo standard error, including fold assignment noise. Only
    estimates with the same prediction `target` are comparable. Rows with equal `clusters` codes are one unit in
    standard errors. `upper_bound`, if known, bounds each row's true score. `recompute(likelihood, executor=,
    progress=)` repeats the estimate for a variant of `likelihood` with other scores.
    """

    criterion: str
    pointwise: np.ndarray
    mcse: np.ndarray
    unreliable: np.ndarray
    observations: Observations
    findings: list[Finding] = field(default_factory=list)
    target: str = NEW_ROW_TARGET
    clusters: np.ndarray | None = None
    upper_bound: np.ndarray | None = None
    likelihood: Likelihood | None = None
    recompute: Callable[..., Estimate] | None = None

    def __getstate__(self) -> dict[str, object]:
        """Exclude the fit from the pickled state."""
        return vars(self) | {"likelihood": None, "recompute": None}

    @property
    def weights(self) -> np.ndarray:
        """The frequency weight of each of `pointwise`, flat."""
        return self.observations.weights

    @property
    def unit_count(self) -> float:
        """The number of independent units: clusters, or else rows counted by their weights."""
        if self.clusters is None:
            return float(self.weights.sum())
        return float(np.count_nonzero(np.bincount(self.clusters, self.weights)))

    @property
    def unit_name(self) -> str:
        return "row" if self.clusters is None else "group"

    @property
    def row_groups(self) -> np.ndarray | None:
        """The codes of the rows that are held out together, on which comparable estimates agree."""
        return None if self.clusters is None else renumber_groups(self.clusters)

    @property
    def elpd(self) -> float:
        return float(np.sum(self.weights * self.pointwise.ravel()))

    @property
    def se(self) -> float:
        return compute_standard_error(self.pointwise, self.clusters, self.weights)

    @property
    def reliable(self) -> bool:
        return self.ok and not self.unreliable.any()

    @property
    def labels(self) -> np.ndarray:
        """The label of each element of `pointwise`, flat. For a regression, the table's row labels."""
        return self.observations.get_labels()

    def to_frame(self) -> DataFrame:
        """Return the pointwise results as a DataFrame indexed by row label."""
        import pandas as pd

        columns = {"elpd": self.pointwise, "mcse": self.mcse} | self._get_extra_columns()
        columns["reliable"] = ~self.unreliable
        columns |= {"weight": self.weights} if self.observations.is_weighted else {}
        index = pd.Index(self.labels, name="row")
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index=index)

    def reorder_rows(self, order: np.ndarray) -> Self:
        """Return the estimate with its rows in `order`. It cannot be recomputed unless the order is unchanged."""
        if (np.diff(order) > 0).all():
            return self
        arrays: dict[str, Any] = {k: x[order] for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays, observations=self.observations.reorder_rows(order), likelihood=None)

    def warn_if_unreliable(self) -> Self:
        """Emit a warning at the user's call site if any finding fails, and return `self`."""
        if failures := [finding for finding in self.findings if finding.level == "fail"]:
            message = " ".join(
                [f"{self.criterion} is unreliable.", *(finding.message for finding in failures)]
            )
            remedies = [x for finding in failures for x in finding.remedies if isinstance(x, Remedy)]
            warnings.warn(BayesvetWarning(message, *remedies), stacklevel=3)
        return self

    def _get_extra_columns(self) -> dict[str, np.ndarray]:
        return {}

    def _format_details(self) -> str:
        return ""

    def _format_sentences(self) -> list[str]:
        summary = f"elpd {self.elpd:,.1f} (SE {self.se:,.1f}) over {format_count(self.pointwise.size)}"
        if self.observations.is_weighted:
            summary += f" of total weight {self.weights.sum():,.10g}"
        return [f"{self.criterion}: {summary}{self._format_details()}.", *map(str, self.findings)]
