"""Why a process's GPU figures cannot be known."""

from gpumemd.accounting.node import FOREIGN_PIDS, NO_LIST, Node


def blind_spot(node: Node) -> str | None:
    if node.problem:
        return f"NVML is down: {node.problem}"
    if not node.gpus:
        return "NVML lists no GPU" if node.sampled_at else "NVML hung while it started"
    if node.pid_match == "foreign":
        return FOREIGN_PIDS
    for gpu in node.gpus:
        if gpu.problem:
            return f"GPU {gpu.index} failed: {gpu.problem}"
        if gpu.level and gpu.level.processes is None:
            return NO_LIST
    if (
        node.pid_match == "translated"
        and node.processes
        and not any(each.host for each in node.processes.values())
    ):
        return "the driver lists PIDs that are not in this PID namespace"
    return None
