"""Whether a failure was fatal, and which ends are suspected of being one."""

import pytest

from bench_node import BenchNode, gib
from gpumemd.model import Owner
from harness import pool


@pytest.fixture
def node():
    return BenchNode()


@pytest.fixture
def victim(node):
    node.hold(victim := node.start("victim"), gib(79))
    node.run(2)
    return victim


def fail(node, victim, asks, **more):
    oom = {"requested_bytes": gib(asks), "at": node.clock, **more}
    node.report(victim, at=node.clock, pools=[pool("pool", "GPU-0", gib(78), gib(78))], ooms=[oom])
    return oom


def outcomes(node):
    return [(each.kind, each.fatal, each.count, each.requested_bytes) for each in node.incidents]


@pytest.mark.parametrize("told_by", ["the agent", "the exit status"])
def test_a_crash_after_caught_failures_has_its_own_incident(told_by, node, victim):
    for asks in (64, 32, 16, 8, 4):
        fail(node, victim, asks)
    node.run(6)
    assert outcomes(node) == [("oom", False, 5, gib(64))]
    last = fail(node, victim, 3)
    node.run(1)
    if told_by == "the agent":
        node.report(victim, ooms=[last | {"fatal": True, "counted": True}])
    node.end(victim, status=1)
    snapshot = node.run(2)
    assert outcomes(node) == [("oom", False, 5, gib(64)), ("oom", True, 1, gib(3))]
    assert node.incidents[1].holders[0].pool_used_bytes == gib(78)
    assert snapshot.gpus[0].oom_events == 6
    assert sorted(each.outcome for each in snapshot.last_ooms) == ["caught", "fatal"]
    [job] = node.ended_jobs
    assert (job.ending, job.incidents) == ("out_of_memory", tuple(each.id for each in node.incidents))


def test_a_slow_death_is_fatal_after_all(node, victim):
    last = fail(node, victim, 3)
    node.run(20)
    node.report(victim, ooms=[last | {"fatal": True, "counted": True}])
    node.run(1)
    assert outcomes(node) == [("oom", True, 1, gib(3))]


@pytest.mark.parametrize(
    ("seconds", "ending", "status", "fatal"),
    [
        (0, None, 1, True),
        (0, None, 0, False),
        (0, None, None, None),
        (0, None, 143, None),
        (8, None, 1, False),
        (0, {"status": 1, "other_error": True}, 1, False),
        (0, {"status": 0}, None, False),
        (3, {}, 2, False),
    ],
)
def test_how_a_process_ends_tells_whether_it_died_of_its_failure(
    seconds, ending, status, fatal, node, victim
):
    fail(node, victim, 3)
    node.run(seconds)
    if ending is not None:
        node.report(victim, at=node.clock, ending=ending)
    node.end(victim, status)
    node.run(3)
    assert outcomes(node) == [("oom", fatal, 1, gib(3))]


@pytest.mark.parametrize(("status", "suspected"), [(0, False), (143, False), (1, True), (None, True)])
def test_only_an_end_that_is_not_known_to_be_orderly_is_suspected(status, suspected, node, victim):
    node.end(victim, status)
    node.run(3)
    assert [each.kind for each in node.incidents] == ["suspected_oom"] * suspected
    assert [each.exit_status for each in node.exits] == [status]


@pytest.mark.parametrize(("instance", "suspected"), [(0, True), (1, False)])
def test_under_mig_it_is_the_instance_that_must_be_full(instance, suspected):
    node = BenchNode(instances=[gib(10), gib(70)])
    node.show({node.start("tenant", instance=1 - instance): gib(9.9 if instance else 1)})
    node.hold(victim := node.start("victim", instance=instance), gib(9.9))
    node.run(2)
    node.end(victim, 1)
    node.run(3)
    assert [each.mig_uuid for each in node.incidents] == ["MIG-0"] * suspected


def test_page_cache_on_a_gpu_that_is_a_numa_node_raises_no_suspicion():
    node = BenchNode(hidden=gib(70))
    node.is_numa_node = True
    node.hold(process := node.start("job"), gib(9.9))
    node.run(2)
    node.end(process, 1)
    node.run(3)
    assert node.incidents == []


def test_a_flood_of_failures_is_charged_to_its_own_namespace(node):
    for namespace in ["a"] * 50 + ["b"]:
        node.report(node.start("job", owner=Owner(namespace=namespace, pod="p")), ooms=[{}])
    node.run(2)
    charged = {name: [each.count for each in node.incidents if each.owner.namespace == name] for name in "ab"}
    assert (sum(charged["a"]), len(charged["a"]), charged["b"]) == (50, 33, [1])


def test_with_host_pids_a_clients_failure_does_not_excuse_a_stranger(node):
    node.engine.node.pid_match = "foreign"
    node.hold(local := node.start("local"), gib(79))
    node.run(2)
    node.report(local, ooms=[{"gpu": "GPU-0"}])
    node.run(1)
    node.show({})
    node.run(3)
    assert [(each.kind, each.name) for each in node.incidents] == [("oom", "local"), ("suspected_oom", None)]


def test_an_incident_that_cannot_be_judged_is_kept_and_logged(node, victim, monkeypatch):
    heard = []
    monkeypatch.setattr(node.engine, "_listeners", [heard.append])
    monkeypatch.setattr("gpumemd.accounting.incidents.judge", lambda evidence: 1 / 0)
    fail(node, victim, 3)
    node.run(1)
    assert [each.verdict for each in node.incidents] == [
        f"victim (PID {victim.pid}, user victim) could not get 3.0 GiB on GPU 0."
    ]
    assert any("ZeroDivisionError" in getattr(event, "text", "") for event in heard)


def test_an_incident_stays_small_however_many_pools_and_processes_there_are(node):
    crowd = [node.start("crowd") for _ in range(100)]
    node.show(dict.fromkeys(crowd, gib(0.79)))
    for process in crowd[:20]:
        node.report(process, pools=[pool(str(number), "GPU-0") for number in range(128)])
    node.run(1)
    node.report(crowd[-1], ooms=[{"requested_bytes": gib(2)}])
    node.run(1)
    [incident] = node.incidents
    assert (len(incident.holders), len(incident.timeline) <= 65) == (64, True)
    assert "victim" in [holder.role for holder in incident.holders]
