"""Candidates for the shape of a continuous response: skewness, heavy tails, and a floor or a ceiling."""

from dataclasses import dataclass, replace
from typing import override

import numpy as np
from scipy.special import bdtrc, gammaln

from bayesvet.checks.misfit.candidate import Candidate, Description
from bayesvet.checks.misfit.plot_data import PlotData, Series, build_quantile_plot
from bayesvet.checks.misfit.scan_data import ScanData
from bayesvet.checks.misfit.scores import ResidualSample, Score, Statistic
from bayesvet.checks.misfit.working_model import WorkingModel
from bayesvet.results.formatting import format_list
from bayesvet.results.remedy import AddModifier, ChangeFamily, Remedy

_MIN_RESIDUAL_COUNT = 12
_NEIGHBOUR_COUNT = 4
_QUANTILE_CAPTION = "Normal Q-Q plot of the quantile residuals. If the model fits, they lie along the line. "
# By family, the alternatives for residuals that are skewed to the right, and to the left.
_SKEWED_FAMILIES = {
    "normal": (("lognormal", "gamma", "skew_normal", "exgaussian"), ("skew_normal",)),
    "student_t": (("lognormal", "gamma", "skew_normal"), ("skew_normal",)),
    "skew_normal": (("exgaussian", "lognormal"), ()),
    "gamma": (("lognormal",), ("weibull",)),
    "lognormal": ((), ("gamma", "weibull")),
    "weibull": (("gamma", "lognormal", "loglogistic"), ()),
    "exponential": (("lognormal",), ("weibull", "gamma")),
    "hurdle_gamma": (("hurdle_lognormal",), ()),
    "hurdle_lognormal": ((), ("hurdle_gamma",)),
}
_HEAVY_TAILED_FAMILIES = {"normal": "student_t", "gamma": "lognormal", "lognormal": "loglogistic"}


def _get_standardised_residuals(model: WorkingModel) -> np.ndarray:
    return ResidualSample.from_data(model).standardised[:, 0]


def _compute_moment(sample: ResidualSample, order: int) -> np.ndarray:
    """Return the third or fourth standardised moment."""
    weights = np.full(len(sample.standardised), 1 / len(sample.standardised))  # `mean` is slow on few columns
    centred = sample.standardised - weights @ sample.standardised
    squares = np.square(centred)
    return (
        np.einsum("ib,ib->b", squares, centred if order == 3 else squares)
        / len(squares)
        / (weights @ squares) ** (order / 2)
    )


class ShapeCandidate(Candidate):
    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        return replace(model, is_ranked=True).refit()


class Skewness(ShapeCandidate):
    @override
    def evaluate(self, model: WorkingModel) -> Statistic | None:
        """The inverse hyperbolic sine makes the null distribution nearly normal (D'Agostino 1970)."""
        return (
            None if model.is_ranked else Statistic(lambda x: np.arcsinh(1.2 * _compute_moment(x, 3)), "both")
        )

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        data, skewness = self.data, float(_compute_moment(ResidualSample.from_data(model), 3)[0])
        families = _SKEWED_FAMILIES.get(data.family, ((), ()))[skewness < 0]
        if data.y.min() <= 0 or data.is_transformed:
            families = tuple(name for name in families if name not in ("lognormal", "gamma"))
        direction = "left" if skewness < 0 else "right"
        advice = f"Transform `{data.name}`, or try a distribution that is more {direction}-skewed."
        caption = f"{_QUANTILE_CAPTION}A bow shows skewness."
        return Description(
            f"`{data.name}` is more {direction}-skewed than the model predicts",
            data.offer_remedies([ChangeFamily(name) for name in families], advice),
            build_quantile_plot(_get_standardised_residuals(model), "residual", caption),
            f"The skewness of the residuals is {skewness:.2g}, where the model implies 0.",
        )


class HeavyTails(ShapeCandidate):
    @override
    def evaluate(self, model: WorkingModel) -> Statistic | None:
        return None if model.is_ranked else Statistic(lambda sample: np.log(_compute_moment(sample, 4)))

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        data, kurtosis = self.data, float(_compute_moment(ResidualSample.from_data(model), 4)[0])
        residuals = _get_standardised_residuals(model)
        extreme_rows = np.flatnonzero(model.standardisers)[np.argsort(-np.abs(residuals))[:3]]
        remedies = [ChangeFamily(name) for name in filter(None, [_HEAVY_TAILED_FAMILIES.get(data.family)])]
        advice = "Look for errors in the extreme rows; otherwise use a distribution with heavier tails, such as a t."
        return Description(
            f"`{data.name}` has more extreme residuals than the model produces",
            data.offer_remedies(remedies, advice),
            build_quantile_plot(
                residuals, "residual", f"{_QUANTILE_CAPTION}Ends that bend away show heavy tails."
            ),
            f"Their kurtosis is {kurtosis:.3g}, where the model implies 3. The most extreme rows are "
            f"{format_list(dict.fromkeys(data.get_row_labels(extreme_rows)))}.",
        )


def _explain_missing_shape(data: ScanData) -> str:
    """Return why the shape of the residuals cannot be tested, or the empty string."""
    model = data.model
    if model.likelihood.is_discrete:
        return "The response is discrete."
    if not data.is_shape_known or not (model.is_quadratic or model.linearisation.normal_scores is not None):
        return "The distribution function of the response is not known."
    return (
        "There are too few residuals." if np.count_nonzero(model.standardisers) < _MIN_RESIDUAL_COUNT else ""
    )


