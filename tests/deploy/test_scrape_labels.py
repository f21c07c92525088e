"""Where discovery labels a target with the daemon's own pod, the series keep naming their workload."""

import re

import pytest
import yaml
from deploy_tools import DAEMON_ADDRESS, DEPLOY, load, private_network, render_chart
from prometheus_server import prometheus, query

from gpumemd.simulator.node import SimulatedNode
from gpumemd.units import GIB
from harness import Daemon, wait_for

# The Prometheus Operator sets these before it applies a monitor's own relabelings.
OWN_POD = {"namespace": "monitoring", "pod": "gpumemd-x7k2p", "container": "gpumemd"}
NODE = {"__meta_kubernetes_pod_node_name": "node-1"}

POD = {"gpu": "0", "namespace": "research", "pod": "llm-0", "container": "trainer"}
SLURM_JOB = {"gpu": "0", "slurm_job": "42", "user": "root"}


def as_scrape_config(endpoint):
    """What the operator makes of a monitor's endpoint."""
    relabelings = [
        {re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", key): value for key, value in each.items()}
        for each in endpoint["relabelings"]
    ]
    return {"honor_labels": endpoint["honorLabels"], "relabel_configs": relabelings}


def scrape_configs():
    (shipped,) = load(DEPLOY / "prometheus" / "prometheus.yml")["scrape_configs"]
    (service,) = render_chart(serviceMonitor={"enabled": True})["ServiceMonitor"]["spec"]["endpoints"]
    (pod,) = load(DEPLOY / "kubernetes" / "sidecar-podmonitor.yaml")["spec"]["podMetricsEndpoints"]
    discovered = {"static_configs": [{"targets": [DAEMON_ADDRESS], "labels": OWN_POD | NODE}]}
    return [
        shipped | discovered,
        as_scrape_config(service) | discovered | {"job_name": "serviceMonitor/0"},
        as_scrape_config(pod) | discovered | {"job_name": "podMonitor/0"},
        discovered | {"job_name": "plain"},
    ]


@pytest.fixture(scope="module", autouse=True)
def scraped(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    node = SimulatedNode(directory / "node")
    gpu = node.add_gpu()
    for cgroup in (node.start_pod("research", "llm-0", "trainer"), "/slurm/uid_0/job_42/step_0"):
        gpu.hold(node.start_process("python3", cgroup=cgroup), GIB)
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": scrape_configs()}
    (directory / "config.yml").write_text(yaml.safe_dump(config))

    simulated = ("--simulator", node.directory, "--container-log-dir", node.container_logs)
    with private_network(), prometheus(directory / "config.yml", directory / "data"):
        daemon = Daemon(directory, "--listen", DAEMON_ADDRESS, *simulated)
        try:
            wait_for(lambda: len(query("gpumemd_workload_gpu_memory_bytes")) == 2 * len(scrape_configs()), 60)
            yield
        finally:
            daemon.stop()


def owners(job, instance):
    selector = f'gpumemd_workload_gpu_memory_bytes{{job="{job}", instance="{instance}"}}'
    found = [series["metric"] for series in query(f"sum without (job, instance) ({selector})")]
    return sorted(found, key=lambda labels: "slurm_job" in labels)


@pytest.mark.parametrize("instance", [DAEMON_ADDRESS, "node-1"], ids=["prometheus.yml", "ServiceMonitor"])
def test_a_workload_has_its_own_labels_and_none_of_the_daemons(instance):
    assert owners("gpumemd", instance) == [POD, SLURM_JOB]


def test_a_sidecars_series_are_not_put_down_to_its_container():
    own_pod = {"namespace": "monitoring", "pod": "gpumemd-x7k2p"}
    assert owners("gpumemd-sidecar", "monitoring/gpumemd-x7k2p") == [POD, SLURM_JOB | own_pod]


def test_a_plain_configuration_would_rename_them():
    pod, _ = owners("plain", DAEMON_ADDRESS)
    assert (pod["pod"], pod["exported_pod"]) == ("gpumemd-x7k2p", "llm-0")
