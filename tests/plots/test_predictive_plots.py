import numpy as np
import pytest
from hypothesis import given, strategies as st
from plot_reading import create_axes, get_bars, get_points, get_row_labels, get_text
from scipy import stats

from bayesvet.errors import DataError
from bayesvet.plots import predictive, quantities, residuals, style
from bayesvet.plots.arrays import compute_interval, thin_points
from bayesvet.plots.text import TEXT_COLOUR

pytestmark = pytest.mark.filterwarnings("error")

REPLICATE_PLOTS = [
    predictive.plot_replicates,
    predictive.plot_density,
    predictive.plot_ecdf,
    predictive.plot_rootogram,
    predictive.plot_bars,
    predictive.plot_intervals,
    residuals.plot_qq,
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@given(st.integers(0, 2**32), st.integers(20, 1500))
def test_every_omitted_point_is_near_one_that_is_drawn(seed, max_count):
    x, y = np.random.default_rng(seed).standard_t(2, (2, 3000))
    selected = thin_points(x, y, max_count)
    assert len(selected) <= max_count and {x.argmin(), x.argmax(), y.argmin(), y.argmax()} <= set(selected)
    distances = np.maximum(*(np.abs(v[:, None] - v[selected]) / np.ptp(v) for v in (x, y)))
    assert distances.min(axis=1).max() <= 1.001 / int(np.sqrt(0.4 * max_count))


@pytest.mark.parametrize("count", [40, 400])
def test_replicate_intervals_cover_a_new_value(rng, count):
    low, _, high = compute_interval(rng.random((count, 4000)), 0.9)
    assert 0.897 < np.mean(high - low) < 0.91  # for uniform values, the width is the coverage


@pytest.mark.parametrize("plot", REPLICATE_PLOTS)
def test_a_missing_observation_is_dropped_from_both_sides_and_mentioned(rng, plot):
    y, replicates = rng.poisson(3, 8).astype(float), rng.poisson(3, (4, 25, 8)).astype(float)
    y[2], replicates[..., 2] = np.nan, 1e6
    axes = plot(y, replicates, ax=create_axes())
    assert "1 row with missing" in get_text(axes) and "1,000,000" not in get_text(axes)
    assert all(np.abs(ax.dataLim.get_points()).max() < 100 for ax in np.ravel(axes))


@pytest.mark.parametrize("plot", REPLICATE_PLOTS)
def test_replicates_of_the_wrong_shape_are_refused(plot):
    with pytest.raises(DataError, match=r"\(10, 4\).*\(3,\)"):
        plot([1, 2, 3], np.ones((10, 4)))


@pytest.mark.parametrize("plot", REPLICATE_PLOTS)
@pytest.mark.parametrize("case", ["constant", "one row", "extreme", "huge"])
def test_degenerate_data_is_drawn_small_and_without_warnings(rng, plot, case):
    extreme = np.exp(rng.normal(0, 20, (50, 1)) + rng.normal(size=(50, 30))).round()
    extreme[0, :2] = np.inf, np.nan
    y, replicates = {
        "constant": (np.zeros(9), np.zeros((5, 9))),
        "one row": ([2], [[3]]),
        "extreme": (rng.poisson(3, 30), extreme),
        "huge": (rng.poisson(1e9, 30), rng.poisson(1e9, (50, 30))),
    }[case]
    assert 2000 < len(style.to_svg(lambda ax: plot(y, replicates, label="y", ax=ax))) < 120_000


def test_data_and_replicates_share_bins_and_scale(rng):
    y, replicates = rng.poisson(2, 90), rng.poisson(5, (5, 90))
    axes = predictive.plot_replicates(y, replicates, ax=create_axes())
    for ax, values in zip(axes, [y, *replicates], strict=True):
        x, heights = get_bars(ax)
        assert list(heights) == [(values == round(value)).sum() for value in x]
        assert ax.get_ylim() == axes[0].get_ylim()


def test_the_density_matches_scipy_and_respects_a_bound(rng):
    y = rng.normal(size=500)
    x, density = predictive.plot_density(y, rng.normal(size=(30, 500)), ax=create_axes()).lines[0].get_data()
    bandwidth = 0.9 * min(y.std(), stats.iqr(y) / 1.34) * 500**-0.2
    assert density == pytest.approx(stats.gaussian_kde(y, bandwidth / y.std(ddof=1))(x), abs=0.002)  # binning
    y = rng.random(20_000)
    x, density = predictive.plot_density(y, rng.random((3, 20_000)), ax=create_axes()).lines[0].get_data()
    assert x.min() > 0 and x.max() < 1 and density == pytest.approx(1, abs=0.1)


def test_the_ecdf_is_exact_at_its_vertices_and_reaches_an_outlier(rng):
    y = np.r_[rng.normal(size=5000), 40]
    ax = predictive.plot_ecdf(y, rng.normal(size=(3, 5001)), ax=create_axes())
    x, probability = ax.lines[0].get_xydata()[1::2].T
    assert probability == pytest.approx(stats.ecdf(y).cdf.evaluate(x)) and 40 in x


def test_the_rootogram_shows_root_counts_against_the_poisson_pmf(rng):
    y = rng.poisson(3, 400) * (rng.random(400) < 0.7)
    ax = predictive.plot_rootogram(y, rng.poisson(3, (4, 100, 400)), ax=create_axes())
    assert get_bars(ax)[1][:6] ** 2 == pytest.approx(np.bincount(y)[:6])
    assert get_points(ax)[:6, 1] ** 2 == pytest.approx(400 * stats.poisson.pmf(range(6), 3), abs=2)  # 4 SE


def test_a_wide_rootogram_has_a_bar_for_zero_and_counts_every_row(rng):
    y = np.r_[np.zeros(30), rng.integers(1, 500, 300), 1e6]
    ax = predictive.plot_rootogram(y, rng.integers(0, 500, (50, 331)), ax=create_axes())
    counts = get_bars(ax)[1] ** 2
    assert (counts[0], counts[-1], counts.sum()) == pytest.approx((30, 1, 331))
    assert len(counts) <= 42 and "1,000,000" in get_text(ax)


def test_bars_keep_the_order_of_categories_and_unobserved_ones(rng):
    names = ["low", "mid", "high"]
    ax = predictive.plot_bars([0, 0, 0, 2], rng.integers(3, size=(50, 4)), categories=names, ax=create_axes())
    assert get_row_labels(ax) == names and [bar.get_width() for bar in ax.patches] == [0.75, 0, 0.25]


def test_intervals_keep_a_badly_predicted_row_of_central_value(rng):
    mean = np.linspace(0, 1000, 5000)
    y = mean + rng.normal(size=5000)
    y[1234] += 30
    ax = predictive.plot_intervals(y, mean + rng.normal(size=(100, 5000)), mean, ax=create_axes())
    assert [mean[1234], y[1234]] in get_points(ax, style.ALERT).tolist() and "of 5,000 rows" in get_text(ax)


@pytest.mark.parametrize("total", [1, 146])
def test_a_discrete_statistic_has_a_bar_on_each_value(rng, total):
    counts = rng.binomial(10, 0.4, 200)
    ax = quantities.plot_statistic(3 / total, counts / total, p_value=0.8, p_lower=0.4, ax=create_axes())
    x, heights = get_bars(ax)
    assert x * total == pytest.approx(np.arange(counts.min(), counts.max() + 1))
    assert list(heights) == list(np.bincount(counts)[counts.min() :])
    assert "≥ data) = 0.800" in get_text(ax) and "≤ data) = 0.400" in get_text(ax)


def test_a_wide_discrete_statistic_has_no_binning_artefacts():
    _, heights = get_bars(quantities.plot_statistic(5, np.tile(np.arange(99), 30), ax=create_axes()))
    assert set(heights) == {90}


def test_the_histogram_shows_a_distant_observation_and_reports_an_outlying_replicate(rng):
    ax = quantities.plot_statistic(264, np.r_[rng.normal(60, 7, 500), -1e9], ax=create_axes())
    assert 0 < ax.get_xlim()[0] < 264 < ax.get_xlim()[1] and "as far as −1e9" in get_text(ax)


def test_a_proportion_that_is_zero_in_every_replicate_is_drawn_apart_from_the_data():
    ax = quantities.plot_statistic(0.06, np.zeros(100), ax=create_axes())
    assert ax.patches[0].get_data().edges.max() < 0.01


def test_replicates_that_span_orders_of_magnitude_get_a_log_axis(rng):
    y = np.exp(rng.normal(size=2000))
    replicates = np.exp(rng.normal(0, 5, (50, 1)) + rng.normal(size=(50, 2000)))
    ax = predictive.plot_density(y, replicates, ax=create_axes())
    x, density = ax.lines[0].get_data()
    assert ax.get_xscale() == "log" and density == pytest.approx(stats.norm.pdf(np.log(x)), abs=0.05)
    x, probability = predictive.plot_ecdf(y, replicates, ax=create_axes()).lines[0].get_data()
    assert probability == pytest.approx(stats.ecdf(y).cdf.evaluate(x), abs=1.1 / 2000)


def test_draws_stay_paired_in_scatter_difference_and_ratio(rng):
    data = rng.uniform(10, 20, (4, 50))
    ax = quantities.plot_scatter(data, data + 1, ax=create_axes())
    assert np.diff(get_points(ax)) == pytest.approx(1) and ax.get_xlim() == ax.get_ylim()
    for plot, replicated, value in (
        (quantities.plot_difference, data + 1, 1),
        (quantities.plot_ratio, 2 * data, 2),
    ):
        x, heights = get_bars(plot(data, replicated, ax=create_axes()))
        assert x[heights > 0] == pytest.approx([value]) and heights.sum() == 200


def test_the_local_mean_of_residuals_uses_rows_that_are_not_drawn(rng):
    x = rng.uniform(-1, 1, 100_000)
    ax = residuals.plot_residuals(x, x**2 + rng.normal(size=100_000), ax=create_axes())
    centres, means = ax.lines[-1].get_data()
    assert means == pytest.approx(centres**2, abs=0.06) and len(get_points(ax)) <= 1200  # 4 SE for 5,000 rows


def test_binned_residuals_keep_ties_together_and_use_the_models_sd():
    p = np.repeat([0.001, 0.5], 100)
    y = np.r_[np.zeros(130), np.ones(70)]
    ax = residuals.plot_binned_residuals(p, y - p, np.sqrt(p * (1 - p)), ax=create_axes())
    assert get_points(ax, TEXT_COLOUR) == pytest.approx(np.array([[0.001, -0.001]]))
    assert get_points(ax, style.ALERT) == pytest.approx(np.array([[0.5, 0.2]]))
    assert ax.collections[0].get_segments()[1][:, 1] == pytest.approx([-0.1, 0.1])


def test_groups_are_ordered_by_variance_and_keep_their_extremes(rng):
    groups = np.repeat(np.arange(200), 10)
    values = rng.normal(size=2000) * np.where(groups == 7, 9, 1) + 40 * (groups == 99)
    ax = residuals.plot_group_residuals(groups, values, ax=create_axes())
    assert get_row_labels(ax)[0] == "7 (10)" and "99 (10)" in get_row_labels(ax)
    assert get_points(ax)[0, 0] == pytest.approx(np.median(values[groups == 7]))


def test_qq_uses_normal_scores_and_marks_an_outlier(rng):
    values = np.r_[rng.normal(size=99), 9]
    ax = residuals.plot_qq(values, rng.normal(size=(400, 100)), ax=create_axes())
    x, y = np.sort(get_points(ax), axis=0).T
    assert x == pytest.approx(stats.norm.ppf((np.arange(100) + 0.5) / 100)) and list(y) == sorted(values)
    assert 9 in get_points(ax, style.ALERT)[:, 1]


def test_qq_sorts_each_draws_residuals_before_averaging(rng):
    ax = residuals.plot_qq(rng.normal(size=(4, 50, 100)), rng.normal(size=(4, 50, 100)), ax=create_axes())
    assert len(get_points(ax, TEXT_COLOUR)) == 100


def test_pit_shows_the_ecdf_difference_and_marks_where_it_leaves_the_band():
    grid = np.array([0.25, 0.5, 0.75])
    ax = residuals.plot_pit([0.1, 0.2, 0.25, 0.9, np.nan], grid, grid - 0.25, grid + 0.25, ax=create_axes())
    assert list(ax.lines[1].get_ydata()) == [0.5, 0.25, 0]
    assert get_points(ax, style.ALERT).tolist() == [[0.25, 0.5]] and "1 row with missing" in get_text(ax)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: predictive.plot_rootogram([1, 2.7], [[1, 2]], label="days"), "`days` has 2.7"),
        (lambda: predictive.plot_bars([1, 2], [[1, 2]], categories=["a", "b"]), "2 categories"),
        (lambda: predictive.plot_density(["a"], [[1]]), "`observed` is .* must be an array of numbers"),
        (lambda: predictive.plot_ecdf([], [[]]), "empty"),
        (lambda: quantities.plot_statistic([1, 2], [1, 2]), "scatter"),
        (lambda: quantities.plot_ratio(0, [1, 2]), "positive"),
        (lambda: quantities.plot_scatter([1, 2], [1, 2, 3]), "`observed` has 2 values"),
        (lambda: residuals.plot_pit([0.5], [0.5], [3], [9]), "`lower` has the value 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(DataError, match=message):
        call()
