import numpy as np
import pytest
from plot_reading import create_axes, get_points, get_row_labels, get_text

from bayesvet.errors import DataError
from bayesvet.plots import style
from bayesvet.plots.comparison import plot_bayes_factor, plot_comparison, plot_pareto_k, plot_pointwise
from bayesvet.plots.sensitivity import plot_power_scaling, plot_shifts, plot_temperature

pytestmark = pytest.mark.filterwarnings("error")


def test_pareto_k_distinguishes_repaired_and_unreliable_rows():
    k = [0.1, 0.9, 1.2, np.inf, np.nan]
    ax = plot_pareto_k(k, repairs=["", "refitted", "", "", ""], rows=[10, 11, 12, 14, 15], ax=create_axes())
    assert get_points(ax, style.BLUE).tolist() == [[11, 0.9]]
    (_, finite), (row, infinite) = get_points(ax, style.ALERT)
    assert finite == 1.2 < infinite < ax.get_ylim()[1] and row == 14
    for phrase in (
        "reliable (1)",
        "refitted (1)",
        "unreliable (2)",
        "infinite for 1 row",
        "not apply to 1 row",
    ):
        assert phrase in get_text(ax)


def test_rare_high_k_rows_are_drawn_and_labelled():
    k = np.random.default_rng(0).uniform(0, 0.69, 100_000)
    k[[5, 50_000, 99_000]] = 0.71
    ax = plot_pareto_k(k, ax=create_axes())
    assert list(get_points(ax, style.ALERT)[:, 0]) == [5, 50_000, 99_000]
    assert "of 100,000 rows" in get_text(ax) and "99000" in get_text(ax)


def test_the_comparison_is_sorted_and_has_two_standard_errors():
    ax = plot_comparison(
        ["b", "a", "c"], [-7, 0, -20], [2, 0, 3], reliable=[True, True, False], ax=create_axes()
    )
    assert get_row_labels(ax) == ["a", "b", "c"] and "−7 ± 4" in get_text(ax)
    assert ax.collections[0].get_segments()[1].tolist() == [[-11, 1], [-3, 1]]
    assert get_points(ax, style.ALERT).tolist() == [[-20, 2]]


def test_pointwise_plot_labels_the_largest_differences():
    ax = plot_pointwise([0.1, -6, 0.2], ("t", "normal"), rows=["ann", "bo", "cy"], ax=create_axes())
    assert get_points(ax, style.BLUE).tolist() == [[0, 0.1], [2, 0.2]]
    for phrase in ("bo", "t better (2)", "normal better (1)", "sum to −5.7"):
        assert phrase in get_text(ax)


@pytest.mark.parametrize("log_values", [[0.1, 0.5, 1], [39, np.nan, 37], [-2000, -1990, -1995]])
def test_bayes_factor_tick_labels_match_positions_at_any_magnitude(log_values):
    ax = plot_bayes_factor([10, 1, 0.1], log_values, ax=create_axes())
    assert ax.lines[0].get_ydata() == pytest.approx(np.array(log_values[::-1]) / np.log(10), nan_ok=True)
    assert ax.get_xscale() == "log" and "1" in get_row_labels(ax) and len(get_row_labels(ax)) > 2
    for tick, label in zip(ax.get_yticks(), get_row_labels(ax), strict=True):
        mantissa, _, exponent = label.replace("−", "-").replace(",", "").partition("e")
        assert np.log10(float(mantissa)) + float(exponent or 0) == pytest.approx(tick)


def test_power_scaling_keeps_and_flags_the_sensitive_parameter():
    prior = np.full(5000, 0.01)
    prior[4321] = 0.3
    ax = plot_power_scaling([f"b{i}" for i in range(5000)], prior, np.full(5000, 0.1), ax=create_axes())
    ((value, row),) = get_points(ax, style.ALERT)
    assert value == 0.3 and get_row_labels(ax)[int(row)] == "b4321" and "30 of 5,000" in get_text(ax)


def test_shifts_plot_retains_largest_shift_and_sign_change():
    shift = np.full(100, 0.3)
    shift[[40, 90]] = -4, 0.1
    names = [f"b{i}" for i in range(100)]
    ax = plot_shifts(names, {"wide": shift}, sign_changes={"wide": shift == 0.1}, ax=create_axes())
    ((value, row),) = get_points(ax, style.ALERT)
    assert (value, get_row_labels(ax)[int(row)]) == (0.1, "b90")
    assert "b40" in get_row_labels(ax) and ax.get_xlim()[0] < -4


def test_temperature_curve_is_sorted_and_marks_the_selected_eta():
    ax = plot_temperature([1, 0.01, 0.1], [9, 8, 5], [1, 1, 1], chosen=0.1, ax=create_axes())
    assert ax.lines[0].get_xydata().tolist() == [[0.01, 8], [0.1, 5], [1, 9]]
    assert ax.lines[-1].get_xdata()[0] == 0.1 and ax.collections[0].get_paths()[0].vertices[:, 1].min() == 3


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda ax: plot_pareto_k([np.nan], ax=ax), "does not apply"),
        (lambda ax: plot_comparison(["a"], [0], [0], ax=ax), "best"),
        (lambda ax: plot_comparison(["a", "b"], [0, -np.inf], [0, np.nan], ax=ax), "no estimate"),
        (lambda ax: plot_pointwise([0, 0], ("a", "b"), ax=ax), "sum to 0"),
        (lambda ax: plot_bayes_factor([1], [2], [0.1], ax=ax), "stated prior"),
        (lambda ax: plot_power_scaling(["a"], [np.nan], [np.nan], ax=ax), "2 missing"),
        (lambda ax: plot_shifts(["a"], {"b": [np.nan]}, ax=ax), "1 missing"),
        (lambda ax: plot_temperature([0.5, 1], [3, np.inf], ax=ax), "1 temperature"),
    ],
)
def test_degenerate_results_are_drawn_and_explained(draw, expected):
    assert expected in style.to_svg(draw)


def test_invalid_input_error_names_the_argument():
    with pytest.raises(DataError, match="`se_diff` has 1 value"):
        plot_comparison(["a", "b"], [0, 1], [0])
    with pytest.raises(DataError, match="positive widths"):
        plot_bayes_factor([0, 1], [1, 2])
