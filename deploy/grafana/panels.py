"""The panels that both dashboards have."""

from grafana_foundation_sdk.builders import dashboard, stat, table, timeseries

from deploy.grafana.parts import (
    AGO,
    BYTES,
    COUNT,
    YES_NO,
    Column,
    choice,
    figure,
    graph,
    in_words,
    listing,
    paint,
    stacked,
)
from deploy.grafana.queries import Scope, by_workload

WORKLOAD = "A workload is a pod's container, else a Slurm job, else a container, else a user."
IDLE = "Of processes that have run no kernel on any GPU for `--idle-after`, by default 15 minutes."
HOST = "With workers, and with shared pages counted once."


def owner_filters(*selectors: str) -> list[dashboard.QueryVariable]:
    """They also offer those who have GPUs and hold nothing on them."""
    names = '__name__=~"gpumemd_workload_gpu_(memory_bytes|allocated)|pod:gpumemd_gpus_allocated:sum"'
    series = f"{{{', '.join((names, *selectors))}}}"
    return [choice("namespace", "Namespace", series), choice("user", "User", series)]


def origin(nodes: Scope) -> stat.Panel:
    description = "Simulated figures, as from `gpumemd serve --demo`, are made up."
    panel = figure("Data", description, f"max({nodes('simulated')})", COUNT, alarm="orange")
    return panel.mappings(in_words({0: "Measured", 1: "SIMULATED"}))


def headlines(gpus: Scope, nodes: Scope) -> list[stat.Panel]:
    return [
        figure("Used", "As nvidia-smi shows it.", f"sum({gpus.used})", BYTES),
        figure("Free", "What can still be allocated.", f"sum({gpus.free})", BYTES),
        figure(
            "Reclaimable cache",
            "Held by pools but not live. Only jobs with the agent report it.",
            f"sum({gpus.owners.cached})",
            BYTES,
        ).no_value("No pools"),
        figure("Held idle", IDLE, f"sum({gpus.owners('workload_gpu_memory_idle_bytes')})", BYTES).no_value(
            "Not known"
        ),
        figure(
            "OOMs",
            "Workloads that ran out of GPU or host memory in the time range, and did not catch that.",
            f"count({by_workload(nodes.last_ooms)}) or 0 * max({nodes('nvml_up')})",
            COUNT,
            alarm="orange",
        ),
        figure("GPUs down", "GPUs that do not answer.", f"sum(1 - {gpus('gpu_up')})", COUNT, alarm="red"),
    ]


def ledger(title: str, gpus: Scope) -> timeseries.Panel:
    layers = [
        ("Driver", gpus("gpu_memory_driver_reserved_bytes"), "#8e8e8e"),
        ("Unattributed", gpus("gpu_memory_unattributed_bytes"), "red"),
        ("Outside pools", gpus.outside_pools, "purple"),
        ("Live in pools", gpus.live, "blue"),
        ("Cached in pools", gpus.cached, "yellow"),
        ("Free", gpus.free, "#73bf6940"),
    ]
    description = "The layers add up to the capacity. All memory of a job without the agent is outside pools."
    panel = stacked(graph(title, description, BYTES, {name: f"sum({query})" for name, query, _ in layers}))
    for name, _, color in layers:
        paint(panel, name, color)
    return panel


def faults(gpus: Scope, width: int) -> timeseries.Panel:
    counts = {
        "Failed allocations": f"sum({gpus.events('oom_events_total')})",
        "Xid errors": f"sum({gpus.events('xid_events_total')})",
        "GPUs down": f"sum(1 - {gpus('gpu_up')})",
    }
    description = "An event shows for a few points. `gpumemd incidents` on the node explains each one."
    return graph("Faults", description, COUNT, counts, width).decimals(0).axis_soft_max(1)


def recent_ooms(nodes: Scope) -> table.Panel:
    last = by_workload(nodes.last_ooms, "instance", "gpu", "cause", "outcome", combine="max")
    description = "Of a GPU or the host, in the time range. `gpumemd incidents` on the node tells more."
    return listing("Recent OOMs", description, [Column("Last", last, AGO)])


def recent_xids(gpus: Scope) -> table.Panel:
    last = f"max by (instance, gpu, code, kind, meaning) ({gpus.latest('last_xid_timestamp_seconds')})"
    return listing("Recent Xids", "Each code of the time range, once.", [Column("Last", last, AGO)], width=24)


def hardware(title: str, description: str, gpus: Scope, only_faulty: bool = False) -> table.Panel:
    def each(series: str) -> str:
        return f"sum by (instance, gpu) ({series})"

    def ecc(kind: str) -> str:
        return each(gpus.where(f'kind="{kind}"')("gpu_ecc_errors_total"))

    hardware_xids = gpus.where('kind="hardware"').latest("last_xid_timestamp_seconds")
    signs = [
        Column("Uncorrected ECC errors", ecc("uncorrected"), COUNT),
        Column("Remap failed", each(gpus("gpu_row_remap_failed")), YES_NO),
        Column("Remap pending", each(gpus("gpu_row_remap_pending")), YES_NO),
        Column("Down", each(f"1 - {gpus('gpu_up')}"), YES_NO),
        Column("Last hardware Xid", f"max by (instance, gpu) ({hardware_xids})", AGO),
    ]
    columns = [
        *signs,
        Column("Xid errors", each(gpus.events("xid_events_total", "$__range")), COUNT),
        Column("Corrected ECC errors", ecc("corrected"), COUNT),
        Column("Remapped rows", each(gpus("gpu_remapped_rows")), COUNT),
        Column("Temperature", each(gpus("gpu_temperature_celsius")), "celsius"),
    ]
    if only_faulty:
        faulty = " or ".join(f"{sign.query} > 0" for sign in signs)
        columns = [column._replace(query=f"{column.query} and ({faulty})") for column in columns]
    counted = "Xid errors are those of the time range, and ECC errors those since the driver loaded."
    return listing(title, f"{description} {counted}", columns, width=24)
