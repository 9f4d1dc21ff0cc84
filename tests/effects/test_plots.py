"""The plots of effects draw the numbers of their tables, over the right data. The data is simulated."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from simulated_draws import build_arbitrary_fit

import bayesvet as bv
from bayesvet.plots.svg import to_svg

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
MARKUP = "_$x^$<b>"
TABLE = pd.DataFrame(
    {
        "x": np.linspace(0, 2, 60),
        "f": ["A", MARKUP] * 30,
        "g": np.arange(60) % 5,
        "y": RNG.gamma(2, size=60),
        "k": np.arange(60) // 20,
    }
)
GRID = {"x": [0, 1, 2]}


@pytest.fixture(scope="module")
def fit():
    return build_arbitrary_fit(bv.regression("log(y) ~ x * f + (1 + x | g)", TABLE))


def draw(result):
    return result.plot(ax=Figure().add_subplot())


def test_each_curve_lies_over_the_recorded_data_of_its_group(fit):
    result = bv.estimate_means(fit, grid=GRID, by="f")
    lines = draw(result).lines
    for (name, rows), points, curve in zip(
        result.table.groupby("f", sort=False), lines[::2], lines[1::2], strict=True
    ):
        np.testing.assert_array_equal(points.get_xydata(), TABLE.loc[TABLE.f == name, ["x", "y"]])
        np.testing.assert_array_equal(curve.get_xydata(), rows[["x", "median"]])


def test_ordinal_curves_lie_over_binned_proportions():
    result = bv.estimate_means(build_arbitrary_fit(bv.regression("k ~ x", TABLE, "ordinal")), grid=GRID)
    proportions = np.array([line.get_ydata() for line in draw(result).lines[::2]])
    np.testing.assert_allclose(proportions.sum(axis=0), 1)
    assert (proportions[0, 0], proportions[2, -1]) == (1, 1)


def test_contrasts_are_intervals_without_data(fit):
    result = bv.estimate_contrasts(fit, "f", by="g", kind="ratio")
    ax = draw(result)
    np.testing.assert_array_equal(
        np.array(ax.collections[0].get_segments())[..., 0], result.table[["lower", "upper"]]
    )
    assert ax.get_xscale() == "log"


def test_a_caterpillar_plot_orders_the_groups_of_each_effect(fit):
    result = bv.estimate_group_effects(fit)
    for ax, (effect, rows) in zip(draw(result), result.table.groupby("effect"), strict=True):
        assert ax.get_xlabel() == effect
        assert [x.get_text() for x in ax.get_yticklabels()] == list(rows.sort_values("median").group[::-1])


def test_labels_stay_text(fit):
    results = (
        bv.estimate_means(fit, grid=GRID, by=["f", "g"]),
        bv.estimate_contrasts(fit, "f"),
        bv.compute_ratios(fit),
    )
    for result in results:
        assert MARKUP in "".join(
            ElementTree.fromstring(to_svg(lambda ax, x=result: x.plot(ax=ax))).itertext()
        )


@pytest.mark.parametrize(
    ("formula", "family", "options", "expected"),
    [
        ("k | trials(2) ~ f", "binomial", {}, "Pr(k)"),
        ("k ~ f", "categorical", {"scale": "link"}, "k (link scale)"),
        ("y ~ f", "normal", {"parameter": "sigma"}, "sigma"),
    ],
)
def test_the_axis_label_names_the_estimand(formula, family, options, expected):
    fit = build_arbitrary_fit(bv.regression(formula, TABLE, family))
    assert draw(bv.estimate_means(fit, by="f", **options)).get_xlabel() == expected


def test_a_long_axis_label_wraps_between_words(fit):
    result = bv.estimate_contrasts(fit, "f", grid=GRID)
    label = result.plot(ax=Figure(figsize=(4, 2.2)).add_subplot()).get_ylabel()
    assert "\n" in label and label.replace("\n", " ") == f"difference in y, {result.table['contrast'][0]}"


def test_a_column_with_the_name_of_a_statistic_selects_its_own_data():
    fit = build_arbitrary_fit(bv.regression("y ~ sd + mean", TABLE.rename(columns={"x": "sd", "f": "mean"})))
    lines = draw(bv.estimate_means(fit, grid={"sd": [0, 1, 2]}, by="mean")).lines
    assert [len(line.get_xdata()) for line in lines] == [30, 3, 30, 3]
