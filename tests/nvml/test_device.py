"""What is read from a GPU whose driver, or whose pynvml, gives too little or gives nonsense."""

import ctypes
import struct
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from gpumemd.sampling.nvml import calls
from gpumemd.sampling.nvml import sensors as sensors_module
from gpumemd.sampling.nvml.device import Device
from gpumemd.sampling.nvml.sensors import SensorReader
from gpumemd.sampling.nvml.watcher import Watcher
from gpumemd.sampling.readings import Memory
from gpumemd.simulator.nvml import SimulatedNvml
from gpumemd.units import GIB, MIB

ONES_32, ONES_64 = 2**32 - 1, 2**64 - 1


class Without:
    def __init__(self, api, names):
        self.api, self.names = api, names

    def __getattr__(self, name):
        if name in self.names:
            raise AttributeError(name)
        return getattr(self.api, name)


def opened(node, without=()):
    node.save()
    api = SimulatedNvml(str(node.directory))
    api.nvmlInit()
    return Device(SimpleNamespace(api=Without(api, without)), 0)


def sensors(device):
    reader = SensorReader(device)
    reader.refresh_slow_changing()
    reader.refresh_costly()
    return {name: value for name, value in reader.read().items() if value is not None}


@pytest.mark.parametrize(
    ("ours", "theirs", "names"),
    [
        (calls.MEMORY_V1, pynvml.c_nvmlMemory_t, "total free used"),
        (calls.MEMORY_V2, pynvml.c_nvmlMemory_v2_t, "version total reserved free used"),
        (calls.PROCESS, pynvml.c_nvmlProcessInfo_t, "pid usedGpuMemory gpuInstanceId computeInstanceId"),
        (
            calls.UTILIZATION,
            pynvml.c_nvmlProcessUtilizationSample_t,
            "pid timeStamp smUtil memUtil encUtil decUtil",
        ),
    ],
)
def test_layouts_are_pynvmls(ours: struct.Struct, theirs, names):
    filled = theirs.from_buffer_copy(bytes(range(1, ctypes.sizeof(theirs) + 1)))
    assert ours.unpack(bytes(filled)) == tuple(getattr(filled, name) for name in names.split())


def test_pynvml_still_hands_out_function_pointers(monkeypatch):
    library = SimpleNamespace(nvmlMadeUp=object())
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    assert pynvml._nvmlGetFunctionPointer("nvmlMadeUp") is library.nvmlMadeUp
    with pytest.raises(pynvml.NVMLError_FunctionNotFound):
        pynvml._nvmlGetFunctionPointer("nvmlMissing")


@pytest.mark.parametrize("pid", [0, 2**31, ONES_32])
def test_the_memory_of_an_impossible_pid_is_unattributed(node, gpu, pid):
    gpu.hold(pid, GIB)
    gpu.hold(7, MIB)
    level = Watcher(opened(node)).look()
    assert (level.processes, level.unattributed) == ({7: MIB}, GIB)


def test_a_gpu_with_no_capacity_is_unified(node):
    node.add_gpu(capacity=0, reserved=0).hold(7, GIB)
    device = opened(node)
    assert (device.unified, device.memory(), Watcher(device).look().used) == (True, None, GIB)


@pytest.mark.parametrize(
    ("misreported", "expected"),
    [
        ({"used": ONES_64 - GIB}, Memory(8 * GIB, None, None, GIB)),
        ({"used": 8 * GIB + 1}, Memory(8 * GIB, None, None, GIB)),
        ({"free": 9 * GIB}, Memory(8 * GIB, 2 * GIB, None, GIB)),
        ({"reserved": ONES_64}, Memory(8 * GIB, 2 * GIB, 5 * GIB, None)),
        ({"total": ONES_64}, Memory(None, 2 * GIB, 5 * GIB, GIB)),
    ],
)
def test_impossible_memory_figures_are_unknown(node, misreported, expected):
    node.add_gpu(capacity=8 * GIB, reserved=GIB, misreported=misreported).hold(7, 2 * GIB)
    device = opened(node)
    level = Watcher(device).look()
    assert (device.memory(), device.unified) == (expected, False)
    assert (level.used, level.processes) == (expected.used, {7: 2 * GIB})


@pytest.mark.parametrize("size", [81 * GIB, ONES_64 - GIB])
def test_sizes_and_marks_above_the_capacity_are_unknown(node, size):
    gpu = node.add_gpu(accounting=True)
    gpu.hold(7, size)
    gpu.hold(8, MIB, peak=GIB)
    device = opened(node)
    assert (device.processes(), device.lifetime_peaks([7, 8])) == ({7: None, 8: MIB}, {8: GIB})


def test_a_junk_sample_is_not_idleness(node, gpu):
    for pid, busy in {7: ONES_32, 8: 40, 9: 0}.items():
        gpu.hold(pid, GIB, busy=busy)
    assert opened(node).utilization([7, 8, 9], 1) == {8: 0.4, 9: 0.0}
    gpu.hold(0, 0, busy=30)  # Whose work this is, nobody knows.
    assert opened(node).utilization([7, 8, 9], 1) == {8: 0.4}


