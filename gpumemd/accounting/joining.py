"""Joins the clients' pools to the driver's figures, by process, GPU and moment."""

from gpumemd.accounting.clients import Registry, TrackedClient
from gpumemd.accounting.growth import Growth
from gpumemd.accounting.node import Node
from gpumemd.accounting.tracked import PoolSum, TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.protocol import uuid_key
from gpumemd.sampling.readings import highest, remainder

_REPORT_SECONDS = 1.5  # A client whose pools had changed would have said so by now.


def could_be(node: Node, client: TrackedClient, process: TrackedProcess) -> bool:
    """Whether the process that the driver lists is the client's."""
    if node.pid_match == "foreign" or client.pid != process.pid:
        return False
    if client.host:
        return client.host is process.host
    # It ended before it could be identified, or /proc hides it.
    return not process.host or client.uid in (None, process.host.uid)


def process_of(node: Node, client: TrackedClient) -> TrackedProcess | None:
    process = node.processes.get(client.pid or 0)
    return process if process and could_be(node, client, process) else None


def place(node: Node, uuid: str | None) -> tuple[int | None, str | None]:
    """The GPU's index, if the daemon sees it, and the UUID as the driver spells it."""
    gpu = node.find_gpu(uuid)
    if not (gpu and uuid):
        return None, uuid and ("MIG-" if uuid[:4].upper() == "MIG-" else "GPU-") + uuid_key(uuid)
    is_whole_gpu = uuid == gpu.uuid or uuid_key(uuid) == uuid_key(gpu.uuid or "")
    return gpu.index, gpu.uuid if is_whole_gpu else "MIG-" + uuid_key(uuid)


def pools_on(node: Node, client: TrackedClient, gpu: TrackedGpu) -> PoolSum | None:
    found = None
    for uuid, pools in client.sums.items():
        if node.find_gpu(uuid) is gpu:
            found = pools.plus(found)
    return found


def join(node: Node, registry: Registry, holding: TrackedHolding, now: float) -> None:
    """Give the holding its pools, and note what they show of its needs and its growth."""
    earlier, holding.pools = holding.pools, None
    for client in registry.with_pid(holding.process.pid):
        if could_be(node, client, holding.process) and (own := pools_on(node, client, holding.gpu)):
            holding.pools = own.plus(holding.pools)
    pools, size = holding.pools, holding.memory.value
    if pools and not earlier:  # From now on it is the live memory that is followed.
        holding.growth = Growth()
    if not pools:
        if size is not None and not earlier:
            holding.growth.add(now, size, bool(holding.utilization))
        return
    has_transients = earlier and pools.peak_used > max(earlier.peak_used, pools.used)
    holding.growth.add(now, pools.used, bool(holding.utilization or has_transients))
    tally = holding.tally
    tally.peak_live_bytes = highest(tally.peak_live_bytes, pools.peak_used)
    if pools.peak_reserved is not None:
        tally.peak_reserved_bytes = highest(tally.peak_reserved_bytes, pools.peak_reserved, pools.reserved)
    if (size_then := size_when_read(holding, pools, now)) is not None:
        holding.matched = size_then, pools.reserved
        tally.overhead_bytes = remainder(size_then, pools.reserved) or tally.overhead_bytes


def size_when_read(holding: TrackedHolding, pools: PoolSum, now: float) -> int | None:
    """The driver's figure at a moment when the pools were as reported, if such a moment is known."""
    gpu = holding.gpu
    if not pools.is_dated:  # It was read before it arrived, and the watcher sees a change a look later.
        is_current = holding.changed_at <= pools.at + min(gpu.longest_gap, _REPORT_SECONDS)
    else:
        is_current = holding.changed_at <= pools.at and pools.since + gpu.longest_gap <= gpu.last_look
    if is_current or min(now, gpu.last_look) - max(holding.changed_at, pools.since) > _REPORT_SECONDS:
        return holding.memory.value
    if pools.at + gpu.longest_gap > gpu.last_look:
        return None
    sizes = {moment.size_of(holding) for moment in gpu.moments_between(pools.at, pools.at + gpu.longest_gap)}
    return sizes.pop() if len(sizes) == 1 else None


def outside_pools(holding: TrackedHolding) -> int | None:
    """Unknown while the driver's figure and the pools' are of different moments."""
    pools, size = holding.pools, holding.memory.value
    return remainder(size, pools.reserved) if pools and holding.matched == (size, pools.reserved) else None
