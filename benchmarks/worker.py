"""The process in which one library is timed: `python worker.py MODULE SOCKET`.

The task `NAME` is the function `prepare_NAME` of MODULE. It does the untimed setup and returns the function
to time. MODULE defines `warm_up`, and optionally `get_peak_megabytes` and `release_memory` (called before
timing).
"""

import importlib
import re
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

PROC_SELF = Path("/proc/self")


def reset_peak_memory():
    if PROC_SELF.exists():
        (PROC_SELF / "clear_refs").write_text("5")


def get_peak_megabytes():
    """Return the peak resident set size of this process since `reset_peak_memory` (Linux only)."""
    if not PROC_SELF.exists():
        return None
    return int(re.search(r"VmHWM:\s*(\d+)", (PROC_SELF / "status").read_text())[1]) / 1024


def serve_tasks(module, connection):
    module.warm_up()
    get_peak = getattr(module, "get_peak_megabytes", get_peak_megabytes)
    while True:
        task, arguments = connection.recv()
        try:
            run = getattr(module, f"prepare_{task}")(**arguments)
            getattr(module, "release_memory", lambda: None)()
            reset_peak_memory()
            connection.send(None)
            start = time.perf_counter()
            value = run()
            reply = {"seconds": time.perf_counter() - start, "value": value, "peak_mb": get_peak()}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        connection.send(reply)


if __name__ == "__main__":
    serve_tasks(importlib.import_module(sys.argv[1]), Connection(int(sys.argv[2])))
