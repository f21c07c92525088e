"""A real kube-apiserver, with etcd and the DaemonSet controller, but no kubelet, judges the manifests."""

import json

import pytest
import yaml
from deploy_tools import CHART, DEPLOY, render_chart, run, running
from kube_server import control_plane, create, dry_run, manifest

from harness import wait_for

pytestmark = pytest.mark.timeout(300)

EVERYTHING = {
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "prometheusRule": {"enabled": True, "dcgm": True, "labels": {"release": "prometheus"}},
    "dashboards": {"enabled": True},
    "networkPolicy": {"enabled": True},
    "token": {"value": "secret", "forReads": True},
    "imagePullSecrets": [{"name": "registry"}],
    "priorityClassName": "system-node-critical",
    "podAnnotations": {"team": "platform"},
    "extraArgs": ["--max-pids=0"],
    "extraEnv": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"}],
    "extraVolumes": [{"name": "tmp", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    "podLabels": {"team": "platform"},
    "podSecurityContext": {"supplementalGroups": [44], "runAsUser": 1000660000},
    "securityContext": {"seLinuxOptions": {"type": "spc_t"}},
    "nri": {"enabled": True},
}


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as kubeconfig:
        yield kubeconfig


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_it_accepts_the_chart(values):
    objects = render_chart(**values)
    result = dry_run("gpumemd", yaml.safe_dump_all(objects.values()))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("(server dry run)") == len(objects)


def test_it_would_not_accept_a_misspelt_field():
    result = dry_run("gpumemd", yaml.safe_dump(render_chart()["DaemonSet"]).replace("hostPID", "hostPid"))
    assert result.returncode != 0
    assert "hostPid" in result.stderr


@pytest.mark.parametrize("name", ["sidecar.yaml", "sidecar-podmonitor.yaml"])
def test_a_restricted_namespace_accepts_the_sidecar(name):
    result = dry_run("restricted", (DEPLOY / "kubernetes" / name).read_text())
    assert result.returncode == 0, result.stderr


def test_that_namespace_would_not_accept_a_less_confined_sidecar():
    text = (DEPLOY / "kubernetes" / "sidecar.yaml").read_text()
    result = dry_run("restricted", text.replace("runAsNonRoot: true", "runAsNonRoot: false"))
    assert "violates PodSecurity" in result.stderr


def daemon_pods():
    """The pods that are not being deleted, by the node that the controller put in their affinity."""
    required, found = "requiredDuringSchedulingIgnoredDuringExecution", {}
    for pod in json.loads(run("kubectl", "get", "pods", "--namespace=gpumemd", "--output=json"))["items"]:
        (term,) = pod["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
        if "deletionTimestamp" not in pod["metadata"]:
            found[term["matchFields"][0]["values"][0]] = pod["metadata"]["name"]
    return found


def test_once_installed_it_goes_to_gpu_nodes_and_leaves_a_paused_one(cluster, cleanup):
    only_daemonsets = ("--controllers=daemonset", "--leader-elect=false", "--secure-port=0")
    cleanup.enter_context(running("kube-controller-manager", f"--kubeconfig={cluster}", *only_daemonsets))
    gpu, taint = {"nvidia.com/gpu.present": "true"}, {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    create(
        manifest("v1", "Node", "cpu"),
        manifest("v1", "Node", "gpu", gpu),
        manifest("v1", "Node", "tainted", gpu, spec={"taints": [taint]}),
    )
    run("helm", "install", "ours", CHART, "--namespace=gpumemd", "--set=image.repository=gpumemd")
    wait_for(lambda: daemon_pods().keys() == {"gpu", "tainted"}, 60)

    # There is no scheduler either.
    create(manifest("v1", "Binding", daemon_pods()["gpu"], target={"kind": "Node", "name": "gpu"}))
    run("kubectl", "label", "node", "gpu", "gpumemd/paused=true")
    wait_for(lambda: daemon_pods().keys() == {"tainted"}, 60)
