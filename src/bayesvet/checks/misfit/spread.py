"""Candidates for the variance of the response: heteroscedasticity, dispersion, and the number of zeros."""

from dataclasses import dataclass, replace
from typing import override

import numpy as np
from scipy import sparse
from scipy.special import betaln, expit, gammaln, logit, ndtri

from bayesvet import distributions as d
from bayesvet.checks.misfit.candidate import Candidate, Description, score_candidates
from bayesvet.checks.misfit.columns import Column
from bayesvet.checks.misfit.linear_form import build_group_matrix
from bayesvet.checks.misfit.mean_terms import rank_predictors
from bayesvet.checks.misfit.plot_data import PlotData, Series, assign_bins, average_bins, choose_bin_count
from bayesvet.checks.misfit.scan_data import ScanData
from bayesvet.checks.misfit.scores import (
    ResidualSample,
    Score,
    Statistic,
    compute_log_p,
    get_auxiliary_scores,
)
from bayesvet.checks.misfit.working_model import WorkingModel, rank_values
from bayesvet.checks.predictive.advice import (
    DISPERSION_PARAMETERS,
    HEAVIER_TAILED_FAMILIES,
)
from bayesvet.graph.node import as_node
from bayesvet.results.formatting import format_number
from bayesvet.results.remedy import AddTerm, ChangeFamily, Remedy
from bayesvet.stats.row_blocks import select_evenly

_MIN_CELL_SIZE = 3
_MAX_COMPARED_ROW_COUNT = 4000
_MAX_PLOTTED_COUNT = 25
_ZERO_WEIGHT_OFFSET = (
    0.05  # bounds the weight 1 / Pr(0) of the score, whose tail is otherwise too heavy to calibrate
)


def _get_fitted_column(model: WorkingModel) -> Column:
    return Column("the fitted value", (), model.fixed_predictor[:, 0])


def _rescale_rows(
    model: WorkingModel, column: Column, bin_count: int = 0, use_ranks: bool = True
) -> WorkingModel:
    """Return `model` with a residual sd that is log-linear in `column` or its ranks, or free in each of its bins."""
    is_used, squares = model.standardisers > 0, ResidualSample.from_data(model).standardised[:, 0] ** 2
    if column.is_numeric and not bin_count:
        trend = ndtri(rank_values(column.numbers)) if use_ranks else column.encode()[:, 0]
        design, coefficients = np.vander(trend, 2), np.zeros(2)
        for _ in range(12):  # Fisher scoring of a gamma regression
            ratios = squares / np.exp(design[is_used] @ coefficients)
            coefficients += np.clip(np.linalg.lstsq(design[is_used], ratios - 1)[0], -0.5, 0.5)
        variances = np.exp(design @ coefficients)
    else:
        bins, positions, _ = assign_bins(column, bin_count)
        sums, counts = (np.bincount(bins[is_used], x, len(positions)) for x in (squares, None))
        variances = ((sums + 0.5) / (counts + 0.5))[bins]
    return replace(model, row_scales=model.row_scales / np.sqrt(variances), has_free_scale=True).refit()


def _score_trend_robustly(residuals: np.ndarray, trend: np.ndarray) -> Score:
    """Return Glejser's test as Machado and Santos Silva (2000) correct it, which holds for errors of any shape."""
    magnitudes = np.abs(residuals) - np.sign(residuals).mean() * residuals
    statistic = (trend @ magnitudes) ** 2 / (trend @ trend * magnitudes.var())
    return Score(compute_log_p(statistic, 1), statistic)


