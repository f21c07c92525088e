"""What a GPU reports besides its memory, under the field names of `model.Sensors` and in base units."""

import math
import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.driver import optional
from gpumemd.units import MIB

Read = Callable[[Any, Any], Any]

_THROTTLE_REASONS = {
    "power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "hardware_slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
    "software_thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    "hardware_thermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power_brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}
_ECC_ERRORS = {
    "corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
    "uncorrected": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
}


def _throttled(api: Any, gpu: Any) -> dict[str, bool]:
    mask = optional(api.nvmlDeviceGetCurrentClocksEventReasons, gpu)
    if mask is None:  # Its name before driver 535.
        mask = api.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
    return {reason: bool(mask & bit) for reason, bit in _THROTTLE_REASONS.items()}


def _ecc_errors(api: Any, gpu: Any) -> dict[str, int]:
    read = api.nvmlDeviceGetTotalEccErrors
    return {name: read(gpu, kind, pynvml.NVML_VOLATILE_ECC) for name, kind in _ECC_ERRORS.items()}


def _row_remapping(api: Any, gpu: Any) -> dict[str, Any]:
    correctable, uncorrectable, pending, failed = api.nvmlDeviceGetRemappedRows(gpu)
    return {
        "remapped_rows": {"correctable": correctable, "uncorrectable": uncorrectable},
        "row_remap_pending": bool(pending),
        "row_remap_failed": bool(failed),
    }


_EVERY_SAMPLE: dict[str, Read] = {
    "utilization_ratio": lambda api, gpu: api.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "temperature_celsius": lambda api, gpu: api.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "power_watts": lambda api, gpu: api.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "sm_clock_hertz": lambda api, gpu: api.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM) * 10**6,
    "memory_clock_hertz": lambda api, gpu: api.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_MEM) * 10**6,
    "throttled": _throttled,
}
_SLOW_CHANGING: dict[str, Read] = {
    "power_limit_watts": lambda api, gpu: api.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
    "ecc_errors": _ecc_errors,
}
_COSTLY: dict[str, Read] = {
    "energy_joules": lambda api, gpu: api.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
}
_GPM_METRICS = {
    "sm_activity_ratio": (pynvml.NVML_GPM_METRIC_SM_UTIL, 0.01),
    "tensor_activity_ratio": (pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL, 0.01),
    "dram_activity_ratio": (pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL, 0.01),
    "pcie_transmit_bytes_per_second": (pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, MIB),
    "pcie_receive_bytes_per_second": (pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC, MIB),
    "nvlink_transmit_bytes_per_second": (pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC, MIB),
    "nvlink_receive_bytes_per_second": (pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC, MIB),
}


class SensorReader:
    """Keeps the last value of each sensor, as they are read at different rates."""

    def __init__(self, device: Device) -> None:
        self._api, self._handle = device.api, device.handle
        self._values: dict[str, Any] = {}
        self._remapping: dict[str, Any] = {}
        self._gpm = optional(_Gpm.where_supported, self._api, self._handle)
        self._events = optional(self._subscribe_to_xids)

    def read(self) -> dict[str, Any]:
        self._refresh(_EVERY_SAMPLE)
        rates = optional(self._gpm.read) if self._gpm else None
        return self._values | self._remapping | (rates or {})

    def refresh_slow_changing(self) -> None:
        self._refresh(_SLOW_CHANGING)
        self._remapping = optional(_row_remapping, self._api, self._handle) or {}

    def refresh_costly(self) -> None:
        self._refresh(_COSTLY)

    def _refresh(self, reads: dict[str, Read]) -> None:
        for name, read in reads.items():
            self._values[name] = optional(read, self._api, self._handle)

    def _subscribe_to_xids(self) -> Any:
        events = self._api.nvmlEventSetCreate()
        self._api.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    def new_xids(self) -> list[int]:
        codes: list[int] = []
        while self._events is not None and len(codes) < 100:
            try:
                codes.append(self._api.nvmlEventSetWait_v2(self._events, 0).eventData)
            except pynvml.NVMLError:  # A timeout: there are no more.
                break
        return codes


class _Gpm:
    """GPU Performance Monitoring (Hopper and newer), whose rates are the difference of two samples."""

    _SHORTEST_SPAN = 0.1  # The driver's counters move no faster.

    @classmethod
    def where_supported(cls, api: Any, handle: Any) -> "_Gpm | None":
        return cls(api, handle) if api.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice else None

    def __init__(self, api: Any, handle: Any) -> None:
        self._api, self._handle = api, handle
        self._older, self._newer = api.nvmlGpmSampleAlloc(), api.nvmlGpmSampleAlloc()
        self._sampled_at: float | None = None
        self._rates: dict[str, float] = {}
        self._query = pynvml.c_nvmlGpmMetricsGet_t()
        self._query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self._query.numMetrics = len(_GPM_METRICS)
        self._results = self._query.metrics[: len(_GPM_METRICS)]
        for result, (metric, _) in zip(self._results, _GPM_METRICS.values(), strict=True):
            result.metricId = metric

    def read(self) -> dict[str, float]:
        previous, now = self._sampled_at, time.monotonic()
        if previous is not None and now - previous < self._SHORTEST_SPAN:
            return self._rates
        self._api.nvmlGpmSampleGet(self._handle, self._older)
        self._older, self._newer, self._sampled_at = self._newer, self._older, now
        if previous is not None:
            self._query.sample1, self._query.sample2 = self._older, self._newer
            self._api.nvmlGpmMetricsGet(self._query)
            self._rates = {
                name: result.value * unit
                for result, (name, (_, unit)) in zip(self._results, _GPM_METRICS.items(), strict=True)
                if result.nvmlReturn == pynvml.NVML_SUCCESS and math.isfinite(result.value)
            }
        return self._rates
