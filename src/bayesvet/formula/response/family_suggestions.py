"""The families that take a response which another family has refused."""

import numpy as np

from bayesvet.results.remedy import Advice, ChangeFamily, Remedy

_PROPORTION_FAMILIES = (
    "bernoulli",
    "binomial",
    "beta_binomial",
    "zero_inflated_binomial",
    "beta",
    "ordered_beta",
    "zero_one_inflated_beta",
)
_MAX_LEVEL = 10


def suggest_families(family_name: str, values: np.ndarray) -> list[Remedy]:
    """Return the families whose support holds `values`, which lie outside that of the family `family_name`."""
    low, high, is_whole = values.min(), values.max(), bool(np.all(values == np.floor(values)))
    if low < 0:
        return [ChangeFamily("normal", condition="if negative values are possible")]
    is_for_proportions = family_name in _PROPORTION_FAMILIES
    if is_for_proportions and high <= 1:
        if is_whole:
            return [ChangeFamily("bernoulli")]
        if low > 0 and high < 1:
            return [ChangeFamily("beta", condition="for proportions without their counts")]
        return [
            ChangeFamily("ordered_beta", condition="for proportions that include 0 or 1"),
            ChangeFamily("zero_one_inflated_beta", condition="if those values have causes of their own"),
        ]
    if is_for_proportions:
        if is_whole and high <= _MAX_LEVEL:
            return [ChangeFamily("ordinal", condition="for ordered levels")]
        return (
            [Advice("For percentages, divide the response by 100, as in I(y / 100) ~ x.")]
            if high <= 100
            else []
        )
    if low == 0 and family_name in ("weibull", "exponential", "loglogistic", "cox"):
        return [
            Advice("If a time of 0 means before the first observation, mark it as left-censored with cens().")
        ]
    name = "lognormal" if "lognormal" in family_name else "gamma"
    if low > 0:
        return [ChangeFamily(name, condition="for positive amounts")]
    counts = [ChangeFamily("negative_binomial", condition="for counts")] if is_whole else []
    return [ChangeFamily(f"hurdle_{name}", condition="for amounts with exact zeros"), *counts]
