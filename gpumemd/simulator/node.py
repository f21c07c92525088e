"""Writes a simulated node. Its GPUs and processes can be changed while a daemon reads it."""

import itertools
import json
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gpumemd.sampling.host.procfs import PAGE_BYTES
from gpumemd.simulator import SCENE_FILE, SETTINGS_LOG
from gpumemd.units import GIB, MIB

Fault = int | Literal["hang", "crash"]
"""An NVML error code, or a call that never returns, or one that ends its process."""

_FIRST_MADE_UP_PID = 5_000_001  # Above any real PID.


@dataclass
class SimulatedGpu:
    """Call the node's `save` after changing a field. A fault's key is a part of a function's name.

    `answers` replaces what functions return, by name. `misreported` replaces fields of the memory struct.
    """

    node: "SimulatedNode"
    uuid: str
    name: str = "Simulated H100 80GB"
    capacity: int = 80 * GIB
    reserved: int = 480 * MIB
    unattributed: int = 0
    accounting: bool = False
    gpm: bool = True
    partition: int = 0
    numa_node: int | None = None
    corrected_ecc_errors: int = 0
    uncorrected_ecc_errors: int = 0
    remapped_rows: int = 0
    row_remap_pending: bool = False
    row_remap_failed: bool = False
    answers: dict[str, Any] = field(default_factory=dict)
    misreported: dict[str, int] = field(default_factory=dict)
    processes: dict[int, dict[str, Any]] = field(default_factory=dict)
    faults: dict[str, Fault] = field(default_factory=dict)
    xids: list[int] = field(default_factory=list)
    mig: list["SimulatedGpu"] = field(default_factory=list)

    def hold(
        self, pid: int, size: int | None, busy: int = 0, lists: Sequence[str] = ("Compute",), peak: int = 0
    ) -> None:
        """List the process with this many bytes, running kernels for `busy` percent of the time."""
        self.processes[pid] = {"size": size, "busy": busy, "lists": lists, "peak": max(peak, size or 0)}
        self.node.save()

    def release(self, pid: int) -> None:
        del self.processes[pid]
        self.node.save()

    def fail(self, fault: Fault, calls: str = "") -> None:
        self.faults[calls] = fault
        self.node.save()

    def heal(self) -> None:
        self.faults.clear()
        self.node.save()

    def raise_xid(self, code: int) -> None:
        self.xids.append(code)
        self.node.save()

    def add_mig_instance(self, capacity: int, partition: int | None = None) -> "SimulatedGpu":
        partition = len(self.mig) if partition is None else partition
        name = f"{self.name} MIG {max(7 * capacity // self.capacity, 1)}g.{round(capacity / GIB)}gb"
        identifier = self.node.make_uuid("MIG")
        self.mig.append(SimulatedGpu(self.node, identifier, name, capacity, reserved=0, partition=partition))
        self.node.save()
        return self.mig[-1]


class SimulatedNode:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.container_logs = directory / "containers"
        self.container_logs.mkdir(parents=True, exist_ok=True)
        self.cgroups = directory / "cgroup"
        self.cgroups.mkdir(exist_ok=True)
        self.driver_version = "580.0-simulated"
        self.driver_fault: Fault | None = None
        self.missing_functions: list[str] = []
        self.wide_process_entries = False  # As drivers 535.43 to 535.104 fill them.
        self.gpus: list[SimulatedGpu] = []
        self._oom_kills: dict[str, int] = {}
        self._pids, self._serials = itertools.count(_FIRST_MADE_UP_PID), itertools.count()
        self.save()

    def load_kernel_module(self, version: str, is_open: bool) -> None:
        self.driver_version = version
        kind = "Open Kernel Module for x86_64" if is_open else "x86_64 Kernel Module"
        (self.proc("driver") / "nvidia").mkdir(parents=True, exist_ok=True)
        (self.proc("driver") / "nvidia/version").write_text(f"NVRM version: NVIDIA UNIX {kind}  {version}\n")
        self.save()

    def save(self) -> None:
        scene = {
            "version": self.driver_version,
            "fault": self.driver_fault,
            "missing": self.missing_functions,
            "wide": self.wide_process_entries,
            "gpus": self.gpus,
        }
        text = json.dumps(scene, default=lambda gpu: vars(gpu) | {"node": None})
        self._write(self.directory, {SCENE_FILE: text})

    def _write(self, folder: Path, files: dict[str, str]) -> None:
        """A reader never sees half a file."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.directory / "draft").write_bytes(os.fsencode(text))
            (self.directory / "draft").replace(folder / name)

    def make_uuid(self, prefix: str) -> str:
        return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_URL, f'gpumemd:simulated:{next(self._serials)}')}"

    def add_gpu(self, **fields: Any) -> SimulatedGpu:
        self.gpus.append(SimulatedGpu(self, self.make_uuid("GPU"), **fields))
        self.save()
        return self.gpus[-1]

    def settings_changed(self) -> list[str]:
        """The NVML calls so far that change a GPU's settings."""
        log = self.directory / SETTINGS_LOG
        return log.read_text().split() if log.exists() else []

    def start_process(
        self,
        *argv: str,
        uid: int = 0,
        cgroup: str = "/",
        rss: int = GIB,
        pid: int | None = None,
        parent: int = 1,
    ) -> int:
        """Make up a process in /proc. It is on no GPU until one holds it."""
        pid = pid or next(self._pids)
        started = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
        numbers = [parent, *[0] * 15, 1, 0, started, 0, rss // PAGE_BYTES, 0]
        files = {
            "status": f"Name:\tsimulated\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n",
            "cgroup": f"0::{cgroup}\n",
            "cmdline": "\0".join(argv) + "\0",
            "stat": f"{pid} ({os.path.basename(argv[0])[:15]}) S {' '.join(map(str, numbers))}\n",
        }
        self._write(self.proc(pid), files)
        return pid

    def set_host_memory(self, cgroup: str, used: int, limit: int, oom_kills: int = 0) -> None:
        """For a daemon whose `--cgroup-root` is `cgroups`."""
        files = {"memory.max": f"{limit}\n", "memory.events": f"oom_kill {oom_kills}\n"}
        self._write(self.cgroups / cgroup.lstrip("/"), files | {"memory.current": f"{used}\n"})
        self._oom_kills[cgroup] = oom_kills
        self._write(self.proc("."), {"vmstat": f"oom_kill {sum(self._oom_kills.values())}\n"})

    def proc(self, pid: int | str) -> Path:
        return self.directory / "proc" / str(pid)

    def end_process(self, pid: int) -> None:
        for gpu in self.gpus:
            gpu.processes.pop(pid, None)
        self.save()
        shutil.rmtree(self.proc(pid))

    def start_pod(self, namespace: str, pod: str, container: str) -> str:
        """Returns the cgroup for the container's processes."""
        pod_uid = uuid.uuid5(uuid.NAMESPACE_URL, f"{namespace}/{pod}")
        container_id = uuid.uuid5(pod_uid, container).hex + pod_uid.hex
        (self.container_logs / f"{pod}_{namespace}_{container}-{container_id}.log").touch()
        return f"/kubepods/burstable/pod{pod_uid}/{container_id}"
