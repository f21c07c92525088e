"""A live cluster: Prometheus scrapes three daemons, and Alertmanager sends the shipped alerts by the route.

Node a has a pod on two GPUs, b has a Slurm job and a notebook, and m is in MIG mode.
"""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import yaml
from deploy_tools import CHART, DEPLOY, load, private_network, running, status
from panel_queries import shown
from prometheus_server import prometheus, query
from scenes import Cluster

from gpumemd.units import GIB
from harness import wait_for

pytestmark = pytest.mark.timeout(120)

ALERTMANAGER = "127.0.0.1:9093"
ADDRESSES = {"a": "127.0.0.1:9478", "b": "127.0.0.2:9478", "m": "127.0.0.3:9478"}
IDLE_SECONDS = 8
SLURM_JOB = "/slurm/uid_65534/job_42"


def receive(cleanup):
    """What reaches the shipped receivers: each alert, with the path and the labels of its message."""
    alerts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            to = {"to": self.path, "group": body["groupLabels"]}
            alerts.extend(each["labels"] | each["annotations"] | to for each in body["alerts"])
            self.send_response(200)
            self.end_headers()

    server = cleanup.enter_context(HTTPServer(("127.0.0.1", 5001), Receiver))
    threading.Thread(target=server.serve_forever).start()
    cleanup.callback(server.shutdown)
    return alerts


def write(path, content):
    path.write_text(yaml.safe_dump(content))
    return path


def start_alerting(directory, cleanup):
    """The shipped files, with seconds for their waits."""
    routes, rules = load(DEPLOY / "alertmanager" / "alertmanager.yml"), load(CHART / "rules" / "alerts.yml")
    routes["route"] |= {"group_wait": "1s", "group_interval": "1s"}
    by_name = {rule["alert"]: rule for group in rules["groups"] for rule in group["rules"]}
    by_name["GpuJobNearHostMemoryLimit"]["for"] = by_name["GpuMigMemoryNearlyFull"]["for"] = "0s"
    idle = by_name["GpuMemoryHeldIdle"]
    idle["expr"] = idle["expr"].replace("2 * 3600", str(IDLE_SECONDS))
    config = load(DEPLOY / "prometheus" / "prometheus.yml") | {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(write(directory / "rules.yml", rules))],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [ALERTMANAGER]}]}]},
    }
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [address], "labels": {"instance": name}} for name, address in ADDRESSES.items()
    ]
    flags = (
        f"--config.file={write(directory / 'routes.yml', routes)}",
        f"--storage.path={directory / 'alertmanager'}",
        f"--web.listen-address={ALERTMANAGER}",
        "--cluster.listen-address=",
    )
    cleanup.enter_context(running("prometheus-alertmanager", *flags))
    wait_for(lambda: status(f"http://{ALERTMANAGER}/-/ready") == 200)
    cleanup.enter_context(prometheus(write(directory / "config.yml", config), directory / "data"))


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")
    with private_network(), contextlib.ExitStack() as cleanup:
        cluster = Cluster(directory, cleanup)
        a, b, m = map(cluster.add_node, ADDRESSES)
        pod = a.start_pod("research", "llm-0", "trainer")
        a.set_host_memory(pod, GIB, limit=16 * GIB)
        trainer = a.start_process("python3", cgroup=pod)
        a.add_gpu().hold(trainer, 20 * GIB, busy=50)
        a.add_gpu().hold(trainer, 10 * GIB)
        rank = b.start_process("python3", uid=65534, cgroup=f"{SLURM_JOB}/step_0")
        b.add_gpu().hold(rank, 30 * GIB, busy=100)
        for owner in ({"uid": 4321}, {"uid": 0}, {"cgroup": b.start_pod("search", "notebook-0", "main")}):
            b.gpus[0].hold(b.start_process("python3", **owner), 5 * GIB)
        server = m.start_process("python3", cgroup=m.start_pod("serving", "small-0", "server"))
        m.add_gpu().add_mig_instance(10 * GIB).hold(server, 5 * GIB)
        for name, address in ADDRESSES.items():
            cluster.start(name, "--listen", address)
        alerts = receive(cleanup)
        start_alerting(directory, cleanup)
        wait_for(lambda: len(query("up == 1")) == len(ADDRESSES))

        def heard(alertname, count=1, **labels):
            """The alerts with these labels, once there are that many."""

            def found():
                wanted = (labels | {"alertname": alertname}).items()
                distinct = {str(each): each for each in alerts if wanted <= each.items()}
                return len(distinct) >= count and list(distinct.values())

            return wait_for(found)

        yield SimpleNamespace(
            cluster=cluster, a=a, b=b, m=m, pod=pod, trainer=trainer, rank=rank, server=server, heard=heard
        )


