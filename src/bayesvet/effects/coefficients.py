"""Tables of a regression's parameters: its coefficients as ratios, and its group effects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import override

import numpy as np

from bayesvet.effects.estimates import Estimates, build_estimates
from bayesvet.effects.presentation import mask_unreliable_moments
from bayesvet.errors import ModelError, OptionError
from bayesvet.fits.fit import Fit, validate_fit
from bayesvet.results.annotations import Axes, Panels
from bayesvet.results.formatting import format_list
from bayesvet.validation import validate_types


@dataclass(frozen=True, eq=False, repr=False)
class Ratios(Estimates):
    """The result of `compute_ratios`. Its identifying columns are `coefficient`, `ratio` and `reference`."""

    @override
    def plot(self, *, ax: Panels | None = None) -> Axes:
        """Plot the credible interval of each ratio on `ax`, on a log scale."""
        kinds = set(self.table["ratio"])
        return self._plot_rows(
            kinds.pop() if len(kinds) == 1 else "ratio", ax, columns=["coefficient"], reference=1.0
        )


@dataclass(frozen=True, eq=False, repr=False)
class GroupEffects(Estimates):
    """The result of `estimate_group_effects`. Its identifying columns are `effect` and `group`."""

    @override
    def plot(self, *, ax: Panels | None = None) -> Axes | np.ndarray:
        """Draw a caterpillar plot on `ax`: the groups in order of their effect, in one panel for each effect."""
        from bayesvet.plots.effects import plot_caterpillar

        effects, groups = self.table["effect"].to_numpy(), self.table["group"].to_numpy()
        panels = {
            x: (groups[effects == x].tolist(), self.intervals[effects == x]) for x in dict.fromkeys(effects)
        }
        return plot_caterpillar(panels, level=self.level, ax=ax)


def compute_ratios(fit: Fit, *, level: float = 0.95) -> Ratios:
    """Exponentiate a regression's coefficients, where the link makes them odds, risk, rate, hazard or time ratios.

    Args:
        fit: The fit of a regression.
        level: The probability of the credible intervals.

    Returns:
        A row for each slope, with the kind of `ratio` and its `reference` levels. `p_positive` is Pr(ratio > 1).
    """
    validate_fit(fit, "bv.compute_ratios")
    metadata = fit.require_model("bv.compute_ratios").metadata
    if (regression := metadata.regression) is None:
        raise ModelError('Ratios need a formula. For a model function, use bv.summary(np.exp(fit["name"])).')
    coefficients = [x for x in metadata.coefficients if x.ratio and x.name in fit]
    if not coefficients:
        raise ModelError(
            f"No coefficient of this model ({regression.family} family, {regression.link} link) is the log of a ratio. "
            'For a ratio of expected responses, use bv.estimate_contrasts(fit, variable, kind="ratio").'
        )
    identifiers = {
        "coefficient": [x.name for x in coefficients],
        "ratio": [x.ratio for x in coefficients],
        "reference": [x.reference or "1 unit less" for x in coefficients],
    }
    log_ratios = np.stack([fit[x.name] for x in coefficients], axis=-1)
    conditions = "the other predictors" + " and the group" * bool(metadata.grouping_factors)
    notes = []
    ((response, observed),) = fit.require_model("bv.compute_ratios").observed.items()
    if regression.family == "categorical":
        notes.append(f"The odds are those of each level of `{response}` against {observed.levels[0]!r}.")
    elif metadata.responses[response].kind == "ordinal":
        notes.append(f"The odds are those of a higher level of `{response}`.")
    if any(x.ratio.startswith("ratio of") for x in coefficients):
        notes.append(
            "A term that also interacts has this ratio where its partners are 0, or at their reference."
        )
    description = f"Exponentiated coefficients, with {conditions} held constant."
    with np.errstate(over="ignore"):
        estimates = build_estimates(
            fit, np.exp(log_ratios), identifiers, description, level=level, notes=notes, is_ratio=True
        )
    return Ratios(**vars(mask_unreliable_moments(estimates)))


def estimate_group_effects(fit: Fit, factor: str | None = None, *, level: float = 0.95) -> GroupEffects:
    """Summarise the random effects of a regression, as lme4's `ranef` does. `.plot()` is their caterpillar plot.

    Args:
        fit: The fit of a regression with a group term.
        factor: The grouping factor, such as "school" or "school:class"; by default, all.
        level: The probability of the credible intervals.
    """
    validate_fit(fit, "bv.estimate_group_effects")
    validate_types(factor=factor)
    factors = fit.require_model("bv.estimate_group_effects").metadata.grouping_factors
    if not factors:
        raise ModelError("The model has no group term, such as (1 | school), so it has no group effects.")
    if factor is not None and factor not in factors:
        raise OptionError(
            f"`factor` is {factor!r}, but the grouping factors are {format_list(factors, 'quoted')}."
        )
    effects: list[str] = []
    groups: list[str] = []
    blocks = []
    for effect, dim, values in split_group_effects(fit, [key for key in factors if factor in (None, key)]):
        effects += [effect] * values.shape[-1]
        groups += map(str, fit.coords[dim])
        blocks.append(values)
    description = "Each group's deviation from the population-level coefficient, on the scale of the link."
    identifiers = {"effect": effects, "group": groups}
    return GroupEffects(
        **vars(build_estimates(fit, np.concatenate(blocks, -1), identifiers, description, level=level))
    )


def split_group_effects(fit: Fit, factors: Iterable[str]) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each varying effect of the grouping `factors`: its name, its dimension and draws (chain, draw, group)."""
    metadata = fit.require_model("Listing group effects").metadata
    names = (name for key in factors for name in metadata.grouping_factors[key].parameter_names)
    for name in dict.fromkeys(name for name in names if name in fit.names and name in fit.dims):
        group_dim, *effect_dims = fit.dims[name]
        if not effect_dims:
            yield name, group_dim, fit[name]
            continue
        for index, effect in enumerate(fit.coords[effect_dims[0]]):
            yield f"{effect}|{name.rpartition('|')[2]}", group_dim, fit[name][..., index]
