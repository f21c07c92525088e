"""All nodes. It uses no per-PID series, and draws no line for each node, so it suits large fleets."""

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from deploy.grafana import panels
from deploy.grafana.parts import COUNT, DURATION, RATIO, YES_NO, Column, board, figure, graph, listing
from deploy.grafana.queries import CHOSEN_OWNERS, Scope, by_workload

_ROWS = 25
_HOURS = "suffix: h"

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
    peak = on_nodes("Recent peak", owners("workload_all_gpus_memory_peak_bytes"))
    cached = on_nodes("Cached in pools", owners.cached)
    host = on_nodes("Host memory", owners("workload_host_memory_bytes"))
    limit = on_nodes("Host limit", owners("workload_host_memory_limit_bytes"))
    longest = by_workload(owners("workload_gpu_memory_idle_seconds"), "instance", combine="max")

    largest = _top(held, peak, on_nodes("Live in pools", owners.live), cached, host)
    idle = _top(on_nodes("Held", owners.held_idle), Column("Idle for", longest, DURATION))
    near_limit = _top(Column("Of its limit", f"{host.query} / {limit.query}", RATIO), host, limit)
    at_once = "The peak is the most that it held at once on a node's GPUs."
    cache = "Held by pools but not live. A busy job will soon use its cache again."
    return [
        listing("Largest workloads", f"{panels.WORKLOAD} {at_once}", largest, width=24),
        listing("Held by idle workloads", panels.IDLE, idle),
        listing("Reclaimable cache", cache, _top(cached, held)),
        listing("Nearest to their host limit", panels.HOST, near_limit),
    ]


def _slurm_jobs() -> table.Panel:
    jobs = fleet.owners.where('slurm_job!=""')
    held = jobs("workload_gpu_memory_bytes")
    columns = _top(
        Column("Held", by_workload(held)),
        Column("Recent peak", jobs.peak_over_nodes),
        Column("Host memory", by_workload(jobs("workload_host_memory_bytes"))),
        Column("Nodes", f"count by (workload) ({by_workload(held, 'instance')})", COUNT),
        Column("GPUs", by_workload(held, combine="count"), COUNT),
    )
    description = "Over all nodes. The peak can miss a spike on several nodes between two scrapes."
    return listing("Slurm jobs", description, columns)


def _given_gpus(of_pods: str, of_slurm_jobs: str) -> str:
    return f"{of_pods}{{{CHOSEN_OWNERS}}} or {fleet.owners(of_slurm_jobs)}"


_UNUSED = _given_gpus("pod:gpumemd_gpus_unused:sum", "workload_gpu_unused")


def _unused_gpus() -> table.Panel:
    never_used = _given_gpus("pod_uid:gpumemd_gpus_never_used:min", "workload_gpu_never_used")
    allocated = _given_gpus("pod:gpumemd_gpus_allocated:sum", "workload_gpu_allocated")
    columns = _top(
        Column("Unused now", f"{by_workload(_UNUSED, 'instance')} > 0", COUNT),
        Column("Never used", by_workload(never_used, "instance"), COUNT),
        Column("Allocated", by_workload(allocated, "instance"), COUNT),
    )
    description = (
        "Given to a job that holds no memory on them. "
        "For pods this needs the allocation recording rules, and for Slurm `--job-mapping-dir`."
    )
    return listing("Allocated and unused GPUs", description, columns)


def _use_by_owner() -> table.Panel:
    def hours(counter: str) -> str:
        return f"sum by (namespace, user) (increase({fleet.owners(counter)}[$__range])) / 3600"

    unused = f"sum_over_time(sum by (namespace, user) ({_UNUSED})[$__range:1m]) / 60"
    columns = [
        Column("GPU-hours", hours("workload_gpu_held_seconds_total"), _HOURS),
        Column("Busy GPU-hours", hours("workload_gpu_busy_seconds_total"), _HOURS),
        Column("GiB-hours", f"{hours('workload_gpu_memory_byte_seconds_total')} / 2^30", _HOURS),
        Column("Unused GPU-hours", unused, _HOURS),
    ]
    description = "In the time range. Each workload on a shared or split GPU counts as having a GPU."
    return listing("Use by owner", description, columns, width=24)


def build() -> Dashboard:
    blind = f"sum(1 - up{{{fleet.selector}}}) + (sum(1 - {fleet('nvml_up')}) or vector(0))"
    shares = {"Fullest GPU": f"max({fleet.peak_share})", "Median GPU": f"quantile(0.5, {fleet.peak_share})"}
    failures = fleet.events("oom_events_total", "$__range")
    nodes = [
        Column("Fullest GPU's peak", f"max by (instance) ({fleet.peak_share})", RATIO),
        Column("Used", f"sum by (instance) ({fleet.used})"),
        Column("Most free on a GPU", f"max by (instance) ({fleet.free_in_one_piece})"),
        Column("Utilization", f"avg by (instance) ({fleet('gpu_utilization_ratio')})", RATIO),
        Column("Failed allocations", f"sum by (instance) ({failures})", COUNT),
        Column("Xid errors", f"sum by (instance) ({fleet.events('xid_events_total', '$__range')})", COUNT),
        Column("GPUs down", f"sum by (instance) (1 - {fleet('gpu_up')})", COUNT),
        Column("Scraped", f"max by (instance) (up{{{fleet.selector}}})", YES_NO),
        Column("NVML up", f"max by (instance) ({fleet('nvml_up')})", YES_NO),
        Column("Simulated", f"max by (instance) ({fleet('simulated')})", YES_NO),
    ]

    page = board("gpumemd / Fleet", "gpumemd-fleet", "Where the GPU memory of all nodes goes.")
    for panel in (
        panels.origin(fleet),
        *panels.headlines(fleet, fleet),
        figure("Nodes down", "Nodes that cannot be scraped, or have no NVML.", blind, COUNT, alarm="red"),
        panels.ledger("Where the memory is", fleet),
        graph("Peaks", "As a share of usable memory, with spikes between scrapes.", RATIO, shares, 6).max(1),
        panels.faults(fleet, width=6),
    ):
        page.with_panel(panel)

    for owner_filter in panels.owner_filters():
        page.with_variable(owner_filter)
    page.with_row(Row("Workloads"))
    for listed in (*_workloads(), panels.recent_ooms(fleet), _unused_gpus(), _slurm_jobs(), _use_by_owner()):
        page.with_panel(listed)
    return (
        page.with_row(Row("Nodes"))
        .with_panel(panels.hardware("Faulty GPUs", "Empty when all is well.", fleet, only_faulty=True))
        .with_panel(panels.recent_xids(fleet))
        .with_panel(listing("Nodes", "Failures and Xids are those of the time range.", nodes, width=24))
    )
