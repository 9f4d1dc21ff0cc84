"""Compare the inference methods on a correlated posterior of growing dimension and on Neal's funnel.

    python examples/compare_methods.py [--quick] [--out DIRECTORY]

It prints two tables and saves four plots. Both targets have known moments, so each method can be checked.
"""

import argparse
import warnings
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import matplotlib.pyplot as plt
import numpy as np

import bayesvet as bv

COLOURS = {
    "nuts": "#0072b2",
    "hmc": "#56b4e9",
    "rmhmc": "#009e73",
    "gibbs": "#e69f00",
    "metropolis": "#cc79a7",
}
MARKERS = dict(zip(COLOURS, "osD^v", strict=True))
ADVI_COLOURS = {"mean_field": "#d55e00", "full_rank": "#333333"}
CORRELATION, DF = 0.95, 30
MAX_RMHMC_DIMENSION = 16  # its cost grows as the cube of the dimension
NECK = -5.0
EFFICIENCY_HEADER = f"{'ESS':>8} {'a second':>10} {'1,000 evals':>12}"


@bv.model
def correlated(size):
    """A multivariate t, in which neighbours correlate. (Gibbs would draw a normal exactly, in one step.)"""
    lags = np.abs(np.arange(size)[:, None] - np.arange(size))
    whitening = np.linalg.inv(np.linalg.cholesky(CORRELATION**lags))
    x = bv.param("x", bv.Flat(), shape=size)
    bv.factor("t", -(DF + size) / 2 * np.log1p(np.sum((whitening @ x) ** 2) / DF))


@bv.model
def funnel():
    v = bv.param("v", bv.Normal(0, 3))
    bv.param("x", bv.Normal(0, np.exp(v / 2)), shape=9)


@dataclass
class Efficiency:
    """Sampling efficiency of the element with the minimum ESS, including warm-up.

    Evaluations are of the density or its gradient. The cost of Riemannian HMC's metric appears only in the time.
    """

    ess: float
    per_second: float
    per_evaluation: float

    @classmethod
    def from_fit(cls, fit):
        ess = min(np.min(bv.ess(fit[name])) for name in fit.names)
        return cls(ess, ess / fit.run.seconds, ess / fit.run.tuned["gradients"])

    def __str__(self):
        return f"{self.ess:8,.0f} {self.per_second:10,.0f} {1000 * self.per_evaluation:12.3g}"


def fit_compiled(model, method, **options):
    """Fit `model` after a short initial fit, so that compilation is not timed."""
    bv.fit(model, method=method, seed=0, progress=False, **options | {"warmup": 30, "draws": 10})
    return bv.fit(model, method=method, seed=1, progress=False, **options)


def format_status(fit):
    failed = [finding.check for finding in bv.diagnose(fit).findings if finding.level == "fail"]
    return f"fails {', '.join(failed)}" if failed else "passes"


def compare_on_correlated(sizes):
    """Print a table, and return each method's efficiency by dimension."""
    results = {method: {} for method in COLOURS}
    print(f"Correlated t. Each variance is {DF / (DF - 2):.2f}.")
    print(f"{'size':>4} {'method':<11}{EFFICIENCY_HEADER} {'variance':>9}  checks")
    for size in sizes:
        for method in COLOURS:
            if method != "rmhmc" or size <= MAX_RMHMC_DIMENSION:
                fit = fit_compiled(correlated(size), method)
                results[method][size] = Efficiency.from_fit(fit)
                variance = fit["x"].var()
                print(f"{size:4} {method:<11}{results[method][size]} {variance:9.2f}  {format_status(fit)}")
    return results


def compare_on_funnel(draws):
    """Print a table, and return the fits. The funnel is left centred, which by default bv.fit would undo."""
    fits = {method: fit_compiled(funnel(), method, recentre=False, draws=draws) for method in COLOURS}
    fits["advi"] = bv.fit(funnel(), method="advi", recentre=False, seed=1)
    print(f"\nCentred funnel. The sd of v is 3, and Pr(v < {NECK:g}) is {NormalDist(0, 3).cdf(NECK):.3f}.")
    print(f"{'method':<11}{EFFICIENCY_HEADER} {'sd':>6} {'Pr':>6}  checks")
    for method, fit in fits.items():
        efficiency = "" if fit.approximate else str(Efficiency.from_fit(fit))
        sd, probability = fit["v"].std(), (fit["v"] < NECK).mean()
        print(f"{method:<11}{efficiency:32} {sd:6.2f} {probability:6.3f}  {format_status(fit)}")
    return fits


