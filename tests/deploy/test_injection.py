"""The chart's admission policy, on a real API server. The pod that it makes is then run."""

import json

import pytest
from containers import scrape_when
from deploy_tools import CHART, attempt, run
from kube_server import control_plane, create, manifest
from pods import TRAINER, Pod

from gpumemd.units import GIB
from harness import wait_for

pytestmark = pytest.mark.timeout(300)

BOOT = "/gpumemd-agent/gpumemd/agent/boot"
OPT_IN = {"gpumemd/inject": "true"}
OWN_PATH = {"name": "PYTHONPATH", "value": "/my code:/lib"}
FROM_MAP = {"name": "settings", "key": "path"}


def container(name="trainer", **fields):
    confined = {"runAsUser": 1000, "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    gpu = {"limits": {"nvidia.com/gpu": 1}}
    return {"name": name, "image": "trainer", "securityContext": confined, "resources": gpu} | fields


def pod(*containers, labels=None, **spec):
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    spec |= {"containers": containers or [container()], "securityContext": security}
    return manifest("v1", "Pod", "trainer", labels, spec=spec | {"automountServiceAccountToken": False})


def admit(pod, namespace="research"):
    flags = ("--dry-run=server", "--warnings-as-errors", "--output=json", f"--namespace={namespace}")
    return json.loads(run("kubectl", "create", *flags, "--filename=-", input=json.dumps(pod)))


def is_unchanged(pod):
    """Whether a labelled namespace makes of it just what another one does."""
    ours, plain = admit(pod, "lenient"), admit(pod, "gpumemd")
    return (ours["spec"], ours["metadata"].get("labels")) == (plain["spec"], plain["metadata"].get("labels"))


def variables(container):
    return {each["name"]: each.get("value") for each in container.get("env", ())}


@pytest.fixture(scope="module", autouse=True)
def cluster(images, tmp_path_factory):
    """The images come first, because the cluster's network has no way to a package index."""
    with control_plane(tmp_path_factory.mktemp("cluster")):
        for name, level in (("research", "restricted"), ("lenient", "privileged")):
            create(manifest("v1", "Namespace", name, OPT_IN | {"pod-security.kubernetes.io/enforce": level}))
            run("kubectl", "create", "serviceaccount", "default", f"--namespace={name}")
        values = "--set=image.repository=gpumemd,injection.enabled=true"
        run("helm", "install", "gpumemd", CHART, "--namespace=gpumemd", values)
        wait_for(lambda: not is_unchanged(pod(labels=OPT_IN)))
        yield


@pytest.mark.parametrize(
    ("fields", "labels", "expected"),
    [
        ({}, OPT_IN, BOOT),
        ({"env": [{"name": "A", "value": "b"}, OWN_PATH]}, None, f"{BOOT}:/my code:/lib"),
        ({"env": [OWN_PATH | {"value": ""}]}, None, BOOT),
        ({"envFrom": [{"configMapRef": {"name": "settings"}}]}, OPT_IN, f"{BOOT}:$(PYTHONPATH)"),
        ({"resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}, OPT_IN, BOOT),
    ],
)
def test_a_restricted_pod_gets_the_agent_and_keeps_its_path(fields, labels, expected):
    admitted = admit(pod(container(**fields), labels=labels))
    assert variables(admitted["spec"]["containers"][0])["PYTHONPATH"] == expected
    assert [each["name"] for each in admitted["spec"]["initContainers"]] == ["gpumemd-agent", "gpumemd"]
    assert admitted["metadata"]["labels"] == (labels or {}) | {"gpumemd/sidecar": "true"}


def test_a_path_from_a_config_map_is_defined_before_it_is_referred_to():
    own = {"name": "PYTHONPATH", "valueFrom": {"configMapKeyRef": FROM_MAP}}
    renamed, ours, _ = admit(pod(container(env=[own])))["spec"]["containers"][0]["env"]
    assert renamed == own | {"name": "OWN_PYTHONPATH"}
    assert ours == {"name": "PYTHONPATH", "value": f"{BOOT}:$(OWN_PYTHONPATH)"}


def test_only_gpu_containers_change_and_what_the_pod_had_stays():
    mounts = [{"name": "data", "mountPath": "/data"}]
    claimed = container("second", resources={"claims": [{"name": "gpu"}]})
    original = pod(
        container("proxy", resources={}),
        container(volumeMounts=mounts),
        claimed,
        labels=OPT_IN,
        initContainers=[container("fetch", resources={})],
        volumes=[{"name": "data", "emptyDir": {}}],
        resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}],
    )
    spec = admit(original)["spec"]
    assert [variables(each).get("PYTHONPATH") for each in spec["containers"]] == [None, BOOT, BOOT]
    assert spec["containers"][1]["volumeMounts"][:1] == mounts
    assert (spec["initContainers"][0]["name"], spec["volumes"][0]["name"]) == ("fetch", "data")


MAYBE_FROM_MAP = {"name": "PYTHONPATH", "valueFrom": {"configMapKeyRef": FROM_MAP | {"optional": True}}}
LEFT_ALONE = {
    "the image may have a path": pod(),
    "an optional key may leave the image's path": pod(container(env=[MAYBE_FROM_MAP])),
    "opted out": pod(container(env=[OWN_PATH]), labels={"gpumemd/inject": "false"}),
    "no GPU": pod(container(resources={}), labels=OPT_IN),
    "zero GPUs": pod(container(resources={"limits": {"nvidia.com/gpu": 0}}), labels=OPT_IN),
    "the host's network": pod(labels=OPT_IN, hostNetwork=True),
    "pod-level resources": pod(labels=OPT_IN, resources={"limits": {"memory": "64Mi"}}),
    "our port": pod(container(ports=[{"containerPort": 9478}]), labels=OPT_IN),
    "our name": pod(container("gpumemd"), labels=OPT_IN),
    "the node's socket": pod(
        container(volumeMounts=[{"name": "socket", "mountPath": "/run/gpumemd"}]),
        labels=OPT_IN,
        volumes=[{"name": "socket", "hostPath": {"path": "/run/gpumemd"}}],
    ),
}


@pytest.mark.parametrize("pod", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_it_leaves_alone(pod):
    assert is_unchanged(pod)


def test_a_copy_of_an_injected_pod_is_not_injected_again():
    once = admit(pod(labels=OPT_IN))["spec"]
    assert admit(manifest("v1", "Pod", "copy", OPT_IN, spec=once))["spec"] == once


@pytest.fixture
def admitted():
    """It must be asked for before `image`, whose network has no API server."""
    return admit(pod(container(env=[OWN_PATH])))


def test_the_admitted_pod_shows_its_pool(admitted, image, python_image, scratch, cleanup, gpu, job):
    running = Pod(admitted, scratch, cleanup)
    running.start_daemon(image)
    trainer = running.container("trainer", python_image)
    path = attempt(*trainer.executing("python3", "-c", "import sys; print(sys.path[1:3])").command())
    assert (path.stdout, path.stderr) == ("['/my code', '/lib']\n", "")

    job(TRAINER.format(uuid=gpu.uuid.removeprefix("GPU-")), prefix=trainer.command(), python="python3")
    scrape = scrape_when(lambda scrape: scrape.series("workload_pool_used_bytes"))
    assert scrape.value("workload_pool_used_bytes", namespace="research", pod="trainer") == 4 * GIB
    assert running.probe("liveness") == 200


def test_a_pod_is_admitted_unchanged_when_the_policy_fails(cleanup):
    def set_boot(expression):
        patch = [{"op": "replace", "path": "/spec/variables/1/expression", "value": expression}]
        run("kubectl", "patch", "mutatingadmissionpolicy/gpumemd", "--type=json", "-p", json.dumps(patch))

    cleanup.callback(wait_for, lambda: not is_unchanged(pod(labels=OPT_IN)))
    cleanup.callback(set_boot, json.dumps(BOOT))
    set_boot("string(object.spec.noSuchField)")
    wait_for(lambda: is_unchanged(pod(labels=OPT_IN)))
