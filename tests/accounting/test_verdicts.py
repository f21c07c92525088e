"""The cause of a failure, from the readings to the incident. Sizes are GiB, on a GPU of 80."""

import pytest

from bench_node import BenchNode, gib
from harness import pool


def fail(node, victim, reserved, live, asks, limit=None, graph=None, gpu="GPU-0", **oom):
    own = pool(
        "pool",
        gpu,
        gib(reserved),
        gib(live),
        limit_bytes=limit and gib(limit),
        graph_bytes=graph and gib(graph),
    )
    node.report(victim, pools=[own], ooms=[{"gpu": gpu, "requested_bytes": asks and gib(asks), **oom}])
    node.run(1)
    return node.incidents[-1]


HISTORY = {"name": "history", "kind": "list", "size_bytes": gib(60), "tensors": 30, "items": 30}
KEEPS = {"explanation": {"roles": {"other_tensors_bytes": gib(66)}, "private": {"holders": [HISTORY]}}}
# held, reserved, live, asks; the neighbours; more about the failure; the cause; words of verdict or advice.
CASES = {
    "a neighbour has most": ((6, 5.4, 5.3, 1), [73.5], {}, "neighbor", "held 73.5 GiB"),
    "several together have most": (
        (20, 19.4, 19.3, 1),
        [20, 22, 17.5],
        {},
        "neighbor",
        "other neighbours held 37.5",
    ),
    "a neighbour outweighs the cache": ((20, 19.4, 17, 1), [59.9], {}, "neighbor", "CUDA_VISIBLE_DEVICES"),
    "a context beside a neighbour": ((0.6, 0.05, 0.05, 0.5), [79.3], {}, "neighbor", "held 79.3 GiB"),
    "a neighbour before the limit": ((10, 9.5, 9.4, 1), [69.8], {"limit": 60}, "neighbor", "held 69.8"),
    "small neighbours": ((76, 75.4, 75, 1), [0.6] * 6, {}, "own_growth", "75.0 GiB live"),
    "a lesser neighbour": ((55, 54.4, 54, 2), [24], {}, "own_growth", "its neighbours 24.0 GiB"),
    "alone, with crumbs": ((79.9, 79.3, 77.9, 0.25), [], {}, "own_growth", "smaller batches"),
    "the last bytes are unusable": ((79.9, 79.3, 79.2, 0.02), [], {}, "own_growth", "79.9 GiB of the 80.0"),
    "graphs are no cache": ((79.5, 79, 78.9, 2), [], {"graph": 50}, "own_growth", "50.0 GiB in CUDA graphs"),
    "more than the card": ((20, 19, 5, 90), [30], {}, "too_large", "all of its 80.0 GiB"),
    "it would not fit alone": ((30, 29.4, 29, 60), [45], {}, "too_large", "already held 30.0"),
    "cache and free together": (
        (73, 72.4, 66, 8),
        [],
        {"framework": "pytorch"},
        "fragmentation",
        "expandable_segments:True",
    ),
    "already expandable": (
        (73, 72.4, 66, 8),
        [],
        {"allocator": "expandable_segments"},
        "fragmentation",
        "already joins",
    ),
    "too little even so": ((73, 72.4, 68, 12), [], {}, "own_growth", "68.0 GiB live"),
    "the cache outweighs a neighbour": (
        (60, 59.4, 25, 2),
        [19.9],
        {},
        "fragmentation",
        "34.4 GiB of its 59.4",
    ),
    "cuBLAS beside a cache": (
        (79.9, 79.3, 40, None),
        [],
        {"outside_pool": True, "framework": "pytorch"},
        "fragmentation",
        "empty_cache",
    ),
    "raw allocations": ((79.9, 9, 8.9, 1), [], {"limit": 70}, "outside_pools", "70.9 GiB of its 79.9"),
    "a fraction": (
        (20.6, 20, 19.5, 1),
        [],
        {"limit": 20, "framework": "pytorch"},
        "own_limit",
        "set_per_process_memory_fraction",
    ),
    "a fraction, with crumbs larger than the request": (
        (20.6, 20, 19.8, 0.1),
        [],
        {"limit": 20},
        "own_limit",
        "20.0",
    ),
    "a fraction, in pieces": (
        (20.6, 20, 15, 1),
        [],
        {"limit": 20},
        "fragmentation",
        "under its limit of 20.0",
    ),
    "a fraction that counts no cache": (
        (25.6, 25, 19, 1),
        [],
        {"limit": 20, "allocator": "cudaMallocAsync"},
        "own_limit",
        "20.0",
    ),
    "a spike that the watcher missed": (
        (10, 9.4, 9.3, 1),
        [],
        {"free_bytes": gib(0.5)},
        "unknown",
        "too briefly",
    ),
    "a list that keeps outputs": ((79.9, 79.3, 78, 2), [], KEEPS, "own_growth", "free. One list keeps"),
    "a list, and a few pieces": ((79.9, 79.3, 75, 2), [], KEEPS, "own_growth", "free. One list keeps"),
    "a list, and many pieces": (
        (79.9, 79.3, 66, 2),
        [],
        KEEPS,
        "fragmentation",
        "without that: One list keeps",
    ),
    "a list under a limit": (
        (70.6, 70, 69, 2),
        [],
        KEEPS | {"limit": 70},
        "own_limit",
        "GPU. One list keeps",
    ),
    "JAX's preallocation": (
        (60.6, 60, 10, 20),
        [],
        {"limit": 60, "framework": "jax"},
        "own_limit",
        "Raise XLA_PYTHON_CLIENT_MEM_FRACTION",
    ),
    "no limit would do": (
        (60.6, 60, 15, 70),
        [],
        {"limit": 60, "framework": "jax"},
        "own_limit",
        "which no XLA",
    ),
    "there was room": ((20, 19.4, 19.3, 1), [30], {}, "unknown", "30.0 GiB were free"),
}


