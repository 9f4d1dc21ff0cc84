"""A progress bar on standard error that by default appears only for a long job."""

import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from bayesvet.results.escaping import escape_control_characters

_DISPLAY_DELAY_SECONDS = 1.5
_cancellation_event: ContextVar[threading.Event | None] = ContextVar("bayesvet cancellation", default=None)
_outer_progress: ContextVar[Progress | None] = ContextVar("bayesvet progress", default=None)


@contextmanager
def cancel_on_event(event: threading.Event) -> Iterator[None]:
    """Once `event` is set, `Progress.update` raises `CancelledError` in this block. Ctrl-C reaches only one thread."""
    token = _cancellation_event.set(event)
    try:
        yield
    finally:
        _cancellation_event.reset(token)


def report_progress(label: str, completed: float, total: float | None) -> None:
    """Update the enclosing progress bar, if there is one."""
    if (progress_bar := _outer_progress.get()) is not None:
        progress_bar.update(label, completed, total)


class Progress:
    """A progress bar. If `show` is None, it appears only in a terminal or a notebook, after a delay.

    Inside the block of another enabled one, it updates that bar, so a job of many short steps shows one bar throughout.
    """

    _has_pending_interrupt = False  # Shared, so that the next bar updated on the main thread raises it.

    def __init__(self, show: bool | None = None) -> None:
        is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._is_enabled = is_interactive if show is None else show
        self._display_time = time.monotonic() + (0 if show else _DISPLAY_DELAY_SECONDS)
        self._bar: Any = None
        self._previous_hook: Any = None
        self._outer = _outer_progress.get()

    def update(self, label: str, completed: float, total: float | None) -> None:
        self._raise_pending_interrupt()
        if (event := _cancellation_event.get()) is not None and event.is_set():
            raise CancelledError
        if self._is_enabled and self._outer is not None:
            self._outer.update(label, completed, total)
            return
        if not self._is_enabled or time.monotonic() < self._display_time:
            return
        label = escape_control_characters(label, multiline=False)
        if self._bar is None:
            from rich import console, progress

            columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
            self._bar = progress.Progress(
                *columns,
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
                transient=sys.stderr.isatty(),
                redirect_stdout=False,
            )
            self._bar.start()
            self._task = self._bar.add_task(label, total=None)
        self._bar.update(self._task, description=label, completed=completed, total=total)

    def _handle_unraisable(self, unraisable: Any) -> None:
        """Record a Ctrl-C that arrives during a finaliser, such as a finished thread's. Python would discard it."""
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            Progress._has_pending_interrupt = True
        else:
            self._previous_hook(unraisable)

    def _raise_pending_interrupt(self) -> None:
        if Progress._has_pending_interrupt and threading.current_thread() is threading.main_thread():
            Progress._has_pending_interrupt = False
            raise KeyboardInterrupt

    def __enter__(self) -> Self:
        self._token = _outer_progress.set(self._outer or (self if self._is_enabled else None))
        if threading.current_thread() is threading.main_thread():
            self._previous_hook, sys.unraisablehook = sys.unraisablehook, self._handle_unraisable
        return self

    def __exit__(self, *exception: object) -> None:
        _outer_progress.reset(self._token)
        if sys.unraisablehook == self._handle_unraisable:
            sys.unraisablehook = self._previous_hook
        if self._bar is not None:
            self._bar.stop()
        self._raise_pending_interrupt()
