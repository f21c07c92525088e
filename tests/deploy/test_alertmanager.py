"""Prometheus evaluates the shipped alerts, and a real Alertmanager sends them by the shipped route."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml
from deploy_tools import CHART, DAEMON_ADDRESS, DEPLOY, load, running, status
from prometheus_server import prometheus

from gpumemd.units import GIB
from harness import Daemon, wait_for

pytestmark = pytest.mark.timeout(120)

ALERTMANAGER = "127.0.0.1:9093"


@pytest.fixture
def received(network, cleanup):
    """What reaches the shipped receivers: the path, the group's labels, and how many alerts it has."""
    messages = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            messages.append((self.path, body["groupLabels"], len(body["alerts"])))
            self.send_response(200)
            self.end_headers()

    server = cleanup.enter_context(HTTPServer(("127.0.0.1", 5001), Receiver))
    threading.Thread(target=server.serve_forever).start()
    cleanup.callback(server.shutdown)
    return messages


def write(path, content):
    path.write_text(yaml.safe_dump(content))
    return path


def start_alerting(directory, cleanup):
    """The shipped files, with the waits taken out."""
    routes, rules = load(DEPLOY / "alertmanager" / "alertmanager.yml"), load(CHART / "rules" / "alerts.yml")
    routes["route"] |= {"group_wait": "1s", "group_interval": "1s"}
    for group in rules["groups"]:
        group["rules"] = [
            rule | {"for": "0s"} if "Idle" in rule["alert"] else rule for rule in group["rules"]
        ]
    config = load(DEPLOY / "prometheus" / "prometheus.yml") | {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(write(directory / "rules.yml", rules))],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [ALERTMANAGER]}]}]},
    }
    flags = (
        f"--config.file={write(directory / 'routes.yml', routes)}",
        f"--storage.path={directory / 'alertmanager'}",
        f"--web.listen-address={ALERTMANAGER}",
        "--cluster.listen-address=",
    )
    cleanup.enter_context(running("prometheus-alertmanager", *flags))
    wait_for(lambda: status(f"http://{ALERTMANAGER}/-/ready") == 200)
    cleanup.enter_context(prometheus(write(directory / "config.yml", config), directory / "data"))


def test_each_owner_hears_of_its_own_jobs_and_the_operators_of_the_rest(
    received, node, gpu, scratch, cleanup
):
    for namespace, pod in (("research", "a"), ("research", "b"), ("search", "c")):
        gpu.hold(node.start_process("python3", cgroup=node.start_pod(namespace, pod, "main")), 5 * GIB)
    gpu.hold(node.start_process("python3", uid=65534, cgroup="/slurm/uid_65534/job_42/step_0"), 5 * GIB)
    gpu.hold(node.start_process("python3", uid=0), 5 * GIB)
    daemon = Daemon(scratch, "--listen", DAEMON_ADDRESS)
    cleanup.callback(daemon.stop)
    daemon.wait_for_metric("workload_gpu_utilization_ratio", 0, slurm_job=42)
    start_alerting(scratch, cleanup)

    idle = {"alertname": "GpuMemoryHeldIdle"}
    expected = [
        ("/namespace", idle | {"namespace": "research"}, 2),
        ("/namespace", idle | {"namespace": "search"}, 1),
        ("/user", idle | {"user": "nobody"}, 1),
        ("/operators", idle | {"instance": DAEMON_ADDRESS}, 1),
    ]
    wait_for(lambda: len(received) >= len(expected), 60)
    assert sorted(received, key=str) == sorted(expected, key=str)

    gpu.raise_xid(79)
    wait_for(lambda: ("/operators", {"alertname": "GpuXidError", "instance": DAEMON_ADDRESS}, 1) in received)
