"""Tasks that time a whole process, from Python's startup to its exit. They ignore `seed`."""

import os
import re
import subprocess
import sys
import tempfile

_warmed_commands = set()
_peak_megabytes = []


def _run_command(command, **environment):
    """Run `command` to completion, record its peak memory, and return its standard output."""
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    print(output, flush=True)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    _peak_megabytes.append(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
    return output


def get_peak_megabytes():
    """Return the peak resident set size of the last command or its largest child."""
    return _peak_megabytes[-1]


def prepare_run(command, seed, result=None, warm=True):
    """Time `command`. `result` is a regular expression whose group captures a number in the output.

    If `warm` is set, one untimed run first fills the caches, as a user's first run would.
    """
    if warm and tuple(command) not in _warmed_commands:
        _run_command(command)
        _warmed_commands.add(tuple(command))

    def run():
        output = _run_command(command)
        return result and float(re.search(result, output)[1])

    return run


def prepare_run_cold(command, seed):
    """Time `command` with an empty Numba cache, as after installation."""

    def run():
        with tempfile.TemporaryDirectory() as cache_directory:
            _run_command(command, NUMBA_CACHE_DIR=cache_directory)

    return run


def warm_up():
    """Do nothing: `prepare_run` warms up each command."""
