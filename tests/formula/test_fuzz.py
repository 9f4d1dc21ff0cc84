"""Random formulas give a model with a finite density or a clear error, and nothing else."""

import numpy as np
import pandas as pd
import pytest

from bayesvet.errors import BayesvetError
from bayesvet.formula.families import FAMILIES
from bayesvet.formula.prior_text import parse_prior
from bayesvet.formula.regression import regression
from bayesvet.graph.evaluate import evaluate_batch
from bayesvet.posterior.posterior import Posterior

pytestmark = pytest.mark.filterwarnings("error", "ignore::bayesvet.errors.BayesvetWarning")

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "y": _rng.integers(0, 2, 16),
        "p": _rng.uniform(0.1, 0.9, 16),
        "x": _rng.normal(size=16),
        "n": _rng.integers(1, 5, 16),
        "g": list("abcd") * 4,
        "h": list("uuuvvvuuuvvvuuv") + [None],  # noqa: RUF005
        "one": 1.0,
    }
)
ATOMS = [*"xxxxggghhnnp", "one", "y", "0", "1", "2", ".", "'a'", "[1, 2]", "`x`", "TRUE", "1e999"]
OPERATORS = [*"++++++**::-/^|>&", "||", "==", "%in%"]
FUNCTIONS = [
    "log",
    "I",
    "C",
    "scale",
    "center",
    "poly",
    "bs",
    "ns",
    "offset",
    "where",
    "pmax",
    "abs",
    "Q",
    "c",
]
KEYWORDS = ["", "", "", "df=", "knots=", "levels=", "reference=", "raw=", "state="]
NOISE = [*"()[]|~+-*/:^,;=`'\"{}\\.$#@ \n\0é", "trials(", "cbind("]


def choose_item(rng, options):
    return options[rng.integers(len(options))]


def generate_expression(rng, depth):
    kind = rng.integers(6) if depth else 0
    if kind < 2:
        return choose_item(rng, ATOMS)
    if kind == 2:
        more = [
            choose_item(rng, KEYWORDS) + generate_expression(rng, 0)
            for _ in range(choose_item(rng, [0, 0, 1, 1, 2]))
        ]
        return f"{choose_item(rng, FUNCTIONS)}({', '.join([generate_expression(rng, depth - 1), *more])})"
    left, operator = (
        generate_expression(rng, depth - 1),
        choose_item(rng, ["|", "||"] if kind == 3 else OPERATORS),
    )
    text = f"{left} {operator} {generate_expression(rng, depth - 1)}"
    return f"({text})" if kind == 3 else text


def mutate_text(rng, text):
    at = rng.integers(len(text) + 1)
    return text if rng.random() < 0.8 else text[:at] + choose_item(rng, NOISE) + text[at + rng.integers(3) :]


@pytest.mark.parametrize("count", [1500, pytest.param(40_000, marks=pytest.mark.slow)])
def test_random_formulas(count):
    rng, built_count = np.random.default_rng(count), 0
    for _ in range(count):
        family = choose_item(rng, list(FAMILIES))
        left = "y" if FAMILIES[family].response_type.support.discrete else "p"
        left = choose_item(
            rng, [left, left, left, generate_expression(rng, 2), f"y | trials({generate_expression(rng, 1)})"]
        )
        extra = choose_item(
            rng,
            ["", "", "", f"; {choose_item(rng, ['sigma', 'shape', 'zi'])} ~ {generate_expression(rng, 1)}"],
        )
        text = mutate_text(rng, f"{left} ~ {generate_expression(rng, 3)}{extra}")
        try:
            model = regression(text, TABLE, family)
            posterior = Posterior(model)
            origin = np.zeros((1, posterior.size)), np.zeros(posterior.centring_size)
            (density,) = evaluate_batch([posterior.log_density], posterior.bind_inputs(*origin), 1)
            assert np.isfinite(density).all()
            draws = posterior.constrain(*origin)
            (fitted,) = model.predict(draws, None, mean=True, rng=rng).values()
            (predicted,) = model.predict(draws, TABLE.loc[model.row_labels[:1]], mean=True, rng=rng).values()
            np.testing.assert_allclose(predicted, fitted[:, :1], atol=1e-9)
            built_count += 1
        except BayesvetError:
            continue
        except Exception as error:
            error.add_note(f"{text!r}, {family}")
            raise
    assert built_count > count / 20


def test_random_priors():
    rng, read = np.random.default_rng(1), 0
    values = [
        "0",
        "1",
        "2",
        "-1",
        "1e999",
        "[1, 2]",
        "[]",
        "[[1], 2]",
        "Normal(0, 1)",
        "[Flat()]",
        "low=0",
        "rate=1",
        "eta=2",
    ]
    names = [
        "Normal",
        "HalfNormal",
        "Exponential",
        "Truncated",
        "Mixture",
        "LKJ",
        "Uniform",
        "Ordered",
        "Dirichlet",
    ]
    for _ in range(1500):
        text = mutate_text(
            rng,
            f"{choose_item(rng, names)}({', '.join(choose_item(rng, values) for _ in range(rng.integers(3)))})",
        )
        try:
            repr(regression("p ~ x", TABLE, priors={choose_item(rng, ["x", "sigma"]): parse_prior(text)}))
            read += 1
        except BayesvetError:
            continue
        except Exception as error:
            error.add_note(text)
            raise
    assert read > 10