def test_each_owner_hears_of_its_own_idle_jobs_and_the_operators_of_the_rest(live):
    idle = {"alertname": "GpuMemoryHeldIdle"}
    assert {each["to"]: each["group"] for each in live.heard("GpuMemoryHeldIdle", 3)} == {
        "/namespace": idle | {"namespace": "search"},
        "/user": idle | {"user": "4321"},
        "/operators": idle | {"instance": "b"},
    }
    assert len(query('ALERTS{alertname="GpuMemoryHeldIdle"}')) == 3


def test_hours_by_owner_are_what_was_held_in_the_time_range(live):
    wait_for(lambda: len(query("up offset 10s == 1")) == len(ADDRESSES))
    table = shown("fleet/Use by owner", __range="10s", namespace="(research|serving)")
    seconds = {name: {row: 3600 * each for row, each in rows.items()} for name, rows in table.items()}
    assert seconds["GPU-hours"] == pytest.approx({"research": 20, "serving": 10}, rel=0.15)
    assert seconds["Busy GPU-hours"] == pytest.approx({"research": 5}, rel=0.15)
    assert seconds["GiB-hours"] == pytest.approx({"research": 300, "serving": 50}, rel=0.15)


def test_a_restart_keeps_the_idle_time_and_an_oom_right_after_it_reaches_the_user(live):
    live.heard("GpuMemoryHeldIdle", user="4321")
    live.cluster.stop("b")
    wait_for(lambda: query('up{instance="b"} == 0'))
    live.cluster.start("b", "--listen", ADDRESSES["b"])
    failure = {"gpu": live.b.gpus[0].uuid, "requested_bytes": 99 * GIB, "fatal": True}
    live.cluster.daemons["b"].put("rank", pid=live.rank, ooms=[failure])
    idle = wait_for(lambda: live.cluster.daemons["b"].scrape().value("workload_idle_seconds", user=4321))
    assert idle >= IDLE_SECONDS
    [alert] = live.heard("GpuOutOfMemory", instance="b")
    assert (alert["to"], alert["group"]["user"], alert["outcome"]) == ("/user", "nobody", "fatal")
    assert alert["summary"] == "42 ran out of memory on GPU 0 of b (cause: too_large)."
    assert query('ALERTS{alertname="GpuMemoryHeldIdle", user="4321"}')


def test_a_pod_is_warned_of_its_host_limit_and_told_of_the_kill_but_not_of_a_caught_failure(live):
    failure = {"gpu": live.a.gpus[0].uuid, "requested_bytes": 99 * GIB, "fatal": False}
    live.cluster.daemons["a"].put("trainer", pid=live.trainer, ooms=[failure])
    wait_for(lambda: query('gpumemd_workload_last_oom_timestamp_seconds{outcome="caught"}'))
    live.a.set_host_memory(live.pod, 15 * GIB, limit=16 * GIB)
    [warning] = live.heard("GpuJobNearHostMemoryLimit")
    live.a.set_host_memory(live.pod, 8 * GIB, limit=16 * GIB, oom_kills=1)
    [kill] = live.heard("GpuOutOfMemory", instance="a")
    assert warning["summary"] == "llm-0 on a has 93.75% of the host memory that it may use."
    assert kill["summary"] == "llm-0 ran out of host memory on a (cause: host_oom)."
    assert {(each["to"], each["group"]["namespace"]) for each in (warning, kill)} == {
        ("/namespace", "research")
    }


def test_a_full_mig_instance_is_named_and_an_end_in_it_is_an_inferred_oom(live):
    live.m.gpus[0].mig[0].hold(live.server, int(9.9 * GIB))
    [full] = live.heard("GpuMigMemoryNearlyFull")
    live.m.gpus[0].mig[0].release(live.server)
    live.m.end_process(live.server)
    [oom] = live.heard("GpuOutOfMemory", instance="m")
    assert (full["to"], full["profile"]) == ("/operators", "1g.10gb")
    assert (oom["to"], oom["pod"], oom["outcome"]) == ("/namespace", "small-0", "inferred")


def test_the_operators_hear_which_xid_it_was_and_the_pod_finds_it(live):
    for code in (13, 79):
        live.a.gpus[1].raise_xid(code)
    alerts = live.heard("GpuXidError", 2, to="/operators", instance="a", gpu="1")
    assert {(each["code"], each["kind"], each["severity"]) for each in alerts} == {
        ("13", "job", "warning"),
        ("79", "hardware", "critical"),
    }
    incidents = live.cluster.daemons["a"].get("/v1/incidents", pod="llm-0")
    assert {each["xid"] for each in incidents if each["kind"] == "xid"} == {13, 79}


def test_the_operators_hear_of_memory_faults(live):
    first, second = live.a.gpus
    first.corrected_ecc_errors, first.row_remap_pending = 7, True
    second.uncorrected_ecc_errors, second.row_remap_pending, second.row_remap_failed = 2, True, True
    live.a.save()
    expected = {"GpuRowRemapPending": "0", "GpuUncorrectedEccErrors": "1", "GpuRowRemapFailed": "1"}
    for name, gpu in expected.items():
        assert [each["gpu"] for each in live.heard(name, to="/operators")] == [gpu]