def plot_efficiency(results):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    titles = {"per_second": "Effective draws per second", "per_evaluation": "Per density or gradient"}
    for ax, (field, title) in zip(axes, titles.items(), strict=True):
        for method, by_size in results.items():
            values = [getattr(efficiency, field) for efficiency in by_size.values()]
            ax.loglog(list(by_size), values, marker=MARKERS[method], color=COLOURS[method], label=method)
        ax.set(title=title, xlabel="Dimension")
        ax.set_xticks(list(results["nuts"]), list(results["nuts"]))
        ax.set_xticks([], minor=True)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def plot_paths(length=40):
    """Plot one chain's successive iterations. A Metropolis iteration is here a single proposal."""
    figure, axes = plt.subplots(1, 5, figsize=(12, 2.9), sharex=True, sharey=True, layout="constrained")
    for ax, method in zip(axes, COLOURS, strict=True):
        options = {"steps": 1} if method == "metropolis" else {}
        x = bv.fit(correlated(8), method=method, seed=1, draws=250, progress=False, **options)["x"]
        ax.plot(*x[1:, :, :2].reshape(-1, 2).T, ".", markersize=2, color="#c9cdd1")
        ax.plot(*x[0, :length, :2].T, ".-", linewidth=0.8, color=COLOURS[method])
        ax.set(title=method, xlabel="x[0]", xlim=(-4, 4), ylim=(-4, 4))
    axes[0].set_ylabel("x[1]")
    figure.suptitle(f"{length} iterations of one chain on the correlated t in 8 dimensions")
    return figure


def plot_funnel(fits, length=40):
    figure, axes = plt.subplots(2, len(fits), figsize=(13, 5.6), sharey=True, layout="constrained")
    grid = np.linspace(-11, 11, 200)
    for (top, bottom), (method, fit) in zip(axes.T, fits.items(), strict=True):
        colour, v, x = COLOURS.get(method, ADVI_COLOURS["mean_field"]), fit["v"], np.arcsinh(fit["x"][..., 0])
        stride = v.size // 4000 + 1
        top.plot(x.ravel()[::stride], v.ravel()[::stride], ".", markersize=2, color="#c9cdd1")
        top.plot(x[0, :length], v[0, :length], "." if fit.approximate else ".-", linewidth=0.8, color=colour)
        top.set(title=method, xlabel="asinh x[0]", xlim=(-6, 6), ylim=(-11, 11))
        bottom.hist(v.ravel(), np.linspace(-11, 11, 45), density=True, orientation="horizontal", color=colour)
        bottom.plot([NormalDist(0, 3).pdf(point) for point in grid], grid, color="black", linewidth=1)
        bottom.set(xlabel="Density of v", xlim=(0, 0.3))
    for ax in axes[:, 0]:
        ax.set_ylabel("v")
    figure.suptitle(
        f"The centred funnel: {length} draws of one chain, and the marginal of v against the exact one"
    )
    return figure


def plot_variances(size=16):
    exact = bv.fit(correlated(size), seed=1, progress=False)["x"].var(axis=(0, 1))
    figure, ax = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    ax.axhline(1, color=COLOURS["nuts"], label="nuts")
    print()
    for family in ADVI_COLOURS:
        fit = bv.fit(correlated(size), method="advi", family=family, seed=1)
        ratios = fit["x"].var(axis=(0, 1)) / exact
        ax.plot(ratios, "o", color=ADVI_COLOURS[family], label=f"advi, {family}")
        status = format_status(fit)
        print(f"ADVI, {family}: {ratios.mean():.2f} of NUTS's variance in {size} dimensions; {status}")
    ax.set(title="Variance as a fraction of that from NUTS", xlabel="Element of x", ylim=(0, 1.2))
    ax.legend(loc="center right")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="fewer dimensions and draws")
    parser.add_argument("--out", type=Path, default=Path("compare_methods"), help="directory for the plots")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bv.BayesvetWarning)  # the tables give each fit's diagnostics
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})
    dimensions = [2, 4] if arguments.quick else [2, 4, 8, 16, 32]
    figures = {
        "efficiency": plot_efficiency(compare_on_correlated(dimensions)),
        "funnel": plot_funnel(compare_on_funnel(250 if arguments.quick else 2000)),
        "paths": plot_paths(),
        "variances": plot_variances(),
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(arguments.out / f"{name}.png", dpi=110)
    print(f"\nThe plots are in {arguments.out}.")


if __name__ == "__main__":
    main()
