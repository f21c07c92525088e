"""The host's processes that matter, each with its job."""

import contextlib
import time
from collections.abc import Iterable

from gpumemd.model import HostMeasure
from gpumemd.sampling.children.process import OWN_PROCESS_NAMES
from gpumemd.sampling.host.background import BackgroundReader
from gpumemd.sampling.host.cgroup_memory import MemoryCgroup
from gpumemd.sampling.host.cgroups import parse_cgroups
from gpumemd.sampling.host.forest import Forest
from gpumemd.sampling.host.job_meter import JobMeter
from gpumemd.sampling.host.lineage import Relative
from gpumemd.sampling.host.owners import Owners
from gpumemd.sampling.host.process import ProcessReader, process_key
from gpumemd.sampling.host.procfs import ProcFs
from gpumemd.sampling.host.records import HostJob, HostProcess

CGROUP_ROOT = "/sys/fs/cgroup"


class ProcessTable:
    def __init__(
        self, procfs: ProcFs, owners: Owners, cgroup_root: str = CGROUP_ROOT, pss: bool = False
    ) -> None:
        self.procfs, self.owners, self._cgroup_root, self._pss = procfs, owners, cgroup_root, pss
        self.earlier_jobs: dict[str, str] = {}  # By process key, from before a restart.
        self._background = BackgroundReader()
        self._forest = Forest(procfs)
        self._readers: dict[int, ProcessReader] = {}
        self._on_gpu: set[ProcessReader] = set()
        self._untraced: set[ProcessReader] = set()  # Their jobs are guesses until their lineage is read.
        self._meters: dict[str, JobMeter] = {}
        self._watched: JobMeter | None = None
        self._kills_on_machine = procfs.machine_oom_kills()

    def watch(self, pid: int, itself: bool, descendants: bool, measure: HostMeasure | None) -> HostJob:
        """Take these processes for one job, whatever their cgroups. No other job is measured from now on."""
        self._watched = meter = JobMeter(HostJob("watched", measure), self.procfs, descendants)
        if not itself:
            meter.outside_root = pid
        elif reader := self._open(pid):
            meter.add(reader)
        placement = parse_cgroups(self.procfs.cgroups(pid))
        meter.watch_cgroup(
            MemoryCgroup.find(self._cgroup_root, placement.memory_path, placement.is_v1), False
        )
        return meter.job

    def find(self, pid: int, on_gpu: bool = False) -> HostProcess | None:
        """The process that has this PID now. It stays fresh for as long as `refresh` is given it."""
        with contextlib.suppress(OSError):  # Out of descriptors: the caller asks again.
            reader = self._open(pid)
            if reader and (reader.is_identified or reader.identify(self.owners)):
                if not reader.process.job:
                    self._place(reader)
                if on_gpu and reader not in self._on_gpu:
                    self._on_gpu.add(reader)
                    self._adopt_descendants(reader)
                return reader.process
        return None

    def _open(self, pid: int) -> ProcessReader | None:
        if known := self._readers.get(pid):
            known.refresh(time.monotonic())
            if not known.process.pid_is_reused:
                return known
            self._close(pid)
        if stat := self.procfs.stat(pid):
            self._readers[pid] = ProcessReader(self.procfs, self._background, pid, stat)
        return self._readers.get(pid)

    def _close(self, pid: int) -> None:
        reader = self._readers.pop(pid)
        reader.close()
        self._on_gpu.discard(reader)
        self._untraced.discard(reader)

    # Which job a process belongs to.

    def job_of_slurm(self, number: str) -> HostJob:
        return self._meter(f"slurm:{number}", can_resume=True).job

    def _meter(self, key: str, can_resume: bool = False) -> JobMeter:
        if key not in self._meters:
            self._meters[key] = JobMeter(HostJob(key, can_resume=can_resume), self.procfs)
        return self._meters[key]

    def _place(self, reader: ProcessReader) -> None:
        owner, placement, pid = reader.process.owner, reader.placement, reader.process.pid
        if self._watched:
            if pid not in self._watched.readers:
                self._find_members([self._watched])
            if pid in self._watched.readers:
                reader.process.job = self._watched.job
                return
        if owner.slurm_job:
            meter = self._meter(f"slurm:{owner.slurm_job}", can_resume=True)
        elif owner.container_id or owner.pod:
            # Anyone can name a cgroup after another's container, but not run in it as that user.
            maker = f":{reader.process.uid}" if placement.self_made else ""
            meter = self._meter(f"container:{owner.container_id or owner.pod}{maker}", can_resume=True)
        else:
            self._place_by_lineage(reader)
            return
        self._move(reader, meter)
        path = placement.job_path(owner.container_id)
        meter.watch_cgroup(MemoryCgroup.find(self._cgroup_root, path, placement.is_v1), is_own=True)

    def _place_by_lineage(self, reader: ProcessReader) -> None:
        lineage, placement = reader.lineage, reader.placement
        earlier = self.earlier_jobs.get(reader.process.key)  # What started it may be gone by now.
        if not lineage:
            self._untraced.add(reader)
            self._move(reader, self._meter(earlier or reader.process.key))
            return
        self._untraced.discard(reader)
        elder = next(filter(None, map(self._job_on_gpu, reversed(lineage.ancestors))), None)
        meter = elder or self._meter(earlier or lineage.group or process_key(self.procfs, *lineage.root))
        self._move(reader, meter)
        if not elder and (root := self._open(lineage.root.pid)):
            meter.add(root)
        cgroup = MemoryCgroup.find(self._cgroup_root, placement.memory_path, placement.is_v1)
        meter.watch_cgroup(
            cgroup, is_own=bool(cgroup and cgroup.limit() and self._is_alone_in(cgroup, meter))
        )

    def _is_alone_in(self, cgroup: MemoryCgroup, meter: JobMeter) -> bool:
        """As under `systemd-run --scope`. The processes that started the job may be there too."""
        self._find_members([meter])
        lineages = filter(None, (reader.lineage for reader in meter.readers.values()))
        others = cgroup.pids() - meter.readers.keys() - {up.pid for each in lineages for up in each.ancestors}
        return all(stat.command in OWN_PROCESS_NAMES for stat in filter(None, map(self.procfs.stat, others)))

    def _job_on_gpu(self, relative: Relative) -> JobMeter | None:
        reader = self._readers.get(relative.pid)
        if reader in self._on_gpu and reader and reader.stat.start_ticks == relative.stat.start_ticks:
            return self._meters.get(reader.process.job.key) if reader.process.job else None
        return None

    def _adopt_descendants(self, parent: ProcessReader) -> None:
        """A child can reach the GPU before its parent does."""
        for reader in self._on_gpu:
            job, ancestors = reader.process.job, reader.lineage.ancestors if reader.lineage else ()
            is_by_lineage = job and not job.can_resume and job.key in self._meters
            if is_by_lineage and any(each.pid == parent.process.pid for each in ancestors):
                self._place_by_lineage(reader)

    def _move(self, reader: ProcessReader, meter: JobMeter) -> None:
        process = reader.process
        if process.job and process.job is not meter.job and process.job.key in self._meters:
            self._meters[process.job.key].remove(process.pid)
        process.job = meter.job
        meter.add(reader)

    # Keeping them fresh.

    def _find_members(self, meters: Iterable[JobMeter]) -> None:
        if trees := [meter for meter in meters if meter.with_children]:
            self._forest.refresh()
        for meter in trees:
            meter.find_members(self._forest, lambda pid: self._readers.get(pid) or self._open(pid))

    def refresh(self, processes: Iterable[HostProcess], jobs: Iterable[HostJob]) -> None:
        """Read these processes and jobs again, and forget all others."""
        now, wanted = time.monotonic(), {process.pid for process in processes}
        keys = {job.key for job in jobs}
        keys.update(
            job.key for pid in wanted & self._readers.keys() if (job := self._readers[pid].process.job)
        )
        self._meters = {key: meter for key, meter in self._meters.items() if key in keys}
        meters = [self._watched] if self._watched else list(self._meters.values())
        members = {pid for meter in meters for pid in meter.readers}
        for pid in self._readers.keys() - wanted - members:
            self._close(pid)
        for pid, reader in self._readers.items():
            if not (self._watched and pid in members):
                reader.refresh(now)
            if self._pss and reader in self._on_gpu:
                reader.refresh_shared(now)
        for reader in [each for each in self._untraced if each.lineage]:
            self._place_by_lineage(reader)
        self._background.keep_going()
        if not self._watched:
            self._find_members(meters)
            self._measure(meters, look_for_kills=True)

    def refresh_watched(self, look_around: bool, wait: bool = False) -> None:
        """Measure the watched job. Looking around for new members and for kills costs more."""
        assert self._watched
        now = time.monotonic()
        for reader in self._watched.readers.values():
            reader.refresh(now)
        if look_around:
            self._find_members([self._watched])
            for reader in self._watched.readers.values():
                reader.find_name()
        self._measure([self._watched], look_around, wait)
        self._watched.job.ended = False  # It lasts for as long as it is watched.

    def _measure(self, meters: list[JobMeter], look_for_kills: bool, wait: bool = False) -> None:
        earlier = self._kills_on_machine
        if look_for_kills:
            self._kills_on_machine = self.procfs.machine_oom_kills()
        latest = self._kills_on_machine
        new_kills = None if earlier is None or latest is None else latest - earlier
        for meter in meters:
            meter.measure(wait)
            if look_for_kills:
                meter.find_kills(new_kills, is_last_look=wait)
