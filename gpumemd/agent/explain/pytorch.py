"""Explains PyTorch's pool on each device."""

import sys
from functools import partial

from gpumemd.agent.explain import stacks
from gpumemd.agent.explain.pause import Look
from gpumemd.agent.explain.search import Search
from gpumemd.agent.explain.torch_allocator import TorchAllocator
from gpumemd.agent.explain.torch_tensors import TorchTensors
from gpumemd.agent.explain.torch_training import training_facts
from gpumemd.explanation import Explanation, JobInternals

DEVICE_TYPE = "cuda"


def explain(allocator: TorchAllocator, devices: list[int], look: Look) -> dict[int, Explanation]:
    torch = sys.modules["torch"]
    allocated = {device: allocator.figure(device, "allocated_bytes") for device in devices}
    graph_pools = allocator.idle_in_graph_pools()
    phase = stacks.phase_of(look.stack)
    # Backward frees saved tensors without the interpreter's lock, so none may be touched meanwhile.
    may_probe = not any(map(stacks.is_in_backward, look.threads))
    explanations = {}
    with torch._C.DisableTorchFunction():
        found = TorchTensors(torch, DEVICE_TYPE, look.deadline)
        search = Search(found, look.deadline)
        search.through_job(look.threads, look.unlikely_seconds)
        cut_short = search.cut_short
        if any(sum(found.tallies[d].sizes.values()) < 0.9 * allocated[d] for d in devices):
            search.through_libraries(look.unlikely_seconds)
        for device in devices:
            tally = found.tallies[device]
            # What autograd saved has no Python object. It is the rest, if there is a graph to have saved it.
            has_graph = phase == "backward" or found.has_live_graph(device, may_probe and phase != "forward")
            live = max(allocated[device], look.live_at_failure.get(device, 0))
            roles = tally.roles(live, has_graph and not cut_short, graph_pools[device])
            holders = tally.holders(
                roles.live_bytes, look.for_growth, found.shape, partial(found.graphs_in, may_probe=may_probe)
            )
            training = training_facts(found, device, roles, look.stack, phase)
            private = JobInternals(look.where, holders)
            explanations[device] = Explanation("pytorch", phase, roles, training, cut_short, private=private)
    return explanations
