"""Growth of time and memory with ten times the rows, groups, predictors or draws, on simulated data.

The model is a logistic regression with group effects. Memory is the peak that tracemalloc sees.
"""

import math

from harness import format_table

GRADIENT_CASE = ("gradient_cost", {"rows": 20_000, "predictors": 10, "groups": 500})
CHECK_SIZES = {"rows": 1000, "draws": 500}
CASES = {
    **{f"gradient_{size}": (*GRADIENT_CASE, size) for size in GRADIENT_CASE[1]},
    **{
        f"{check}_{size}": ("check_cost", CHECK_SIZES | {"check": check}, size)
        for check, sizes in (("loo", CHECK_SIZES), ("ppc", CHECK_SIZES), ("summary", ["draws"]))
        for size in sizes
    },
}


def measure_cost(session, name, task, arguments):
    timing = session.time_task("scaling_tasks", task, **arguments)
    cost = timing.value or {"seconds": math.nan, "megabytes": math.nan}
    session.record(case=name, **arguments, **cost, error=timing.error)
    return cost


def run_suite(session):
    rows = []
    for name in session.select_rows(CASES):
        task, arguments, size = CASES[name]
        variants = (arguments | {size: multiplier * arguments[size]} for multiplier in (1, 10))
        small, large = (measure_cost(session, name, task, variant) for variant in variants)
        growth = [value for key in small for value in (small[key], large[key], large[key] / small[key])]
        rows.append([name, arguments[size], *growth])
    header = ["work", "smaller size", "s", "s at 10x", "time ratio", "MB", "MB at 10x", "memory ratio"]
    return format_table(header, rows)
