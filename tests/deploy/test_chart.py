"""What the chart renders."""

import json
import shutil
from pathlib import Path

import pytest
from deploy_tools import CHART, DEPLOY, helm_template, load, render_chart, run

import gpumemd


def test_helm_lints_it_strictly():
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "--set=image.repository=gpumemd")


def test_the_manifests_name_this_version():
    sidecar = load(DEPLOY / "kubernetes" / "sidecar.yaml")["spec"]["initContainers"]
    assert load(CHART / "Chart.yaml")["appVersion"] == gpumemd.__version__
    assert {each["image"].rpartition(":")[2] for each in sidecar} == {gpumemd.__version__}


def test_by_default_it_needs_no_operator():
    assert render_chart().keys() == {"DaemonSet", "Service"}


def test_no_container_has_a_capability_a_writable_root_or_a_gpu_of_the_schedulers():
    pod = render_chart()["DaemonSet"]["spec"]["template"]["spec"]
    for container in (*pod["initContainers"], *pod["containers"]):
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert "nvidia.com" not in json.dumps(container["resources"])


def test_rules_and_dashboards_arrive_unchanged():
    objects = render_chart(prometheusRule={"enabled": True, "dcgm": True}, dashboards={"enabled": True})
    names = ("alerts.yml", "allocation.yml", "dcgm.yml")
    groups = [group for name in names for group in load(CHART / "rules" / name)["groups"]]
    assert objects["PrometheusRule"]["spec"]["groups"] == groups
    dashboards = {f"gpumemd-{path.name}": path.read_text() for path in (CHART / "dashboards").iterdir()}
    assert objects["ConfigMap"]["data"] == dashboards


def test_the_service_monitor_finds_the_pods_and_sends_the_token():
    objects = render_chart(
        serviceMonitor={"enabled": True}, token={"existingSecret": "ours", "forReads": True}
    )
    monitor, service = objects["ServiceMonitor"]["spec"], objects["Service"]
    (endpoint,) = monitor["endpoints"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"] == objects["DaemonSet"]["spec"]["template"]["metadata"]["labels"]
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    assert endpoint["authorization"]["credentials"] == {"name": "ours", "key": "token"}
    assert "Secret" not in objects


def test_a_network_policy_with_no_peers_lets_nobody_in():
    policy = render_chart(networkPolicy={"enabled": True, "from": []})["NetworkPolicy"]["spec"]
    assert "Ingress" in policy["policyTypes"]
    assert "ingress" not in policy


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "set image.repository"),
        ({"token": {"forReads": True}}, "token.forReads needs"),
        ({"token": {"value": "a", "existingSecret": "b"}}, "not both"),
        ({"extraArg": []}, "extraArg"),
        ({"serviceMonitor": {"enable": True}}, "enable"),
        ({"resources": {"limit": {}}}, "limit"),
        ({"token": {"forReads": "false"}}, "forReads"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    result = helm_template(values)
    assert result.returncode != 0
    assert message in result.stderr


def pod_of(**values):
    return render_chart(**values)["DaemonSet"]["spec"]["template"]


def test_the_values_of_release_0_1_1_are_enough(tmp_path):
    """`helm upgrade --reuse-values` gives the templates none of the newer defaults."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(Path(__file__).with_name("values-0.1.1.yaml"), chart / "values.yaml")
    flags = ("--set=image.repository=gpumemd,image.tag=7,token.value=1234,serviceMonitor.enabled=true",)
    assert run("helm", "template", "a", chart, *flags) == run("helm", "template", "a", CHART, *flags)


def test_a_default_can_be_dropped_with_null():
    spec = pod_of(runtimeClassName=None, nodeSelector={"nvidia.com/gpu.present": None, "gpu": "yes"})["spec"]
    assert spec["nodeSelector"] == {"gpu": "yes"}
    assert "runtimeClassName" not in spec


def test_it_works_as_a_subchart(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts" / "gpumemd")
    dependency = {"name": "gpumemd", "version": "*", "condition": "gpumemd.enabled"}
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    values = "--set=global.region=west,gpumemd.enabled=true,gpumemd.image.repository=ours"
    assert "kind: DaemonSet" in run("helm", "template", "a", tmp_path, values)


def test_extras_reach_the_daemons_pod():
    variable = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"}
    volume, mount = {"name": "tls", "emptyDir": {}}, {"name": "tls", "mountPath": "/tls"}
    labels = {"team": "platform", "app.kubernetes.io/name": "other"}
    pod = pod_of(extraEnv=[variable], extraVolumes=[volume], extraVolumeMounts=[mount], podLabels=labels)
    (daemon,) = pod["spec"]["containers"]
    assert [each for each in daemon["env"] if each["name"] == variable["name"]] == [variable]
    assert (pod["spec"]["volumes"][-1], daemon["volumeMounts"][-1]) == (volume, mount)
    assert pod["metadata"]["labels"] == pod_of()["metadata"]["labels"] | {"team": "platform"}


def test_security_contexts_are_merged_over_the_charts_and_the_directories_follow_the_group():
    spec = pod_of(
        podSecurityContext={"runAsNonRoot": False, "runAsUser": 0, "runAsGroup": 1000660000},
        securityContext={"capabilities": {"add": ["SYS_ADMIN"]}},
    )["spec"]
    (init,), (daemon,) = spec["initContainers"], spec["containers"]
    expected = {"runAsNonRoot": False, "runAsUser": 0, "runAsGroup": 1000660000, "fsGroup": 1000660000}
    assert spec["securityContext"] == expected | {"seccompProfile": {"type": "RuntimeDefault"}}
    assert daemon["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["SYS_ADMIN"]}
    assert init["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert init["command"][-1].count("-g 1000660000 ") == 2


def test_in_nri_mode_an_annotation_takes_the_place_of_the_runtime_class():
    pod = pod_of(nri={"enabled": True})
    key = f"nvidia.cdi.k8s.io/container.{pod['spec']['containers'][0]['name']}"
    assert pod["metadata"]["annotations"][key] == "management.nvidia.com/gpu=all"
    assert "runtimeClassName" not in pod["spec"]


def test_relabelings_follow_the_charts_own():
    zone, drop = {"targetLabel": "zone", "replacement": "a"}, {"action": "drop", "sourceLabels": ["pid"]}
    objects = render_chart(
        serviceMonitor={"enabled": True, "relabelings": [zone], "metricRelabelings": [drop]}
    )
    (endpoint,) = objects["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["relabelings"][3:] == [zone]
    assert endpoint["metricRelabelings"] == [drop]
