"""What the chart renders."""

import json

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
    groups = [
        group for name in ("alerts.yml", "dcgm.yml") for group in load(CHART / "rules" / name)["groups"]
    ]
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
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    result = helm_template(values)
    assert result.returncode != 0
    assert message in result.stderr
