"""The shipped panels, and what Grafana would show in them."""

import json
import string
import time

from deploy_tools import CHART, DAEMON_ADDRESS
from prometheus_server import query

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((CHART / "dashboards").iterdir())}
PANELS = {
    f"{name}/{panel['title']}": panel
    for name, dashboard in DASHBOARDS.items()
    for panel in dashboard["panels"]
    if panel["type"] != "row"
}
VARIABLES = {
    "job": "gpumemd",
    "instance": DAEMON_ADDRESS,
    "gpu": ".*",
    "namespace": ".*",
    "user": ".*",
    "__range": "1h",
    "__range_s": "3600",
    "__rate_interval": "1m",
}


def filled_in(text, **variables):
    return string.Template(text).substitute(VARIABLES | variables)


def shown(panel, at=None, **variables):
    """A panel's values at one time, as {column or legend: {row: value}}. A row is its labels' values."""
    panel, values = PANELS[panel], {}
    titles = panel["transformations"][1]["options"]["renameByName"] if panel["type"] == "table" else {}
    for target in panel["targets"]:
        title = (
            titles.get(f"Value #{target['refId']}") or titles.get("Value") or target.get("legendFormat", "")
        )
        result = query(filled_in(target["expr"], **variables), time=at or time.time())
        values[title] = {
            " ".join(" ".join(each["metric"].values()).split()): float(each["value"][1]) for each in result
        }
    return values
