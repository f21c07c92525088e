"""History, incidents and exits."""

import time

import pytest

from gpumemd.units import GIB, MIB
from harness import pool, wait_for


class Scene:
    """A victim that reports over HTTP and a neighbour, both there before the daemon."""

    def __init__(self, node, gpu, serve, victim_gib, neighbor_gib):
        self.gpu = gpu
        self.victim = node.start_process("python", "victim.py", uid=1001)
        self.neighbor = node.start_process("python", "neighbor.py", uid=1002)
        gpu.hold(self.victim, victim_gib * GIB)
        gpu.hold(self.neighbor, neighbor_gib * GIB)
        self.daemon = serve()
        time.sleep(1)  # Growth is measured from an earlier second.

    def fail(self, requested_gib, reserved_gib, used_gib, **more):
        pools = [pool("pytorch", self.gpu.uuid, reserved_gib * GIB, used_gib * GIB, **more)]
        oom = {"gpu": self.gpu.uuid, "requested_bytes": requested_gib * GIB}
        self.daemon.put("victim", pid=self.victim, pools=pools, ooms=[oom])
        [summary] = wait_for(lambda: self.daemon.get("/v1/incidents"))
        return self.daemon.get(f"/v1/incidents/{summary['id']}")


@pytest.fixture
def scene(node, gpu, serve):
    return lambda victim_gib, neighbor_gib: Scene(node, gpu, serve, victim_gib, neighbor_gib)


@pytest.mark.parametrize("watch_interval", ["20ms", "0"])
def test_a_neighbor_that_grew_at_the_last_moment_is_named(watch_interval, scene, gpu, monkeypatch):
    monkeypatch.setenv("GPUMEMD_WATCH_INTERVAL", watch_interval)
    scene = scene(20, 10)
    gpu.hold(scene.neighbor, 59 * GIB)
    incident = scene.fail(2, 19, 19)
    assert (incident["kind"], incident["pid"], incident["inferred"]) == ("oom", scene.victim, False)
    assert (incident["cause"], incident["culprit_pid"]) == ("neighbor", scene.neighbor)
    assert "grew from 10.0 GiB to 59.0 GiB" in incident["verdict"]
    assert [
        (each["pid"], each["memory_bytes"], each.get("pool_used_bytes")) for each in incident["holders"]
    ] == [
        (scene.neighbor, 59 * GIB, None),
        (scene.victim, 20 * GIB, 19 * GIB),
    ]
    assert {each["kind"] for each in incident["timeline"]} == {"gpu", "process", "pool_reserved", "pool_used"}
    assert scene.daemon.scrape().value("oom_events_total", gpu=0) == 1


def test_a_neighbor_that_the_daemon_cannot_see_is_still_the_cause(scene, node, gpu):
    scene = scene(20, 0)
    gpu.unattributed = GIB
    node.save()
    time.sleep(1.2)
    gpu.unattributed = 59 * GIB
    node.save()
    scene.daemon.wait_for_metric("gpu_memory_unattributed_bytes", 59 * GIB)
    incident = scene.fail(2, 19, 19)
    assert (incident["cause"], "culprit_pid" in incident) == ("neighbor", False)


def test_the_job_itself_grew(scene, gpu):
    scene = scene(10, 30)
    gpu.hold(scene.victim, 49 * GIB)
    incident = scene.fail(2, 48, 48)
    assert (incident["cause"], "culprit_pid" in incident) == ("own_growth", False)


@pytest.mark.parametrize(
    ("cause", "sizes", "failure", "more"),
    [
        ("fragmentation", (78, 1), (4, 77, 40), {}),
        ("too_large", (10, 1), (200, 9, 9), {}),
        ("own_limit", (21, 1), (4, 20, 19), {"limit_bytes": 20 * GIB}),
        ("neighbor", (20, 59), (2, 19, 19), {}),
        ("unknown", (20, 1), (2, 19, 19), {}),
    ],
)
def test_verdicts_with_no_growth(cause, sizes, failure, more, scene):
    assert scene(*sizes).fail(*failure, **more)["cause"] == cause


def test_failures_in_a_loop_make_one_incident(scene):
    scene = scene(20, 1)
    for _ in range(50):
        scene.fail(200, 19, 19)
    wait_for(lambda: [each["count"] for each in scene.daemon.get("/v1/incidents")] == [50])
    assert scene.daemon.scrape().value("oom_events_total") == 50


