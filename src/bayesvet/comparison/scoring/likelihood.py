"""The pointwise log likelihood of a fit or of plain arrays, reduced to LOO and WAIC terms a block at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesvet.checks.bounding_rows import find_sole_bounding_rows
from bayesvet.comparison.scoring.observations import Observations, Selection, select_variable_names
from bayesvet.errors import DataError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.sources import ModelSource, Source, StoredSource, get_source
from bayesvet.fits.survey import get_unadjusted_fit
from bayesvet.graph.elements import select_elements
from bayesvet.models.evaluation import BLOCK_ELEMENTS, RowFunction, Rows
from bayesvet.models.model import Draws, Model
from bayesvet.results.finding import Finding
from bayesvet.results.formatting import format_list
from bayesvet.results.remedy import Advice, SetOption
from bayesvet.runtime.progress import Progress
from bayesvet.runtime.threads import (
    get_usable_thread_count,
    map_with_progress,
    one_blas_thread,
    split_row_blocks,
    thread_map,
)
from bayesvet.stats.psis import PointwiseLoo, compute_loo_terms, get_k_threshold, is_nearly_constant, psis
from bayesvet.stats.row_blocks import to_draws_array
from bayesvet.validation import convert_to_array

type LikelihoodInput = Fit | ArrayLike | Mapping[str, ArrayLike]

NEGLIGIBLE_LOG_RANGE = 0.05  # of log ratios, below which a Pareto k describes rounding error
_MIN_ESS = 30  # of any row's likelihood; each chain in a separate mode contributes about 1
INFINITE_VARIANCE_K = 0.5  # above this, the weights have infinite variance
_MAX_ELEMENT_COUNT = 2**25  # rows times draws; from twice as many, the draws are thinned
_MIN_THINNED_DRAW_COUNT, _MIN_CHAIN_LENGTH = 1000, 20
_MAX_THINNED_VARIANCE = 0.1  # of a row's log likelihood
MORE_DRAWS = Advice("Make more draws.")
_SAMPLE_LONGER = Advice("See bv.diagnose, and sample for longer.", "Sample for longer, with --draws.")


def log_sum_exp(values: np.ndarray) -> np.ndarray:
    """Return log(sum(exp(values))) along the last axis."""
    maximum = np.nan_to_num(values.max(axis=-1, keepdims=True), neginf=0.0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - maximum).sum(axis=-1)) + maximum[..., 0]


def estimate_by_psis(
    log_ratios: np.ndarray, log_likelihood: np.ndarray, r_eff: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return log sum_s w_s p_s for Pareto smoothed weights w, its Monte Carlo error, and k. Draws are last."""
    log_weights, k = psis(log_ratios.T[None], r_eff)
    with np.errstate(all="ignore"):
        k = np.where(np.ptp(log_ratios, axis=-1) < NEGLIGIBLE_LOG_RANGE, np.nan, k)
        log_weights = log_weights[0].T
        elpd = log_sum_exp(log_weights + log_likelihood)
        deviations = np.exp(log_weights + log_likelihood - elpd[..., None]) - np.exp(log_weights)
        return elpd, np.sqrt(np.sum(deviations**2, axis=-1) / r_eff), k


def evaluate_scores(model: Model, observations: Observations, rows: np.ndarray, draws: Draws) -> np.ndarray:
    """Return the log score of `rows` at `draws`, as (row, draw)."""
    result = np.empty((len(rows), len(next(iter(draws.values())))))
    for variable, indices, positions in observations.split_rows(rows):
        node = select_elements(observations.get_score(model, variable.name), positions)
        result[indices] = RowFunction(model, node, draws)(slice(None))
    return result


def check_score_coverage(model: Model | None, observations: Observations, check: str) -> list[Finding]:
    """Return findings if the score joins several variables or omits a likelihood factor."""
    findings = []
    if len(observations.variables) > 1:
        joined = format_list(f"`{v.name}` ({v.size:,} rows)" for v in observations.variables)
        remedy = Advice("Pass `variables=` to score some of them alone.", "")
        headline, subject = f"The score joins {joined}.", tuple(observations.names)
        findings.append(Finding(f"{check}.variables", "ok", None, headline, [remedy], subject=subject))
    return findings + (check_likelihood_factors(model, check) if model else [])


