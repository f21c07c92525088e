"""Stands in for the pynvml module, and answers from a simulated node's scene."""

import ctypes
import json
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pynvml

from gpumemd.simulator import SCENE_FILE, SETTINGS_LOG

SceneJson = dict[str, Any]

_UNKNOWN_SIZE = pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
_GPM_SCALES = {
    pynvml.NVML_GPM_METRIC_SM_UTIL: 0.9,
    pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: 0.5,
    pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL: 0.4,
}


def _processes(gpu: SceneJson) -> list[tuple[int, SceneJson]]:
    return [(int(pid), process) for part in (gpu, *gpu["mig"]) for pid, process in part["processes"].items()]


def _load_percent(gpu: SceneJson) -> int:
    return min(sum(process["busy"] for _, process in _processes(gpu)), 100)


def _busy(gpu: SceneJson) -> int:
    if gpu["mig"]:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return _load_percent(gpu)


def _watts(gpu: SceneJson) -> int:
    return 70 + 6 * _load_percent(gpu)


def _memory(gpu: SceneJson, reserved: int) -> dict[str, int]:
    used = gpu["reserved"] + gpu["unattributed"] + sum(each["size"] or 0 for _, each in _processes(gpu))
    fields = {"total": gpu["capacity"], "free": max(gpu["capacity"] - used, 0), "used": used - reserved}
    return {**fields, "reserved": reserved, **gpu["misreported"]}


def _memory_v1(gpu: SceneJson, buffer: Any) -> None:
    buffer.raw = bytes(pynvml.c_nvmlMemory_t(**_memory(gpu, reserved=0)))


def _memory_v2(gpu: SceneJson, buffer: Any) -> None:
    if pynvml.c_nvmlMemory_v2_t.from_buffer(buffer).version != pynvml.nvmlMemory_v2:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
    buffer.raw = bytes(pynvml.c_nvmlMemory_v2_t(pynvml.nvmlMemory_v2, **_memory(gpu, gpu["reserved"])))


def _fill(buffer: Any, count: Any, entries: list[bytes]) -> None:
    room, count[0] = count[0], len(entries)
    if len(entries) > room:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
    buffer.raw = b"".join(entries)


def _list_processes(kind: str, gpu: SceneJson, count: Any, buffer: Any) -> None:
    sizes = {pid: process["size"] for pid, process in _processes(gpu) if kind in process["lists"]}
    protected_bytes = bytes(ctypes.c_ulonglong()) if gpu["wide"] else b""
    entries = [
        pynvml.c_nvmlProcessInfo_t(pid=pid, usedGpuMemory=_UNKNOWN_SIZE if size is None else size)
        for pid, size in sizes.items()
    ]
    _fill(buffer, count, [bytes(entry) + protected_bytes for entry in entries])


def _process_utilization(gpu: SceneJson, buffer: Any, count: Any, since: Any) -> None:
    if not _busy(gpu):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    sample = partial(pynvml.c_nvmlProcessUtilizationSample_t, timeStamp=since.value)
    busy = {pid: process["busy"] for pid, process in _processes(gpu) if process["busy"]}
    _fill(buffer, count, [bytes(sample(pid=pid, smUtil=percent)) for pid, percent in busy.items()])


def _numa_node(gpu: SceneJson) -> int:
    if gpu["numa_node"] is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return int(gpu["numa_node"])


def _celsius(gpu: SceneJson, sensor: int) -> int:
    return 28 + _watts(gpu) // 15


def _ecc_errors(gpu: SceneJson, kind: int, counter: int) -> int:
    is_corrected = kind == pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
    return int(gpu["corrected_ecc_errors" if is_corrected else "uncorrected_ecc_errors"])


def _remapped_rows(gpu: SceneJson) -> tuple[int, int, int, int]:
    return 0, gpu["remapped_rows"], gpu["row_remap_pending"], gpu["row_remap_failed"]


def _accounting_stats(gpu: SceneJson, pid: int) -> SimpleNamespace:
    return SimpleNamespace(maxMemoryUsage=gpu["processes"].get(str(pid), {}).get("peak"))


def _mig_handle(gpu: SceneJson, slot: int) -> str:
    if slot >= len(gpu["mig"]):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return str(gpu["mig"][slot]["uuid"])


