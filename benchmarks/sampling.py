"""Sampler benchmarks: minimum bulk ESS per wall second, as the median over seeds.

A fit that misses its reference, fails or times out scores zero. Without a stored reference, the peer run with
the largest ESS is the reference. Peers draw 4 chains of 1,000 after their default warm-up.
"""

import math
from dataclasses import dataclass

import numpy as np
import posteriors
import untuned
from harness import Timing, compute_geometric_mean, format_table

PEER_SETTINGS = {
    "stanli-diagonal": ("peers.with_stanli", {"metric": "diag_e"}),
    "stanli-dense": ("peers.with_stanli", {"metric": "dense_e"}),
    "nutpie-diagonal": ("peers.with_nutpie", {"adaptation": "diag"}),
    "nutpie-low-rank": ("peers.with_nutpie", {"adaptation": "low_rank"}),
    "numpyro": ("peers.with_numpyro", {}),
}
MAX_DENSE_PARAMETERS = 100  # Above this, Stan cannot estimate a dense mass matrix during warm-up.
MAX_ESS = 4000 * math.log10(4000)  # The estimator's cap, which bounds a running peer's score.
MIN_TIMEOUT_SECONDS = 4  # Restarting a killed worker would take longer.


@dataclass(frozen=True)
class Case:
    name: str
    task: str
    arguments: dict
    peer_model: str
    peer_data: dict
    parameters: list
    size: int
    reference: dict | None = None


@dataclass(frozen=True)
class Run:
    seconds: float
    ess: float
    peak_mb: float | None
    summary: dict | None
    draws: float


def select_peer_settings(options, case):
    """Return the requested peer settings, except those that `--shortlist` shows to be much slower than the best."""
    names = [name for name in PEER_SETTINGS if name.startswith(tuple(options.against))]
    if case.size > MAX_DENSE_PARAMETERS:
        names = [name for name in names if name != "stanli-dense"]
    rates = {}
    for run in options.shortlist:
        if run.get("case") == case.name and run.get("sampler") in names:
            rates.setdefault(run["sampler"], []).append(run["ess"] / run["seconds"] if run["ess"] else 0.0)
    median_rates = {name: np.median(values) for name, values in rates.items()}
    best = max(median_rates.values(), default=0)
    return [name for name in names if options.behind * median_rates.get(name, best) >= best]


