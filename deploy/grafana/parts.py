"""The kinds of panel that the dashboards are made of, in one style."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = TypeVar("Panel", stat.Panel, table.Panel, timeseries.Panel)

BYTES, RATIO, COUNT = "bytes", "percentunit", "none"
YES_NO, DURATION, AGO = "bool_yes_no", "dtdurations", "dateTimeFromNow"
NODE_UID = "gpumemd-node"

_DATASOURCE = options.DataSourceRef("prometheus", "${datasource}")
_LABEL_TITLES = {
    "workload": "Workload",
    "namespace": "Namespace",
    "user": "User",
    "name": "Process",
    "pid": "PID",
    "instance": "Node",
    "gpu": "GPU",
    "cause": "Cause",
    "outcome": "Outcome",
    "code": "Xid",
    "kind": "Points at",
    "meaning": "Meaning",
}


class Column(NamedTuple):
    title: str
    query: str
    unit: str = BYTES


def board(title: str, uid: str, description: str) -> dashboard.Dashboard:
    siblings = dashboard.DashboardLink("").type(model.DashboardLinkType.DASHBOARDS).tags(["gpumemd"])
    # The SDK's default would hide the link in a menu.
    siblings.build().placement = None  # type: ignore[assignment]
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["gpumemd"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(siblings.keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        # One job at a time, because a sidecar and a DaemonSet report the same memory.
        .with_variable(variable("job", "Job", "gpumemd_nvml_up"))
    )


def variable(label: str, title: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(_DATASOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def choice(label: str, title: str, series: str) -> dashboard.QueryVariable:
    """Any number of values. "All" also takes in the series that lack the label."""
    everything = model.VariableOption(True, "All", "$__all")
    return variable(label, title, series).multi(True).include_all(True).all_value(".*").current(everything)


def _described(panel: Panel, title: str, description: str, width: int, height: int) -> Panel:
    return panel.title(title).description(description).datasource(_DATASOURCE).span(width).height(height)


def _query(expression: str, position: int) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(_DATASOURCE).expr(expression).ref_id(chr(ord("A") + position))


def figure(title: str, description: str, query: str, unit: str, alarm: str | None = None) -> stat.Panel:
    """One number, which takes the `alarm` color from 1 up."""
    steps = [model.Threshold(None, "text"), *([model.Threshold(1, alarm)] if alarm else [])]
    return (
        _described(stat.Panel(), title, description, width=3, height=4)
        .with_target(_query(query, 0).instant())
        .unit(unit)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def in_words(words: Mapping[int, str]) -> list[model.ValueMapping]:
    results = {str(value): model.ValueMappingResult(text=text) for value, text in words.items()}
    return [model.ValueMap(options=results)]


def graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], width: int = 12
) -> timeseries.Panel:
    """`queries` go by their legends."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
    panel = (
        _described(timeseries.Panel(), title, description, width, height=8)
        .unit(unit)
        .min(0)
        .show_points(options.VisibilityMode.NEVER)
        .legend(legend.placement(options.LegendPlacement.BOTTOM))
        .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
    )
    for position, (name, query) in enumerate(queries.items()):
        panel.with_target(_query(query, position).range().legend_format(name))
    return panel


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(60)


def paint(panel: timeseries.Panel, legend: str, color: str) -> None:
    fixed = {"mode": "fixed", "fixedColor": color}
    panel.override_by_name(legend, [model.DynamicConfigValue("color", fixed)])


def listing(title: str, description: str, columns: Sequence[Column], width: int = 12) -> table.Panel:
    """A row for each set of labels, sorted by the first column. A node's name leads to its dashboard."""
    panel = _described(table.Panel(), title, description, width, height=9)
    titles = dict(_LABEL_TITLES)
    for position, column in enumerate(columns):
        query = _query(column.query, position).instant().format(PromQueryFormat.TABLE)
        titles[f"Value #{query.build().ref_id}" if len(columns) > 1 else "Value"] = column.title
        panel.with_target(query)
        panel.override_by_name(column.title, [model.DynamicConfigValue("unit", column.unit)])
    layout = {
        "excludeByName": {"Time": True},
        "renameByName": titles,
        "indexByName": {name: index for index, name in enumerate(titles)},
    }
    selection = "${datasource:queryparam}&${job:queryparam}&var-instance=${__value.raw}&${__url_time_range}"
    link = {"title": "Show this node", "url": f"/d/{NODE_UID}?{selection}"}
    return (
        panel.with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options=layout))
        .override_by_name(_LABEL_TITLES["instance"], [model.DynamicConfigValue("links", [link])])
        .sort_by([common.TableSortByFieldState().display_name(columns[0].title).desc(True)])
    )


def as_json(builder: dashboard.Dashboard) -> str:
    built = builder.build()
    for number, panel in enumerate(built.panels or (), 1):
        panel.id_val = number
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
