"""Measure how often a report finds and names a planted misfit, and how often it faults a correct model.

    python benchmarks/misfit.py [--seeds 20] [--first-seed 0] [--only TEXT] [--cache DIRECTORY] [--scan-only]

All data are simulated. Each planted misfit has the size at which a 5% classical test of its form has 95% power, and
then twice that size. The rows and the terms are shuffled.
"""

import argparse
import itertools
import pickle
import sys
import warnings
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from misfit_kinds import KINDS

import bayesvet as bv
from bayesvet.workflow.model_checks import check_model_fit

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from sound_models import GROUPS, RESPONSES, simulate_regression

POWER = 0.95
SOUND_FAMILIES = ["normal", "normal", "bernoulli", "poisson", *RESPONSES]
SOUND_DESIGNS = [("none", 30), ("none", 150), ("none", 1000), *((x, 300) for x in GROUPS if x != "none")]


def load_or_compute(directory, key, compute):
    if directory is None:
        return compute()
    path = directory / f"{zlib.crc32(repr(key).encode()):08x}.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def find_size(kind):
    """Return the size at which the kind's test, with a simulated critical value, has the target power."""

    def simulate_statistics(size, count):
        tables = (kind.simulate(np.random.default_rng([1, seed]), size) for seed in range(count))
        return np.array([kind.compute_statistic(table) for table in tables])

    critical_value, low, high = np.quantile(simulate_statistics(0, 600), 0.95), 0, kind.max_size
    for _ in range(7):
        size = (low + high) / 2
        is_powerful = np.mean(simulate_statistics(size, 300) > critical_value) > POWER
        low, high = (low, size) if is_powerful else (size, high)
    return (low + high) / 2


def build_planted_model(kind, size, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(kind.simulate(rng, size)).sample(frac=1, random_state=rng)
    terms = rng.permutation(kind.formula.split(" ~ ")[1].split(" + "))
    return bv.regression(f"y ~ {' + '.join(terms)}", table, kind.family)


def list_problems(options, key, model):
    """Return the warnings and failures on the question "Does the model describe the data?", in a report's order."""
    seed = zlib.crc32(repr(key).encode())
    draws = load_or_compute(options.cache, key, lambda: bv.fit(model, seed=seed, chains=8, draws=125).draws)
    fit = bv.Fit(draws, model=model)
    results = [bv.scan_misfit(fit)] if options.scan_only else check_model_fit(fit, None, seed, None, False)
    return [x for result in results for x in result.findings if x.level in ("warn", "fail")]


def study_planted(options, seeds):
    rates = {}
    for name, kind in KINDS.items():
        if options.only not in name:
            continue
        size, rivals = load_or_compute(options.cache, name, partial(find_size, kind)), Counter()
        rates[name] = {"size": size}
        for multiplier in (1, 2):
            runs = []
            for seed in seeds:
                model = build_planted_model(
                    kind, multiplier * size, [zlib.crc32(name.encode()), multiplier, seed]
                )
                runs.append([x.check for x in list_problems(options, (name, size, multiplier, seed), model)])
            rivals.update(run[0] for run in runs if run and run[0] != f"misfit.{kind.cause}")
            rates[name][f"found x{multiplier}"] = np.mean([bool(run) for run in runs])
            rates[name][f"first x{multiplier}"] = np.mean(
                [run[:1] == [f"misfit.{kind.cause}"] for run in runs]
            )
            rates[name][f"causes x{multiplier}"] = np.mean([sum("misfit." in x for x in run) for run in runs])
        print(
            f"{name:32}",
            *(f"{key} {value:.2f} " for key, value in rates[name].items()),
            dict(rivals),
            flush=True,
        )
    if rates:
        print(pd.DataFrame(rates).drop("size").mean(axis=1).round(3).to_string())


def study_sound(options, seeds):
    rows, checks = [], Counter()
    for (index, family), (groups, row_count), seed in itertools.product(
        enumerate(SOUND_FAMILIES), SOUND_DESIGNS, seeds
    ):
        if options.only in f"sound {family} {groups}":
            key = index, family, groups, row_count, seed
            model = simulate_regression(family, groups, row_count, zlib.crc32(repr(key).encode()))
            problems = list_problems(options, key, model)
            checks.update((x.check, family) for x in problems[:1])
            rows.append(
                (family, f"{groups} {row_count}", bool(problems), any(x.level == "fail" for x in problems))
            )
    if rows:
        table = pd.DataFrame(rows, columns=["family", "design", "any finding", "failure"])
        for column in ("family", "design"):
            print(table.groupby(column).mean(numeric_only=True).round(3))
        print(
            dict(checks),
            f"\nAll {len(table)} correct models:\n{table.mean(numeric_only=True).round(3).to_string()}",
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=20, help="data sets of each kind and size")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help='only the kinds whose names contain this, or "sound"')
    parser.add_argument("--cache", type=Path, help="an existing directory that keeps the sizes and the draws")
    parser.add_argument(
        "--scan-only", action="store_true", help="leave out the predictive checks and LOO-PIT"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", bv.BayesvetWarning)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    study_planted(options, seeds)
    study_sound(options, seeds[: -(-len(seeds) // 4)])


if __name__ == "__main__":
    main()