class SamplerComparison:
    """The runs of all samplers on one posterior."""

    def __init__(self, session, case):
        self.session, self.case = session, case
        self.peer_runs = {name: [] for name in select_peer_settings(session.options, case)}
        self.bayesvet_runs = []

    @property
    def reference(self):
        finished = [run for runs in self.peer_runs.values() for run in runs if run.summary]
        return self.case.reference or (max(finished, key=lambda run: run.ess).summary if finished else None)

    def find_mismatches(self, summary):
        return posteriors.compare_summaries(summary, self.reference) if summary and self.reference else []

    def compute_score(self, runs):
        rates = [
            run.ess / run.seconds if run.ess and not self.find_mismatches(run.summary) else 0.0
            for run in runs
        ]
        return float(np.median(rates or [0.0]))

    def find_best_peer(self):
        return max(self.peer_runs, key=lambda name: self.compute_score(self.peer_runs[name]), default="-")

    def get_best_score(self):
        return self.compute_score(self.peer_runs.get(self.find_best_peer(), []))

    def record_run(self, sampler, seed, timing: Timing):
        summary, ess, draws = None, 0.0, math.nan
        if not timing.error:
            draws = math.prod(timing.value[self.case.parameters[0]].shape[:2])
            summary = posteriors.summarise_draws(timing.value, self.case.parameters)
            all_ess = np.concatenate([statistics["ess_bulk"] for statistics in summary.values()])
            ess = float(np.nan_to_num(all_ess.min()))
        self.session.record(
            case=self.case.name,
            sampler=sampler,
            seed=seed,
            seconds=timing.seconds,
            ess=ess,
            draws=draws,
            peak_mb=timing.peak_mb,
            error=timing.error,
            mismatches=self.find_mismatches(summary)[:5],
        )
        return Run(timing.seconds, ess, timing.peak_mb, summary, draws)

    def run_peer(self, name, seed, timeout):
        if best := self.get_best_score():
            timeout = min(timeout, max(MAX_ESS / best, MIN_TIMEOUT_SECONDS))
        module, options = PEER_SETTINGS[name]
        case, cores = self.case, self.session.options.cores
        arguments = {"model": case.peer_model, "data": case.peer_data, "parameters": case.parameters}
        timing = self.session.time_task(
            module, "sample", timeout, seed=seed, cores=cores, **arguments, **options
        )
        self.peer_runs[name].append(self.record_run(name, seed, timing))

    def is_competitive(self, name):
        """Compare speed only, so that one chance mismatch does not eliminate a fast setting."""
        first = self.peer_runs[name][0]
        return self.session.options.behind * first.ess / first.seconds >= self.get_best_score()

    def run_samplers(self, timeout):
        first, *later = self.session.seeds
        for name in self.peer_runs:
            self.run_peer(name, first, timeout)
        for name in list(filter(self.is_competitive, self.peer_runs)):
            for seed in later:
                self.run_peer(name, seed, timeout)
        for seed in self.session.seeds:
            timing = self.session.time_task(
                "bayesvet_tasks", self.case.task, seed=seed, **self.case.arguments
            )
            self.bayesvet_runs.append(self.record_run("bayesvet", seed, timing))

    def build_row(self):
        bayesvet_score, peer_score, best = (
            self.compute_score(self.bayesvet_runs),
            self.get_best_score(),
            self.find_best_peer(),
        )
        seconds = [
            np.median([run.seconds for run in runs] or [math.nan])
            for runs in (self.bayesvet_runs, self.peer_runs.get(best, []))
        ]
        match_count = sum(
            bool(run.ess) and not self.find_mismatches(run.summary) for run in self.bayesvet_runs
        )
        match_text = f"{match_count} of {len(self.bayesvet_runs)}" if self.reference else "no reference"
        ratio = bayesvet_score / peer_score if peer_score else math.nan
        draws = np.median([run.draws for run in self.bayesvet_runs])
        peer = [best if peer_score else "-", seconds[1], peer_score]
        return [self.case.name, match_text, seconds[0], f"{draws:,.0f}", bayesvet_score, *peer, ratio]


def benchmark_cases(session, cases, timeout):
    rows, peaks = [], []
    for case in cases:
        comparison = SamplerComparison(session, case)
        comparison.run_samplers(session.get_timeout(timeout))
        rows.append(comparison.build_row())
        peaks += [run.peak_mb for run in comparison.bayesvet_runs if run.peak_mb]
    if not rows:
        return None
    mean = ["**geometric mean**", *[""] * 7, compute_geometric_mean([row[-1] for row in rows])]
    header = ["posterior", "matches", "bayesvet s", "bayesvet draws", "bayesvet ESS/s"]
    header += ["best peer", "peer s", "peer ESS/s", "ratio"]
    memory_note = f"\n\nbayesvet's peak memory: {max(peaks):,.0f} MB." if peaks else ""
    return format_table(header, [*rows, mean]) + memory_note


def make_reference_case(directory, name):
    posterior = posteriors.load_posterior(directory, name)
    arguments, parameters = {"posterior": posterior}, list(posterior.reference)
    size = sum(len(statistics["mean"]) for statistics in posterior.reference.values())
    data, reference = posterior.data, posterior.reference
    return Case(name, "sample_posterior", arguments, name, data, parameters, size, reference)


def make_regression_case(name, regression):
    arguments, data = {"regression": regression}, regression.build_peer_data()
    effect_counts = (levels if slope is None else 2 * levels for _, _, levels, slope, _ in data["groups"])
    size = data["X"].shape[1] + sum(effect_counts)
    return Case(name, "sample_regression", arguments, "regression", data, regression.parameter_names, size)


def run_reference_suite(session):
    cases = (
        make_reference_case(session.options.reference, name)
        for name in session.select_rows(posteriors.MODELS)
    )
    return benchmark_cases(session, cases, timeout=60)


def run_untuned_suite(session):
    cases = (make_regression_case(name, untuned.MODELS[name]) for name in session.select_rows(untuned.MODELS))
    return benchmark_cases(session, cases, timeout=60)


def run_insteval_suite(session):
    cases = (make_regression_case(name, untuned.INSTEVAL) for name in session.select_rows(["insteval"]))
    return benchmark_cases(session, cases, timeout=600)
