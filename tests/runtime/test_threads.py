import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, strategies as st

from bayesvet.runtime import threads
from bayesvet.runtime.threads import _blas_controller, one_blas_thread


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 3)


def test_thread_map_is_concurrent_and_preserves_order(three_cores):
    barrier = threading.Barrier(3, timeout=10)

    def square(item):
        barrier.wait()
        return item**2

    assert threads.thread_map(square, range(9)) == [item**2 for item in range(9)]


def test_nested_maps_stay_on_their_thread(three_cores):
    def collect_thread_ids(_):
        return {threading.get_ident(), *threads.thread_map(lambda _: threading.get_ident(), range(4))}

    assert [len(thread_ids) for thread_ids in threads.thread_map(collect_thread_ids, range(3))] == [1, 1, 1]


def test_exception_propagates_to_the_caller(three_cores):
    with pytest.raises(ZeroDivisionError):
        threads.thread_map(lambda item: 1 / item, [2, 1, 0])


@given(st.integers(0, 300), st.integers(0, 100), st.integers(1, 500))
def test_blocks_cover_each_row_once(rows, row_size, block_size):
    blocks = threads.split_row_blocks(rows, row_size, block_size)
    assert [row for block in blocks for row in range(block.start, block.stop)] == list(range(rows))


def test_the_blas_limit_holds_in_any_thread_and_is_restored_by_another():
    def get_thread_counts():
        return [library.num_threads for library in _blas_controller().select(user_api="blas").lib_controllers]

    original = get_thread_counts()
    with ThreadPoolExecutor(1) as executor:
        with one_blas_thread:
            executor.submit(one_blas_thread.__enter__).result()
        assert set(executor.submit(get_thread_counts).result()) <= {1}
        executor.submit(one_blas_thread.__exit__).result()
    assert get_thread_counts() == original
