"""What a GPU reports besides its memory, under the field names of `snapshot.Sensors`, in base units."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpumemd.sampling.nvml.bindings import defined
from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.driver import optional
from gpumemd.units import MIB

SensorRead = Callable[[Any, Any], Any]

_MOST_WATTS = 10_000
_MOST_MEGAHERTZ = 30_000
_MOST_COUNT = 2**31 - 1
_MOST_MIB_PER_SECOND = 10**8

_THROTTLE_REASONS = {
    "power_cap": "nvmlClocksEventReasonSwPowerCap",
    "hardware_slowdown": "nvmlClocksEventReasonHwSlowdown",
    "software_thermal": "nvmlClocksEventReasonSwThermalSlowdown",
    "hardware_thermal": "nvmlClocksEventReasonHwThermalSlowdown",
    "power_brake": "nvmlClocksEventReasonHwPowerBrakeSlowdown",
}
_ECC_ERRORS = {
    "corrected": "NVML_MEMORY_ERROR_TYPE_CORRECTED",
    "uncorrected": "NVML_MEMORY_ERROR_TYPE_UNCORRECTED",
}


def _within(lowest: int, value: int, highest: int) -> int:
    """A sensor that cannot be read often gives all ones and no error. That is a failed read too."""
    if not lowest <= value <= highest:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
    return value


def _temperature(api: Any, gpu: Any) -> int:
    sensor = defined("NVML_TEMPERATURE_GPU")
    celsius = optional(api.nvmlDeviceGetTemperature, gpu, sensor)
    if celsius is None:  # CUDA 14 drops that call for this one.
        celsius = api.nvmlDeviceGetTemperatureV(gpu, sensor)
    return _within(-60, celsius, 150)


def _watts(milliwatts: int, lowest: int = 0) -> float:
    return _within(lowest, milliwatts, _MOST_WATTS * 1000) / 1000


def _hertz(api: Any, gpu: Any, clock: str) -> int:
    return _within(0, api.nvmlDeviceGetClockInfo(gpu, defined(clock)), _MOST_MEGAHERTZ) * 10**6


def _throttled(api: Any, gpu: Any) -> dict[str, bool]:
    mask = optional(api.nvmlDeviceGetCurrentClocksEventReasons, gpu)
    if mask is None:  # Its name before driver 535.
        mask = api.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
    _within(0, mask, _MOST_COUNT)
    bits = {reason: optional(defined, name) for reason, name in _THROTTLE_REASONS.items()}
    return {reason: bool(mask & bit) for reason, bit in bits.items() if bit}


def _ecc_errors(api: Any, gpu: Any) -> dict[str, int] | None:
    def count(kind: str) -> int:
        errors = api.nvmlDeviceGetTotalEccErrors(gpu, defined(kind), defined("NVML_VOLATILE_ECC"))
        return _within(0, errors, 2**62)

    counts = {name: optional(count, kind) for name, kind in _ECC_ERRORS.items()}
    return {name: errors for name, errors in counts.items() if errors is not None} or None


def _row_remapping(api: Any, gpu: Any) -> dict[str, Any]:
    correctable, uncorrectable, pending, failed = (
        _within(0, value, _MOST_COUNT) for value in api.nvmlDeviceGetRemappedRows(gpu)
    )
    return {
        "remapped_rows": {"correctable": correctable, "uncorrectable": uncorrectable},
        "row_remap_pending": bool(pending),
        "row_remap_failed": bool(failed),
    }


_EVERY_SAMPLE: dict[str, SensorRead] = {
    "utilization_ratio": lambda api, gpu: _within(0, api.nvmlDeviceGetUtilizationRates(gpu).gpu, 100) / 100,
    "temperature_celsius": _temperature,
    "power_watts": lambda api, gpu: _watts(api.nvmlDeviceGetPowerUsage(gpu)),
    "sm_clock_hertz": lambda api, gpu: _hertz(api, gpu, "NVML_CLOCK_SM"),
    "memory_clock_hertz": lambda api, gpu: _hertz(api, gpu, "NVML_CLOCK_MEM"),
    "throttled": _throttled,
}
_SLOW_CHANGING: dict[str, SensorRead] = {
    "power_limit_watts": lambda api, gpu: _watts(api.nvmlDeviceGetEnforcedPowerLimit(gpu), lowest=1),
    "ecc_errors": _ecc_errors,
}
_COSTLY: dict[str, SensorRead] = {
    "energy_joules": lambda api, gpu: _within(0, api.nvmlDeviceGetTotalEnergyConsumption(gpu), 2**62) / 1000,
}
# The metric, its highest possible value, and its unit.
_GPM_METRICS = {
    "sm_activity_ratio": ("NVML_GPM_METRIC_SM_UTIL", 100, 0.01),
    "tensor_activity_ratio": ("NVML_GPM_METRIC_ANY_TENSOR_UTIL", 100, 0.01),
    "dram_activity_ratio": ("NVML_GPM_METRIC_DRAM_BW_UTIL", 100, 0.01),
    "pcie_transmit_bytes_per_second": ("NVML_GPM_METRIC_PCIE_TX_PER_SEC", _MOST_MIB_PER_SECOND, MIB),
    "pcie_receive_bytes_per_second": ("NVML_GPM_METRIC_PCIE_RX_PER_SEC", _MOST_MIB_PER_SECOND, MIB),
    "nvlink_transmit_bytes_per_second": (
        "NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC",
        _MOST_MIB_PER_SECOND,
        MIB,
    ),
    "nvlink_receive_bytes_per_second": ("NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC", _MOST_MIB_PER_SECOND, MIB),
}


def show_no_work(sensors: dict[str, Any]) -> bool:
    """Only GPM covers the whole time since the last reading. Utilization may be of its last sixth."""
    return bool(sensors.get("sm_activity_ratio") == sensors.get("utilization_ratio") == 0)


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

    def _refresh(self, reads: dict[str, SensorRead]) -> None:
        for name, read in reads.items():
            self._values[name] = optional(read, self._api, self._handle)

    def _subscribe_to_xids(self) -> Any:
        events = self._api.nvmlEventSetCreate()
        self._api.nvmlDeviceRegisterEvents(self._handle, defined("nvmlEventTypeXidCriticalError"), events)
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
        ids = {name: optional(defined, metric) for name, (metric, _, _) in _GPM_METRICS.items()}
        known = [name for name in ids if ids[name] is not None]
        self._query = defined("c_nvmlGpmMetricsGet_t")()
        self._query.version = defined("NVML_GPM_METRICS_GET_VERSION")
        self._query.numMetrics = len(known)
        self._results = dict(zip(known, self._query.metrics, strict=False))
        for name, result in self._results.items():
            result.metricId = ids[name]

    def read(self) -> dict[str, float]:
        previous, now = self._sampled_at, time.monotonic()
        if previous is not None and now - previous < self._SHORTEST_SPAN:
            return self._rates
        self._api.nvmlGpmSampleGet(self._handle, self._older)
        self._older, self._newer, self._sampled_at = self._newer, self._older, now
        if previous is not None:
            self._query.sample1, self._query.sample2 = self._older, self._newer
            self._api.nvmlGpmMetricsGet(self._query)
            self._rates = {}
            for name, result in self._results.items():
                _, highest, unit = _GPM_METRICS[name]
                if result.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= result.value <= highest:
                    self._rates[name] = result.value * unit
        return self._rates
