"""Buffers are freed and uncounted once, whoever lets go of them and however. This needs no GPU."""

import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from gpumemd import counters


class Memory:
    def __init__(self, size, stream):
        self.size, self.handle = size, id(self)


@pytest.fixture
def heap(cuda):
    heap = cuda.heap.Heap(cuda.resources.KINDS["cpu"], SimpleNamespace(stream=None))
    heap._allocate = Memory
    return heap


def test_threads_close_one_buffer_at_once(heap, counted):
    counters.allocate("cpu", 1000)  # So that a second release would be subtracted, not refused.
    buffers = [heap.allocate(8) for _ in range(50)]
    memories = [weakref.ref(buffer._allocation.memory) for buffer in buffers]
    in_step = threading.Barrier(2, timeout=20)

    def keep_in_step(frame, event, argument):
        if frame.f_code.co_name == "close":
            in_step.wait()  # Both run each line before either runs the next, as they may without the GIL.
            return keep_in_step
        return None

    def close_all(_):
        sys.settrace(keep_in_step)
        for buffer in buffers:
            buffer.close()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(close_all, range(2)))
    counters.deallocate("cpu", 1000)
    assert counted() == {}
    assert not any(memory() for memory in memories)


@pytest.mark.filterwarnings("error")  # An interrupt that is swallowed by a finalizer gives a warning.
@pytest.mark.timeout(method="thread")
def test_ctrl_c_loses_no_count_and_is_not_lost(heap, counted):
    def interrupt_a_loop(after):
        signal.setitimer(signal.ITIMER_REAL, after)
        for _ in range(10**6):
            heap.allocate(8).close()
            heap.allocate(16)

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for step in range(500):
            with pytest.raises(KeyboardInterrupt):
                interrupt_a_loop(1e-4 + step * 1e-7)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert counted() == {}


def test_reading_a_pool_relaxes_the_capture_mode_and_restores_it(cuda, monkeypatch):
    driver = cuda.toolkit.driver
    success, modes = driver.CUresult.CUDA_SUCCESS, ["the job's"]

    def exchange(mode):
        modes.append(mode)
        return success, modes[-2]

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(driver, "cuThreadExchangeStreamCaptureMode", exchange)
    monkeypatch.setattr(driver, "cuMemPoolGetAttribute", interrupted)
    with pytest.raises(KeyboardInterrupt):
        _ = cuda.MemoryPool(1, SimpleNamespace(uuid="made-up"), "pool").used
    assert modes == ["the job's", driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED, "the job's"]


@pytest.fixture
def contexts(cuda, monkeypatch):
    """The contexts that a stand-in driver was told to make current, after the job's own."""
    driver, contexts = cuda.toolkit.driver, [1]
    success = driver.CUresult.CUDA_SUCCESS
    monkeypatch.setattr(driver, "cuCtxGetCurrent", lambda: (success, contexts[-1]))
    monkeypatch.setattr(driver, "cuCtxSetCurrent", lambda context: contexts.append(context) or (success,))
    return contexts


def test_the_jobs_context_comes_back_after_ctrl_c(cuda, contexts):
    with pytest.raises(KeyboardInterrupt), cuda.toolkit.current(2):
        raise KeyboardInterrupt
    assert contexts == [1, 2, 1]


def test_memory_that_another_stream_saw_is_freed_after_its_view_and_a_wait(cuda, heap, counted, monkeypatch):
    alive_at_wait = []
    heap.lane.synchronize_gpu = lambda: alive_at_wait.append(memory() is not None)
    monkeypatch.setattr(cuda.dlpack, "pick_device", lambda *_: (cuda.dlpack.DL_CUDA, 0))
    monkeypatch.setattr(cuda.dlpack, "other_stream", lambda *_: SimpleNamespace(wait_for=lambda _: None))
    monkeypatch.setattr(cuda.dlpack, "lend", lambda *lent: SimpleNamespace(__dlpack__=lambda **_: lent))
    buffer = heap.allocate(8)
    memory = weakref.ref(buffer._allocation.memory)
    views = [buffer.__dlpack__(stream=7), buffer.__dlpack__(stream=8)]
    buffer.close()
    assert (counted(), alive_at_wait) == ({"cpu": 8}, [])
    views.clear()
    assert (counted(), alive_at_wait, memory()) == ({}, [True], None)
