"""The panels that both dashboards have."""

from grafana_foundation_sdk.builders import dashboard, stat, table, timeseries

from deploy.grafana.parts import (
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
from deploy.grafana.queries import Scope

WORKLOAD = "A workload is a pod's container, else a Slurm job, else a container, else a user."


def owner_filters(nodes: Scope) -> list[dashboard.QueryVariable]:
    held = nodes("workload_gpu_memory_bytes")
    return [choice("namespace", "Namespace", held), choice("user", "User", held)]


def origin(nodes: Scope) -> stat.Panel:
    description = "Simulated figures, as from `gpumemd serve --demo`, are made up."
    panel = figure("Data", description, f"max({nodes('simulated')})", COUNT, alarm="orange")
    return panel.mappings(in_words({0: "Measured", 1: "SIMULATED"}))


def headlines(gpus: Scope) -> list[stat.Panel]:
    return [
        figure("Used", "As nvidia-smi shows it.", f"sum({gpus.used})", BYTES),
        figure("Free", "What can still be allocated.", f"sum({gpus.free})", BYTES),
        figure(
            "Reclaimable cache",
            "Held by pools but not live. Only jobs with the agent report it.",
            f"sum({gpus.owners.cached})",
            BYTES,
        ).no_value("No pools"),
        figure(
            "Held idle",
            "Held by workloads that were not seen to run a kernel in the last 15 minutes.",
            f"sum({gpus.owners.held_idle})",
            BYTES,
        ).no_value("None seen"),
        figure(
            "OOMs",
            "Failed allocations in the time range. Only jobs with the agent report them.",
            f"sum({gpus.events('oom_events_total', '$__range')})",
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
        "OOMs": f"sum({gpus.events('oom_events_total')})",
        "Xid errors": f"sum({gpus.events('xid_events_total')})",
        "GPUs down": f"sum(1 - {gpus('gpu_up')})",
    }
    description = "An event shows for a few points. `gpumemd incidents` on the node explains each one."
    return graph("Faults", description, COUNT, counts, width).decimals(0).axis_soft_max(1)


def hardware(title: str, description: str, gpus: Scope, only_faulty: bool = False) -> table.Panel:
    def each(series: str) -> str:
        return f"sum by (instance, gpu) ({series})"

    def ecc(kind: str) -> str:
        return each(Scope(f'{gpus.selector}, kind="{kind}"')("gpu_ecc_errors_total"))

    signs = [
        Column("Uncorrected ECC errors", ecc("uncorrected"), COUNT),
        Column("Remap failed", each(gpus("gpu_row_remap_failed")), YES_NO),
        Column("Remap pending", each(gpus("gpu_row_remap_pending")), YES_NO),
        Column("Down", each(f"1 - {gpus('gpu_up')}"), YES_NO),
        Column("Xid errors", each(gpus.events("xid_events_total", "$__range")), COUNT),
    ]
    columns = [
        *signs,
        Column("Corrected ECC errors", ecc("corrected"), COUNT),
        Column("Remapped rows", each(gpus("gpu_remapped_rows")), COUNT),
        Column("Temperature", each(gpus("gpu_temperature_celsius")), "celsius"),
    ]
    if only_faulty:
        faulty = " or ".join(f"{sign.query} > 0" for sign in signs)
        columns = [column._replace(query=f"{column.query} and ({faulty})") for column in columns]
    counted = "Xid errors are those of the time range, and ECC errors those since the driver loaded."
    return listing(title, f"{description} {counted}", columns, width=24)
