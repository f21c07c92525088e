"""Applies what the samplers say to the tracked GPUs and processes."""

from collections.abc import Iterable, Mapping

from gpumemd.accounting import events
from gpumemd.accounting.clock import Now
from gpumemd.accounting.options import EngineOptions
from gpumemd.accounting.series import WindowPeak
from gpumemd.accounting.tallies import ProcessTally
from gpumemd.accounting.tracked import Moment, TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.protocol import uuid_key
from gpumemd.sampling import readings
from gpumemd.sampling.host.records import NOBODY, HostProcess
from gpumemd.sampling.readings import GpuReading, Level, PidMatch, Sizes, highest, total

_STALE_AFTER_SECONDS = 4.5  # Time enough to replace a sampler that hangs on another GPU.
_MOST_XID_CODES = 32
RECENT_SECONDS = 5.0

FOREIGN_PIDS = "this driver lists the host's PIDs, and gpumemd has a PID namespace of its own"
NO_LIST = "the driver does not list this GPU's processes"

Found = Mapping[int, HostProcess]


class Node:
    def __init__(self, options: EngineOptions, emit: events.Emit) -> None:
        self._options, self._emit = options, emit
        self.gpus: list[TrackedGpu] = []
        self.processes: dict[int, TrackedProcess] = {}
        self.nvml_up = False
        self.driver_starts = 0
        self.problem: str | None = None
        self.lost_access = False
        self.driver_version: str | None = None
        self.pid_match: PidMatch = "same"
        self.sampled_at: float | None = None
        self.last_look = 0.0
        self.gap_microseconds = WindowPeak(options.peak_window)
        self.earlier_xids: dict[str, dict[int, float]] = {}  # By UUID, from before a restart.
        self._by_uuid: dict[str, TrackedGpu] = {}
        self._by_index: dict[int, TrackedGpu] = {}
        self._notices: set[str] = set()

    def find_gpu(self, uuid: str | None) -> TrackedGpu | None:
        """The GPU with this UUID, or with a MIG instance that has it."""
        return self._by_uuid.get(uuid_key(uuid)) if uuid else None

    def strangers(self, message: readings.Message | None = None) -> set[int]:
        """The PIDs to look for on the host: the message's new ones, or else those that were not found."""
        if self.pid_match == "foreign":
            return set()
        match message:
            case None:
                return {pid for pid, process in self.processes.items() if not process.host}
            case readings.Levels(levels):
                pass
            case readings.Sample(gpus):
                levels = [reading.level for reading in gpus]
            case _:
                return set()
        return set().union(*(level.processes or () for level in levels)) - self.processes.keys()

    def apply(self, message: readings.Message, found: Found, now: Now) -> None:
        match message:
            case readings.Levels(changes):
                for level in changes:
                    self._apply_level(self._by_uuid[uuid_key(level.uuid)], level, found, now)
            case readings.Sample():
                self._apply_sample(message, found, now)
            case readings.GpuOpened():
                self._gpu_opened(message, now.monotonic)
            case readings.GpuFailed(index, reason):
                self._gpu_failed(self._by_index.get(index) or self._add_gpu(index), reason, now.monotonic)
            case readings.Xid(uuid, code):
                self._count_xid(self._by_uuid[uuid_key(uuid)], code, now)
            case readings.DriverStarted(version):
                self._driver_started(version)
            case readings.DriverFailed():
                self._driver_failed(message, now.monotonic)
            case readings.Notice(text):
                self._notice(text)

    def _notice(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self._emit(events.LogLine(text))

    def _count_xid(self, gpu: TrackedGpu, code: int, now: Now) -> None:
        gpu.xid_events += 1
        gpu.last_xids[code] = round(now.unix, 3)
        if len(gpu.last_xids) > _MOST_XID_CODES:
            del gpu.last_xids[min(gpu.last_xids, key=gpu.last_xids.__getitem__)]
        self._emit(events.XidRaised(gpu, code))

    def _driver_started(self, version: str | None) -> None:
        self.driver_starts += 1
        if not self.nvml_up:
            self._emit(events.LogLine(f"NVML is up, with driver {version}", is_warning=False))
        self.nvml_up, self.problem, self.lost_access, self.driver_version = True, None, False, version

    def _driver_failed(self, failure: readings.DriverFailed, now: float) -> None:
        self.lost_access = failure.access_lost and any(gpu.uuid for gpu in self.gpus)
        if self.lost_access:
            advice = (
                "It worked before, so this container has probably lost its access to the devices in a "
                "systemd reload. Only a restart of the container helps."
            )
        elif self.gpus or failure.is_ours:
            advice = "Retrying."
        else:
            advice = "Retrying. Without a GPU, try `gpumemd serve --demo`."
        if failure.reason != self.problem:
            self._emit(events.LogLine(f"NVML is down: {failure.reason.rstrip('.')}. {advice}"))
        self.nvml_up, self.problem, self.driver_version = False, failure.reason, None
        for gpu in self.gpus:
            gpu.problem = gpu.problem or "NVML is down"
            self._forget_figures(gpu, now)

    def _add_gpu(self, index: int) -> TrackedGpu:
        self._by_index[index] = gpu = TrackedGpu(index, self._options.peak_window)
        self.gpus.append(gpu)
        return gpu

    def _gpu_opened(self, opened: readings.GpuOpened, now: float) -> None:
        nameless = next((gpu for gpu in self.gpus if gpu.index == opened.gpu and not gpu.uuid), None)
        gpu = self.find_gpu(opened.uuid) or nameless or self._add_gpu(opened.gpu)
        if nameless and nameless is not gpu:
            self.gpus.remove(nameless)
        gpu.index, gpu.uuid, gpu.name, gpu.pci_bus_id = (
            opened.gpu,
            opened.uuid,
            opened.name,
            opened.pci_bus_id,
        )
        self._by_uuid[uuid_key(opened.uuid)] = self._by_index[opened.gpu] = gpu
        gpu.last_xids = self.earlier_xids.pop(opened.uuid, gpu.last_xids)
        self.gpus.sort(key=lambda gpu: gpu.index)
        if gpu.last_look and not gpu.problem:  # Nobody watched while its sampler was being replaced.
            self.gap_microseconds.touch(now, round((now - gpu.last_look) * 1e6))

    def _gpu_failed(self, gpu: TrackedGpu, reason: str, now: float) -> None:
        if reason != gpu.problem:
            self._emit(events.LogLine(f"GPU {gpu.index} is set aside and will be retried: {reason}"))
        if not gpu.problem:
            self._emit(events.GpuLost(gpu, reason))
        gpu.problem = reason
        self._forget_figures(gpu, now)

    def _forget_figures(self, gpu: TrackedGpu, now: float) -> None:
        gpu.reading = gpu.level = None
        gpu.used.set(now, None)
        gpu.unattributed.set(now, None)
        for holding in gpu.holdings.values():
            holding.memory.set(now, None)
            holding.utilization = None
        self._emit(events.LevelChanged(gpu, now, list(gpu.holdings.values())))

    def _apply_sample(self, sample: readings.Sample, found: Found, now: Now) -> None:
        self.sampled_at = now.unix
        self.last_look = max(self.last_look, sample.last_look)
        if sample.gpus:
            self.gap_microseconds.touch(now.monotonic, round(sample.longest_gap * 1e6))
        elif not self.gpus:
            self._notice("NVML lists no GPU. Any that appear will be found.")
        gpus = [self._by_uuid[uuid_key(reading.level.uuid)] for reading in sample.gpus]
        seconds = min((sample.last_look - gpu.last_look for gpu in gpus if gpu.reading), default=0.0)
        for gpu, reading in zip(gpus, sample.gpus, strict=True):
            if gpu.problem:
                self._emit(events.LogLine(f"GPU {gpu.index} is back", is_warning=False))
            gpu.reading, gpu.problem = reading, None
            gpu.last_look, gpu.longest_gap = sample.last_look, sample.longest_gap
            gpu.usable_bytes = total([reading.memory.used, reading.memory.free]) if reading.memory else None
            for instance in reading.mig:
                self._by_uuid[uuid_key(instance.uuid)] = gpu
            level = reading.level
            if gpu.level is None or (level.time >= gpu.level.time and not level.shows_the_same(gpu.level)):
                self._apply_level(gpu, level, found, now)
            self._apply_process_readings(gpu, reading, now)
        self._count_idleness(gpus, seconds, sample.last_look)
        self._emit(events.GpusSampled(gpus, seconds, sample.last_look))

    def _apply_process_readings(self, gpu: TrackedGpu, reading: GpuReading, now: Now) -> None:
        for instance in reading.mig:
            first = gpu.instance(instance.uuid) or instance
            for holding in filter(None, map(gpu.holdings.get, instance.pids)):
                holding.mig_uuid = holding.tally.mig_uuid = holding.mig_uuid or first.uuid
        for pid, holding in gpu.holdings.items():
            holding.utilization = reading.utilization.get(pid)
            if holding.utilization is not None:
                holding.process.tally.utilization_sum += holding.utilization
                holding.process.tally.utilization_count += 1
            if mark := reading.lifetime_peaks.get(pid):
                self._apply_mark(holding, mark, reading.level.time, now)

    def _apply_mark(self, holding: TrackedHolding, mark: int, when: float, now: Now) -> None:
        host, earlier, holding.driver_mark = holding.process.host, holding.driver_mark, mark
        if earlier is None and not (host and self._options.covers_life(host.started, now.monotonic)):
            if not host or host.started >= self._options.since:  # Too old for the window, not for its record.
                holding.note_peak(mark)
        elif mark > (earlier or 0):
            holding.note_peak(mark)
            holding.memory.touch(when, mark)
            holding.gpu.used.touch(when, mark)
            self._emit(events.MarkRose(holding, mark, when))

    def _count_idleness(self, gpus: list[TrackedGpu], seconds: float, when: float) -> None:
        for process in self.processes.values():
            ratios = [holding.utilization for holding in process.holdings.values()]
            first = next(iter(process.holdings.values()))
            if any(ratios):
                process.tally.idle_seconds = 0
            elif None not in ratios and first.gpu in gpus:  # Its GPUs may be in different samples.
                process.tally.idle_seconds += max(min(seconds, when - first.since), 0)

    def _apply_level(self, gpu: TrackedGpu, level: Level, found: Found, now: Now) -> None:
        changed = self._apply_sizes(gpu, level, found, now)
        gpu.level = level
        gpu.used.set(level.time, level.used)
        if level.unattributed is not None:
            gpu.unattributed.set(level.time, level.unattributed)
        gpu.recent.append(Moment(level, gpu.holdings, now.monotonic))
        horizon = now.monotonic - RECENT_SECONDS - self._options.interval
        while len(gpu.recent) > 1 and gpu.recent[1].received < horizon:
            gpu.recent.popleft()
        self._emit(events.LevelChanged(gpu, level.time, changed))

    def _apply_sizes(self, gpu: TrackedGpu, level: Level, found: Found, now: Now) -> list[TrackedHolding]:
        """Returns the holdings that came, went or have another size."""
        sizes, earlier = level.processes, gpu.holdings
        changed: list[TrackedHolding] = []
        if sizes is not None and sizes.keys() != earlier.keys():
            self._update_holdings(gpu, sizes, level.time, found, now)
            changed += {*earlier.values()} ^ {*gpu.holdings.values()}
        elif gpu.level and sizes == gpu.level.processes:
            return []
        for pid, holding in gpu.holdings.items():
            size = sizes[pid] if sizes else None
            if size != holding.memory.value:
                holding.memory.set(level.time, size)
                holding.changed_at = level.time
                holding.note_peak(size)
                changed.append(holding)
        return changed

    def _update_holdings(self, gpu: TrackedGpu, sizes: Sizes, when: float, found: Found, now: Now) -> None:
        for pid in gpu.holdings.keys() - sizes.keys():
            self._end_holding(gpu.holdings[pid], when)
        newcomers = [pid for pid in sizes if pid not in self.processes]
        for pid in newcomers:
            tally = ProcessTally(pid=pid, owner=NOBODY, first_seen_at=now.unix_at(when))
            self.processes[pid] = TrackedProcess(pid, None, tally)
        self._identify(newcomers, sizes, found)
        arrivals = {}
        for pid in sizes.keys() - gpu.holdings.keys():
            process, baseline = self.processes[pid], 0 if gpu.recent else sizes[pid]
            holding = TrackedHolding(process, gpu, self._options.peak_window, when, baseline)
            arrivals[pid] = process.holdings[gpu] = holding
            holding.note_peak(sizes[pid])
        gpu.holdings = gpu.holdings | arrivals

    def _identify(self, pids: Iterable[int], listed: Iterable[int], found: Found) -> None:
        # In a container, a listed PID that never existed shows that the list may be of another namespace.
        if self.pid_match == "same" or all(pid in found or self.processes[pid].host for pid in listed):
            for pid in filter(found.__contains__, pids):
                self.processes[pid].host = found[pid]
                self._emit(events.ProcessAppeared(self.processes[pid]))

    def _end_holding(self, holding: TrackedHolding, when: float) -> None:
        gpu, process = holding.gpu, holding.process
        gpu.holdings = {pid: kept for pid, kept in gpu.holdings.items() if kept is not holding}
        holding.memory.set(when, None)
        del process.holdings[gpu]
        self._emit(events.HoldingEnded(holding, when))
        if not process.holdings:
            self._emit(events.ProcessLeft(self.processes.pop(process.pid), when))

    def refresh(self, found: Found, now: Now) -> None:
        """Once a sample, when the host has been read: drop what is no longer true."""
        for gpu in self.gpus:
            if gpu.reading and now.monotonic - gpu.last_look > self._options.interval + _STALE_AFTER_SECONDS:
                self._forget_figures(gpu, now.monotonic)
        if found:
            self._identify(self.strangers(), self.processes, found)
        for process in list(self.processes.values()):
            if host := process.host:
                process.tally.peak_host_bytes = highest(process.tally.peak_host_bytes, host.rss_bytes)
                if host.ended:
                    self._bury(process, host, now)

    def _bury(self, process: TrackedProcess, host: HostProcess, now: Now) -> None:
        """While the driver still lists it, its memory counts, unless the PID is another's by now."""
        levels = {gpu: gpu.level for gpu in process.holdings if gpu.level and gpu.level.processes is not None}
        if levels and not host.pid_is_reused:
            return
        for holding in list(process.holdings.values()):
            self._end_holding(holding, now.monotonic)
        for gpu, level in levels.items():
            self._apply_level(gpu, level._replace(time=now.monotonic), {}, now)
