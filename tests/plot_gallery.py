"""Every plot, on simulated inputs of a given size."""

from functools import partial
from statistics import NormalDist

import numpy as np
from scipy.signal import lfilter

from bayesvet.plots import comparison, posterior, predictive, quantities, residuals, sampler, sensitivity
from bayesvet.plots.style import FIGURE_SIZE, get_figure_size


def simulate_ar1(rng, shape, rho):
    """Return standard normal AR(1) chains (chain, draw, ...) with lag-1 correlation `rho`."""
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise, axis=1)


def build_gallery(row_count=146, draw_count=250, parameter_count=8, replicate_count=200, name="days absent"):
    """Return {plot name: (function of ax=, figure size)}. `name` is used for every user-supplied label."""
    rng = np.random.default_rng(0)
    tau = np.exp(1 + simulate_ar1(rng, (16, draw_count), 0.8))
    mu = 4 + 3 * simulate_ar1(rng, (16, draw_count), 0.1)
    mu[5] += 4
    theta = mu[..., None] + tau[..., None] * rng.normal(size=(16, draw_count, 8))
    fit = {name: mu, "tau": tau, "theta": theta}
    many_elements = {
        name: mu[:2, :100],
        "theta": rng.normal(rng.normal(size=parameter_count), 0.5, (2, 100, parameter_count)),
    }
    diverging = (tau < 0.5) & (rng.random(tau.shape) < 0.3)
    x = rng.normal(size=row_count)
    mean = np.exp(2.6 + 0.3 * x)
    counts = rng.negative_binomial(1.3, 1.3 / (1.3 + mean))
    count_replicates = rng.poisson(mean, (replicate_count, row_count))
    errors, noise = rng.standard_t(3, row_count), rng.normal(0, 1.5, (replicate_count, row_count))
    y, y_replicates = 50 + 3 * x + errors, 50 + 3 * x + noise
    p = 1 / (1 + np.exp(-x))
    binary = rng.random(row_count) < 1 / (1 + np.exp(-x - 0.5 * (x**2 - 1)))
    chi2, chi2_replicates = rng.normal(165, 12, 16 * draw_count), rng.chisquare(146, 16 * draw_count)
    k = rng.normal(0.15, 0.15, row_count) + (rng.random(row_count) < 0.08) * rng.uniform(0.4, 1.2, row_count)
    k[[7, 30, 99]] = 0.8, 1.3, 0.9
    repairs = np.where(
        k > 0.7, np.array(["", name, "moment matched", "refitted"])[np.cumsum(k > 0.7) % 4], ""
    )
    names = [name, "Intercept", "sigma", *(f"school[{i}]" for i in range(parameter_count - 3))]
    grid = np.linspace(0, 1, min(row_count, 1000) + 1)
    half_width = 3 * np.sqrt(grid * (1 - grid) / row_count)
    pit = [NormalDist(0, 0.8).cdf(value) for value in errors]
    widths, eta = 2.0 ** np.arange(-3, 5), 2.0 ** np.arange(-6, 0.5, 0.5)
    steps = np.arange(20 * draw_count)
    shifts = {
        key: rng.normal(0, sd, parameter_count)
        for key, sd in ((name, 0.1), ("Student-t", 0.6), ("no outliers", 0.3))
    }
    list_size = get_figure_size(parameter_count)
    plots = {
        "trace": (partial(sampler.plot_trace, fit, diverging), (6.4, 7.3)),
        "rank": (partial(sampler.plot_rank, fit), (6.4, 4.4)),
        "autocorrelation": (partial(sampler.plot_autocorrelation, fit), (6.4, 4.4)),
        "pairs": (partial(posterior.plot_pairs, fit, diverging), (6.4, 6.1)),
        "forest": (partial(posterior.plot_forest, many_elements), list_size),
        "energy": partial(sampler.plot_energy, 30 + 5 * np.log(tau), bfmi=np.linspace(0.35, 0.5, 16)),
        "elbo": partial(sampler.plot_elbo, -900 - 1e5 * np.exp(-steps / 200) - rng.gamma(2, 2, len(steps))),
        "replicates": (partial(predictive.plot_replicates, counts, count_replicates, label=name), (6.4, 4.4)),
        "density": partial(predictive.plot_density, y, y_replicates, label=name),
        "ecdf": partial(predictive.plot_ecdf, y, y_replicates, label=name),
        "rootogram": partial(predictive.plot_rootogram, counts, count_replicates, label=name),
        "bars": partial(
            predictive.plot_bars,
            counts % 3,
            count_replicates % 3,
            categories=[name, "agree", "disagree"],
            label=name,
        ),
        "intervals": partial(predictive.plot_intervals, y, y_replicates, label=name),
        "statistic": partial(
            quantities.plot_statistic, 9 / 146, rng.poisson(6, 4000) / 146, label=name, p_value=0.15
        ),
        "scatter": (
            partial(quantities.plot_scatter, chi2, chi2_replicates, label=name, p_value=0.18),
            (4.8, 4.8),
        ),
        "difference": partial(quantities.plot_difference, chi2, chi2_replicates, label=name),
        "ratio": partial(quantities.plot_ratio, chi2, chi2_replicates, label=name),
        "residuals": partial(residuals.plot_residuals, x, errors + 0.4 * x**2, x_label=name),
        "binned": partial(residuals.plot_binned_residuals, p, binary - p, np.sqrt(p * (1 - p)), x_label=name),
        "groups": (
            partial(
                residuals.plot_group_residuals,
                rng.integers(parameter_count, size=row_count),
                errors,
                group_label=name,
            ),
            list_size,
        ),
        "qq": partial(residuals.plot_qq, errors / 1.5, noise / 1.5, label=name),
        "pit": partial(
            residuals.plot_pit,
            pit,
            grid,
            (grid - half_width).clip(0),
            (grid + half_width).clip(0, 1),
            label=name,
        ),
        "pareto_k": partial(comparison.plot_pareto_k, k, repairs=repairs),
        "comparison": (
            partial(
                comparison.plot_comparison,
                [name, "zero-inflated", "poisson", "one effect a row"],
                [0, -1.2, -640, -7],
                [0, 1.4, 98, 2.1],
                reliable=[1, 1, 1, 0],
            ),
            get_figure_size(7),
        ),
        "pointwise": partial(comparison.plot_pointwise, errors**2 / 9 - 0.2, (name, "normal")),
        "bayes_factor": partial(
            comparison.plot_bayes_factor,
            widths,
            2.5 - np.log(widths) - 0.3 / widths,
            widths / 99,
            names=(name, "null"),
        ),
        "power_scaling": (
            partial(
                sensitivity.plot_power_scaling, names, *rng.gamma([[1], [4]], 0.03, (2, parameter_count))
            ),
            list_size,
        ),
        "shifts": (
            partial(
                sensitivity.plot_shifts,
                names,
                shifts,
                sign_changes={"Student-t": np.arange(parameter_count) == 4},
                threshold=0.5,
            ),
            get_figure_size(parameter_count + 6),
        ),
        "temperature": partial(
            sensitivity.plot_temperature,
            eta,
            900 + 9 * np.log(eta / 0.09) ** 2,
            5 + 20 * eta,
            chosen=0.088,
            label=name,
        ),
    }
    return {key: plot if isinstance(plot, tuple) else (plot, FIGURE_SIZE) for key, plot in plots.items()}
