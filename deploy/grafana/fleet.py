"""All nodes. It uses no per-PID series, and draws no line for each node, so it suits large fleets."""

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from deploy.grafana import panels
from deploy.grafana.parts import COUNT, RATIO, YES_NO, Column, board, figure, graph, listing
from deploy.grafana.queries import Scope, by_workload

_ROWS = 25
_PEAK = "On several GPUs, the recent peak can miss a spike that they had together between two scrapes."

fleet = Scope('job="$job"')


def _top(leading: Column, *others: Column) -> list[Column]:
    """Each column's figures for the rows that lead in the first."""
    top = f"topk({_ROWS}, {leading.query})"
    return [leading._replace(query=top), *(each._replace(query=f"{each.query} and {top}") for each in others)]


def _workloads() -> list[table.Panel]:
    def on_nodes(title: str, series: str) -> Column:
        return Column(title, by_workload(series, "instance"))

    owners = fleet.owners
    held = on_nodes("Held", owners("workload_gpu_memory_bytes"))
    cached = on_nodes("Cached in pools", owners.cached)
    peak = Column("Recent peak", owners.recent_peak("instance"))
    idle = "They were not seen to run a kernel in the last 15 minutes."
    cache = "Held by pools but not live. A busy job will soon use its cache again."
    largest = _top(held, peak, on_nodes("Live in pools", owners.live), cached)
    return [
        listing("Largest workloads", f"{panels.WORKLOAD} {_PEAK}", largest, width=24),
        listing("Held by idle workloads", idle, _top(on_nodes("Held", owners.held_idle))),
        listing("Reclaimable cache", cache, _top(cached, held)),
    ]


def _slurm_jobs() -> table.Panel:
    jobs = Scope(f'{fleet.owners.selector}, slurm_job!=""')
    held = jobs("workload_gpu_memory_bytes")
    columns = _top(
        Column("Held", by_workload(held)),
        Column("Recent peak", jobs.recent_peak()),
        Column("Nodes", f"count by (workload) ({by_workload(held, 'instance')})", COUNT),
        Column("GPUs", by_workload(held, combine="count"), COUNT),
    )
    return listing("Slurm jobs", f"Each over all of its nodes. {_PEAK}", columns)


def _unused_gpus() -> table.Panel:
    def recorded(name: str) -> str:
        return f'sum by (instance, namespace, pod) ({name}{{namespace=~"$namespace"}})'

    columns = _top(
        Column("Unused now", f"{recorded('pod:gpumemd_gpus_unused:sum')} > 0", COUNT),
        Column("Never used", recorded("pod_uid:gpumemd_gpus_never_used:min"), COUNT),
        Column("Allocated", recorded("pod:gpumemd_gpus_allocated:sum"), COUNT),
    )
    description = "Given to a pod that holds no memory on them. This needs the allocation recording rules."
    return listing("Allocated and unused GPUs", description, columns)


def build() -> Dashboard:
    blind = f"sum(1 - up{{{fleet.selector}}}) + (sum(1 - {fleet('nvml_up')}) or vector(0))"
    shares = {"Fullest GPU": f"max({fleet.peak_share})", "Median GPU": f"quantile(0.5, {fleet.peak_share})"}
    nodes = [
        Column("Fullest GPU's peak", f"max by (instance) ({fleet.peak_share})", RATIO),
        Column("Used", f"sum by (instance) ({fleet.used})"),
        Column("Most free on a GPU", f"max by (instance) ({fleet.free_in_one_piece})"),
        Column("Utilization", f"avg by (instance) ({fleet('gpu_utilization_ratio')})", RATIO),
        Column("OOMs", f"sum by (instance) ({fleet.events('oom_events_total', '$__range')})", COUNT),
        Column("Xid errors", f"sum by (instance) ({fleet.events('xid_events_total', '$__range')})", COUNT),
        Column("GPUs down", f"sum by (instance) (1 - {fleet('gpu_up')})", COUNT),
        Column("Scraped", f"max by (instance) (up{{{fleet.selector}}})", YES_NO),
        Column("NVML up", f"max by (instance) ({fleet('nvml_up')})", YES_NO),
        Column("Simulated", f"max by (instance) ({fleet('simulated')})", YES_NO),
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

    for owner_filter in panels.owner_filters(fleet):
        page.with_variable(owner_filter)
    page.with_row(Row("Workloads"))
    for listed in (*_workloads(), _slurm_jobs(), _unused_gpus()):
        page.with_panel(listed)
    return (
        page.with_row(Row("Nodes"))
        .with_panel(panels.hardware("Faulty GPUs", "Empty when all is well.", fleet, only_faulty=True))
        .with_panel(listing("Nodes", "OOMs and Xid errors are those of the time range.", nodes, width=24))
    )
