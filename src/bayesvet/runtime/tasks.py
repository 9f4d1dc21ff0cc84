"""Runs independent seeded tasks on threads, processes or a cluster."""

import pickle
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from bayesvet.errors import BayesvetWarning, OptionError
from bayesvet.runtime.progress import Progress, cancel_on_event
from bayesvet.runtime.threads import get_usable_thread_count, mark_as_worker, one_blas_thread

_MAX_PENDING_BYTES = 2**28

type _Tasks = dict[int, Callable[[], Any]]


def spawn_task_seeds(seed: int | None, count: int) -> list[int]:
    """Return `count` independent seeds derived from `seed`."""
    return [int(task_seed) for task_seed in np.random.SeedSequence(seed).generate_state(count, np.uint64)]


def run_tasks[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    executor: Executor | None = None,
    progress: bool | None = None,
    label: str = "Refitting",
) -> list[Result]:
    """`[function(item) for item in items]`, on one thread per core or on `executor`.

    `function` may be a closure; for another process it is sent, with what it refers to, along with each item.
    Items carry their own seeds, so results do not depend on the executor. If the executor breaks, as a process
    pool does when a worker is killed, the remaining tasks run here. An error or Ctrl-C drops those not started.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise OptionError(
            f"`executor` is a {type(executor).__name__}, but must be a concurrent.futures.Executor; "
            "for a Dask client, pass client.get_executor()."
        )
    tasks: _Tasks = {index: partial(function, item) for index, item in enumerate(items)}
    results: dict[int, Result] = {}
    with Progress(progress) as bar, one_blas_thread:

        def store_results(completed: Generator[tuple[int, Result]]) -> None:
            with closing(completed):
                for index, result in completed:
                    results[index] = result
                    bar.update(label, len(results), len(tasks))

        try:
            if executor is None or isinstance(executor, ThreadPoolExecutor):
                store_results(_run_on_threads(tasks, executor))
            else:
                store_results(_run_on_workers(tasks, executor))
        except BrokenExecutor:
            remaining = {index: task for index, task in tasks.items() if index not in results}
            message = f"The executor lost a worker, so {len(remaining)} tasks run in this process."
            warnings.warn(message, BayesvetWarning, stacklevel=2)
            store_results(_run_on_threads(remaining, None))
    return [results[index] for index in tasks]


def _run_on_threads(tasks: _Tasks, executor: Executor | None) -> Generator[tuple[int, Any]]:
    if executor is None and min(get_usable_thread_count(), len(tasks)) <= 1:
        yield from ((index, task()) for index, task in tasks.items())
        return
    stop = threading.Event()

    def run_task(task: Callable[[], Any]) -> Any:
        with cancel_on_event(stop):
            return task()

    pool = executor or ThreadPoolExecutor(get_usable_thread_count(), initializer=mark_as_worker)
    running: dict[Future[Any], int] = {}
    try:
        for index, task in tasks.items():
            running[pool.submit(run_task, task)] = index
        while running:
            yield from _collect_finished(running)
    finally:
        stop.set()
        for future in running:
            future.cancel()
        if executor is None:
            pool.shutdown()


def _run_on_workers(tasks: _Tasks, executor: Executor) -> Generator[tuple[int, Any]]:
    import cloudpickle

    running: dict[Future[Any], int] = {}
    try:
        for index, task in tasks.items():
            payload = cloudpickle.dumps(task)
            running[executor.submit(_run_pickled, payload)] = index
            while len(running) > max(_MAX_PENDING_BYTES // len(payload), 8):
                yield from _collect_finished(running)
        while running:
            yield from _collect_finished(running)
    finally:
        for future in running:
            future.cancel()


def _collect_finished(running: dict[Future[Any], int]) -> Iterator[tuple[int, Any]]:
    """Yield the finished tasks. The wait has a timeout, as an unlimited one is not interruptible on all systems."""
    for future in wait(running, timeout=0.25, return_when=FIRST_COMPLETED).done:
        yield running.pop(future), future.result()


def _run_pickled(payload: bytes) -> Any:
    with one_blas_thread:
        return pickle.loads(payload)()
