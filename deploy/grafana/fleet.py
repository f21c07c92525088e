"""All nodes. It uses no per-PID series, and draws no line for each node, so it suits large fleets."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from deploy.grafana import panels
from deploy.grafana.parts import COUNT, RATIO, Column, board, figure, graph, listing
from deploy.grafana.queries import Scope, by_workload

_ROWS = 25

fleet = Scope('job="$job"')


def _top_workloads(*columns: tuple[str, str]) -> list[Column]:
    """Each column's figures for the workloads that lead in the first."""
    (title, leading), *others = ((title, by_workload(series, "instance")) for title, series in columns)
    top = f"topk({_ROWS}, {leading})"
    return [Column(title, top), *(Column(title, f"{query} and {top}") for title, query in others)]


def build() -> Dashboard:
    blind = f"sum(1 - up{{{fleet.selector}}}) + (sum(1 - {fleet('nvml_up')}) or vector(0))"
    shares = {"Fullest GPU": f"max({fleet.peak_share})", "Median GPU": f"quantile(0.5, {fleet.peak_share})"}
    held = ("Held", fleet("workload_gpu_memory_bytes"))
    nodes = [
        Column("Fullest GPU's peak", f"max by (instance) ({fleet.peak_share})", RATIO),
        Column("Used", f"sum by (instance) ({fleet('gpu_memory_used_bytes')})"),
        Column("Most free on a GPU", f"max by (instance) ({fleet('gpu_memory_free_bytes')})"),
        Column("Utilization", f"avg by (instance) ({fleet('gpu_utilization_ratio')})", RATIO),
        Column("OOMs", f"sum by (instance) ({fleet.events('oom_events_total', '$__range')})", COUNT),
        Column("Xid errors", f"sum by (instance) ({fleet.events('xid_events_total', '$__range')})", COUNT),
        Column("GPUs down", f"sum by (instance) (1 - {fleet('gpu_up')})", COUNT),
        Column("Scraped", f"max by (instance) (up{{{fleet.selector}}})", "bool_yes_no"),
        Column("NVML up", f"max by (instance) ({fleet('nvml_up')})", "bool_yes_no"),
        Column("Simulated", f"max by (instance) ({fleet('simulated')})", "bool_yes_no"),
    ]

    page = board("gpumemd / Fleet", "gpumemd-fleet", "Where the GPU memory of all nodes goes.")
    for panel in (
        panels.origin(fleet),
        *panels.headlines(fleet),
        figure("Nodes down", "Nodes that cannot be scraped, or have no NVML.", blind, COUNT, alarm="red"),
        panels.ledger("Where the memory is", fleet),
        graph("Peaks", "As a share of usable memory, with spikes between scrapes.", RATIO, shares, 6).max(1),
        panels.faults(fleet, width=6),
    ):
        page.with_panel(panel)

    peak = ("Recent peak", fleet("workload_gpu_memory_peak_bytes"))
    largest = _top_workloads(held, peak, ("Live in pools", fleet.live), ("Cached in pools", fleet.cached))
    return (
        page.with_row(Row("Workloads"))
        .with_panel(listing("Largest workloads", panels.WORKLOAD, largest, width=24))
        .with_panel(
            listing(
                "Held by idle workloads",
                "They were not seen to run a kernel in the last 15 minutes.",
                _top_workloads(("Held", fleet.held_idle)),
            )
        )
        .with_panel(
            listing(
                "Reclaimable cache",
                "Held by pools but not live. A busy job will soon use its cache again.",
                _top_workloads(("Cached in pools", fleet.cached), held),
            )
        )
        .with_row(Row("Nodes"))
        .with_panel(listing("Nodes", "OOMs and Xid errors are those of the time range.", nodes, width=24))
    )
