"""Simulated censored data for which the named regression is correct, and a study of false alarms on them.

Run `python tests/censored_data.py [count]` for the study.
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd

import bayesvet as bv

EVENT_FORMULA = "y | event(died) ~ x + arm"


def simulate_times(rng, size=200, shape=1.5):
    table = pd.DataFrame({"x": rng.normal(size=size), "arm": rng.choice(["a", "b"], size)})
    return table.assign(y=np.exp(0.5 * table["x"] + 0.4 * (table["arm"] == "b")) * rng.weibull(shape, size))


def censor_right(table, limits):
    return table.assign(y=np.minimum(table["y"], limits), died=table["y"] <= limits)


def build_random_censoring(rng):
    table = censor_right(simulate_times(rng), rng.exponential(2, 200))
    return bv.regression(EVENT_FORMULA, table.sort_values("died"), "weibull")


def build_follow_up_by_arm(rng):
    table = simulate_times(rng)
    return bv.regression(EVENT_FORMULA, censor_right(table, np.where(table["arm"] == "a", 0.6, 3)), "cox")


def build_follow_up_by_covariate(rng):
    table = simulate_times(rng)
    return bv.regression(EVENT_FORMULA, censor_right(table, np.exp(-0.7 * table["x"])), "weibull")


def build_delayed_entry(rng):
    table = simulate_times(rng, 300).assign(entry=rng.uniform(0, 1, 300)).query("y > entry")
    table = censor_right(table, table["entry"] + 1)
    return bv.regression("y | event(died) + trunc(lb=entry) ~ x + arm", table, "cox")


def build_intervals(rng):
    table, step = simulate_times(rng), rng.uniform(0.3, 1, 200)
    start = np.minimum(table["y"] // step, 3) * step
    status = np.where(table["y"] > 3 * step, "right", "interval")
    table = table.assign(y=start, end=start + step, status=status)
    return bv.regression("y | cens(status, end) ~ x + arm", table, "weibull")


def build_current_status(rng):
    table, visits = simulate_times(rng), rng.uniform(0.2, 2.5, 200)
    table = table.assign(y=visits, status=np.where(table["y"] <= visits, "left", "right"))
    return bv.regression("y | cens(status) ~ x + arm", table, "weibull")


def build_detection_limits(rng):
    x, limits = rng.normal(size=200), rng.choice([0.5, 1.0], 200)
    y = np.exp(0.5 * x + rng.normal(size=200))
    table = {"y": np.maximum(y, limits), "x": x, "status": np.where(y < limits, "left", "none")}
    return bv.regression("y | cens(status) ~ x", table, "lognormal")


def build_floor_and_ceiling(rng):
    x = rng.normal(size=200)
    table = {"y": np.clip(x + rng.normal(size=200), -0.5, 1.5), "x": x}
    return bv.regression("y | cens(lower=-0.5, upper=1.5) ~ x", table)


def build_top_coded_counts(rng):
    x = rng.integers(-3, 4, 300) / 2
    table = pd.DataFrame({"y": np.minimum(rng.poisson(np.exp(1 + 0.4 * x)), 5), "x": x}).query("y > 0")
    table = table.value_counts().reset_index(name="n")
    return bv.regression("y | cens(upper=5) + trunc(lb=1) + weights(n) ~ x", table, "poisson")


BUILDERS = {name[6:]: function for name, function in globals().copy().items() if name.startswith("build_")}

if __name__ == "__main__":
    for name, build_model in BUILDERS.items():
        alarms = Counter()
        for seed in range(int(sys.argv[1]) if sys.argv[1:] else 20):
            fit = bv.fit(build_model(np.random.default_rng(seed)), seed=seed, draws=125)
            alarms.update((x.check, x.level) for x in bv.vet(fit).findings if x.level in ("warn", "fail"))
        print(name, dict(alarms), flush=True)
