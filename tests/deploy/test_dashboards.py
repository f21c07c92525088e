"""Prometheus scrapes the demo through the shipped configuration, and answers the dashboards' queries."""

import json
import math
import re
import sys
import time

import pytest
from deploy_tools import CHART, DAEMON_ADDRESS, DEPLOY, ROOT, load, private_network, run
from panel_queries import DASHBOARDS, PANELS, filled_in, shown
from prometheus_server import api, prometheus, query

from gpumemd.web.metric_table import TABLE
from harness import Daemon, wait_for

pytestmark = pytest.mark.timeout(300)

# The demo has nothing for these, or for a part of them. test_dashboard_values.py does.
EMPTY_IN_THE_DEMO = {
    *("fleet/Faulty GPUs", "fleet/Recent Xids", "node/Recent Xids", "fleet/Allocated and unused GPUs"),
    *("fleet/Use by owner", "fleet/Nearest to their host limit", "node/Workloads' host memory"),
    "node/Hardware",
}
FILLED = {name: panel for name, panel in PANELS.items() if name not in EMPTY_IN_THE_DEMO}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    with private_network():
        daemon = Daemon(directory, "--demo", "--idle-after", "2s", "--listen", DAEMON_ADDRESS)
        try:
            with prometheus(DEPLOY / "prometheus" / "prometheus.yml", directory / "data"):
                wait_for(lambda: query("rate(gpumemd_workload_last_oom_timestamp_seconds[1h])"), 120)
                yield
        finally:
            daemon.stop()


def value(expression, at, **variables):
    return sum(float(series["value"][1]) for series in query(filled_in(expression, **variables), time=at))


@pytest.mark.parametrize("panel", FILLED.values(), ids=FILLED)
def test_every_query_returns_data(demo, panel):
    now = math.ceil(time.time())
    assert panel["targets"]
    for target in panel["targets"]:
        expression = filled_in(target["expr"])
        if target["range"]:
            result = api("query_range", query=expression, start=now - 60, end=now, step=15)["result"]
        else:
            result = query(expression)
        assert result, expression
        labels = {label for series in result for label in series["metric"]}
        in_legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        assert in_legend - {"mig_uuid", "profile"} <= labels  # The demo has no MIG.


@pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)
def test_every_variable_offers_the_demos_values(demo, dashboard):
    expected = {"job": ["gpumemd"], "instance": [DAEMON_ADDRESS], "gpu": ["0", "1", "2", "3"]}
    for label in ("namespace", "user"):
        held = query(
            f'count by ({label}) (max_over_time(gpumemd_workload_gpu_memory_bytes{{{label}!=""}}[1h]))'
        )
        expected[label] = sorted(series["metric"][label] for series in held)
        assert expected[label]
    for variable in dashboard["templating"]["list"][1:]:  # The first is the data source.
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert api(f"label/{label}/values", **{"match[]": filled_in(series)}) == expected[variable["name"]]


@pytest.mark.parametrize(
    ("panel", "gpu"), [("fleet/Where the memory is", ".*"), *(("node/GPU $gpu", gpu) for gpu in "0123")]
)
def test_the_ledger_adds_up_to_the_capacity(demo, panel, gpu):
    def adds_up():
        at = value("timestamp(up)", time.time())
        layers = [value(target["expr"], at, gpu=gpu) for target in PANELS[panel]["targets"]]
        capacity = value('gpumemd_gpu_memory_capacity_bytes{gpu=~"$gpu"}', at, gpu=gpu)
        return min(layers) > 0 and sum(layers) == capacity

    wait_for(adds_up, 40)  # A scrape that caught a job in mid-allocation can lack a layer.


def test_the_notebook_is_the_only_idle_holder(demo):
    assert list(shown("fleet/Held by idle workloads")["Held"]) == [f"{DAEMON_ADDRESS} nobody"]


@pytest.mark.parametrize("name", DASHBOARDS)
def test_the_demo_is_marked_as_simulated(demo, name):
    panel = DASHBOARDS[name]["panels"][0]
    words = panel["fieldConfig"]["defaults"]["mappings"][0]["options"]
    is_simulated = value(panel["targets"][0]["expr"], time.time())
    assert words[f"{is_simulated:g}"]["text"] == "SIMULATED"


@pytest.mark.parametrize("name", ["alerts.yml", "allocation.yml", "dcgm.yml"])
def test_the_rules_read_only_series_that_the_daemon_has(name):
    rules = [rule for group in load(CHART / "rules" / name)["groups"] for rule in group["rules"]]
    wanted = {metric for rule in rules for metric in re.findall(r"(?<!:)gpumemd_(\w+)", rule["expr"])}
    assert wanted
    assert wanted <= {metric.name for group in TABLE for metric in group.metrics}


@pytest.mark.parametrize("path", ["dashboards/fleet.json", "rules/alerts.yml"])
def test_what_a_fleet_needs_uses_no_per_pid_series(path):
    assert not re.findall(r"gpumemd_(?:process|pool|client)_\w+", (CHART / path).read_text())


def test_the_committed_json_is_current(tmp_path):
    run(sys.executable, "-m", "deploy.grafana", tmp_path, cwd=ROOT)
    built = {path.stem: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert built == DASHBOARDS, "run `.venv/bin/python -m deploy.grafana`"