def list_skewnesses(data: ScanData) -> list[Candidate] | str:
    return _explain_missing_shape(data) or [Skewness(data)]


def list_heavy_tails(data: ScanData) -> list[Candidate] | str:
    return _explain_missing_shape(data) or [HeavyTails(data)]


def is_skewness_likelier(model: WorkingModel) -> bool:
    """Return whether a two-piece normal fits the residuals better than a t. Each has the other's sample moment."""
    residuals = _get_standardised_residuals(model)
    deviations = (residuals - mode for mode in np.quantile(residuals, np.linspace(0.03, 0.97, 25)))
    sums = np.array([[np.square(x[x < 0]).sum(), np.square(x[x > 0]).sum()] for x in deviations])
    variance = np.cbrt(sums).sum(axis=1).min() ** 3 / (4 * len(residuals))
    two_piece_log_density = -0.5 * np.log(2 * np.pi * variance) - 0.5

    def fit_t(df: float) -> float:
        squares, variance = np.square(residuals - np.median(residuals)), 0.5
        for _ in range(15):
            variance = np.mean(squares * (df + 1) / (df + squares / variance))
        constant = gammaln((df + 1) / 2) - gammaln(df / 2) - 0.5 * np.log(df * np.pi * variance)
        return float(constant - (df + 1) / 2 * np.log1p(squares / variance / df).mean())

    return bool(two_piece_log_density > max(map(fit_t, (1.5, 2.5, 4, 7, 15))))


@dataclass(frozen=True, eq=False)
class Censoring(Candidate):
    """More ties at the minimum, or at the maximum, than at the next values, which rounding would tie too."""

    is_lower: bool = True

    @property
    @override
    def label(self) -> str:
        return "floor" if self.is_lower else "ceiling"

    @property
    def bound(self) -> float:
        return float(self.data.y.min() if self.is_lower else self.data.y.max())

    @override
    def evaluate(self, model: WorkingModel) -> Score | None:
        y = self.data.y
        counts = np.unique(y, return_counts=True)[1][:: 1 if self.is_lower else -1]
        if len(counts) < 4:
            return None
        count, neighbour_count = counts[0], counts[1 : 1 + _NEIGHBOUR_COUNT].max()
        if count < 3 or count < 1.5 * neighbour_count:
            return Score(0.0)
        p_value = bdtrc(count - 1, count + neighbour_count, 0.5)
        if np.count_nonzero(counts > 1) <= 2 and len(counts) > 10:  # Nothing is rounded, so any tie is exact.
            p_value = min(p_value, 10.0 ** -float(min(count, 250)))
        # A density can peak at the end of its support, and a model can put many rows near one value.
        replicates = model.likelihood.simulate(model.linearisation.eta, 8, np.random.default_rng(0))
        half_gap = np.abs(y - self.bound)[y != self.bound].min() / 2
        if count < 2 * np.mean(np.abs(replicates - self.bound) <= half_gap) * len(y):
            return Score(0.0)
        return Score(float(np.log(max(p_value, 1e-300))), float(count - neighbour_count) / 4)

    @override
    def expand_model(self, model: WorkingModel, score: Score) -> WorkingModel:
        return model

    @override
    def predict_effects(self, model: WorkingModel, expanded: WorkingModel) -> tuple[np.ndarray, np.ndarray]:
        """Censoring attenuates slopes by about the uncensored fraction (Greene 1981)."""
        ratio = 1 / np.mean(self.data.y != self.bound)
        means = np.array([effect.mean for effect in self.data.effects])
        return means * (ratio - 1), np.full(len(means), ratio)

    @override
    def describe(self, model: WorkingModel, expanded: WorkingModel, score: Score) -> Description:
        data, y, bound = self.data, self.data.y, self.bound
        remedies: list[Remedy] = [
            AddModifier(
                f"cens({'lower' if self.is_lower else 'upper'}={np.format_float_positional(bound, trim='-')})"
            )
        ]
        if self.is_lower and bound == 0 and not data.is_transformed:
            condition = "if the zeros are exact"
            remedies += [
                ChangeFamily(name, condition=condition) for name in ("hurdle_gamma", "hurdle_lognormal")
            ]
        replicates = model.likelihood.simulate(model.linearisation.eta, 8, np.random.default_rng(0))
        probabilities = np.linspace(0.005, 0.995, min(len(y), 150))
        expected, observed = np.quantile(replicates, probabilities), np.quantile(y, probabilities)
        caption = (
            "Quantiles of the data against the model's. A flat run at one end shows a floor or a ceiling."
        )
        series, diagonal = (
            Series("data", expected, observed),
            Series("model", expected[[0, -1]], expected[[0, -1]]),
        )
        return Description(
            f"`{data.name}` has a {self.label} at {bound:g} that the model ignores",
            data.offer_remedies(
                remedies, f"Model `{data.name}` as censored at {bound:g}, as bv.Censored does."
            ),
            PlotData(caption, "quantile under the model", data.name, [series], diagonal, is_connected=False),
            f"{np.count_nonzero(y == bound):,} of the {len(y):,} values equal it.",
        )


def list_censorings(data: ScanData) -> list[Candidate] | str:
    likelihood = data.model.likelihood
    if likelihood.level_count or likelihood.kind == "bounded count":
        return "The response has a fixed set of values."
    if not data.is_shape_known and likelihood.is_discrete:
        return "The distribution function of the response is not known."
    return [
        Censoring(data, is_lower=is_lower)
        for is_lower in ([False] if likelihood.is_discrete else [True, False])
    ]
