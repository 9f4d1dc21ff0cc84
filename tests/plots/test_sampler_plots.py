import numpy as np
import pytest
from plot_gallery import simulate_ar1
from plot_reading import create_axes, get_bars, get_points, get_row_labels, get_text

from bayesvet.errors import DataError
from bayesvet.plots import style
from bayesvet.plots.posterior import plot_forest, plot_pairs
from bayesvet.plots.sampler import (
    compute_rank_differences,
    plot_autocorrelation,
    plot_elbo,
    plot_energy,
    plot_rank,
    plot_trace,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_short_trace_concatenates_all_draws(rng):
    x = rng.normal(size=(16, 50))
    diverging = np.zeros(x.shape, bool)
    diverging[3, 10] = True
    (ax,) = plot_trace({"x": x}, diverging, ax=create_axes())
    plotted = np.concatenate(ax.collections[0].get_segments())
    assert np.array_equal(plotted[:, 1], x.ravel()) and (np.diff(plotted[:, 0]) > 0).all()
    assert get_points(ax, style.ALERT)[:, 0] == pytest.approx([plotted[3 * 50 + 10, 0]])


@pytest.mark.parametrize("shape", [(16, 4000), (500, 40)])
def test_a_thinned_trace_keeps_the_extreme_draw(rng, shape):
    x = rng.normal(size=shape)
    x[-2, 37] = 9
    (ax,) = plot_trace({"x": x}, ax=create_axes())
    plotted = np.concatenate(
        [path.vertices[:, 1] for collection in ax.collections for path in collection.get_paths()]
    )
    assert (plotted.min(), plotted.max()) == (x.min(), 9)
    assert ("median of 40 draws" if shape[0] == 16 else "32 of 500 chains") in get_text(ax)


def test_segment_median_variance_reflects_autocorrelation(rng):
    slow = np.repeat(rng.normal(size=(16, 100)), 40, axis=1)
    axes = plot_trace({"slow": slow, "fast": rng.normal(size=slow.shape)}, ax=create_axes())
    median_sds = [np.concatenate(ax.collections[0].get_segments())[:, 1].std() for ax in axes]
    expected = [1, np.sqrt(np.pi / 2 / 40)]  # the sd of a median of 1 draw, and of 40
    assert median_sds == pytest.approx(expected, rel=0.1)


def test_long_names_of_group_effects_stay_distinct(rng):
    names = [f"Intercept+Days|Subject[{subject}, Intercept]" for subject in range(330, 336)]
    axes = plot_rank({"b": rng.normal(size=(4, 100, 6))}, labels={"b": names}, ax=create_axes())
    assert all(f"[{330 + index}, " in ax.get_title("left") for index, ax in enumerate(axes))


def test_the_worst_mixing_of_many_parameters_is_shown(rng):
    theta = rng.normal(size=(4, 100, 50, 10))
    theta[2, :, 41, 7] += 2
    theta[0, 5, 3, 3] = np.nan
    axes = plot_trace({"fixed": np.ones((4, 100)), "theta": theta}, ax=create_axes())
    titles = {ax.get_title("left") for ax in axes}
    assert {"theta[41, 7]", "theta[3, 3]"} <= titles and "fixed" not in titles
    assert "6 of 501 parameters" in get_text(axes)
    assert "theta[3, 3] is missing or infinite in 1 draw" in get_text(axes)


def test_rank_differences_equal_chain_minus_pooled_ecdf_with_ties(rng):
    x = rng.poisson(2, (4, 200)).astype(float)
    pooled, differences, _, _ = compute_rank_differences(x)
    for value in (0, 1, 2, 3):
        column = np.abs(pooled - (x <= value).mean()).argmin()
        assert differences[:, column] == pytest.approx((x <= value).mean(axis=1) - (x <= value).mean())


@pytest.mark.parametrize("rho", [-0.5, 0, 0.8])
def test_rank_band_has_nominal_coverage_under_autocorrelation(rng, rho):
    false_positive_count = 0
    for _ in range(200):
        _, differences, lower, upper = compute_rank_differences(simulate_ar1(rng, (16, 250), rho))
        false_positive_count += ((differences < lower) | (differences > upper)).any()
    assert false_positive_count <= 19  # 5% of 200, plus three binomial sds


@pytest.mark.parametrize("perturb", [lambda x: x + 0.6, lambda x: x * 0.4, lambda x: x * 0])
def test_rank_plot_labels_a_shifted_underdispersed_or_constant_chain(rng, perturb):
    x = rng.normal(size=(16, 250))
    x[11] = perturb(x[11])
    assert "farthest: chain 11" in get_text(plot_rank({"x": x}, ax=create_axes()))


def test_the_rank_plot_of_one_chain_finds_a_drift(rng):
    x = rng.normal(size=(1, 401)) + np.linspace(0, 3, 401)
    assert "farthest: part" in get_text(plot_rank({"x": x}, ax=create_axes()))


def test_autocorrelation_follows_an_ar1_process(rng):
    (ax,) = plot_autocorrelation({"x": simulate_ar1(rng, (16, 4000), 0.7)}, max_lag=10, ax=create_axes())
    assert ax.lines[0].get_ydata() == pytest.approx(0.7 ** np.arange(11), abs=0.03)  # about 4 standard errors


@pytest.mark.parametrize("plot", [plot_trace, plot_rank, plot_autocorrelation, plot_pairs, plot_forest])
@pytest.mark.parametrize("shape", [(1, 4), (3, 1), (4, 20)])
def test_degenerate_draws_are_drawn_without_warnings(rng, plot, shape):
    non_finite = rng.normal(size=shape)
    non_finite[0, 0] = np.inf
    draws = {"fixed": np.full(shape, 3), "broken": non_finite, "stuck": np.indices(shape)[0]}
    assert "broken" in style.to_svg(lambda ax: plot(draws, ax=ax))


def test_marginal_and_transition_energy_have_expected_sds(rng):
    energy = 100 * np.arange(4)[:, None] + 3 * simulate_ar1(rng, (4, 4000), 0.9)
    ax = plot_energy(energy, bfmi=[0.3, 0.2, 0.4, 0.5], ax=create_axes())
    x, marginal = get_bars(ax)
    transition = ax.patches[1].get_data().values
    assert np.sqrt(np.average(x**2, weights=marginal)) == pytest.approx(3, rel=0.1)
    assert np.sqrt(np.average(x**2, weights=transition)) == pytest.approx(3 * np.sqrt(0.2), rel=0.1)
    assert "0.2, in chain 1" in get_text(ax)


def test_second_elbo_panel_excludes_initial_steps():
    elbo = -100 - 1e6 * np.exp(-np.arange(10_000) / 100)
    full_panel, second_half_panel = plot_elbo(elbo, ax=create_axes())
    assert full_panel.dataLim.y0 == elbo[0]
    assert second_half_panel.dataLim.x0 > 5000 and second_half_panel.lines[0].get_ydata() == pytest.approx(
        -100
    )


def test_the_forest_shows_quantiles_under_the_given_labels(rng):
    x = rng.normal([0, 5], size=(4, 100, 2))
    ax = plot_forest({"b": x}, labels={"b": ["b[girls]", "b[boys]"]}, ax=create_axes())
    assert get_row_labels(ax) == ["b[girls]", "b[boys]"]
    assert get_points(ax)[:, 0] == pytest.approx(np.median(x, axis=(0, 1)))
    assert ax.collections[0].get_segments()[1][:, 0] == pytest.approx(np.quantile(x[..., 1], [0.05, 0.95]))


def test_a_long_forest_keeps_scalars_and_extreme_elements(rng):
    theta = rng.normal(size=(2, 20, 5000))
    theta[..., [77, 4000]] += [9, -9]
    ax = plot_forest({"theta": theta, "tau": np.zeros((2, 20))}, ax=create_axes())
    assert {"tau", "theta[77]", "theta[4000]"} <= set(get_row_labels(ax)) and "30 of 5,001" in get_text(ax)


def test_pairs_plot_selects_the_funnel_scale_and_marks_divergences(rng):
    tau = np.exp(rng.normal(size=(4, 500)))
    diverging = tau < 0.15
    axes = plot_pairs({"theta": rng.normal(size=(4, 500, 40)), "tau": tau}, diverging, ax=create_axes())
    assert len(axes) == 6 and (axes[3].get_ylabel(), axes[3].get_yscale()) == ("tau", "log")
    assert sorted(get_points(axes[3], style.ALERT)[:, 1]) == sorted(tau[diverging])
    assert get_points(axes[3], style.BLUE)[:, 1].max() == tau.max()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_trace({}), "no parameter"),
        (lambda: plot_trace({"a": np.ones((2, 5)), "b": np.ones((2, 6))}), "`b` has"),
        (lambda: plot_trace({"a": np.ones((2, 5))}, np.ones((5, 2))), "`diverging` has shape"),
        (lambda: plot_pairs({"a": np.ones((2, 5))}), "two parameters"),
        (lambda: plot_forest({"a": np.ones((2, 5, 3))}, labels={"a": ["x"]}), "3 elements"),
        (lambda: plot_elbo([np.nan, -np.inf]), "Every step is missing"),
    ],
)
def test_invalid_input_raises_data_error(call, message):
    with pytest.raises(DataError, match=message):
        call()
