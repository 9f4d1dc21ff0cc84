"""Time bayesvet against its peers in one run, and print Markdown tables of the ratios.

    python benchmarks/run.py --peers PEERS/bin/python
    python benchmarks/run.py --peers PEERS/bin/python --suite reference --only radon --against stanli

PEERS is an environment made from benchmarks/requirements.txt. Progress goes to standard error, every run is
appended to --output as a line of JSON, and the workers' output goes to a .log file beside it.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import advi
import brms_models
import checks
import effects
import features
import improvement
import llvmlite.binding as llvm
import mixed
import sampling
import scaling
from harness import BENCHMARK_DIRECTORY, Session

SUITES = {
    "reference": sampling.run_reference_suite,
    "untuned": sampling.run_untuned_suite,
    "insteval": sampling.run_insteval_suite,
    "formulas": brms_models.run_suite,
    "effects": effects.run_suite,
    "mixed": mixed.run_suite,
    "improve": improvement.run_suite,
    "advi": advi.run_suite,
    "checks": checks.run_suite,
    "features": features.run_suite,
    "scaling": scaling.run_suite,
}
AVX2_FEATURES = "+avx2,+avx,+fma,+bmi,+bmi2,+f16c,+sse4.2,+popcnt,+lzcnt,+movbe"
BAYESVET_PACKAGES = ["bayesvet", "numba", "llvmlite", "numpy"]
PEER_PACKAGES = ["stanli", "pymc", "nutpie", "numpyro", "jax", "arviz", "bambi"]


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peers", default=sys.executable, metavar="PYTHON", help="peers' interpreter (default: this one)")
    add("--rscript", default="Rscript", metavar="PATH", help="R, for the suites with peers in R")
    add("--suite", nargs="+", choices=SUITES, default=["reference", "untuned"], help="default: %(default)s")
    add("--only", nargs="+", metavar="ROW", help="run only these rows of the tables")
    add(
        "--against",
        nargs="*",
        choices=["stanli", "nutpie", *sampling.PEER_SETTINGS],
        default=list(sampling.PEER_SETTINGS),
        help="the peer samplers to run (default: all; give none to time bayesvet alone, in any suite)",
    )
    add("--seeds", type=int, default=3, help="runs whose median is taken (default: 3)")
    add("--limit", type=float, help="timeout of a peer run, in seconds (default: 60; insteval 600)")
    add("--behind", type=float, default=3, help="drop peers this many times slower than the best (3)")
    add("--shortlist", type=read_records, default=[], metavar="FILE", help="earlier --output, for --behind")
    add("--cores", type=int, help="confine every process to this many cores (Linux)")
    add("--avx2", action="store_true", help="limit bayesvet's and Numba's generated code to AVX2")
    reference_directory = BENCHMARK_DIRECTORY.parents[1] / "shared" / "reference"
    add("--reference", type=Path, default=reference_directory, help="directory of reference posteriors")
    add("--output", type=Path, default=BENCHMARK_DIRECTORY / "results" / "latest.jsonl", help="raw results")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if {"reference", "checks"} & set(options.suite) and not options.reference.is_dir():
        parser.error(f"--reference is {options.reference}, which is not a directory")
    return options


def configure_machine(options):
    """Set the cores and the environment, which every worker inherits."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if options.avx2:
        os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=AVX2_FEATURES)
    if options.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    options.cores = os.process_cpu_count()


def get_versions(python, packages):
    program = (
        "import sys, importlib.metadata as m; found = {d.name.lower(): d.version for d in m.distributions()}; "
        "print('Python', sys.version.split()[0], *(f'{p} {found[p]}' for p in sys.argv[1:] if p in found))"
    )
    return subprocess.check_output([python, "-c", program, *packages], text=True).strip()


def main():
    options = parse_options()
    configure_machine(options)
    session = Session(options)
    machine = f"{platform.system()}, {llvm.get_host_cpu_name()}, {options.cores} core(s)"
    conditions = {
        "machine": f"{machine}, generated code limited to AVX2" if options.avx2 else machine,
        "ours": get_versions(sys.executable, BAYESVET_PACKAGES),
        "peers": get_versions(options.peers, PEER_PACKAGES),
    }
    session.record(**conditions)
    print(*(f"- {name}: {text}" for name, text in conditions.items()), sep="\n")
    for name in options.suite:
        try:
            report = SUITES[name](session)
        finally:
            session.stop_workers()
        if report:
            print(f"\n### {name}\n\n{report}", flush=True)


if __name__ == "__main__":
    main()
