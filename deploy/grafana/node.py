"""One node, down to its processes and pools."""

from grafana_foundation_sdk.builders import table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from deploy.grafana import panels
from deploy.grafana.parts import (
    BYTES,
    COUNT,
    DURATION,
    NODE_UID,
    RATIO,
    Column,
    board,
    choice,
    figure,
    graph,
    in_words,
    listing,
    stacked,
    variable,
)
from deploy.grafana.queries import Scope, by_workload

node = Scope('job="$job", instance="$instance"')
gpus = node.where('gpu=~"$gpu"')

_GPU = "GPU {{gpu}}"
_POOL = "{{client}} {{pid}} {{pool}} {{gpu}}"


def _memory() -> list[timeseries.Panel]:
    profiles = f"ignoring (profile) group_left (profile) {gpus('mig_info')}"
    instances = f"{gpus('mig_memory_used_bytes')} * {profiles}"
    used = {_GPU + " {{profile}} {{mig_uuid}}": f"{gpus('gpu_memory_used_bytes')} or {instances}"}
    peak = gpus.highest("gpu_memory_peak_bytes")
    return [
        graph("Used", "At each scrape, by GPU or MIG instance.", BYTES, used),
        graph(
            "Peak", "The most in use in the peak window, with spikes between scrapes.", BYTES, {_GPU: peak}
        ),
    ]


def _workloads() -> list[table.Panel | timeseries.Panel]:
    def each(series: str) -> dict[str, str]:
        return {"{{workload}} on " + _GPU: by_workload(series, "gpu")}

    owners = gpus.owners
    peak = owners.highest("workload_gpu_memory_peak_bytes")
    host = {
        "{{workload}}": by_workload(node.owners("workload_host_memory_bytes")),
        "{{workload}} limit": by_workload(node.owners("workload_host_memory_limit_bytes")),
    }
    return [
        stacked(graph("Held", panels.WORKLOAD, BYTES, each(owners("workload_gpu_memory_bytes")))),
        graph("Workload peak", "It outlasts the workload by one peak window.", BYTES, each(peak)),
        stacked(graph("Held while idle", panels.IDLE, BYTES, each(owners.held_idle))),
        stacked(graph("Cached", "Held by the workload's pools but not live.", BYTES, each(owners.cached))),
        graph("Workloads' host memory", panels.HOST, BYTES, host),
        panels.recent_ooms(node),
    ]


def _processes() -> list[table.Panel | timeseries.Panel]:
    def named(metric: str) -> str:
        info = by_workload(node.owners("process_info"), "pid", "name")
        return f"sum by (gpu, pid) ({gpus(metric)}) * on (pid) group_left (name, workload) {info}"

    held = named("process_gpu_memory_bytes")
    columns = [
        Column("Held", held),
        Column("Recent peak", named("process_gpu_memory_peak_bytes")),
        Column("Outside pools", named("process_gpu_memory_outside_pools_bytes")),
        Column("Utilization", named("process_gpu_utilization_ratio"), RATIO),
        Column("Idle for", f"0 * {held} + on (pid) group_left () {node('process_idle_seconds')}", DURATION),
        Column("Growth per minute", f"60 * {named('process_gpu_memory_growth_bytes_per_second')}"),
    ]
    nested = "A pool within another, such as a KV cache, is also part of its parent's figure."
    return [
        listing("Processes", "Empty with `--max-pids 0`, as are the pools of processes.", columns, width=24),
        graph("Reserved by pools", nested, BYTES, {_POOL: gpus("pool_reserved_bytes")}),
        graph("Live in pools, at peak", nested, BYTES, {_POOL: gpus.highest("pool_used_peak_bytes")}),
    ]


def _health() -> list[table.Panel | timeseries.Panel]:
    def sensor(title: str, description: str, unit: str, metric: str) -> timeseries.Panel:
        return graph(title, description, unit, {_GPU: gpus(metric)}, width=8)

    host = {"Available": node("host_memory_available_bytes"), "Capacity": node("host_memory_capacity_bytes")}
    gap = {"Longest gap": node.highest("watcher_longest_gap_seconds")}
    return [
        panels.hardware("Hardware", "A figure that the driver does not give is blank.", gpus),
        panels.recent_xids(gpus),
        sensor("Utilization", "The share of time in which a kernel ran.", RATIO, "gpu_utilization_ratio"),
        sensor("Temperature", "Of the die.", "celsius", "gpu_temperature_celsius"),
        sensor("Power", "What the board draws.", "watt", "gpu_power_watts"),
        panels.faults(gpus, width=8),
        graph("Host memory", "What is available for new work.", BYTES, host, width=8),
        graph("Unwatched time", "A spike shorter than this may have been missed.", "s", gap, width=8),
    ]


def build() -> Dashboard:
    page = (
        board("gpumemd / Node", NODE_UID, "Where the GPU memory of one node goes.")
        .with_variable(variable("instance", "Node", 'gpumemd_nvml_up{job="$job"}'))
        # "All" has the pools with no `gpu` label: host pools, and all that a sidecar without NVML has.
        .with_variable(choice("gpu", "GPU", node("gpu_up")))
    )
    for owner_filter in panels.owner_filters('instance="$instance"'):
        page.with_variable(owner_filter)
    driver = figure("NVML", "Whether the driver can be read.", f"1 - {node('nvml_up')}", COUNT, alarm="red")
    for panel in (
        panels.origin(node),
        *panels.headlines(gpus, node),
        driver.mappings(in_words({0: "Up", 1: "Down"})),
    ):
        page.with_panel(panel)

    ledgers = panels.ledger("GPU $gpu", gpus).span(24).repeat("gpu").repeat_direction("h").max_per_row(4)
    for title, row in (
        ("Where the memory is", [ledgers, *_memory()]),
        ("Workloads", _workloads()),
        ("Processes and pools", _processes()),
        ("Health", _health()),
    ):
        page.with_row(Row(title))
        for member in row:
            page.with_panel(member)
    return page
