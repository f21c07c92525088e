"""Applies what the samplers say to the tracked GPUs and processes."""

import logging
import time
from collections.abc import Iterable
from typing import Protocol

from gpumemd.accounting.series import WindowPeak
from gpumemd.accounting.tracked import Moment, TrackedGpu, TrackedHolding, TrackedProcess
from gpumemd.daemon.settings import Settings
from gpumemd.protocol import uuid_key
from gpumemd.sampling import readings
from gpumemd.sampling.host.identity import Identities
from gpumemd.sampling.readings import GpuReading, Level, Sizes, highest, total

log = logging.getLogger(__name__)

_STALE_AFTER_SECONDS = 4.5  # Time enough to replace a sampler that hangs on another GPU.
RECENT_SECONDS = 5.0


class Witness(Protocol):
    def holding_ended(self, gpu: TrackedGpu, holding: TrackedHolding, when: float) -> None: ...
    def process_ended(self, process: TrackedProcess, when: float) -> None: ...
    def gpu_lost(self, gpu: TrackedGpu, reason: str) -> None: ...
    def xid(self, gpu: TrackedGpu, code: int) -> None: ...


class Node:
    def __init__(self, settings: Settings, identities: Identities, witness: Witness) -> None:
        self._settings, self._identities, self._witness = settings, identities, witness
        self.gpus: list[TrackedGpu] = []
        self.processes: dict[int, TrackedProcess] = {}
        self.nvml_up = False
        self.problem: str | None = None
        self.needs_restart = False
        self.driver_version: str | None = None
        self.driver_uses_other_pids = False
        self.sampled_at: float | None = None
        self.last_look = 0.0
        self.gap_microseconds = WindowPeak(settings.peak_window)
        self._in_container = identities.procfs.in_container()
        self._by_uuid: dict[str, TrackedGpu] = {}
        self._by_index: dict[int, TrackedGpu] = {}
        self._notices: set[str] = set()

    def find_gpu(self, uuid: str | None) -> TrackedGpu | None:
        """The GPU with this UUID, or with a MIG instance that has it."""
        return self._by_uuid.get(uuid_key(uuid)) if uuid else None

    def apply(self, message: readings.Message) -> None:
        match message:
            case readings.Levels(changes):
                for level in changes:
                    self._apply_level(self._by_uuid[uuid_key(level.uuid)], level)
            case readings.Sample():
                self._apply_sample(message)
            case readings.GpuOpened():
                self._gpu_opened(message)
            case readings.GpuFailed(index, reason):
                self._gpu_failed(self._by_index.get(index) or self._add_gpu(index), reason)
            case readings.Xid(uuid, code):
                gpu = self._by_uuid[uuid_key(uuid)]
                gpu.xid_events += 1
                self._witness.xid(gpu, code)
            case readings.DriverStarted(version):
                self._driver_started(version)
            case readings.DriverFailed():
                self._driver_failed(message)
            case readings.Notice(text):
                self._notice(text)

    def _notice(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            log.warning("%s", text)

    def _driver_started(self, version: str | None) -> None:
        if not self.nvml_up:
            log.info("NVML is up, with driver %s", version)
        self.nvml_up, self.problem, self.needs_restart, self.driver_version = True, None, False, version
        self.driver_uses_other_pids = self._identities.procfs.driver_uses_other_pids(version)

    def _driver_failed(self, failure: readings.DriverFailed) -> None:
        self.needs_restart = failure.access_lost and any(gpu.uuid for gpu in self.gpus)
        if self.needs_restart:
            advice = (
                "It worked before, so this container has probably lost its access to the devices in a "
                "systemd reload. Only a restart of the container helps."
            )
        else:
            advice = "Retrying." if self.gpus else "Retrying. Without a GPU, try `gpumemd serve --demo`."
        if failure.reason != self.problem:
            log.warning("NVML is down: %s. %s", failure.reason.rstrip("."), advice)
        self.nvml_up, self.problem, self.driver_version = False, failure.reason, None
        for gpu in self.gpus:
            self._take_down(gpu, "NVML is down")

    def _add_gpu(self, index: int) -> TrackedGpu:
        self._by_index[index] = gpu = TrackedGpu(index, self._settings.peak_window)
        self.gpus.append(gpu)
        return gpu

    def _gpu_opened(self, opened: readings.GpuOpened) -> None:
        nameless = next((gpu for gpu in self.gpus if gpu.index == opened.gpu and not gpu.uuid), None)
        gpu = self.find_gpu(opened.uuid) or nameless or self._add_gpu(opened.gpu)
        if nameless and nameless is not gpu:
            self.gpus.remove(nameless)
        gpu.index, gpu.uuid, gpu.name, gpu.pci_bus_id = opened
        self._by_uuid[uuid_key(opened.uuid)] = self._by_index[opened.gpu] = gpu
        self.gpus.sort(key=lambda gpu: gpu.index)
        if gpu.last_look and not gpu.problem:  # Nobody watched while its sampler was being replaced.
            self._count_gap(time.monotonic() - gpu.last_look)

    def _count_gap(self, seconds: float) -> None:
        self.gap_microseconds.touch(time.monotonic(), round(seconds * 1e6))

    def _gpu_failed(self, gpu: TrackedGpu, reason: str) -> None:
        if reason != gpu.problem:
            log.warning("GPU %d is set aside and will be retried: %s", gpu.index, reason)
        if not gpu.problem:
            self._witness.gpu_lost(gpu, reason)
        gpu.problem = reason
        self._take_down(gpu, reason)

    def _take_down(self, gpu: TrackedGpu, reason: str) -> None:
        gpu.problem = gpu.problem or reason
        self._forget_figures(gpu, time.monotonic())

    def _forget_figures(self, gpu: TrackedGpu, now: float) -> None:
        gpu.reading = gpu.level = None
        for trace in (gpu.used, gpu.unattributed, *(holding.memory for holding in gpu.holdings.values())):
            trace.set(now, None)
        gpu.sum_workloads(now)

    def _apply_sample(self, sample: readings.Sample) -> None:
        self.sampled_at = time.time()
        self.last_look = max(self.last_look, sample.last_look)
        if sample.gpus:
            self._count_gap(sample.longest_gap)
        elif not self.gpus:
            self._notice("NVML lists no GPU. Any that appear will be found.")
        for reading in sample.gpus:
            gpu = self._by_uuid[uuid_key(reading.level.uuid)]
            if gpu.problem:
                log.info("GPU %d is back", gpu.index)
            gpu.reading, gpu.problem = reading, None
            gpu.last_look, gpu.longest_gap = sample.last_look, sample.longest_gap
            gpu.usable_bytes = total([reading.memory.used, reading.memory.free]) if reading.memory else None
            for instance in reading.mig:
                self._by_uuid[uuid_key(instance.uuid)] = gpu
            level = reading.level
            if gpu.level is None or (level.time >= gpu.level.time and level[2:] != gpu.level[2:]):
                self._apply_level(gpu, level)
            self._apply_process_readings(gpu, reading)

    def _apply_process_readings(self, gpu: TrackedGpu, reading: GpuReading) -> None:
        for pid, ratio in reading.utilization.items():
            if holding := gpu.holdings.get(pid):
                holding.process.count_utilization(ratio)
        for pid, peak in reading.lifetime_peaks.items():
            if not (holding := gpu.holdings.get(pid)):
                continue
            process, earlier, holding.lifetime_peak = holding.process, holding.lifetime_peak, peak
            process.peak_gpu = highest(process.peak_gpu, peak)
            # At first sight, the mark may be older than the window.
            is_recent = process.has_just_started(self._settings.peak_window)
            if peak > (earlier or 0) and (earlier is not None or is_recent):
                for trace in (holding.memory, gpu.used, gpu.workloads.get(process.workload)):
                    if trace:
                        trace.touch(reading.level.time, peak)

    def _apply_level(self, gpu: TrackedGpu, level: Level) -> None:
        sizes = level.processes
        if sizes is not None and sizes.keys() != gpu.holdings.keys():
            self._update_holdings(gpu, sizes, level.time)
        for pid, holding in gpu.holdings.items():
            size = sizes[pid] if sizes else None
            if size != holding.memory.value:
                holding.memory.set(level.time, size)
                holding.process.peak_gpu = highest(holding.process.peak_gpu, holding.process.gpu_memory, size)
        gpu.level = level
        gpu.used.set(level.time, level.used)
        if level.unattributed is not None:
            gpu.unattributed.set(level.time, level.unattributed)
        gpu.sum_workloads(level.time)
        gpu.recent.append(Moment(level, gpu.holdings))
        horizon = level.time - RECENT_SECONDS - self._settings.interval
        while len(gpu.recent) > 1 and gpu.recent[1].level.time < horizon:
            gpu.recent.popleft()

    def _update_holdings(self, gpu: TrackedGpu, sizes: Sizes, when: float) -> None:
        for pid in gpu.holdings.keys() - sizes.keys():
            self._end_holding(gpu, pid, when)
        self._meet([pid for pid in sizes if pid not in self.processes], sizes)
        arrivals = {}
        for pid in sizes.keys() - gpu.holdings.keys():
            process, baseline = self.processes[pid], 0 if gpu.recent else sizes[pid]
            holding = TrackedHolding(process, self._settings.peak_window, when, baseline)
            arrivals[pid] = process.holdings[gpu] = holding
            process.gpus_used.add(gpu.index)
        gpu.holdings = gpu.holdings | arrivals

    def _meet(self, newcomers: list[int], listed: Sizes) -> None:
        is_local = bool(newcomers) and self._are_local(listed)
        for pid in newcomers:
            self.processes[pid] = TrackedProcess(pid, self._identities.identify(pid) if is_local else None)

    def _are_local(self, listed: Iterable[int]) -> bool:
        """In a container, a listed PID that never existed shows that the list may be of another namespace."""

        def has_existed(pid: int) -> bool:
            known = self.processes.get(pid)
            return bool((known and known.identity) or self._identities.procfs.stat(pid))

        return not self.driver_uses_other_pids and (not self._in_container or all(map(has_existed, listed)))

    def _end_holding(self, gpu: TrackedGpu, pid: int, when: float) -> None:
        holding = gpu.holdings[pid]
        gpu.holdings = {other: kept for other, kept in gpu.holdings.items() if other != pid}
        holding.memory.set(when, None)
        del holding.process.holdings[gpu]
        self._witness.holding_ended(gpu, holding, when)
        if not holding.process.holdings:
            self._witness.process_ended(self.processes.pop(pid), when)

    def refresh(self, now: float) -> None:
        """Once a sample: read the processes' host side, and drop what is no longer true."""
        for gpu in self.gpus:
            if gpu.reading and now - (gpu.last_look or 0) > self._settings.interval + _STALE_AFTER_SECONDS:
                self._forget_figures(gpu, now)
        nameless = [process for process in self.processes.values() if not process.identity]
        if nameless and self._are_local(self.processes):
            for process in nameless:
                process.identity = self._identities.identify(process.pid)
        for process in list(self.processes.values()):
            if process.refresh():
                if self._settings.pss:
                    process.refresh_shared(self._identities.procfs, now)
            elif process.identity:
                self._bury(process, now)
        for gpu in self.gpus:
            gpu.sum_workloads(now)

    def _bury(self, process: TrackedProcess, now: float) -> None:
        """It has left /proc. While the driver still lists it, its memory counts, unless the PID is reused."""
        listing = [gpu for gpu in process.holdings if gpu.level and gpu.level.processes is not None]
        if listing and not self._identities.procfs.stat(process.pid):
            return
        for gpu in list(process.holdings):
            self._end_holding(gpu, process.pid, now)
        for gpu in listing:
            assert gpu.level
            self._apply_level(gpu, gpu.level._replace(time=now))