def check_likelihood_factors(model: Model, check: str) -> list[Finding]:
    """Return a failure if a factor holds part of the likelihood of `model`, which no score can then cover."""
    if not (factors := tuple(name for name, term in model.factors.items() if not term.is_prior)):
        return []
    headline = f"The factor `{factors[0]}` has no pointwise likelihood, so it is not held out or scored."
    remedy = Advice(
        "In Python, state its data with bv.observe (with bv.Censored for censored rows) or, if it has none, pass "
        "prior=True to bv.factor."
    )
    return [Finding(f"{check}.factor", "fail", None, headline, [remedy], subject=factors)]


def _build_array_source(data: object, variables: Selection) -> StoredSource:
    """Return the source of a log likelihood (chain, draw, ...), or of the `variables` in a mapping of them."""
    if isinstance(data, Model) or hasattr(data, "posterior"):
        raise OptionError(
            f"Expected a fit or a log-likelihood array, not a {type(data).__name__}.",
            Advice("Use bv.fit for a model, and bv.load for another sampler's output."),
        )
    given: Mapping[str, Any] = data if isinstance(data, Mapping) else {"log_likelihood": data}
    names = select_variable_names(given, variables) if given else []
    arrays = {name: to_draws_array(given[name], name) for name in names}
    for name, array in arrays.items():
        if array.ndim < 3:
            raise DataError(
                f"`{name}` has shape {np.shape(given[name])}, but needs (chain, draw, observation). For one "
                "chain laid out (draw, observation), add a first axis with [None]."
            )
    return StoredSource.from_groups({"log_likelihood": arrays})


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The `observations` of `source` at draws of this `shape` (chain, draw). `fit` is None for plain arrays."""

    source: Source
    observations: Observations
    shape: tuple[int, int]
    fit: Fit | None

    @classmethod
    def from_input(cls, data: LikelihoodInput, variables: Selection = None) -> Likelihood:
        fit = get_unadjusted_fit(data) if isinstance(data, Fit) else None
        source = get_source(fit) if fit else _build_array_source(data, variables)
        if source.model and not source.likelihood_names:
            raise DataError(
                f"The model `{source.model.name}` observes nothing, so it has no rows to score.",
                Advice("A factor is not split into rows; in Python, state the data with bv.observe."),
            )
        if not source.likelihood_names:
            save = "Save one with the draws (`log_lik` in Stan), or"
            raise DataError(
                "There is neither a model nor a pointwise log likelihood to score.",
                Advice(f"{save} use bv.load(source, model=...).", f"{save} name it with --log-likelihood."),
            )
        observations = Observations.from_source(source, variables)
        if observations.has_survey_weights and not np.allclose(
            observations.unit_weights, observations.weights
        ):
            raise DataError(
                "Rows with both frequency and survey weights cannot be held out one sampled unit at a time.",
                Advice("Repeat each row by its frequency, and use survey_weights() alone."),
            )
        if not observations.weights.any():
            raise DataError("There are no observations with a positive weight to score.")
        stored = {} if source.model else source.fit.groups["log_likelihood"]  # which may be thinned
        shapes = {
            to_draws_array(stored[name], name).shape[:2] for name in observations.names if name in stored
        }
        if len(shapes) > 1:
            raise DataError(f"The log likelihoods differ in chain or draw count: {sorted(shapes)}.")
        return cls(source, observations, shapes.pop() if shapes else source.fit.shape, fit)

    @property
    def model(self) -> Model | None:
        return self.source.model

    @cached_property
    def powers(self) -> np.ndarray:
        """The power of the likelihood that leaving out one copy of each row removes from the posterior."""
        return self.source.temper * self.observations.unit_weights

    @property
    def draw_count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def cache(self) -> dict[str, Any]:
        """The cache of the fit; a temporary one if the scores may depend on other models."""
        return {} if self.observations.is_rescored else self.source.fit.cache

    def drop_scores(self) -> Likelihood:
        return replace(self, observations=self.observations.drop_scores())

    def compute_upper_bound(self, terms: PointwiseLoo) -> np.ndarray:
        """Return an upper bound on each LOO score: a harmonic mean is at most the mean, a probability at most 1."""
        return np.maximum(terms.lppd, 0) if self.observations.is_rescored else terms.lppd

    @cached_property
    def is_bounding(self) -> np.ndarray:
        """A flat mask of the rows that alone bound a parameter's support. Their Pareto k is infinite."""
        if self.fit is None or self.fit.model is None:
            return np.zeros(self.observations.size, dtype=bool)
        masks = find_sole_bounding_rows(self.fit)
        return np.concatenate([masks[name].ravel() for name in self.observations.names])

    def compute_terms(self, r_eff: ArrayLike | None = None, progress: bool | None = None) -> PointwiseLoo:
        """Return the PSIS-LOO and WAIC terms of every row, flat. They are cached for the default `r_eff`."""
        key = f"pointwise terms of {self.observations.names}"
        cache = self.cache if r_eff is None else {}
        if key not in cache:
            efficiency = self._validate_r_eff(r_eff)
            thinned = self._thin_draws() if efficiency is None else None
            terms = (thinned or self)._stream_terms(efficiency, progress)
            if thinned is not None:
                terms = self._refine_terms(terms, thinned.draw_count, progress)
            terms.require_finite(lambda row: f"observation {self.observations.get_label(row)}")
            pareto_k = np.where(self.observations.weights > 0, terms.pareto_k, np.nan)
            cache[key] = terms._replace(pareto_k=np.where(self.is_bounding, np.inf, pareto_k))
        return cache[key]

    def _thin_draws(self) -> Likelihood | None:
        """Return this likelihood at evenly spaced draws, or None unless it has a model and very many rows."""
        step = self.draw_count // max(_MAX_ELEMENT_COUNT // self.observations.size, _MIN_THINNED_DRAW_COUNT)
        if step < 2 or self.fit is None or self.model is None or self.shape[1] // step < _MIN_CHAIN_LENGTH:
            return None
        fit = Fit({name: x[:, ::step] for name, x in self.fit.draws.items()}, model=self.model)
        return replace(self, source=ModelSource(fit), shape=fit.shape, fit=fit)

    def _refine_terms(self, terms: PointwiseLoo, thinned_count: int, progress: bool | None) -> PointwiseLoo:
        """Recompute from all draws the rows of `terms` for which `thinned_count` draws are too few.

        In the other rows, `r_eff` becomes their ESS over the number of all draws.
        """
        assert self.model is not None and self.fit is not None
        model, draws, ess = self.model, self.fit.parameter_draws, terms.r_eff * thinned_count
        is_precise = (np.abs(terms.p_waic) < _MAX_THINNED_VARIANCE) & (ess > _MIN_THINNED_DRAW_COUNT / 2)
        rows = np.flatnonzero(~is_precise | (terms.pareto_k > INFINITE_VARIANCE_K))
        terms = terms._replace(r_eff=ess / self.draw_count)
        scorings = [self.observations.drop_scores(), *[self.observations] * self.observations.is_rescored]

        def refine_block(block: slice) -> None:
            arrays = [evaluate_scores(model, scoring, rows[block], draws) for scoring in scorings]
            refined = self._compute_block_terms(arrays, rows[block], None, None)
            for column, values in zip(terms, refined, strict=True):
                column[rows[block]] = values

        with one_blas_thread:
            blocks = split_row_blocks(len(rows), self.draw_count, BLOCK_ELEMENTS)
            map_with_progress(refine_block, blocks, "Scoring rows", progress)
        return terms

    def _validate_r_eff(self, r_eff: ArrayLike | None) -> np.ndarray | None:
        if r_eff is None and self.source.log_ratios is None:
            return None
        values = convert_to_array(
            "r_eff", 1.0 if r_eff is None else r_eff
        )  # an approximation's draws are independent
        if values.shape not in ((), self.observations.shape, (self.observations.size,)):
            raise OptionError(
                f"`r_eff` has shape {values.shape}: give one number, or an array of {self.observations.shape}."
            )
        return np.broadcast_to(values.ravel(), self.observations.size)

    def _stream_terms(self, r_eff: np.ndarray | None, progress: bool | None) -> PointwiseLoo:
        log_ratios = self.source.log_ratios
        log_weights = None if log_ratios is None else psis(log_ratios).log_weights
        blocks: list[PointwiseLoo] = []
        start = 0
        with Progress(progress) as progress_bar, one_blas_thread:
            for variable in self.observations.variables:
                read, slices = self.source.build_likelihood_reader(variable.name)
                readers = [read]
                if variable.score is not None:
                    assert isinstance(self.source, ModelSource)
                    readers.append(self.source.build_graph_reader(variable.score).read)

                def reduce_block(block: slice, readers: list = readers, start: int = start) -> PointwiseLoo:
                    rows, arrays = slice(start + block.start, start + block.stop), [f(block) for f in readers]
                    block_r_eff = None if r_eff is None else r_eff[rows]
                    return self._compute_block_terms(arrays, rows, block_r_eff, log_weights)

                step = 32 * get_usable_thread_count()
                for first in range(0, len(slices), step):
                    blocks += thread_map(reduce_block, batch := slices[first : first + step])
                    progress_bar.update("Scoring rows", start + batch[-1].stop, self.observations.size)
                start += variable.size
        return PointwiseLoo.join(blocks)

    def _compute_block_terms(
        self, arrays: list[np.ndarray], rows: Rows, r_eff: np.ndarray | None, log_weights: np.ndarray | None
    ) -> PointwiseLoo:
        """Return the terms of `rows`. `arrays` holds their log likelihood, then their log score if that differs."""
        powers, is_absent = self.powers[rows], self.observations.weights[rows] == 0
        arrays = [array.reshape(len(powers), *self.shape) for array in arrays]
        if is_absent.any():  # every term of such a row is 0, even if its value is outside the support
            arrays = [np.where(is_absent[:, None, None], 0.0, array) for array in arrays]
            powers = np.where(is_absent, 1.0, powers)
        values, scores = arrays[0], arrays[1] if len(arrays) > 1 else None
        terms = compute_loo_terms(
            values, r_eff, log_ratios=self.source.log_ratios, eta=powers, log_scores=scores
        )
        if self.source.log_ratios is not None and is_nearly_constant(self.source.log_ratios):
            # The tail of the approximation's ratios would mask that of the leave-one-out ratios.
            terms = terms._replace(pareto_k=compute_loo_terms(values, r_eff, eta=powers).pareto_k)
        if log_weights is None:
            return terms
        flat, weights = [array.reshape(len(powers), -1) for array in arrays], np.exp(log_weights)
        with np.errstate(invalid="ignore"):
            centred = [array - (array @ weights)[:, None] for array in flat]
            covariance = (centred[0] * centred[-1]) @ weights / max(1 - weights @ weights, 1e-12)
            return terms._replace(lppd=log_sum_exp(flat[-1] + log_weights), p_waic=covariance)

    def check_draws(self, terms: PointwiseLoo, check: str) -> list[Finding]:
        """Return findings if the draws do not represent the posterior, which invalidates every estimate from them."""
        check, log_ratios = f"{check}.draws", self.source.log_ratios
        if log_ratios is not None:
            k = float(psis(log_ratios).pareto_k)
            if not k > get_k_threshold(self.draw_count) or is_nearly_constant(log_ratios):
                return []
            headline = "High Pareto k: the approximation is too far from the posterior to be corrected."
            remedies = [SetOption("method", ("nuts",))]
            return [Finding(check, "fail", k, headline, remedies, evidence=f"Its k is {k:.2f}.")]
        ess = float(terms.r_eff.min() * self.draw_count)
        if ess >= _MIN_ESS:
            return []
        if self.draw_count < 10 * _MIN_ESS:
            headline = f"{self.draw_count} draws are too few to check that the chains have mixed."
            return [Finding(check, "skipped", ess, headline, [MORE_DRAWS])]
        headline = "Low effective sample size: the chains have not mixed."
        evidence = f"One row's likelihood has an effective sample size of {ess:.0f}."
        return [Finding(check, "fail", ess, headline, [_SAMPLE_LONGER], evidence=evidence)]
