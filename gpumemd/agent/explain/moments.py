"""Explanations of one moment: a failed allocation, the error that ends a job, or the present."""

import sys
from dataclasses import replace

from gpumemd.agent.explain import jax, pytorch, stacks
from gpumemd.agent.explain.pause import Look
from gpumemd.agent.explain.torch_allocator import TorchAllocator
from gpumemd.explanation import Explanation, JobInternals

_HURRIED_SECONDS = 0.01  # The job may catch the error, and is waiting to go on.


def at_failure(device: int) -> Explanation:
    stack, threads = stacks.stack_from(sys._getframe()), stacks.thread_stacks()
    if sys.modules["torch"]._C._current_graph_task_id() >= 0 and not stacks.is_in_backward(stack):
        # This is autograd's thread. The one that called backward is waiting for it.
        stack += next((caller for caller in threads if stacks.is_in_backward(caller)), [])
    return _of_pytorch(device, Look(stack, threads, _HURRIED_SECONDS))


def at_error(error: BaseException, framework: str | None, device: int | None, live_bytes: int) -> Explanation:
    """The traceback's frames keep their variables, so the memory is much as it was."""
    look = Look(stacks.stack_of_traceback(error.__traceback__), stacks.thread_stacks())
    if framework == "pytorch":
        look.live_at_failure = {} if device is None else {device: live_bytes}
        return replace(_of_pytorch(device, look), after_unwinding=True)
    backend = jax.started_backend() if framework == "jax" else None
    return _choose(jax.explain(backend, look) if backend else {}, device, look)


def at_present(for_growth: bool = False) -> list[tuple[int, Explanation]]:
    look, found = Look.at_present(), []
    look.for_growth = for_growth
    if backend := jax.started_backend():
        found += list(jax.explain(backend, look).items())
    if allocator := TorchAllocator.started():
        found += pytorch.explain(allocator, allocator.devices(), look).items()
    return found


def _of_pytorch(device: int | None, look: Look) -> Explanation:
    if not (allocator := TorchAllocator.started()):
        return _choose({}, device, look)
    devices = allocator.devices() if device is None else [device]
    return _choose(pytorch.explain(allocator, devices, look), device, look)


def _choose(by_device: dict[int, Explanation], device: int | None, look: Look) -> Explanation:
    """Where it is not clear which device failed, only the line is."""
    if device is None and len(by_device) == 1:
        (device,) = by_device
    if device in by_device:
        return by_device[device]
    return Explanation(phase=stacks.phase_of(look.stack), private=JobInternals(look.where))
