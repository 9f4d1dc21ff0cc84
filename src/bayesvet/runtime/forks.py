"""Makes `os.fork` wait while another thread holds a lock that bayesvet needs, which the child could never acquire."""

import _imp

# These two lock themselves before a fork, and a thread that we wait for may need them. Handlers run in the reverse
# order of registration, so they must register theirs first.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
import time
from contextlib import ExitStack
from types import FrameType

_POLL_INTERVAL_SECONDS = 0.002
_IMPORT_TIMEOUT_SECONDS = 60  # The importing thread may itself be waiting for the forking thread.

_locks: list[threading.Lock | threading.RLock] = []
_forking_thread = threading.local()


def hold_across_forks(lock: threading.Lock | threading.RLock) -> None:
    """Register `lock`, so that the forking thread holds it during each fork and releases it in both processes."""
    _locks.append(lock)


def _is_importing(frame: FrameType | None) -> bool:
    """Return whether the stack that ends at `frame` is inside an import of bayesvet, or one that bayesvet began."""
    has_import_frame = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        has_import_frame |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        is_module_body = frame.f_code.co_name == "<module>"
        if module.partition(".")[0] == "bayesvet" and (has_import_frame or is_module_body):
            return True
        frame = frame.f_back
    return False


def _acquire_locks() -> None:
    """Acquire all locks or none, and retry. Blocking on them in any fixed order could deadlock."""
    deadline = time.monotonic() + _IMPORT_TIMEOUT_SECONDS
    while True:
        with ExitStack() as stack:
            _imp.acquire_lock()  # No import can begin while this is held.
            stack.callback(_imp.release_lock)
            frames = [
                frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()
            ]
            if time.monotonic() > deadline or not any(map(_is_importing, frames)):
                for lock in _locks:
                    if not lock.acquire(blocking=False):
                        break
                    stack.callback(lock.release)
                else:
                    _forking_thread.held_locks = stack.pop_all()
                    return
        time.sleep(_POLL_INTERVAL_SECONDS)


def _release_locks() -> None:
    """Release what `_acquire_locks` acquired, which is nothing if Ctrl-C interrupted it."""
    vars(_forking_thread).pop("held_locks", ExitStack()).close()


if sys.platform != "win32":
    os.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
