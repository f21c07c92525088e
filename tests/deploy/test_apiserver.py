"""A real kube-apiserver, with etcd and the DaemonSet controller, but no kubelet, judges the manifests."""

import json
import secrets

import pytest
import yaml
from deploy_tools import CHART, DEPLOY, attempt, private_network, render_chart, run, running, status

from harness import wait_for

pytestmark = pytest.mark.timeout(300)

SERVER = "https://127.0.0.1:6443"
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
}


def manifest(api_version, kind, name, labels=None, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels}, **fields}


def operator_kind(kind):
    """A definition with no schema: the operator's own is not at hand."""
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
    }
    return manifest("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{group}", spec=spec)


def create(*objects):
    run("kubectl", "create", "--namespace=gpumemd", "--filename=-", input=yaml.safe_dump_all(objects))


def dry_run(namespace, text):
    strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    return attempt("kubectl", "apply", *strictly, f"--namespace={namespace}", "--filename=-", input=text)


def apiserver_flags(directory, token):
    (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", directory / "key", 2048)
    return [
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # It refuses a loopback address.
        "--service-cluster-ip-range=192.0.2.0/24",
        "--authorization-mode=RBAC",
        f"--cert-dir={directory}",
        f"--token-auth-file={directory / 'tokens'}",
        f"--service-account-issuer={SERVER}",
        f"--service-account-key-file={directory / 'key'}",
        f"--service-account-signing-key-file={directory / 'key'}",
    ]


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    directory, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    with (
        pytest.MonkeyPatch.context() as patch,
        private_network(),
        running("etcd", f"--data-dir={directory / 'etcd'}"),
        running("kube-apiserver", *apiserver_flags(directory, token)),
    ):
        patch.setenv("KUBECONFIG", str(directory / "kubeconfig"))
        patch.setenv("KUBECACHEDIR", str(directory / "cache"))
        wait_for(lambda: status(f"{SERVER}/readyz", headers={"Authorization": f"Bearer {token}"}) == 200, 120)
        authority = f"--certificate-authority={directory / 'apiserver.crt'}"
        run("kubectl", "config", "set-cluster", "test", f"--server={SERVER}", authority)
        run("kubectl", "config", "set-credentials", "test", f"--token={token}")
        run("kubectl", "config", "set-context", "test", "--cluster=test", "--user=test")
        run("kubectl", "config", "use-context", "test")

        create(*map(operator_kind, ("ServiceMonitor", "PodMonitor", "PrometheusRule")))
        create(manifest("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="nvidia"))
        for name, level in (("gpumemd", "privileged"), ("restricted", "restricted")):
            create(manifest("v1", "Namespace", name, {"pod-security.kubernetes.io/enforce": level}))
            run("kubectl", "create", "serviceaccount", "default", f"--namespace={name}")
        wait_for(lambda: run("kubectl", "api-resources").count("monitoring.coreos.com") == 3)
        yield directory / "kubeconfig"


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
