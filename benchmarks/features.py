"""Features that the other suites omit, each at a small and a large size, on simulated data.

A row has a peer if ArviZ, PyMC, Bambi, NumPyro or pandas does the same work, and both sides then give the same
quantity, equal up to Monte Carlo error. The model is `simulated.study`, a logistic regression.

- Both sides have 4 chains of 1,000 draws, although bayesvet needs 16 chains to fill two cores. `temperature`,
  `sbc`, `laplace` and `check` fit at bayesvet's defaults.
- A fit that is only checked is not timed. Compiling is timed, except JAX's and that of nutpie's refits.
- Memory is the peak of bayesvet's process, with its libraries and inputs.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import simulated
import simulated_files
from harness import BENCHMARK_DIRECTORY, format_table
from paired_timing import BAYESVET_COMMAND, Side, format_results, make_process_side, measure_side

SLOW_SECONDS = 1  # A side that takes longer is run once.
ELPD_PATTERN = r'elpd"?:? (-[\d.]+)'


def zip_sizes(**arguments):
    """Transpose `arguments`: `rows=(10, 99)` gives `[{"rows": 10}, {"rows": 99}]`."""
    return [dict(zip(arguments, values, strict=True)) for values in zip(*arguments.values(), strict=True)]


PARAMETERS = zip_sizes(parameters=(10, 1000))
OBSERVATIONS = zip_sizes(rows=(100, 2000))
UNGROUPED = zip_sizes(rows=(200, 2000))
GROUPED = zip_sizes(rows=(300, 5000), groups=(10, 100))
TABLES = zip_sizes(rows=(300, 100_000), groups=(10, 200))
DRAWS = zip_sizes(draws=(500, 2500))


class Feature(NamedTuple):
    """A table row, keyed by its task name in bayesvet and in the peer. `write_files` creates the task's `paths`."""

    sizes: list[dict]
    result: str
    peer: str | None = None
    write_files: Callable | None = None


FEATURES = {
    # Arrays
    "rhat": Feature(PARAMETERS, "mean", "ArviZ"),
    "ess": Feature(PARAMETERS, "mean", "ArviZ"),
    "mcse": Feature(PARAMETERS, "mean", "ArviZ"),
    "diagnose": Feature(PARAMETERS, "largest R-hat", "ArviZ"),
    "waic": Feature(OBSERVATIONS, "elpd"),
    "compare": Feature(OBSERVATIONS, "stacking weights", "ArviZ"),
    "plot_trace": Feature(DRAWS, "panels", "ArviZ"),
    "plot_rank": Feature(DRAWS, "panels", "ArviZ"),
    "plot_autocorrelation": Feature(DRAWS, "panels", "ArviZ"),
    # Checks of a model function
    "loo_of_fit": Feature(GROUPED, "elpd", "PyMC, ArviZ"),
    "loo_pit": Feature(GROUPED, "correlation with y", "PyMC, ArviZ"),
    "prior_check": Feature(GROUPED, "Pr(mean >= the data's)", "PyMC"),
    "alternative_priors": Feature(GROUPED, "shifts of beta[0]", "nutpie, ArviZ"),
    "grouped_kfold": Feature(zip_sizes(rows=(300, 2000), groups=(5, 40)), "elpd", "nutpie, ArviZ"),
    "leave_future_out": Feature(zip_sizes(rows=(100, 1000)), "elpd", "nutpie, ArviZ"),
    "evidence": Feature(zip_sizes(rows=(100, 1000)), "log evidence", "PyMC's SMC"),
    "bayes_factor": Feature(UNGROUPED, "log factor", "ArviZ's Savage-Dickey"),
    "bayes_factor_curve": Feature(UNGROUPED, "log factors"),
    "sbc": Feature(zip_sizes(rows=(50, 500), groups=(5, 20)), "mean rank, from 0 to 1"),
    "pac_bayes": Feature(GROUPED, "bound"),
    "temperature": Feature(GROUPED, "eta"),
    "vet": Feature(GROUPED, "elpd", "PyMC, ArviZ"),
    "html_report": Feature(GROUPED, "pictures"),
    # Other ways to fit
    "extend": Feature(UNGROUPED, "mean and ESS of beta[0]", "NumPyro"),
    "hmc": Feature(UNGROUPED, "mean and ESS of beta[0]", "NumPyro"),
    "metropolis": Feature(UNGROUPED, "mean and ESS of beta[0]", "PyMC"),
    "gibbs": Feature(UNGROUPED, "mean and ESS of beta[0]", "PyMC's Slice"),
    "rmhmc": Feature(UNGROUPED, "mean and ESS of beta[0]"),
    "laplace": Feature(zip_sizes(rows=(300, 100_000)), "mean and sd of beta[0]", "NumPyro"),
    # Formulas and files
    "regression": Feature(TABLES, "parameters", "Bambi"),
    "predict": Feature(zip_sizes(rows=(100, 10_000)), "mean", "Bambi"),
    "read_table": Feature(
        zip_sizes(rows=(300, 1_000_000), groups=(10, 200)), "sum of x0", "pandas", simulated_files.write_table
    ),
    "save": Feature(zip_sizes(parameters=(10, 5000)), "megabytes", "ArviZ"),
    "load": Feature(OBSERVATIONS, "last log likelihood", "ArviZ", simulated_files.write_netcdf),
    "cmdstan_csv": Feature(PARAMETERS, "last draw", "pandas, ArviZ", simulated_files.write_cmdstan),
    # Whole processes
    "audit": Feature(OBSERVATIONS, "elpd", "ArviZ", simulated_files.write_netcdf),
    "check": Feature(TABLES, "elpd", "Bambi, ArviZ", simulated_files.write_table),
}
# Bambi's script allocates several arrays of 4,000 draws by the rows, each 3.2 GB for 100,000 rows.
MAX_BAMBI_ROWS = 10_000


