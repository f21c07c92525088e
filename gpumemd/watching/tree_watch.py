"""The peaks of one tree of processes, which the engine follows as a job."""

import time

from gpumemd.accounting import events
from gpumemd.accounting.series import Outline
from gpumemd.accounting.tracked import TrackedGpu, TrackedProcess
from gpumemd.sampling.host.records import NOBODY, HostProcess
from gpumemd.sampling.readings import highest
from gpumemd.watching.blind_spots import blind_spot
from gpumemd.watching.feeder import Feeder
from gpumemd.watching.messages import GpuPeak, Peaks, ProcessPeak, Watch

_LOOK_AROUND_SECONDS = 0.1
_SHORTEST_HOST_SECONDS = 0.004  # Host memory is touched page by page, and so moves little in less.
_MOST_TIME_SHARE = 0.05  # A large tree is measured less often.
_MOST_ENDED = 20  # Of those that never used a GPU, only the largest are remembered.
_FIRST_STEP_SECONDS, MOST_STEPS = 0.025, 240


def new_outline(start: float) -> Outline:
    outline = Outline(_FIRST_STEP_SECONDS, MOST_STEPS)
    outline.add(start, 0)
    return outline


class TreeWatch:
    """The engine's peak window must be endless."""

    def __init__(self, feeder: Feeder, order: Watch) -> None:
        self._feeder, self._engine, self._order = feeder, feeder.engine, order
        host = feeder.table.watch(order.pid, order.itself, order.descendants, order.host)
        now = feeder.tell_time()
        self.job = self._engine.jobs.open(host, NOBODY, now.monotonic, now)
        self.gpu_outline, self.host_outline = new_outline(now.monotonic), new_outline(now.monotonic)
        self.note: str | None = None  # The first reason why a GPU figure may be short.
        self._on_gpu: dict[HostProcess, TrackedProcess] = {}
        self._ended: list[HostProcess] = []
        self._has_unknown_sizes = False
        self._next_measure = self._next_look_around = 0.0
        feeder.listeners.append(self._hear)

    def _hear(self, event: events.Event) -> None:
        match event:
            case events.LevelChanged(gpu, when) if gpu.level:
                self._has_unknown_sizes |= self.job.gpu_bytes is None and bool(self.job.processes)
                self.gpu_outline.add(when, self.job.gpu_bytes or 0)
            case events.ProcessAppeared(process) if process.host and process in self.job.processes:
                self._on_gpu[process.host] = process
            case events.GpuLost(gpu, reason):
                self.note = self.note or f"GPU {gpu.index} failed: {reason}"

    def measure_host(self, at_once: bool = False, wait: bool = False) -> float:
        """If it is due. Returns the seconds until it is due again."""
        now, cpu_before = time.monotonic(), time.thread_time()
        if at_once or now >= self._next_measure:
            look_around = at_once or now >= self._next_look_around
            self._feeder.table.refresh_watched(look_around, wait)
            self._feeder.tell_time()
            self._engine.note_host(self.job)
            self._remember(self.job.host.departed)
            self.host_outline.add(now, self.job.host.memory_bytes or 0)
            affordable = (time.thread_time() - cpu_before) / _MOST_TIME_SHARE
            if look_around:
                self._next_look_around = now + max(_LOOK_AROUND_SECONDS, min(affordable, 1))
            else:  # Just under a whole interval, so that it goes with the GPUs' next tick.
                self._next_measure = now + max(0.9 * self._order.interval, _SHORTEST_HOST_SECONDS, affordable)
            if not self._order.host:
                self._next_measure = self._next_look_around
        return max(self._next_measure - time.monotonic(), _SHORTEST_HOST_SECONDS)

    def _remember(self, departed: list[HostProcess]) -> None:
        if departed:
            self._ended += [process for process in departed if process not in self._on_gpu]
            self._ended = sorted(self._ended, key=lambda process: -(process.peak_bytes or 0))[:_MOST_ENDED]

    def processes(self) -> list[HostProcess]:
        """The members, and those of the past that are remembered."""
        return list(dict.fromkeys((*self._on_gpu, *self._ended, *self.job.host.members.values())))

    def peaks(self) -> Peaks:
        node, tally = self._engine.node, self.job.current_tally()
        note = self.note or blind_spot(node)
        if self._has_unknown_sizes:
            note = note or "the driver does not know the processes' sizes"
        # What could not be watched may be what was used, so nothing seen is not "nothing used".
        is_known = not self._has_unknown_sizes and bool(tally.peak_gpu_bytes or not note)
        return Peaks(
            (tally.peak_gpu_bytes or 0) if is_known else None,
            tally.peak_host_bytes,
            tuple(self._on(gpu, gpu.uuid, is_known) for gpu in node.gpus if gpu.uuid),
            tuple(
                ProcessPeak(each.pid, each.name, self._gpu_peak_of(each), each.peak_bytes)
                for each in self.processes()
            ),
            note,
            self._order.host,
        )

    def _gpu_peak_of(self, process: HostProcess) -> int | None:
        return self._on_gpu[process].tally.peak_gpu_bytes if process in self._on_gpu else None

    def _on(self, gpu: TrackedGpu, uuid: str, is_known: bool) -> GpuPeak:
        tally = self.job.tally
        in_instances = sum(place.peak_bytes or 0 for place in tally.places.values() if place.uuid == uuid)
        own = highest(
            0 if is_known and not gpu.problem else None, min(in_instances, tally.peak_gpu_bytes or 0) or None
        )
        return GpuPeak(gpu.index, uuid, own if is_known else None, gpu.used.peak(self._engine.now.monotonic))