@pytest.mark.parametrize("age", [2, 600])
@pytest.mark.parametrize("name", CASES)
def test_the_part_that_explains_the_shortfall_is_the_cause_however_old_the_job(name, age):
    (held, *failure), neighbors, more, cause, words = CASES[name]
    node = BenchNode()
    others = [node.start("other") for _ in neighbors]
    node.show(dict(zip(others, map(gib, neighbors), strict=True)))
    node.run(100)
    node.hold(victim := node.start("victim"), gib(held))
    node.run(age)
    incident = fail(node, victim, *failure, **more)
    assert incident.cause == cause, incident.verdict
    assert words in f"{incident.verdict} {incident.advice}"
    assert (incident.culprit_pid is not None, incident.advice is not None) == (
        cause == "neighbor",
        cause != "unknown",
    )


@pytest.mark.parametrize(("last", "cause"), [("neighbor", "neighbor"), ("victim", "own_growth")])
def test_where_the_job_holds_more_the_last_to_move_is_the_cause(last, cause):
    node = BenchNode()
    victim, neighbor = node.start("victim"), node.start("neighbor")
    node.run(1)
    for process in sorted((victim, neighbor), key=lambda process: process.name == last):
        node.hold(process, gib(50 if process is victim else 29))
        node.run(10)
    assert fail(node, victim, 49.4, 49, 2).cause == cause


def test_a_jobs_own_ranks_are_not_its_neighbours():
    node = BenchNode()
    first = node.start("train.py", rank=0)
    second = node.start("train.py", job=first, rank=1)
    node.show({first: gib(60), second: gib(19.5)})
    node.run(2)
    incident = fail(node, second, 19, 18.9, 2)
    assert (incident.cause, [holder.role for holder in incident.holders]) == (
        "own_growth",
        ["same_job", "victim"],
    )
    assert "train.py rank 1" in incident.verdict
    assert "60.0 GiB in its other processes" in incident.verdict


def test_a_small_ranks_cache_is_crumbs_beside_the_rest_of_its_job():
    node = BenchNode()
    first = node.start("train.py", rank=0)
    node.show({first: gib(77), (second := node.start("train.py", job=first, rank=1)): gib(2.9)})
    node.run(2)
    assert fail(node, second, 2.3, 2.1, 0.2).cause == "own_growth"


def test_a_job_that_cannot_even_start_on_a_full_card():
    node = BenchNode()
    node.hold(neighbor := node.start("neighbor"), gib(79.9))
    node.run(600)
    node.report(node.start("victim"), ooms=[{"fatal": True, "framework": "pytorch", "outside_pool": True}])
    node.run(1)
    [incident] = node.incidents
    assert (incident.gpu, incident.cause, incident.culprit_pid, incident.fatal) == (
        0,
        "neighbor",
        neighbor.pid,
        True,
    )


@pytest.mark.parametrize("parent_is_readable", [True, False])
@pytest.mark.parametrize(("held", "beside", "cause"), [(9.9, 0, "own_growth"), (2, 7.9, "neighbor")])
def test_under_mig_the_instance_is_the_gpu(held, beside, cause, parent_is_readable):
    node = BenchNode(instances=[gib(10), gib(40)])
    node.parent_is_readable = parent_is_readable
    victim = node.start("victim", instance=0)
    node.show({victim: gib(held), node.start("roommate", instance=0): gib(beside)})
    node.run(100)
    node.hold(node.start("tenant", instance=1), gib(39))
    node.run(2)
    incident = fail(node, victim, held - 0.4, held - 0.4, 1, gpu="MIG-0")
    assert (incident.cause, incident.mig_uuid, incident.capacity_bytes) == (cause, "MIG-0", gib(10))
    assert {holder.name for holder in incident.holders} == {"victim", "roommate"}


