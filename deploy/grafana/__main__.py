"""Writes the dashboards' JSON: `python -m deploy.grafana [DIRECTORY]`."""

import sys
from pathlib import Path

from deploy.grafana import fleet, node
from deploy.grafana.parts import as_json

directory = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "chart" / "dashboards"
(directory / "fleet.json").write_text(as_json(fleet.build()))
(directory / "node.json").write_text(as_json(node.build()))
