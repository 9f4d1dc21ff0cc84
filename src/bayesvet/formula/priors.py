"""Resolves the prior of each reported name: the user's, one resolved earlier, or the default."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayesvet.distributions import Beta, Constant, Distribution, Exponential, Truncated
from bayesvet.distributions.supports import REAL, Interval, get_bounds
from bayesvet.errors import FormulaError, OptionError
from bayesvet.formula.shrinkage_priors import ShrinkagePrior
from bayesvet.graph.node import Node
from bayesvet.tables.levels import listing


@dataclass(frozen=True)
class ResolvedPrior:
    """The `prior` in force for one reported name. `remark` states what its text does not."""

    prior: Distribution
    from_user: bool = False
    from_data: bool = False
    remark: str = ""

    @property
    def is_cutpoint(self) -> bool:
        """The saved-fit format marks a cutpoint only by its remark."""
        return self.remark.startswith(("ordered", "unordered"))


class UnmatchedPriorError(OptionError):
    """A prior was given for `name`, which this model does not have."""

    name: str


class _ScaledPositive(Interval):
    """The positive numbers, with the sampler's origin at `typical_value` whatever the unit."""

    def __init__(self, typical_value: float) -> None:
        super().__init__(0, closed=True)
        self.log_scale = np.log(typical_value)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        return super().constrain(free + self.log_scale)

    def unconstrain(self, x: Node) -> Node:
        return super().unconstrain(x) - self.log_scale


def create_sd_prior(mean: float, origin: float | None = None) -> Distribution:
    """Return the default prior of a standard deviation, which is exponential. `origin` defaults to `mean`."""
    return set_sampler_origin(Exponential(rate=1 / mean), origin or mean)


def set_sampler_origin(prior: Distribution, origin: float) -> Distribution:
    """Return the `prior` of a positive parameter, modified so that the sampler's coordinate is 0 at `origin`."""
    prior.support = _ScaledPositive(origin)
    return prior


def apply_prior_scale(prior: Distribution, multiplier: float) -> Distribution:
    """Return `prior` under `prior_scale=multiplier`. A beta prior has no scale, and is unchanged."""
    base = prior
    while isinstance(base, Truncated):
        base = base.dist
    return prior if multiplier == 1 or isinstance(base, Beta) else prior.rescale_prior(multiplier)