_DEVICE_CALLS: dict[str, Callable[..., Any]] = {
    "nvmlDeviceGetUUID": lambda gpu: gpu["uuid"],
    "nvmlDeviceGetName": lambda gpu: os.fsencode(gpu["name"]).decode(),
    "nvmlDeviceGetPciInfo": lambda gpu: SimpleNamespace(busId=f"00000000:{gpu['uuid'][4:6].upper()}:00.0"),
    "nvmlDeviceGetMemoryInfo": _memory_v1,
    "nvmlDeviceGetMemoryInfo_v2": _memory_v2,
    **{
        f"nvmlDeviceGet{kind}RunningProcesses_v{version}": partial(_list_processes, kind)
        for kind in ("Compute", "Graphics", "MPSCompute")
        for version in (2, 3)
    },
    "nvmlDeviceGetProcessUtilization": _process_utilization,
    "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=_busy(gpu)),
    "nvmlDeviceGetAccountingMode": lambda gpu: gpu["accounting"],
    "nvmlDeviceGetAccountingStats": _accounting_stats,
    "nvmlDeviceGetMigMode": lambda gpu: [bool(gpu["mig"])] * 2,
    "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: 7,
    "nvmlDeviceGetMigDeviceHandleByIndex": _mig_handle,
    "nvmlDeviceGetGpuInstanceId": lambda gpu: gpu["partition"],
    "nvmlDeviceGetTemperature": _celsius,
    "nvmlDeviceGetTemperatureV": _celsius,
    "nvmlDeviceGetNumaNodeId": _numa_node,
    "nvmlDeviceGetPowerUsage": lambda gpu: _watts(gpu) * 1000,
    "nvmlDeviceGetEnforcedPowerLimit": lambda gpu: 700_000,
    "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: int(time.monotonic() * 300_000),
    "nvmlDeviceGetClockInfo": lambda gpu, clock: 2619 if clock == pynvml.NVML_CLOCK_MEM else 1980,
    "nvmlDeviceGetCurrentClocksEventReasons": lambda gpu: (
        pynvml.nvmlClocksEventReasonSwPowerCap * (_watts(gpu) > 650)
    ),
    "nvmlDeviceGetTotalEccErrors": _ecc_errors,
    "nvmlDeviceGetRemappedRows": _remapped_rows,
    "nvmlDeviceRegisterEvents": lambda gpu, kinds, events: events.update(
        of=gpu["uuid"], seen=len(gpu["xids"])
    ),
    "nvmlGpmQueryDeviceSupport": lambda gpu: SimpleNamespace(isSupportedDevice=gpu["gpm"]),
}


class SimulatedNvml:
    """A GPU's handle is its UUID. Functions that are not simulated are missing, as on an old driver."""

    def __init__(self, directory: str) -> None:
        self._directory = Path(directory)
        self._text = b""
        self._scene: SceneJson = {}
        self._gpus: dict[str, SceneJson] = {}
        self._started_with: list[str] = []
        self._last_sampled_busy = 0

    def _load(self) -> SceneJson:
        text = (self._directory / SCENE_FILE).read_bytes()
        if text != self._text:
            self._text, self._scene = text, json.loads(text)
            self._gpus = {
                part["uuid"]: part | {"wide": self._scene["wide"]}
                for gpu in self._scene["gpus"]
                for part in (gpu, *gpu["mig"])
            }
        return self._scene

    def _suffer(self, current_fault: Callable[[], Any]) -> None:
        while (fault := current_fault()) == "hang":
            time.sleep(0.02)
        if fault == "crash":
            signal.raise_signal(signal.SIGSEGV)
        if fault:
            raise pynvml.NVMLError(fault)

    def _gpu(self, handle: str, call: str) -> SceneJson:
        def current_fault() -> Any:
            self._load()
            faults = (
                self._gpus[handle]["faults"] if handle in self._gpus else {"": pynvml.NVML_ERROR_GPU_IS_LOST}
            )
            return next((fault for calls, fault in faults.items() if calls in call), None)

        self._suffer(current_fault)
        return self._gpus[handle]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(handle: str, *args: Any) -> Any:
            gpu = self._gpu(handle, name)
            if name.startswith("nvmlDeviceSet"):
                with open(self._directory / SETTINGS_LOG, "a") as log:
                    print(name, file=log)
                return None
            if name in gpu["answers"]:
                answer = gpu["answers"][name]
                return SimpleNamespace(**answer) if isinstance(answer, dict) else answer
            if name not in _DEVICE_CALLS:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            return _DEVICE_CALLS[name](gpu, *args)

        return call

    def _nvmlGetFunctionPointer(self, name: str) -> Callable[..., int]:
        """The function as C has it: it fills the caller's buffers and returns a status."""
        if name in self._load()["missing"]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

        def call(*args: Any) -> int:
            try:
                getattr(self, name)(*args)
            except pynvml.NVMLError as error:
                return int(error.value)
            return 0

        return call

    def nvmlInit(self) -> None:
        self._suffer(lambda: self._load()["fault"])
        self._started_with = [gpu["uuid"] for gpu in self._scene["gpus"]]

    def nvmlShutdown(self) -> None:
        self._started_with = []

    def nvmlSystemGetDriverVersion(self) -> str:
        return str(self._load()["version"])

    def nvmlDeviceGetCount(self) -> int:
        return len(self._load()["gpus"])

    def nvmlDeviceGetHandleByIndex(self, index: int) -> str:
        return str(self._gpu(self._started_with[index], "nvmlDeviceGetHandleByIndex")["uuid"])

    def nvmlEventSetCreate(self) -> SceneJson:
        return {}

    def nvmlEventSetWait_v2(self, events: SceneJson, milliseconds: int) -> SimpleNamespace:
        self._load()
        xids = self._gpus.get(events["of"], {"xids": []})["xids"]
        if events["seen"] >= len(xids):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        events["seen"] += 1
        return SimpleNamespace(eventData=xids[events["seen"] - 1])

    def nvmlGpmSampleAlloc(self) -> Any:
        return pynvml.c_nvmlGpmSample_t()

    def nvmlGpmSampleGet(self, handle: str, sample: Any) -> None:
        self._last_sampled_busy = _busy(self._gpu(handle, "nvmlGpmSampleGet"))

    def nvmlGpmMetricsGet(self, query: Any) -> None:
        for metric in query.metrics[: query.numMetrics]:
            metric.value = self._last_sampled_busy * _GPM_SCALES.get(metric.metricId, 40)
