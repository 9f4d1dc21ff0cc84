"""Model checks and whole processes compared with ArviZ, PyMC and Bambi, and bayesvet against itself.

Each time is the median over the seeds. The table shows what both sides computed, for comparison.
"""

import sys
import tempfile

import posteriors
from harness import BENCHMARK_DIRECTORY, format_table
from paired_timing import BAYESVET_COMMAND, Side, format_results, make_process_side, measure_side

QUINE_FORMULA = "Days ~ Eth + Sex + Age + Lrn"
STATISTICS = ["mean", "variance", "min", "max", "skewness"]
SLOW_SECONDS = 5  # A side that takes longer is run once.


def pair_sides(task, peer, **arguments):
    """Return the two sides that run `task` in bayesvet and in the `peer` libraries."""
    peer_side = Side(peer, "peers.with_arviz", task, arguments, is_peer=True)
    return Side("bayesvet", "bayesvet_tasks", task, arguments), peer_side


def build_comparisons(options, temp_directory):
    """Map each row name to its target and two sides. The ratio is the second side's time over the first's."""
    radon, absences = (
        posteriors.load_posterior(options.reference, name).data for name in ("radon", "absences")
    )
    quine, scripts = options.reference / "quine.csv", BENCHMARK_DIRECTORY / "scripts"

    def make_script_side(label, name, *arguments):
        return make_process_side(label, options.peers, scripts / name, *arguments, is_peer=True)

    check = [*BAYESVET_COMMAND, "check", quine, QUINE_FORMULA]
    check += ["--family", "poisson", "--family", "negative_binomial", "--seed", 1]
    check_with_bambi = make_script_side(
        "Bambi, ArviZ", "check_bambi.py", quine, QUINE_FORMULA, "poisson", "negativebinomial"
    )
    schools = make_process_side("bayesvet", sys.executable, scripts / "schools_bayesvet.py")
    return {
        "loo_r_eff_1": ("20", *pair_sides("loo", "ArviZ", r_eff=1)),
        "loo": ("10", *pair_sides("loo", "ArviZ", r_eff=None)),
        "summary": ("10", *pair_sides("summary", "ArviZ")),
        "predictive_checks": (
            "5",
            *pair_sides("predictive_checks", "PyMC", data=radon, statistics=STATISTICS),
        ),
        "power_scaling": ("5", *pair_sides("power_scaling", "PyMC, ArviZ", data=radon)),
        "loo_with_refits": ("20", *pair_sides("loo_with_refits", "Bambi, ArviZ", data=absences)),
        "ten_fold": ("20", *pair_sides("ten_fold", "Bambi, ArviZ", data=absences)),
        "check": ("10", make_process_side("bayesvet", *check), check_with_bambi),
        "check_with_report": (
            "5",
            make_process_side("bayesvet", *check, "--report", f"{temp_directory}/report.html"),
            check_with_bambi,
        ),
        "script": ("5", schools, make_script_side("PyMC", "schools_pymc.py")),
        "script_stanli": ("", schools, make_script_side("stanli", "schools_stanli.py")),
        "first_run": (
            "at most 25 s more",
            make_process_side("later runs", *check),
            make_process_side("empty Numba cache", *check, task="run_cold"),
        ),
        **{
            f"formula_{name}": (
                "at most 1.25",
                Side("function", "bayesvet_tasks", "fit_function", {"name": name, "data": data}),
                Side("formula", "bayesvet_tasks", "fit_formula", {"name": name, "data": data}),
            )
            for name, data in (("absences", absences), ("radon", radon))
        },
    }


def run_suite(session):
    rows, measurements = [], {}
    with tempfile.TemporaryDirectory() as temp_directory:
        comparisons = build_comparisons(session.options, temp_directory)
        for name in session.select_rows(comparisons):
            target, *sides = comparisons[name]
            for side in sides:
                if id(side) not in measurements:
                    measurements[id(side)] = measure_side(session, name, side, SLOW_SECONDS)
            first, second = (measurements[id(side)] for side in sides)
            times = [sides[0].label, first.seconds, sides[1].label, second.seconds]
            rows.append([name, *times, second.seconds / first.seconds, target, format_results(first, second)])
    return format_table(["work", "first", "s", "second", "s", "ratio", "target", "results"], rows)
