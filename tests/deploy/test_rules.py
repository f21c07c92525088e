"""promtool runs the rules' unit tests."""

from pathlib import Path

import pytest
from deploy_tools import CHART, DEPLOY, ROOT, load, run

CASES = Path(__file__).with_name("rules")
ALERTS = {rule["alert"] for group in load(CHART / "rules/alerts.yml")["groups"] for rule in group["rules"]}


def test_promtool_accepts_the_configuration():
    assert "SUCCESS" in run("promtool", "check", "config", DEPLOY / "prometheus" / "prometheus.yml")


@pytest.mark.parametrize("name", ["firing.yml", "quiet.yml", "dcgm.yml", "allocation.yml"])
def test_the_cases_pass(name):
    assert "SUCCESS" in run("promtool", "test", "rules", CASES / name)


def test_every_alert_has_a_case_in_which_it_fires():
    checks = (check for case in load(CASES / "firing.yml")["tests"] for check in case["alert_rule_test"])
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == ALERTS


def test_every_alert_is_in_the_manual():
    manual = (ROOT / "docs" / "dashboards.md").read_text()
    assert {alert for alert in ALERTS if f"`{alert}`" not in manual} == set()
