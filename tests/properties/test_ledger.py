"""Peaks, history and the ledger, against plain models of them."""

import time
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from gpumemd.accounting.clients import Registry
from gpumemd.accounting.history import MOST_ENDED_SERIES, History
from gpumemd.accounting.ledger import Ledger
from gpumemd.accounting.node import Node
from gpumemd.accounting.series import HISTORY_SECONDS, Trace
from gpumemd.reports import PoolReport, Report
from gpumemd.sampling.host.cgroups import PodContainer, PodDirectory
from gpumemd.sampling.host.identity import Identities
from gpumemd.sampling.host.procfs import ProcFs
from gpumemd.sampling.readings import GpuOpened, GpuReading, Level, Levels, Memory, Sample

WINDOW, UUID, CAPACITY, RESERVED = 10, "GPU-a", 10_000, 50
CHANGES = st.lists(st.tuples(st.integers(1, 40), st.none() | st.integers(0, 9)), min_size=1)
SIZES = st.dictionaries(st.integers(5_000_001, 5_000_005), st.integers(0, 1000))
POOL = st.tuples(
    st.integers(0, 600), st.integers(0, 600), st.sampled_from([UUID, None]), st.sampled_from([None, "0"])
)


@given(CHANGES)
def test_a_trace_agrees_with_the_list_of_its_changes(changes):
    trace, spans, now = (
        Trace(WINDOW),
        [],
        100.0625,
    )  # Off the whole seconds, in steps that floats hold exactly.
    for eighths, value in changes:
        trace.set(now, value)
        spans.append((now, now + eighths / 8, value))
        assert trace.peak(now) == highest_between(spans, now - WINDOW, now + 0.01)
        now += eighths / 8
    seconds = range(95, int(now) + 1)
    assert trace.maxima(seconds[0], seconds[-1]) == [
        highest_between(spans, each, each + 1) for each in seconds
    ]


def highest_between(spans, start, end):
    return max(
        (value for since, until, value in spans if since < end and until >= start and value is not None),
        default=None,
    )


def test_a_trace_forgets_what_is_older_than_the_history():
    trace = Trace(WINDOW)
    for second in range(3 * HISTORY_SECONDS):
        trace.set(second, 10_000 - second)
    assert trace.maxima(HISTORY_SECONDS, HISTORY_SECONDS) == [None]
    assert None not in trace.maxima(2 * HISTORY_SECONDS, 3 * HISTORY_SECONDS)


def make_node(witness):
    identities = Identities(ProcFs(), PodDirectory("/nonexistent"), PodContainer())
    node = Node(Mock(peak_window=WINDOW, interval=1), identities, witness)
    node.apply(GpuOpened(0, UUID, None, None))
    return node, Registry(WINDOW, identities, witness)


def show(node, sizes, hidden=0):
    used = sum(sizes.values()) + hidden
    level = Level(UUID, time.monotonic(), used, sizes, hidden)
    memory = Memory(CAPACITY, used, CAPACITY - RESERVED - used, RESERVED)
    node.apply(Levels([level]))
    node.apply(Sample([GpuReading(level, memory, False, {}, {}, {}, [])], level.time, 0))


@given(st.lists(SIZES, min_size=1), st.integers(0, 99), st.lists(POOL, max_size=3))
def test_the_ledger_adds_up(steps, hidden, pools):
    node, registry = make_node(Mock())
    for sizes in steps:
        show(node, sizes, hidden)
    reports = [
        PoolReport(name=str(number), gpu=gpu, within=within, reserved_bytes=used + cached, used_bytes=used)
        for number, (used, cached, gpu, within) in enumerate(pools)
    ]
    for pid in steps[-1]:
        registry.put(str(pid), Report(pid=pid, pools=reports))
    ledger = Ledger(node, registry, time.monotonic(), simulated=True)

    memory, holdings = ledger.gpus()[0].memory, [process.gpus[0] for process in ledger.processes()]
    assert memory.processes_bytes == sum(holding.memory_bytes for holding in holdings)
    rest = memory.driver_reserved_bytes + memory.free_bytes + memory.unattributed_bytes
    assert rest + memory.processes_bytes == CAPACITY
    assert memory.peak_bytes == max(sum(sizes.values()) for sizes in steps) + hidden
    assert sum(workload.memory_bytes or 0 for workload in ledger.workloads()) == memory.processes_bytes
    counted = [pool.reserved_bytes for pool in reports if pool.gpu and not pool.within]
    for holding in holdings:
        if counted and sum(counted) <= holding.memory_bytes:
            assert holding.pool_used_bytes + holding.pool_cached_bytes == sum(counted)
            assert holding.outside_pools_bytes == holding.memory_bytes - sum(counted)
        else:
            assert holding.outside_pools_bytes is None


def test_history_stays_bounded_however_many_processes_come_and_go():
    history = History(simulated=True)
    node, registry = make_node(Mock(holding_ended=history.keep_holding))
    for pid in range(5_000_001, 5_000_001 + 2 * MOST_ENDED_SERIES):
        show(node, {pid: 1})
    assert len(list(history.traces(node, registry))) == MOST_ENDED_SERIES + 2
    assert len(node.processes) == 1