def _plot_spread(model: WorkingModel, column: Column, scale: float) -> PlotData:
    """Return the root mean square of the residuals, in units of `scale`, in bins of `column`."""
    is_used = model.standardisers > 0
    bins, positions, tick_labels = assign_bins(column, choose_bin_count(len(is_used) // 3))
    squares = np.square(model.shape_residuals * model.standardisers / scale)[is_used]
    _, x, variances, errors = average_bins("", bins[is_used], positions, squares, np.sqrt(0.5))
    series = Series("data", x, np.sqrt(variances), np.sqrt(variances) * errors)
    caption = (
        "Residual sd as a multiple of the model's, with two standard errors. If the model fits, it is near 1."
    )
    x_label = "linear predictor" if not column.names else column.label
    is_connected = column.is_numeric
    return PlotData(
        caption, x_label, "residual sd / model's sd", [series], 1.0, tick_labels, {}, is_connected
    )


@dataclass(frozen=True, eq=False)
class Heteroscedasticity(Candidate):
    """A trend of the spread in a number; or Bartlett's test of levels, or of `bin_count` bins of a number."""

    bin_count: int = 0

    @property
    def is_pooled(self) -> bool:
        """Whether the column has so many levels that their variances would be group effects."""
        (column,) = self.columns
        return not column.is_numeric and (column in self.data.covariates.groupings or column.level_count > 8)

    @override
    def evaluate(self, model: WorkingModel) -> Score | Statistic | None:
        (column,), is_used = self.columns, model.standardisers > 0
        if is_used.sum() < 4 * _MIN_CELL_SIZE:
            return None
        if column.level_count == 2 or (column.is_numeric and not self.bin_count):
            trend = ndtri(rank_values(column.numbers[is_used]))
            trend -= trend.mean()
            if model.is_ranked:
                return _score_trend_robustly(
                    ResidualSample.from_data(model.unranked).standardised[:, 0], trend
                )
            return Statistic(lambda sample: trend @ sample.magnitudes, "both", get_auxiliary_scores)
        bins = assign_bins(column, self.bin_count)[0][is_used]
        counts = np.bincount(bins)
        is_kept = counts >= _MIN_CELL_SIZE
        if is_kept.sum() < 2:
            return None
        averaging = sparse.csr_array(build_group_matrix(bins, 1 / counts[bins]).T)[is_kept]
        fractions = counts[is_kept] / counts[is_kept].sum()

        def compute_statistic(sample: ResidualSample) -> np.ndarray:
            means = averaging @ sample.magnitudes + 0.5 / counts[is_kept, None]
            return np.log(fractions @ means) - fractions @ np.log(means)

        return Statistic(compute_statistic, "above", get_auxiliary_scores)

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        bin_count = self.bin_count and max(self.bin_count, choose_bin_count(len(self.data.y)) // 2)
        return _rescale_rows(model, self.columns[0], bin_count)

    def _is_log_linear(self, model: WorkingModel) -> bool:
        """Return whether the bins have equal spread once a trend in the log sd is absorbed."""
        rescaled = _rescale_rows(model, self.columns[0], use_ranks=False)
        scores = score_candidates(rescaled, [self], is_precise=False)
        return bool(scores.get(self, Score(0.0)).log_p > np.log(0.02))

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        (column,), data = self.columns, self.data
        terms = [
            f"(1 | {column.text})"
            if self.is_pooled
            else f"s({column.text})"
            if self.bin_count
            else column.text
        ]
        if self.bin_count and self._is_log_linear(model):
            terms.insert(0, column.text)
        if not column.names:
            terms = [" + ".join(predictor.text for predictor in rank_predictors(data)[:4])]
        parameter = DISPERSION_PARAMETERS.get(data.family)
        remedies: list[Remedy] = [AddTerm(term, parameter) for term in terms if parameter and term]
        ratios = (model.row_scales / np.maximum(expanded.row_scales, 1e-300))[model.is_active]
        fitted = model.fixed_predictor[model.is_active, 0]
        is_multiplicative = np.ptp(fitted) > 0 and np.corrcoef(rank_values(ratios), fitted)[0, 1] > 0.7
        if (
            is_multiplicative
            and data.family in ("normal", "student_t")
            and data.y.min() > 0
            and not data.is_transformed
        ):
            remedies.insert(len(remedies) if column.names else 0, ChangeFamily("lognormal"))
        subject = f"`{column.label}`" if column.names else column.label
        low, high = np.quantile(ratios, [0.05, 0.95])
        return Description(
            f"the residual variance of `{data.name}` changes with {subject}",
            data.offer_remedies(remedies, f"Let the dispersion parameter depend on {subject}."),
            _plot_spread(model, column, model.scale),
            f"The sd differs between rows by a factor of about {high / low:.2g}.",
        )


def list_heteroscedasticities(data: ScanData) -> list[Candidate] | str:
    likelihood, covariates = data.model.likelihood, data.covariates
    if likelihood.is_discrete and not likelihood.has_dispersion:
        return "The family has no dispersion parameter."
    predictors = rank_predictors(data)
    candidates: list[Candidate] = [Heteroscedasticity(data, (column,)) for column in predictors]
    if len(predictors) > 1:
        candidates.append(Heteroscedasticity(data, (_get_fitted_column(data.model),), 0.7))
    if len(data.y) >= 50:
        numeric = [column for column in predictors if column.is_numeric and column.level_count >= 10]
        candidates += [Heteroscedasticity(data, (column,), 0.15, bin_count=5) for column in numeric]
    candidates += [
        Heteroscedasticity(data, (column,), 0.5) for column in [*covariates.groupings, *covariates.others]
    ]
    unused_factors = [x for x in covariates.unused if not x.is_numeric and x.level_count < len(data.y) / 4]
    candidates += [Heteroscedasticity(data, (column,), 0.15) for column in unused_factors]
    return candidates or "The model has no predictor or grouping factor."


def _plot_counts(model: WorkingModel, name: str) -> PlotData:
    """Return the observed and the expected frequencies of the response, on a square-root scale."""
    y, replicate_count = model.likelihood.y, int(np.clip(200_000 // len(model.likelihood.y), 4, 200))
    replicates = model.likelihood.simulate(model.linearisation.eta, replicate_count, np.random.default_rng(0))
    width = int(np.quantile(y, 0.99)) // _MAX_PLOTTED_COUNT + 1
    edges = np.unique([0, *range(1, int(np.quantile(y, 0.99)) + 2 * width + 1, width)])
    observed, expected = (np.histogram(x, edges - 0.5)[0] for x in (y, replicates))
    x = (edges[:-1] + edges[1:] - 1) / 2
    caption = (
        "Rootogram: if the model fits, the observed frequencies follow the expected ones within two errors."
    )
    series = Series("observed", x, np.sqrt(observed), np.full(len(x), 0.5))
    expected_series = Series("expected", x, np.sqrt(expected / replicate_count))
    return PlotData(caption, name, "square root of frequency", [series], expected_series, is_connected=False)


@dataclass(frozen=True, eq=False)
class Dispersion(Candidate):
    """Pearson's statistic, or if `is_weighted` the score of an observation-level effect (Dean 1992)."""

    is_above: bool = True
    is_weighted: bool = True

    def _get_weights(self, model: WorkingModel) -> np.ndarray:
        weights = model.linearisation.information if self.is_weighted else np.ones(len(self.data.y))
        return weights / (weights @ model.residual_variances)

    @override
    def evaluate(self, model: WorkingModel) -> Statistic | None:
        if model.has_free_scale or model.degrees_of_freedom < 3:
            return None
        weights = self._get_weights(model)
        statistic = Statistic(
            lambda sample: np.cbrt(weights @ np.square(sample.shape_residuals)),
            "above" if self.is_above else "below",
        )
        # A family's own dispersion cannot fall below that of a Poisson or binomial one, so its score is no nuisance.
        return (
            statistic
            if model.likelihood.has_dispersion
            else statistic._replace(get_nuisances=get_auxiliary_scores)
        )

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        return _rescale_rows(model, Column("", (), model.linearisation.information))

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        data, is_count = self.data, model.likelihood.kind == "count"
        ratio = model.residuals @ model.residuals / model.residual_variances.sum()
        if not model.likelihood.is_discrete:
            families = ["weibull", "gamma"] if data.family == "exponential" else []
            advice = "Estimate the dispersion, for example by a random intercept for each row."
        elif self.is_above:
            families = list(filter(None, [HEAVIER_TAILED_FAMILIES.get(data.family)]))
            advice = f"Try a {'negative binomial' if is_count else 'beta-binomial'} distribution."
        else:
            families = ["com_poisson"] if is_count else []
            advice = f"Try {'a Conway-Maxwell-Poisson' if is_count else 'an ordinal'} distribution."
        return Description(
            f"`{data.name}` varies {'more' if self.is_above else 'less'} than the model allows",
            data.offer_remedies([ChangeFamily(name) for name in families if name != data.family], advice),
            _plot_spread(model, _get_fitted_column(model), 1.0),
            f"Its residual variance is {format_number(ratio)} times the model's.",
        )


def _list_dispersions(data: ScanData, is_above: bool) -> list[Candidate] | str:
    likelihood = data.model.likelihood
    if likelihood.level_count:
        return "The response has a fixed set of values."
    if data.model.has_free_scale or (likelihood.has_dispersion and (is_above or not likelihood.is_discrete)):
        return "The family estimates its dispersion."
    # With group effects, only the weighted score has a mean of zero.
    variants = [True] if data.model.blocks else [True, False]
    return [Dispersion(data, (), 1 / len(variants), is_above, is_weighted) for is_weighted in variants]


def list_overdispersions(data: ScanData) -> list[Candidate] | str:
    return _list_dispersions(data, is_above=True)


def list_underdispersions(data: ScanData) -> list[Candidate] | str:
    return _list_dispersions(data, is_above=False)


@dataclass(frozen=True, eq=False)
class ZeroCount(Candidate):
    """The score sum_i ([y_i = 0] - f_i) / f_i of van den Broek (1995), where f_i = Pr(y_i = 0)."""

    is_above: bool = True

    @staticmethod
    def _compute_probabilities(model: WorkingModel, eta: np.ndarray) -> np.ndarray:
        return np.exp(model.likelihood.compute_log_density(eta, np.zeros((len(eta), 1))))

    @override
    def evaluate(self, model: WorkingModel) -> Score | Statistic:
        expected_count = self._compute_probabilities(model, model.linearisation.eta)[model.is_active].sum()
        if expected_count < 2:  # The count is then Poisson, and too rare to simulate.
            from scipy.special import pdtrc

            count = np.count_nonzero(self.data.y[model.is_active] == 0) * self.is_above
            p_value = max(pdtrc(count - 1, expected_count), 1e-300) if count > 1 else 1.0
            return Score(float(np.log(p_value)), float(-2 * np.log(p_value)))

        def compute_scores(eta: np.ndarray, y: np.ndarray) -> np.ndarray:
            probabilities = self._compute_probabilities(model, eta)
            return ((y == 0) - probabilities) / (probabilities + _ZERO_WEIGHT_OFFSET)

        return Statistic(
            lambda sample: sample.sum_row_scores(compute_scores),
            "above" if self.is_above else "below",
            get_auxiliary_scores,
        )

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        return Dispersion(self.data).expand_model(model, score)

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        data, expected = self.data, self._compute_probabilities(model, model.linearisation.quadrature_points)
        prefixes = ["zero_inflated", "hurdle"] if self.is_above else ["hurdle"]
        remedies = [ChangeFamily(f"{prefix}_{data.family}") for prefix in prefixes]
        advice = (
            "Try a zero-inflated or hurdle distribution."
            if self.is_above
            else "Try a hurdle or a truncation at 1."
        )
        return Description(
            f"`{data.name}` has {'more' if self.is_above else 'fewer'} zeros than the model produces",
            data.offer_remedies(remedies, advice),
            _plot_counts(model, data.name),
            f"There are {np.count_nonzero(data.y == 0):,}, and the model expects "
            f"{format_number(expected.mean(axis=1).sum())}.",
        )


def list_zero_counts(data: ScanData) -> list[Candidate] | str:
    likelihood = data.model.likelihood
    if not likelihood.is_discrete or likelihood.level_count:
        return "The response is not a count."
    zeros = np.zeros(len(data.y))
    if not likelihood.distribution.support.contains(as_node(zeros)).value.all():
        return "The distribution excludes zero."
    if likelihood.distribution.parts() or not data.is_shape_known:
        return "The model has a parameter for its zeros, or may have one."
    return [ZeroCount(data, (), 0.85), ZeroCount(data, (), 0.15, is_above=False)]


def compare_count_models(model: WorkingModel) -> tuple[float, float, float] | None:
    """Return the maximum log likelihoods with overdispersion, with zero inflation, and with both; None if unknown.

    The two have such similar scores that only fits tell them apart. Each also refits a factor of the mean or odds.
    """
    from scipy.optimize import minimize

    distribution = model.likelihood.distribution
    if not isinstance(distribution, d.Poisson | d.Binomial):
        return None
    rows = np.flatnonzero(model.is_active)[select_evenly(int(model.is_active.sum()), _MAX_COMPARED_ROW_COUNT)]
    y, means = model.likelihood.y[rows], model.likelihood.compute_mean(model.linearisation.eta)[rows]
    high = distribution.support.high
    trials = None if high is None else np.broadcast_to(high.value, model.likelihood.y.shape)[rows]

    def compute_log_likelihood(shift: float, log_precision: float, zero_logit: float) -> float:
        precision, zero_probability = np.exp(min(log_precision, 16)), expit(zero_logit)
        if trials is None:
            mean = means * np.exp(shift)
            log_mass = (
                gammaln(y + precision)
                - gammaln(precision)
                - gammaln(y + 1)
                + y * np.log(mean / (mean + precision))
            )
            log_mass -= precision * np.log1p(mean / precision)
        else:
            a = precision * expit(logit(np.clip(means / np.maximum(trials, 1), 1e-9, 1 - 1e-9)) + shift)
            log_mass = betaln(y + a, trials - y + precision - a) - betaln(a, precision - a)
            log_mass -= np.log(trials + 1) + betaln(y + 1, trials - y + 1)
        log_mass += np.log1p(-zero_probability)
        return float(np.where(y == 0, np.logaddexp(np.log(zero_probability), log_mass), log_mass).sum())

    def maximise(start: np.ndarray, free: list[int]) -> float:
        def compute_loss(values: np.ndarray) -> float:
            start[free] = values
            return -compute_log_likelihood(*start)

        simplex = start[free] + np.vstack([np.zeros(len(free)), np.diag([0.1, 1, 1][: len(free)])])
        options = {"initial_simplex": simplex, "xatol": 0.05, "fatol": 0.05}
        return -float(minimize(compute_loss, start[free], method="Nelder-Mead", options=options).fun)

    starts = np.array([[0, 1.5, -30], [0.1, 16, -2], [0.1, 2, -2]])
    return maximise(starts[0], [0, 1]), maximise(starts[1], [0, 2]), maximise(starts[2], [0, 1, 2])
