"""Thread parallelism for work that releases the GIL: NumPy, Numba and compiled models."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import batched
from typing import Any

import numpy as np

from bayesvet.runtime.forks import hold_across_forks
from bayesvet.runtime.progress import Progress

_thread_state = threading.local()


def get_usable_thread_count() -> int:
    """Return the number of available cores, or 1 on a worker thread."""
    return 1 if getattr(_thread_state, "is_worker", False) else os.process_cpu_count() or 1


def thread_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, on one thread per available core.

    Results keep the order of the items. A call made from inside another `thread_map` runs on its caller's
    thread, so nesting does not multiply threads or memory. After an exception or Ctrl-C, items that have
    not started are dropped. `np.errstate` is local to a thread: set it inside `function`.
    """
    _raise_malloc_threshold()
    items = list(items)
    worker_count = min(get_usable_thread_count(), len(items))
    if worker_count <= 1:
        return [function(item) for item in items]
    with Progress(False):  # It raises a Ctrl-C that arrives while the threads are finalised.
        return _map_on_threads(function, items, worker_count)


def map_with_progress[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], label: str, show: bool | None
) -> list[Result]:
    """Return `thread_map(function, items)`, with a progress bar that counts the items."""
    results: list[Result] = []
    batch_size = 4 * get_usable_thread_count() * max(len(items) // 128, 1)
    with Progress(show) as progress_bar, share_thread_pool():
        for batch in batched(items, batch_size, strict=False):
            results += thread_map(function, batch)
            progress_bar.update(label, len(results), len(items))
    return results


def _map_on_threads[Item, Result](
    function: Callable[[Item], Result], items: list[Item], worker_count: int
) -> list[Result]:
    """The calling thread is one of the workers, since a short job can end before the others are scheduled."""
    results: list[Any] = [None] * len(items)
    queue = deque(enumerate(items))

    def process_queue() -> None:
        mark_as_worker()
        try:
            while True:
                try:
                    index, item = queue.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            queue.clear()
            _thread_state.is_worker = False

    with share_thread_pool() as pool:
        futures = [pool.submit(process_queue) for _ in range(worker_count - 1)]
        try:
            process_queue()
        finally:
            started = [future for future in futures if not future.cancel()]
            wait(started)
    for future in started:
        future.result()
    return results


@contextmanager
def share_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool that the calling thread's `thread_map` calls share. Its threads end with the outermost block."""
    if getattr(_thread_state, "pool", None) is not None:
        yield _thread_state.pool
        return
    with ThreadPoolExecutor(max((os.process_cpu_count() or 1) - 1, 1)) as _thread_state.pool:
        try:
            yield _thread_state.pool
        finally:
            _thread_state.pool = None


class _BlasThreadLimiter:
    """While any thread is inside this context, BLAS runs on one thread.

    Its own threads would compete with ours, and the rounding of its sums would depend on the number of cores.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._limits = _blas_controller().limit(limits=1, user_api="blas")
                # threadpoolctl lets only one thread change OpenBLAS until that leaves a `with` block, and
                # another thread may be the one that restores the limit.
                with _blas_controller().limit(limits=None):
                    pass
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                with self._limits:  # leaving it restores the original limits
                    pass


one_blas_thread = _BlasThreadLimiter()
hold_across_forks(one_blas_thread._lock)


@cache
def _blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def split_row_blocks(row_count: int, row_size: int, block_size: int = 2**17) -> list[slice]:
    """Split `row_count` rows of `row_size` elements into slices of about `block_size` elements, or of one row.

    The split does not depend on the number of cores, so neither do results computed block by block.
    """
    step = max(1, block_size // max(1, row_size))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


def mark_as_worker() -> None:
    _thread_state.is_worker = True


@cache
def _raise_malloc_threshold() -> None:
    """Stop glibc from returning each block's temporary arrays to the system, which can double the run time.

    It keeps freed memory up to twice the largest allocation freed so far (see M_MMAP_THRESHOLD in
    mallopt(3)). This array raises that threshold. Its pages are never touched, so it uses no memory.
    """
    np.empty(2**21)