def play(node, victim, lives, busy):
    node.busy[victim.pid, 0] = busy
    reserved = 0
    for live in lives:
        reserved = max(reserved, live)
        node.hold(victim, gib(reserved + 0.5))
        node.report(victim, pools=[pool("pool", "GPU-0", gib(reserved), gib(live))])
        snapshot = node.run(1)
    return snapshot.processes[0].gpus[0]


STEP = [0, 3, 1, 4, 0, 2, 4]
COURSES = {
    "a leak under a sawtooth": ([15 + second / 5 + STEP[second % 7] for second in range(300)], 0.9, 12),
    "a quick leak": ([4 + 5 * second for second in range(16)], 0.5, 300),
    "a leak after loading": ([*range(0, 40, 4), *(40 + second / 10 for second in range(390))], 0.9, 6),
    "loading": ([0.65 * second for second in range(120)], 0, 0),
    "a sawtooth": ([75 + STEP[second % 7] for second in range(300)], 0.9, 0),
    "a slow sawtooth": ([40 + second % 40 for second in range(200)], 0.9, 0),
    "one jump": ([20] * 100 + [79] * 20, 0.9, 0),
    "longer and longer steps": ([10 + STEP[second % 7] * second / 17.4 for second in range(301)], 0.9, 0),
}


@pytest.mark.parametrize("name", COURSES)
def test_only_a_floor_that_rises_steadily_is_growth_and_a_leak(name):
    lives, busy, per_minute = COURSES[name]
    node = BenchNode()
    holding = play(node, victim := node.start("victim"), lives, busy)
    assert holding.growth_bytes_per_minute == pytest.approx(gib(per_minute), rel=0.15)
    assert (holding.seconds_until_full is not None) == bool(per_minute)
    assert fail(node, victim, max(lives), max(lives), 3).cause == ("leak" if per_minute else "own_growth")


def test_the_time_until_the_gpu_is_full_follows_from_the_growth():
    node = BenchNode()
    holding = play(node, node.start("leaky"), [10 + second / 10 for second in range(100)], busy=0.5)
    assert holding.seconds_until_full == pytest.approx(596, rel=0.05)


def test_what_the_framework_saw_free_counts_over_what_the_watcher_saw():
    node = BenchNode()
    node.hold(victim := node.start("victim"), gib(76))  # The cache that it emptied before it failed.
    node.report(victim, pools=[pool("pool", "GPU-0", gib(75.5), gib(60))])
    node.run(3)
    incident = fail(node, victim, 66, 65, 14, free_bytes=gib(13.5))
    assert (incident.free_bytes, incident.holders[0].memory_bytes) == (gib(13.5), gib(66.5))


@pytest.mark.parametrize("is_dated", [True, False])
def test_a_report_that_is_read_late_is_judged_by_its_moment(is_dated):
    node = BenchNode()
    victim, neighbor = node.start("victim"), node.start("neighbor")
    node.show({victim: gib(10), neighbor: gib(69)})
    node.run(3)
    failed_at, node.clock = node.clock, node.clock + 0.3
    node.end(victim)
    node.clock += 1.5
    incident = fail(node, victim, 9.5, 9.5, 2, at=failed_at if is_dated else None)
    node.run(5)
    assert (incident.cause, incident.free_bytes, node.incidents) == ("neighbor", gib(1), node.incidents[-1:])


def test_figures_of_different_moments_are_not_compared():
    node = BenchNode()
    victim, grower = node.start("victim"), node.start("grower")
    node.show({victim: gib(9), grower: gib(1.5)})
    node.run(1)
    node.report(grower, at=node.clock, pools=[pool("pool", "GPU-0", gib(1), gib(1))])
    assert node.run(1).processes[1].gpus[0].outside_pools_bytes == gib(0.5)
    node.hold(grower, gib(70.5))
    incident = fail(node, victim, 8.5, 8.5, 2)
    assert (incident.holders[0].role, incident.holders[0].pool_used_bytes) == ("culprit", None)
    assert node.run(0).processes[1].gpus[0].outside_pools_bytes is None
    assert node.run(2).processes[1].gpus[0].outside_pools_bytes == gib(69.5)  # Its pool has not grown.