def test_an_idle_gpu_spares_the_read_of_utilization_only_once_that_showed_nobody_busy(node, gpu):
    gpu.hold(7, GIB, busy=40)
    device = opened(node)
    assert device.utilization([7], 1, was_idle=True) == {7: 0.4}
    gpu.hold(7, GIB)
    assert device.utilization([7], 1, was_idle=True) == {7: 0.0}
    gpu.hold(7, GIB, busy=40)
    assert device.utilization([7, 8], 1, was_idle=True) == {7: 0.0, 8: 0.0}
    assert device.utilization([7], 1, was_idle=False) == {7: 0.4}


@pytest.mark.parametrize(("gpm", "busy", "expected"), [(True, 0, True), (True, 1, False), (False, 0, False)])
def test_only_gpm_shows_that_a_gpu_did_no_work(node, gpm, busy, expected, monkeypatch):
    monkeypatch.setattr(sensors_module._Gpm, "_SHORTEST_SPAN", 0)
    node.add_gpu(gpm=gpm).hold(7, GIB, busy=busy)
    reader = SensorReader(opened(node))
    reader.read()
    assert sensors_module.show_no_work(reader.read()) is expected


@pytest.mark.parametrize("count", [1, 2, 3, 256, 300])
@pytest.mark.parametrize(
    ("version", "wide"), [("535.54.03", True), ("535.104.05", True), ("535.104.12", False)]
)
def test_early_r535_lists(node, gpu, version, wide, count):
    node.driver_version, node.wide_process_entries = version, wide
    sizes = {pid: pid * MIB for pid in range(1, count + 1)}
    gpu.processes = {pid: {"size": size, "busy": 0, "lists": ["Compute"]} for pid, size in sizes.items()}
    assert opened(node).processes() == sizes


@pytest.mark.parametrize(
    ("function", "answer", "absent"),
    [
        ("UtilizationRates", {"gpu": 101}, "utilization_ratio"),
        ("Temperature", 511, "temperature_celsius"),
        ("PowerUsage", ONES_32, "power_watts"),
        ("EnforcedPowerLimit", 0, "power_limit_watts"),
        ("ClockInfo", 65535, "sm_clock_hertz memory_clock_hertz"),
        ("CurrentClocksEventReasons", ONES_64, "throttled"),
        ("TotalEccErrors", ONES_64, "ecc_errors"),
        ("TotalEnergyConsumption", ONES_64, "energy_joules"),
        ("RemappedRows", [ONES_32] * 4, "remapped_rows row_remap_pending row_remap_failed"),
    ],
)
def test_an_impossible_or_missing_sensor_alone_is_absent(node, gpu, function, answer, absent):
    expected = sensors(opened(node)).keys() ^ absent.split()
    name = f"nvmlDeviceGet{function}"
    assert sensors(opened(node, without=[name, f"{name}V"])).keys() == expected
    gpu.answers[name] = answer
    assert sensors(opened(node)).keys() == expected


def test_the_temperature_outlasts_its_older_call(node, gpu):
    assert sensors(opened(node, without=["nvmlDeviceGetTemperature"]))["temperature_celsius"] == 32


def test_a_missing_constant_costs_one_value(node, gpu, monkeypatch):
    before = sensors(opened(node))
    for name in ("NVML_CLOCK_SM", "nvmlClocksEventReasonHwSlowdown", "NVML_GPM_METRIC_SM_UTIL"):
        monkeypatch.delattr(pynvml, name)
    after = sensors(opened(node))
    assert before.keys() - after.keys() == {"sm_clock_hertz"}
    assert before["throttled"].keys() - after["throttled"].keys() == {"hardware_slowdown"}


def test_importing_needs_nothing_of_pynvml_but_its_errors():
    script = """
import pynvml
for name in dir(pynvml):
    if name.lower().startswith(("nvml", "c_nvml")) and "error" not in name.lower():
        delattr(pynvml, name)
import gpumemd.sampling.nvml.sensors, gpumemd.sampling.nvml.watcher
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_memory_needs_no_optional_function(node, gpu):
    gpu.hold(7, GIB)
    names = ["Name", "PciInfo", "MigMode", "NumaNodeId", "AccountingMode"]
    device = opened(node, without=[f"nvmlDeviceGet{name}" for name in names])
    assert (device.identity().name, device.lifetime_peaks([7]), device.processes()) == (None, {}, {7: GIB})


def test_mig_instances_name_their_profiles(node, gpu):
    gpu.add_mig_instance(10 * GIB)
    gpu.add_mig_instance(40 * GIB)
    gpu.add_mig_instance(10 * GIB).name = "no profile"
    assert [instance.profile for instance in opened(node).mig()] == ["1g.10gb", "3g.40gb", None]


@pytest.mark.parametrize(("numa_node", "expected"), [(None, False), (-1, False), (0, True), (2, True)])
def test_a_gpu_that_is_a_numa_node(node, numa_node, expected):
    node.add_gpu(numa_node=numa_node)
    assert opened(node).is_numa_node is expected
