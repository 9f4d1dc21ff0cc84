"""Run timed tasks sequentially in worker processes, and record every result."""

import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

BENCHMARK_DIRECTORY = Path(__file__).parent.resolve()


@dataclass(frozen=True)
class Timing:
    """The result of one run. After a failure or timeout, `error` is set and `seconds` is NaN."""

    seconds: float = math.nan
    value: object = None
    peak_mb: float | None = None
    error: str | None = None


class Worker:
    """A worker.py subprocess, in its own process group so that its children are killed with it."""

    def __init__(self, python, module, log):
        self.connection, child_connection = multiprocessing.Pipe()
        command = [python, str(BENCHMARK_DIRECTORY / "worker.py"), module, str(child_connection.fileno())]
        with child_connection:
            self.process = subprocess.Popen(
                command, pass_fds=[child_connection.fileno()], stdout=log, stderr=log, start_new_session=True
            )

    def time_task(self, task, arguments, timeout):
        self.connection.send((task, arguments))
        if failure := self.connection.recv():
            return Timing(**failure)
        if not self.connection.poll(timeout):
            raise TimeoutError(f"stopped after {timeout:.3g} s")
        return Timing(**self.connection.recv())

    def stop(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()


class Session:
    """A benchmark session: its options, lazily started workers and output files."""

    def __init__(self, options):
        self.options = options
        self.seeds = range(1, options.seeds + 1)
        self.workers = {}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        self.records = options.output.open("w")
        self.log = options.output.with_suffix(".log").open("w")

    def select_rows(self, names):
        return [name for name in names if not self.options.only or name in self.options.only]

    def get_timeout(self, default):
        return self.options.limit or default

    def time_task(self, module, task, timeout=None, **arguments):
        """Time `module.prepare_<task>(**arguments)()`, for at most `timeout` seconds."""
        if module not in self.workers:
            python = self.options.peers if module.startswith("peers.") else sys.executable
            self.workers[module] = Worker(python, module, self.log)
        try:
            return self.workers[module].time_task(task, arguments, timeout)
        except (TimeoutError, EOFError, ConnectionError) as error:
            self.workers.pop(module).stop()
            return Timing(error=str(error) if isinstance(error, TimeoutError) else "the worker died")

    def record(self, **fields):
        """Append `fields` to the output as a line of JSON, and print them to standard error."""
        print(json.dumps(fields), file=self.records, flush=True)
        values = filter(None, fields.values())
        print(*(format_number(x) if isinstance(x, float) else x for x in values), file=sys.stderr)

    def stop_workers(self):
        while self.workers:
            self.workers.popitem()[1].stop()


def format_number(value):
    """Format `value` to three significant digits, without an exponent."""
    return "-" if value is None or math.isnan(value) else f"{float(f'{value:.3g}'):,.10g}"


def compute_geometric_mean(values):
    with np.errstate(divide="ignore"):
        return float(np.exp(np.mean(np.log(values))))


def format_table(header, rows):
    """Format `header` and `rows` as a Markdown table, or return None if there are no rows."""
    if not rows:
        return None
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell if isinstance(cell, str) else format_number(cell) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
