"""A process forked while another thread is importing or compiling can do the same."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads")

SCRIPT = """
import os, signal, sys, threading, time
import bayesvet as bv

def fork_during(task):
    is_paused = threading.Event()
    thread = threading.Thread(target=task, args=(lambda: (is_paused.set(), time.sleep(0.1)),))
    thread.start()
    assert is_paused.wait(60)
    if (pid := os.fork()) == 0:
        signal.alarm(30)
        task(lambda: None)
        # A new thread finds any lock that the forking thread failed to release.
        thread = threading.Thread(target=lambda: (task(lambda: None), __import__("colorsys")))
        thread.start()
        thread.join()
        os._exit(0)
    thread.join()
    assert os.waitpid(pid, 0)[1] == 0

def import_lazily(pause):
    def trace_call(frame, event, argument):
        if frame.f_globals.get("__name__") == "numpy" and frame.f_code.co_name == "<module>":
            pause()
            import logging
            logging.getLogger("needs the lock that logging acquires before a fork")
    sys.settrace(trace_call)
    bv.Normal

fork_during(import_lazily)

import bayesvet.compiler.jit, bayesvet.runtime.numba_cache
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

for lock in (global_compiler_lock, ffi.lib._lock):
    def hold_lock(pause):
        with lock:
            pause()
    fork_during(hold_lock)
"""


def test_a_fork_waits_for_imports_and_for_the_compilers():
    process = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", SCRIPT], capture_output=True, text=True, timeout=55
    )
    assert (process.returncode, process.stderr) == (0, "")
