"""The benchmark harness: matching rules, scoring, timeouts and task names."""

import ast
import json
import math
import sys
from argparse import Namespace
from unittest.mock import MagicMock

import advi
import bayesvet_tasks
import checks
import features
import harness
import mixed
import numpy as np
import paired_timing
import posteriors
import pytest
import sampling
import scaling
import simulated
import untuned

import bayesvet as bv

REFERENCE = {"x": {"mean": [0, 10], "sd": [1, 2], "ess_bulk": [1e6, 1e6]}}


def sample_exact_draws(seed=0):
    return np.random.default_rng(seed).normal([0, 10], [1, 2], size=(4, 1000, 2))


@pytest.fixture
def session(tmp_path):
    options = Namespace(seeds=1, output=tmp_path / "runs.jsonl", against=["stanli"], behind=3, shortlist=[])
    session = harness.Session(options)
    yield session
    session.stop_workers()


def test_exact_draws_match():
    assert posteriors.find_mismatches({"x": sample_exact_draws()}, REFERENCE) == []


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: x + np.array([0, 0.3]), "x[1] has mean"),
        (lambda x: x * np.array([1.2, 1]), "x[0] has sd"),
        (lambda x: x * np.array([np.nan, 1]), "x[0] has mean nan"),
        (lambda x: x[..., :1], "x has 1 elements"),
    ],
)
def test_corrupted_draws_do_not_match(corrupt, message):
    assert posteriors.find_mismatches({"x": corrupt(sample_exact_draws())}, REFERENCE)[0].startswith(message)


def test_a_fast_but_wrong_peer_scores_zero(session):
    comparison = sampling.SamplerComparison(
        session, sampling.Case("case", "", {}, "", {}, ["x"], 2, REFERENCE)
    )
    for name, seconds, shift in (("stanli-diagonal", 2.0, 0), ("stanli-dense", 0.1, 1)):
        comparison.peer_runs[name].append(
            comparison.record_run(name, 1, harness.Timing(seconds, {"x": sample_exact_draws() + shift}))
        )
    assert comparison.find_best_peer() == "stanli-diagonal"
    assert comparison.get_best_score() == pytest.approx(bv.ess(sample_exact_draws()).min() / 2)
    records = [json.loads(line) for line in session.options.output.read_text().splitlines()]
    assert [bool(record["mismatches"]) for record in records] == [False, True]
    assert [record["draws"] for record in records] == [4000, 4000]


@pytest.mark.skipif(sys.platform == "win32", reason="workers use process groups")
def test_worker_restarts_after_timeout(session):
    def sleep(seconds, timeout):
        command = [sys.executable, "-c", f"import time; time.sleep({seconds})"]
        return session.time_task("processes", "run_cold", timeout, command=command, seed=1)

    timed_out = sleep(60, timeout=0.2)
    assert timed_out.error == "stopped after 0.2 s" and math.isnan(timed_out.seconds)
    assert sleep(0.1, timeout=60).seconds >= 0.1


@pytest.mark.skipif(sys.platform == "win32", reason="workers use process groups")
def test_peer_is_skipped_when_against_is_empty(session):
    command = [sys.executable, "-c", "print('elpd -12.5')"]
    side = paired_timing.make_process_side(
        "peer", *command, is_peer=True, result=features.ELPD_PATTERN, warm=False
    )
    assert paired_timing.measure_side(session, "row", side, slow_seconds=1).result == "-12.5"
    session.options.against = []
    assert math.isnan(paired_timing.measure_side(session, "row", side, slow_seconds=1).seconds)


def test_advi_reference_posterior_matches_nuts():
    data = simulated.simulate_logistic(rows=4000, predictors=2, groups=40)
    fit = bv.fit(bayesvet_tasks.logistic(**data), seed=1, progress=False)
    means = {name: fit[name].mean(axis=(0, 1)) for name in ("alpha", "beta", "effects")}
    assert (
        advi.compute_error(harness.Timing(1.0, means), advi.compute_reference_posterior(**data))
        < advi.ERROR_TOLERANCE
    )


@pytest.mark.parametrize("name", [name for models in mixed.MODEL_SETS.values() for name in models])
def test_mixed_models_build(name):
    load_table, formula, family = (mixed.MODEL_SETS["tuned"] | mixed.MODEL_SETS["untuned"])[name]
    assert bv.regression(formula, load_table().sample(150, random_state=0), family).metadata.top_level_names


def list_defined_names(module):
    """Return the top-level names of a benchmark `module` without importing it, as peers may not be installed."""
    tree = ast.parse(harness.BENCHMARK_DIRECTORY.joinpath(*module.split(".")).with_suffix(".py").read_text())
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    targets = [target for node in tree.body if isinstance(node, ast.Assign) for target in node.targets]
    return names | {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def test_every_requested_task_is_defined(session, monkeypatch, tmp_path):
    requested = set()

    def record_request(module, task, timeout=None, **arguments):
        requested.add((module, task))
        if task == "advi":  # SVI is requested only if there is an ADVI error to match.
            return harness.Timing(1.0, {"alpha": 0, "beta": np.zeros(advi.PREDICTOR_COUNT), "effects": 0})
        return harness.Timing(error="not run")

    monkeypatch.setattr(session, "time_task", record_request)
    monkeypatch.setattr(advi, "ROW_COUNT", 200)
    monkeypatch.setattr(advi, "CASES", {"logistic": 0})
    monkeypatch.setattr(
        posteriors, "load_posterior", lambda _, name: posteriors.ReferencePosterior(name, {}, REFERENCE)
    )
    monkeypatch.setattr(untuned.Regression, "build_peer_data", lambda _: {"X": np.eye(2), "groups": []})
    for name, feature in features.FEATURES.items():
        write_files = feature.write_files and MagicMock(return_value=[tmp_path])
        monkeypatch.setitem(features.FEATURES, name, feature._replace(write_files=write_files))
    vars(session.options).update(only=None, limit=None, cores=1, peers="", reference=tmp_path)
    session.options.against = list(sampling.PEER_SETTINGS)
    for suite in advi.run_suite, checks.run_suite, features.run_suite, scaling.run_suite:
        suite(session)
    sampling.run_reference_suite(session)
    sampling.run_untuned_suite(session)

    peer_modules = {"features", "with_arviz", "with_numpyro", "with_nutpie", "with_stanli"}
    assert {module for module, _ in requested} >= {f"peers.{name}" for name in peer_modules}
    assert ("peers.with_numpyro", "svi") in requested
    undefined = [
        (module, task) for module, task in requested if f"prepare_{task}" not in list_defined_names(module)
    ]
    assert undefined == []


@pytest.mark.parametrize("module", ["peers.numpyro_models", "peers.pymc_models"])
def test_peers_define_every_model(module):
    assert list_defined_names(module) >= {*posteriors.MODELS, "regression"}
