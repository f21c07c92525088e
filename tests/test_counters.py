import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpumemd import counters
from gpumemd.units import GIB, KIB, MIB, format_bytes


@pytest.fixture(autouse=True)
def fresh_counters(monkeypatch):
    fresh = {kind: type(counters.counter(kind))(kind) for kind in counters.KINDS}
    monkeypatch.setattr(counters, "_counters", fresh)


def output_of(script):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout.split()


@pytest.mark.parametrize(
    ("n", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (KIB, "1.0 KiB"),
        (MIB - 1, "1.0 MiB"),
        (3 * GIB // 2, "1.5 GiB"),
        (-2 * MIB, "-2.0 MiB"),
        (1 << 60, "1024.0 PiB"),
    ],
)
def test_bytes_are_shown_in_the_largest_unit_that_they_fill(n, text):
    assert format_bytes(n) == text


@pytest.mark.parametrize("kind", counters.KINDS)
def test_each_kind_keeps_its_own_current_peak_and_last_change(kind):
    counters.allocate(kind, 100)
    counters.allocate(kind, 50)
    assert counters.last_change(kind) == 50
    counters.deallocate(kind, 120)
    assert (counters.current(kind), counters.peak(kind), counters.last_change(kind)) == (30, 150, -120)
    assert sum(counters.in_use().values()) == 30


def test_nothing_is_in_use_until_something_was_counted():
    assert counters.in_use() == {}
    counters.allocate("cpu", 1)
    counters.deallocate("cpu", 1)
    assert counters.in_use() == dict.fromkeys(counters.KINDS, 0)


def test_summary_is_one_line_in_binary_units():
    counters.allocate("gpu", 3 * GIB // 2)
    counters.allocate("pinned", 512)
    assert counters.summary() == "gpu 1.5 GiB, cpu 0 B, pinned 512 B, managed 0 B, pinned_pool 0 B"


@pytest.mark.parametrize(
    ("change", "kind", "n", "error", "message"),
    [
        (counters.deallocate, "gpu", 11, ValueError, "cannot free 11 bytes of gpu: 10 are allocated"),
        (counters.allocate, "disk", 1, ValueError, "unknown kind of memory 'disk'"),
        (counters.allocate, "gpu", -1, ValueError, "negative"),
        (counters.deallocate, "gpu", -1, ValueError, "negative"),
        (counters.allocate, "gpu", 1.5, TypeError, "integer"),
    ],
)
def test_a_bad_change_is_refused_and_counts_nothing(change, kind, n, error, message):
    counters.allocate("gpu", 10)
    with pytest.raises(error, match=message):
        change(kind, n)
    assert (counters.current("gpu"), counters.peak("gpu"), counters.last_change("gpu")) == (10, 10, 10)


def trace_lines(frame, event, argument):
    return trace_lines


def trace_opcodes(frame, event, argument):
    frame.f_trace_opcodes = True
    return trace_opcodes


@pytest.mark.parametrize("trace", [None, trace_lines, trace_opcodes])
def test_counts_are_exact_under_threads(trace):
    def churn(_):
        sys.settrace(trace)
        for _ in range(2000):
            counters.allocate("gpu", 3)
            counters.deallocate("gpu", 2)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(churn, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert counters.current("gpu") == 16_000
    assert 16_002 <= counters.peak("gpu") <= 16_016


class Owner:
    pass


def test_an_owners_bytes_are_counted_while_it_lives():
    first, second = Owner(), Owner()
    counters.counter("gpu").count_while_alive(first, 100)
    del first
    counters.counter("gpu").count_while_alive(second, 30)
    assert (counters.current("gpu"), counters.peak("gpu")) == (30, 100)
    del second
    assert (counters.last_change("gpu"), counters.current("gpu")) == (-30, 0)


def test_a_handler_that_counts_between_any_two_lines_loses_nothing():
    gpu, calls = counters.counter("gpu"), []

    def handler(frame, event, argument):
        gpu.allocate(1)
        calls.append(event)
        return handler

    previous = sys.gettrace()
    sys.settrace(handler)
    gpu.count_while_alive(Owner(), 1000)
    gpu.allocate(500)
    gpu.deallocate(500)
    sys.settrace(previous)
    assert gpu.current() == len(calls) > 20


def test_counts_are_exact_when_finalizers_and_signal_handlers_interrupt():
    counted, expected = output_of("""
        import gc, signal
        from gpumemd import counters

        class Cycle:
            def __init__(self):
                self.cycle = self
                counters.allocate("gpu", 7)
            def __del__(self):
                counters.deallocate("gpu", 7)

        signals = []
        def on_signal(*_):
            counters.allocate("gpu", 1)
            signals.append(1)

        gc.set_threshold(2)
        signal.signal(signal.SIGALRM, on_signal)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        while len(signals) < 2000:
            Cycle()
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.collect()
        print(counters.current("gpu"), len(signals))
    """)
    assert counted == expected


def test_a_forked_child_counts_on_although_another_thread_held_the_lock():
    assert output_of("""
        import os, signal, threading
        from gpumemd import counters

        counters.allocate("cpu", 5)
        held = threading.Event()
        def hold():
            with counters._lock:
                held.set()
                threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(20)
            counters.allocate("cpu", 1)
            print(counters.current("cpu"))
        else:
            os.wait()
    """) == ["6"]
