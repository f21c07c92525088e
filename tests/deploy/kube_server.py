"""A real kube-apiserver with etcd, and no kubelet."""

import contextlib
import secrets

import pytest
import yaml
from deploy_tools import attempt, private_network, run, running, status

from harness import wait_for

SERVER = "https://127.0.0.1:6443"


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
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        f"--cert-dir={directory}",
        f"--token-auth-file={directory / 'tokens'}",
        f"--service-account-issuer={SERVER}",
        f"--service-account-key-file={directory / 'key'}",
        f"--service-account-signing-key-file={directory / 'key'}",
    ]


@contextlib.contextmanager
def control_plane(directory):
    """Gives the kubeconfig, which kubectl and helm then use."""
    token = secrets.token_hex()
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
