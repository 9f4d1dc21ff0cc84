"""Resolves the name of a formula's term to the variables of a fit."""

import re

from bayesvet.fits.fit import Fit
from bayesvet.models.metadata import Coefficient

# By the pattern of a term without spaces, the pattern of its variables. `\1` stands for the term's first group.
_VARIABLE_PATTERNS = {
    r"ar\(.+\)()": r"(ar|pacf)\[\d+\]|ar_sd|ar_process",
    r"unstr\((?:gr=[^,]+,)?(?:time=)?([^,]+)(?:,.+)?\)": r"cor\(.+\|\1\)",
    r"cutpoints?()": r"cutpoint\[.+\]",
    r"(sd|cor)": r"\1\(.+\)",
}


def find_term_variables(fit: Fit, term: str) -> list[str]:
    """Return the variables of `fit` that belong to `term`; none if there is no such term.

    `term` is a population-level term (`format`, `a:b`, `sigma_g`) or its columns, a grouping factor or group term
    (`g`, `(1 | g)`), a special term (`s(age)`, `ar(t, s)`), a distributional parameter that has a formula, or one of
    `coefficients`, `cutpoints`, `sd` and `cor`. Spaces and the order of an interaction's factors are ignored.
    """
    if fit.model is None:
        return []
    metadata, key = fit.model.metadata, _remove_spaces(term)
    coefficients = metadata.coefficients
    names = {x.name for x in coefficients if _is_product(key, x, x.term.split(":"))}
    names |= {name for name, (vector_name, _) in fit.model.aliases.items() if vector_name == term}
    group_term = re.fullmatch(r"\((.*)\)", key)
    factor = (group_term[1] if group_term else key).rpartition("|")[2]
    if factor in map(_remove_spaces, metadata.grouping_factors) and (group_term or factor == key):
        names |= {name for name in fit.names if _remove_spaces(name).endswith((f"|{factor}", f"|{factor})"))}
    names = names or {x.name for x in coefficients if _is_product(key, x, list(x.column_names))}
    if not names and metadata.regression:
        pattern = _build_variable_pattern(fit, key)
        names = {name for name in fit.names if pattern and re.fullmatch(pattern, _remove_spaces(name))}
    return [name for name in fit.names if name in names]


def _is_product(key: str, coefficient: Coefficient, factors: list[str]) -> bool:
    """Return whether `key`, with or without the prefix of `coefficient`, joins `factors` by colons in any order."""
    expected = sorted(map(_remove_spaces, factors))
    return any(
        sorted(x.split(":")) == expected for x in (key, key.removeprefix(_remove_spaces(coefficient.prefix)))
    )


def _build_variable_pattern(fit: Fit, key: str) -> str | None:
    """Return the pattern of the variables of `key`, which is neither a population-level term nor a group term."""
    for term_pattern, variable_pattern in _VARIABLE_PATTERNS.items():
        if match := re.fullmatch(term_pattern, key):
            return variable_pattern.replace(r"\1", re.escape(match[1]))
    if re.fullmatch(r"\w+\(.+\)", key):
        return rf".*(?<![^\W_]){re.escape(key)}.*"
    if (
        f"{key}_" in {x.prefix for x in fit.require_model("bv.summary").metadata.coefficients}
        or f"{key}_Intercept" in fit
    ):
        return rf"(\w+\()?{re.escape(key)}_.+"
    return None


def _remove_spaces(text: str) -> str:
    return "".join(text.split())
