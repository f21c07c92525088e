"""The record of each process that left its last GPU, which waits a moment for its exit status."""

from collections.abc import Iterator

from gpumemd.accounting.tallies import ProcessTally
from gpumemd.accounting.tracked import TrackedProcess
from gpumemd.model import Exit, PeakOnGpu
from gpumemd.sampling.host.records import HostProcess

_STATUS_SECONDS = 2.0
_LONGEST_EXIT_SECONDS = 60.0  # The kernel takes a while to free a large process.
_LAST_WORDS_SECONDS = 0.1  # Its agent's last report may still be unread.


def has_settled(host: HostProcess | None, left_at: float, now: float) -> bool:
    """Whether waiting longer would tell no more of how a process ended. It may also live on without a GPU."""
    if not host or host.ended:
        return now >= left_at + _LAST_WORDS_SECONDS or (host is not None and host.exit_status is not None)
    return now >= left_at + (_LONGEST_EXIT_SECONDS if host.exiting else _STATUS_SECONDS)


def current_tally(process: TrackedProcess) -> ProcessTally:
    process.tally.name, process.tally.owner = process.name, process.owner
    return process.tally


def exit_record(tally: ProcessTally, ended_at: float, status: int | None, simulated: bool) -> Exit:
    places, samples = sorted(tally.places.values(), key=lambda place: place.gpu), tally.utilization_count
    return Exit(
        pid=tally.pid,
        name=tally.name,
        owner=tally.owner,
        job_id=tally.job_id,
        gpus=tuple(place.gpu for place in places),
        started_at=tally.started_at,
        first_seen_at=tally.first_seen_at,
        ended_at=max(ended_at, tally.first_seen_at),
        peak_gpu_bytes=tally.peak_gpu_bytes,
        peaks_by_gpu=tuple(
            PeakOnGpu(gpu=place.gpu, uuid=place.uuid, mig_uuid=place.mig_uuid, peak_bytes=place.peak_bytes)
            for place in places
        ),
        peak_host_bytes=tally.peak_host_bytes,
        exit_status=status,
        mean_utilization_ratio=round(tally.utilization_sum / samples, 4) if samples else None,
        unwatched_seconds=round(tally.unwatched_seconds, 1) or None,
        simulated=simulated,
    )


class Departures:
    def __init__(self) -> None:
        self._left_at: dict[TrackedProcess, float] = {}

    def __iter__(self) -> Iterator[TrackedProcess]:
        return iter(self._left_at)

    def add(self, process: TrackedProcess, when: float) -> None:
        self._left_at[process] = when

    def take_settled(self, now: float, final: bool) -> Iterator[tuple[TrackedProcess, float]]:
        for process, when in list(self._left_at.items()):
            if final or has_settled(process.host, when, now):
                yield process, self._left_at.pop(process)