def test_an_end_on_a_nearly_full_gpu_is_inferred_and_not_counted(scene, node, gpu):
    scene = scene(20, 10)
    gpu.hold(scene.neighbor, 59 * GIB)
    scene.daemon.wait_for_metric("gpu_memory_used_bytes", 79 * GIB)
    node.end_process(scene.victim)
    [incident] = wait_for(lambda: scene.daemon.get("/v1/incidents"))
    assert (incident["kind"], incident["inferred"], incident["cause"]) == ("suspected_oom", True, "neighbor")
    assert scene.daemon.scrape().value("oom_events_total") == 0


def test_the_ends_of_victim_and_culprit_add_no_second_incident(node, gpu, serve):
    victim, neighbor = node.start_process("victim"), node.start_process("neighbor")
    gpu.hold(victim, 20 * GIB)
    daemon = serve("--interval", "3s")  # So that all this happens before the incident is complete.
    gpu.hold(neighbor, 59 * GIB)
    time.sleep(0.5)
    daemon.put("victim", pid=victim, ooms=[{"requested_bytes": 2 * GIB}])
    time.sleep(0.5)
    node.end_process(neighbor)
    node.end_process(victim)
    wait_for(lambda: len(daemon.get("/v1/exited")) == 2)
    daemon.next_sample()
    assert [(each["kind"], each["culprit_pid"]) for each in daemon.get("/v1/incidents")] == [
        ("oom", neighbor)
    ]


def test_an_xid_is_an_incident(scene, gpu):
    scene = scene(20, 1)
    gpu.raise_xid(79)
    [summary] = wait_for(lambda: scene.daemon.get("/v1/incidents"))
    incident = scene.daemon.get(f"/v1/incidents/{summary['id'].upper()}")
    assert (incident["kind"], incident["xid"], len(incident["holders"])) == ("xid", 79, 2)
    assert scene.daemon.http.get("/v1/incidents/none").status_code == 404


def test_an_exit_says_how_much_the_job_needed(node, serve):
    first, second = node.add_gpu(), node.add_gpu()
    daemon = serve()
    pid = node.start_process(
        "python", "job.py", uid=4321, cgroup="/slurm/uid_4321/job_4242/step_0", rss=300 * MIB
    )
    for sizes in ((1, 2), (1, 6), (1, 1), (3, 1)):
        for gpu, size in zip((first, second), sizes, strict=True):
            gpu.hold(pid, size * GIB, busy=40)
        daemon.next_sample()
    node.end_process(pid)
    [record] = wait_for(lambda: daemon.get("/v1/exited", slurm_job=4242))
    assert (record["pid"], record["gpus"], record["mean_utilization_ratio"]) == (pid, [0, 1], 0.4)
    assert (record["peak_gpu_bytes"], record["peak_host_bytes"]) == (7 * GIB, 300 * MIB)
    assert daemon.get("/v1/incidents") == []
    for query in ({"since": "1h"}, {"gpu": 1}, {"since": "2020-01-01T00:00:00Z", "until": time.time() + 60}):
        assert daemon.get("/v1/exited", **query) == [record]
    for query in ({"until": "1h"}, {"gpu": 2}, {"user": "x' OR 1=1 --"}):
        assert daemon.get("/v1/exited", **query) == []
    assert "since" in daemon.http.get("/v1/exited?since=yesterday").json()["detail"]


def test_history_has_each_seconds_maximum_and_outlasts_the_process(node, gpu, daemon):
    pid = node.start_process("job")
    gpu.hold(pid, GIB)
    daemon.put("job", pid=pid, pools=[pool(gpu=gpu.uuid)])
    gpu.hold(pid, 7 * GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", 7 * GIB)
    gpu.hold(pid, GIB)
    wait_for(lambda: daemon.get("/v1/history", pid=pid, pools=False)[0]["bytes"][-2:] == [GIB, GIB])
    node.end_process(pid)
    wait_for(lambda: daemon.get("/v1/exited"))
    series = {each["kind"]: each for each in daemon.get("/v1/history")}
    assert {kind: max(each["bytes"]) for kind, each in series.items()} == {
        "gpu": 7 * GIB,
        "process": 7 * GIB,
        "pool_reserved": 8,
        "pool_used": 5,
    }
    assert abs(series["gpu"]["start"] + len(series["gpu"]["bytes"]) - time.time()) < 10
    assert len(daemon.get("/v1/history", seconds=2)[0]["bytes"]) == 2
