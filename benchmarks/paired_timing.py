"""Time the two sides of a comparison. Each time is the median over seeds."""

import math
import sys
from typing import NamedTuple

import numpy as np

BAYESVET_COMMAND = [sys.executable, "-c", "from bayesvet.cli import main; main()"]


class Side(NamedTuple):
    label: str
    module: str
    task: str
    arguments: dict
    is_peer: bool = False


class Measurement(NamedTuple):
    """A side's time and memory, and its result for the first seed, for comparison with the other side."""

    seconds: float = math.nan
    peak_mb: float | None = None
    result: str = ""


def make_process_side(label, *command, task="run", is_peer=False, **arguments):
    return Side(label, "processes", task, {"command": list(map(str, command)), **arguments}, is_peer)


def measure_side(session, name, side, slow_seconds):
    """Time `side` for each seed until a run takes `slow_seconds`. Skip peers if `--against` is empty."""
    if side is None or (side.is_peer and not session.options.against):
        return Measurement()
    timings = []
    for seed in session.seeds:
        timing = session.time_task(side.module, side.task, seed=seed, **side.arguments)
        session.record(case=name, side=side.label, seed=seed, **vars(timing))
        timings.append(timing)
        if not timing.seconds < slow_seconds:
            break
    if timings[-1].error:
        return Measurement(result="failed (see the log)")
    first = timings[0]
    result_text = "" if first.value is None else " ".join(f"{x:.5g}" for x in np.ravel(first.value))
    return Measurement(np.median([timing.seconds for timing in timings]), first.peak_mb, result_text)


def format_results(*measurements):
    return " / ".join(measurement.result for measurement in measurements if measurement.result)
