"""The formula algebra against R's `terms` and lme4's group terms, and the migration from format 1.

`python tests/formula/test_algebra.py RSCRIPT` records R's results for generated formulas in algebra_in_r.json.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bayesvet.errors import FormulaError
from bayesvet.formula.parsing.algebra import format_product
from bayesvet.formula.parsing.equations import MEAN, expand_formula
from bayesvet.formula.parsing.migration import migrate_format_1_formula

RECORD = Path(__file__).parents[1] / "data" / "algebra_in_r.json"
COLUMNS = ["y", "a", "b", "x", "z"]
R_PROGRAM = """
table <- data.frame(y = 0, a = 0, b = 0, x = 0, z = 0)
describe <- function(f) {
  t <- terms(f, data = table)
  paste(attr(t, "intercept"), length(attr(t, "offset")), paste(attr(t, "term.labels"), collapse = "+"), sep = ";")
}
for (text in readLines("stdin")) {
  f <- as.formula(text)
  groups <- sapply(reformulas::findbars(f), function(bar)
    paste(describe(as.formula(call("~", bar[[2]]))), deparse(bar[[3]]), sep = ";"))
  cat(describe(if (length(groups)) reformulas::nobars(f) else f), unlist(groups), sep = "&")
  cat("\\n")
}
"""


def expand_predictors(text):
    return expand_formula(text, COLUMNS, ["offset"]).predictors


def generate_terms(rng, depth, atoms):
    if not depth or rng.random() < 0.2:
        return rng.choice(atoms)
    left, right = (generate_terms(rng, depth - 1, atoms) for _ in range(2))
    if rng.random() < 0.1:
        return f"({left} + {right})^{rng.integers(2, 4)}"
    text = f"{left} {rng.choice([*'+++--::*/', '%in%'])} {right}"
    return f"({text})" if rng.random() < 0.6 else text


def generate_sum(rng, atoms, specials, depth=1):
    text = ""
    for _ in range(rng.integers(1, 4)):
        kind = rng.random()
        if kind < 0.25:
            summand = rng.choice(specials)
        elif kind < 0.45 and depth:
            summand = f"({generate_sum(rng, atoms, specials, depth - 1)})"
        else:
            summand = generate_terms(rng, rng.integers(3), atoms)
        text += rng.choice([" + "] * 7 + [" - ", " - ", " + -"]) + summand
    return text.removeprefix(" + ").strip()


def generate_formula(rng):
    atoms = [*"aabbxz", "log(z)"]
    if rng.random() < 0.25:
        bars = f"{generate_sum(rng, ['x', 'z'], ['0', '1'])} | {generate_terms(rng, 2, list('ghk'))}"
        return f"y ~ x + ({bars})"
    offsets = ["offset(w)", "offset(w)", "offset(log(w))"]
    return "y ~ " + generate_sum(rng, [*atoms, "."], ["0", "1", *offsets])


def read_description(text):
    """Return R's intercept, offset count and terms, and a grouping factor if there is one."""
    intercept, offset_count, labels, *factor = text.split(";")
    terms = [frozenset(label.split(":")) for label in labels.split("+") if label]
    return (
        intercept == "1",
        int(offset_count),
        frozenset(terms),
        *(frozenset(name.split(":")) for name in factor),
    )


def get_sources(term):
    return frozenset(factor.source for factor in term)


def test_generated_formulas_have_the_terms_that_r_gives_or_are_refused():
    recorded, accepted_count = json.loads(RECORD.read_text()), 0
    for text, result in recorded.items():
        try:
            mean = expand_predictors(text)[MEAN]
        except FormulaError:
            continue
        accepted_count += 1
        population, *groups = map(read_description, result.split("&"))
        assert (mean.has_intercept, len(mean.calls), set(map(get_sources, mean.products))) == population, text
        actual = {
            (group.has_intercept, 0, frozenset(map(get_sources, group.products)), get_sources(group.factor))
            for group in mean.groups
        }
        assert actual == set(groups), text
    assert accepted_count > 0.7 * len(recorded)


@pytest.mark.parametrize(
    "text", ["x + offset(z) - offset(z)", "x - offset(z)", "(1 | g) - (1 | g)", "(a - a) * b"]
)
def test_removals_that_r_ignores_or_misreads_are_refused(text):
    with pytest.raises(FormulaError, match="can only be added|no term is left"):
        expand_predictors(f"y ~ {text}")


@pytest.mark.parametrize(
    ("text", "terms", "offset_count"),
    [
        ("y ~ x %in% (a + `b c`)", ["x:a", "x:b c"], 0),
        ("log(y) | trials(n) ~ offset(w) + offset(`w`) + I(x  > 0) + offset('w')", ["I(x  > 0)"], 3),
        ("y ~ a + (b - a) + (x > 0)", ["b", "x > 0"], 0),
        ("y ~ . + -a - -log(x)", ["b", "x", "z", "log(x)"], 0),
        ("y ~ (a - a) * b / x", ["b", "b:x"], 0),
    ],
)
def test_a_migrated_formula_has_the_terms_of_format_1(text, terms, offset_count):
    mean = expand_predictors(migrate_format_1_formula(text, COLUMNS))[MEAN]
    assert (list(map(format_product, mean.products)), len(mean.calls)) == (terms, offset_count)


def test_group_terms_and_auxiliary_formulas_are_migrated_and_unchanged_formulas_keep_their_text():
    predictors = expand_predictors(
        migrate_format_1_formula("y ~ (x + (z - x) || g %in% (h + k)); sigma ~ 0 + a + -a + b")
    )
    groups = [
        (format_product(group.factor), *map(format_product, group.products), group.is_correlated)
        for group in predictors[MEAN].groups
    ]
    assert groups == [("g:h", "z", False), ("g:k", "z", False)]
    assert predictors["sigma"] == expand_predictors("y ~ 1; sigma ~ 0 + b")["sigma"]
    unchanged = "y ~ a*b - 1 + x %in% a + offset(log(w)) + (1 + x | g/h)"
    assert migrate_format_1_formula(unchanged) == unchanged


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    formulas = list(dict.fromkeys(generate_formula(generator) for _ in range(500)))
    command = [sys.argv[1], "-e", R_PROGRAM.replace('"\\n"', "intToUtf8(10)")]
    output = subprocess.run(
        command, input="\n".join(formulas) + "\n", stdout=subprocess.PIPE, text=True, check=True
    )
    RECORD.write_text(
        json.dumps(dict(zip(formulas, output.stdout.splitlines(), strict=True)), indent=0) + "\n"
    )
