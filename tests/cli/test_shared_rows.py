"""Formulas for one response column are built on the rows that they share."""

import numpy as np
import pandas as pd
import pytest

from bayesvet.cli.inputs import build_models

pytestmark = pytest.mark.filterwarnings("ignore:Dropped 5 of 30 rows")


def count_model_rows(*formulas):
    table = pd.DataFrame(np.random.default_rng(0).lognormal(size=(30, 4)), columns=["y", "z", "x", "w"])
    table.loc[:4, "w"] = np.nan
    models, notes = build_models(table, formulas, [], [])
    return [len(model.row_labels) for model in models.values()], notes


@pytest.mark.parametrize("response", ["y", "log(y)", "sqrt(y + 1)"])
def test_transformations_of_one_response_share_rows(response):
    row_counts, (note,) = count_model_rows("y ~ x", f"{response} ~ x + w")
    assert row_counts == [25, 25] and "25 of 30 rows" in note


def test_another_response_keeps_its_rows():
    row_counts, (note,) = count_model_rows("y ~ x", "z ~ x", "log(y) ~ w")
    assert row_counts == [25, 30, 25] and "models of `y`" in note
    assert count_model_rows("y ~ x", "z ~ w") == ([30, 25], [])