def make_command_sides(options, name, peer, size, path):
    """Return the sides of a command-line row. Warming up the small size also fills the caches for the large."""
    settings = {"result": ELPD_PATTERN, "warm": size == FEATURES[name].sizes[0]}
    script, arguments, peer_arguments = "audit_arviz.py", [], []
    if name == "check":
        script, peer_arguments = "check_bambi.py", [simulated.FORMULA, "bernoulli"]
        arguments = [simulated.FORMULA, "--family", "bernoulli"]
    peer_command = [options.peers, BENCHMARK_DIRECTORY / "scripts" / script, path, *peer_arguments]
    peer_side = make_process_side(peer, *peer_command, is_peer=True, **settings)
    command = [*BAYESVET_COMMAND, name, path, *arguments, "--json", "--seed", 1]
    bayesvet_side = make_process_side("bayesvet", *command, **settings)
    return bayesvet_side, peer_side if size["rows"] <= MAX_BAMBI_ROWS else None


def make_sides(options, name, size, temp_directory):
    """Return bayesvet's side, and the peer's side or None."""
    feature = FEATURES[name]
    arguments = {"paths": feature.write_files(temp_directory, **size)} if feature.write_files else size
    if name in ("audit", "check"):
        return make_command_sides(options, name, feature.peer, size, *arguments["paths"])
    module = "peers.with_numpyro" if feature.peer == "NumPyro" else "peers.features"
    peer_side = Side(feature.peer, module, name, arguments, is_peer=True) if feature.peer else None
    return Side("bayesvet", "bayesvet_features", name, arguments), peer_side


def benchmark_feature(session, name, size, temp_directory):
    size_label = ", ".join(f"{count:,} {dimension}" for dimension, count in size.items())
    sides = make_sides(session.options, name, size, temp_directory)
    bayesvet, peer = (measure_side(session, f"{name}, {size_label}", side, SLOW_SECONDS) for side in sides)
    peer_cells = [sides[1].label if peer.result else "-", peer.seconds, peer.seconds / bayesvet.seconds]
    result_text = f"{FEATURES[name].result}: {format_results(bayesvet, peer)}"
    return [name, size_label, bayesvet.seconds, bayesvet.peak_mb, *peer_cells, result_text]


def run_suite(session):
    with tempfile.TemporaryDirectory() as temp_directory:
        rows = [
            benchmark_feature(session, name, size, Path(temp_directory))
            for name in session.select_rows(FEATURES)
            for size in FEATURES[name].sizes
        ]
    header = ["work", "size", "bayesvet s", "peak MB", "peer", "peer s", "ratio", "results"]
    return format_table(header, rows)
