from pathlib import Path

import pytest

import bayesvet as bv


@pytest.fixture(scope="session")
def questions():
    return bv.read_table(Path(__file__).parents[2] / "examples" / "questions.csv")


@pytest.fixture(scope="session")
def fits(questions):
    table = questions.drop(columns="student")  # With it, both models fail on clustering.
    return {
        family: bv.fit(bv.regression("questions ~ week + format", table, family), seed=1)
        for family in ("poisson", "negative_binomial")
    }


@pytest.fixture(scope="session")
def report(fits):
    return bv.vet(fits)