class PriorResolver:
    """Resolves priors by name, and records each result in `recorded`.

    A name takes its prior from `resolved`, else from `user_priors`, else from the default; the last two are
    multiplied by `prior_scale`. If `is_strict`, the `user_priors` come first, and each must match a name.
    `predictor_means` holds the centring that belongs to the `resolved` priors.
    """

    def __init__(
        self,
        user_priors: Mapping[str, Distribution],
        prior_scale: float,
        resolved: Mapping[str, ResolvedPrior],
        predictor_means: Mapping[str, tuple[float, ...]],
        *,
        is_strict: bool,
    ) -> None:
        self.predictor_means = dict(predictor_means)
        self.recorded: dict[str, ResolvedPrior] = {}
        self._user_priors, self._resolved = user_priors, resolved
        self._prior_scale, self._is_strict = prior_scale, is_strict
        self._normalised_priors = {normalise_key(key): prior for key, prior in user_priors.items()}
        self._valid_keys: dict[str, None] = {}

    def find_user_prior(self, *keys: str) -> Distribution | None:
        """Return the user's prior under the first of `keys`, from most to least specific, that has one."""
        self._valid_keys.update(dict.fromkeys(keys))
        matches = (
            self._user_priors.get(key) or self._normalised_priors.get(normalise_key(key)) for key in keys
        )
        return next(filter(None, matches), None)

    def find_current_prior(self, *keys: str) -> Distribution | None:
        """Return the prior that `keys[0]` will have, before any scaling, or None if that is a new default."""
        prior, resolved = self.find_user_prior(*keys), self._resolved.get(keys[0])
        return prior if resolved is None or (prior is not None and self._is_strict) else resolved.prior

    def find_constant(self, *keys: str) -> float | None:
        """Return the value at which a `Constant` fixes `keys[0]`, or None. If it does, record that prior."""
        name, prior = keys[0], self.find_current_prior(*keys)
        if not isinstance(prior, Constant):
            return None
        self.record_prior(name, ResolvedPrior(_truncate_prior(prior, REAL, name), from_user=True))
        return float(prior.value.value)

    def needs_default(self, name: str, keys: tuple[str, ...]) -> bool:
        return name not in self._resolved and self.find_user_prior(*keys) is None

    def resolve_prior(
        self,
        keys: tuple[str, ...],
        create_default: Callable[[], Distribution],
        *,
        support: Interval = REAL,
        from_data: bool = False,
        remark: str = "",
    ) -> ResolvedPrior:
        """Resolve and record the prior of the scalar `keys[0]`, which the later `keys` also cover."""
        name, prior = keys[0], self.find_user_prior(*keys)
        if isinstance(current := self.find_current_prior(*keys), ShrinkagePrior):
            raise OptionError(
                f"{type(current).__name__} is for slopes, not for {name!r}. Give it to `coefficients`."
            )
        if prior is None:
            return self.record_prior(
                name, ResolvedPrior(create_default(), from_data=from_data, remark=remark)
            )
        return self.record_prior(name, ResolvedPrior(_truncate_prior(prior, support, name), from_user=True))

    def record_prior(self, name: str, candidate: ResolvedPrior) -> ResolvedPrior:
        """Record and return the prior in force for `name`, for which `candidate` is the user's or the default."""
        if name in self.recorded:
            raise FormulaError(
                f"Two parameters would be called {name!r}. Remove the repeated term or, if that is the name "
                f"of a column, rename the column or write I({name})."
            )
        if (resolved := self._resolved.get(name)) is None or (candidate.from_user and self._is_strict):
            is_change = resolved is not None and resolved.prior is not candidate.prior
            if resolved and is_change and Constant in (type(resolved.prior), type(candidate.prior)):
                raise OptionError(
                    f"Set or change a `Constant` prior for {name!r} in priors= of bv.regression."
                )
            resolved = replace(candidate, prior=apply_prior_scale(candidate.prior, self._prior_scale))
        elif (
            not resolved.from_user
            and type(resolved.prior) is type(candidate.prior)
            and isinstance(candidate.prior.support, _ScaledPositive)
        ):
            resolved = replace(resolved, prior=copy.copy(resolved.prior))
            resolved.prior.support = (
                candidate.prior.support
            )  # The text of a prior omits its parameterisation.
        self.recorded[name] = resolved
        return resolved

    def check_all_matched(self) -> None:
        valid_keys = set(map(normalise_key, self._valid_keys))
        for key in self._user_priors:
            if self._is_strict and normalise_key(key) not in valid_keys:
                name = "coefficients" if key == "b" else key.removeprefix("b_")  # brms's class and prefix
                hint = f" Did you mean {name!r}?" if normalise_key(name) in valid_keys else ""
                error = UnmatchedPriorError(
                    f"The prior for {key!r} matches no parameter.{hint} The names that take a prior are "
                    f"{listing(self._valid_keys, most=40)}."
                )
                error.name = key
                raise error


def normalise_key(key: str) -> str:
    return "".join(key.replace("`", "").split())


def _truncate_prior(prior: Distribution, support: Interval, name: str) -> Distribution:
    """Return `prior`, truncated and renormalised if it extends beyond the `support` of the parameter `name`."""
    if prior.shape or not isinstance(prior.support, Interval):
        raise OptionError(f"The prior for {name!r} must be continuous and for one number, not {prior!r}.")
    prior_low, prior_high, low, high = (
        float(bound.value) for bound in (*get_bounds(prior.support), *get_bounds(support))
    )
    if prior_low >= low and prior_high <= high:
        return prior
    low, high = max(low, prior_low), min(high, prior_high)
    if low >= high:
        raise OptionError(f"The prior for {name!r}, {prior!r}, gives no weight to {support}.")
    return Truncated(prior, low=low, high=high if np.isfinite(high) else None)
