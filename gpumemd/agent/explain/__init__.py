"""Looks inside the job: what is in its GPU memory, and which line or variable holds it.

Every entry point returns the records of `gpumemd.explanation` as plain data, and keeps nothing of the job's.
Devices are CUDA ordinals. A thread of the agent's must be in relaxed capture mode before it calls in.
"""

from dataclasses import asdict
from typing import Any

from gpumemd.agent.explain import growth, moments
from gpumemd.agent.explain.pause import FailureBudget, job_paused, sleep
from gpumemd.agent.explain.peak import POLL_SECONDS, PeakRecorder
from gpumemd.agent.isolation import Wait

__all__ = ["POLL_SECONDS", "PeakRecorder", "explain_error", "explain_failure", "explain_now", "record_growth"]

_budget = FailureBudget()


def explain_failure(device: int) -> dict[str, Any] | None:
    """An `Explanation`, from PyTorch's observer in the failing thread. None if the last was too recent."""
    if not _budget.allows:
        return None
    with _budget.spending(), job_paused():
        return asdict(moments.at_failure(device))


def explain_error(
    error: BaseException, framework: str | None, device: int | None = None, live_bytes: int = 0
) -> dict[str, Any]:
    """An `Explanation` of the error that ends the job. Only "pytorch" and "jax" get more than the line.

    `live_bytes` is what PyTorch had allocated when it failed, where that is known.
    """
    with job_paused():
        return asdict(moments.at_error(error, framework, device, live_bytes))


def explain_now() -> list[tuple[int, dict[str, Any]]]:
    """An `Explanation` for each framework on each device that it uses."""
    with job_paused():
        return [(device, asdict(explanation)) for device, explanation in moments.at_present()]


def record_growth(seconds: float, wait: Wait = sleep) -> list[tuple[int, dict[str, Any]]]:
    """Waits that long, then gives a `RecordedGrowth` for each framework on each device."""
    return [(device, asdict(grown)) for device, grown in growth.watch(seconds, wait)]
