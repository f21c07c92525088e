"""Peaks, history and the ledger, against plain models of them."""

from hypothesis import given
from hypothesis import strategies as st

from bench_node import BenchNode
from gpumemd.accounting.history import MOST_ENDED_SERIES
from gpumemd.accounting.series import HISTORY_SECONDS, Outline, Trace
from harness import pool

WINDOW, UUID, CAPACITY = 10, "GPU-0", 10_000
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


@given(st.lists(st.tuples(st.floats(0, 50), st.integers(0, 99)), min_size=1))
def test_an_outline_is_bounded_and_loses_no_extreme(changes):
    outline, now = Outline(step_seconds=1, most_steps=8), 0
    for seconds, value in changes:
        now += seconds
        outline.add(now, value)
    values = [value for _, value in changes]
    assert len(outline.lows) == len(outline.highs) <= 8
    assert (min(outline.lows), max(outline.highs)) == (min(values), max(values))


@given(st.lists(SIZES, min_size=1, max_size=8), st.integers(0, 99), st.lists(POOL, max_size=3))
def test_the_ledger_adds_up(steps, hidden, pools):
    node = BenchNode(capacity=CAPACITY, hidden=hidden)
    processes = {pid: node.start("job") for pid in set().union(*steps)}
    for sizes in steps:
        node.show({processes[pid]: size for pid, size in sizes.items()})
    reports = [
        pool(str(number), gpu, used + cached, used, within=within)
        for number, (used, cached, gpu, within) in enumerate(pools)
    ]
    node.run(1)
    for pid in steps[-1]:
        node.report(processes[pid], pools=reports)
    snapshot = node.run(1)

    memory, holdings = snapshot.gpus[0].memory, [process.gpus[0] for process in snapshot.processes]
    assert memory.processes_bytes == sum(holding.memory_bytes for holding in holdings)
    assert memory.free_bytes + memory.unattributed_bytes + memory.processes_bytes == CAPACITY
    assert memory.peak_bytes == max(sum(sizes.values()) for sizes in steps) + hidden
    assert sum(workload.memory_bytes or 0 for workload in snapshot.workloads) == memory.processes_bytes
    pooled = (memory.pool_used_bytes or 0) + (memory.pool_cached_bytes or 0)
    assert pooled + memory.other_bytes == memory.processes_bytes
    counted = [each["reserved_bytes"] for each in reports if "gpu" in each and not each["within"]]
    for holding in holdings:
        if counted and sum(counted) <= holding.memory_bytes:
            assert holding.pool_used_bytes + holding.pool_cached_bytes == sum(counted)
            assert holding.outside_pools_bytes == holding.memory_bytes - sum(counted)
        else:
            assert holding.outside_pools_bytes is None


def test_history_stays_bounded_however_many_processes_come_and_go():
    node = BenchNode()
    for _ in range(MOST_ENDED_SERIES + 100):
        node.show({node.start("job"): 1})
    assert len(list(node.engine.history.traces(with_pools=True))) == MOST_ENDED_SERIES + 2
    assert len(node.engine.node.processes) == 1
