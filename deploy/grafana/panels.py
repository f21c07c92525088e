"""The panels that both dashboards have."""

from grafana_foundation_sdk.builders import stat, timeseries

from deploy.grafana.parts import BYTES, COUNT, figure, graph, in_words, paint, stacked
from deploy.grafana.queries import Scope

WORKLOAD = "A workload is a pod's container, else a Slurm job, else a container, else a user."


def origin(nodes: Scope) -> stat.Panel:
    description = "Simulated figures, as from `gpumemd serve --demo`, are made up."
    panel = figure("Data", description, f"max({nodes('simulated')})", COUNT, alarm="orange")
    return panel.mappings(in_words({0: "Measured", 1: "SIMULATED"}))


def headlines(gpus: Scope) -> list[stat.Panel]:
    return [
        figure("Used", "As nvidia-smi shows it.", f"sum({gpus('gpu_memory_used_bytes')})", BYTES),
        figure("Free", "What can still be allocated.", f"sum({gpus('gpu_memory_free_bytes')})", BYTES),
        figure(
            "Reclaimable cache",
            "Held by pools but not live. Only jobs with the agent report it.",
            f"sum({gpus.cached})",
            BYTES,
        ).no_value("No pools"),
        figure(
            "Held idle",
            "Held by workloads that were not seen to run a kernel in the last 15 minutes.",
            f"sum({gpus.held_idle})",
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
        ("Free", gpus("gpu_memory_free_bytes"), "#73bf6940"),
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
