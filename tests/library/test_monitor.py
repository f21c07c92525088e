"""`MemoryMonitor` and `process_usage`, on simulated GPUs."""

import ctypes
import gc
import os
import time

import psutil
import pynvml
import pytest

import gpumemd
from gpumemd import MemoryMonitor
from gpumemd.units import GIB, MIB
from harness import is_gone, wait_for

ME = os.getpid()


def samplers(pid=ME):
    return [child for child in psutil.Process(pid).children() if child.name() == "gpumemd-sampler"]


def test_the_peak_is_of_the_sum_over_gpus_and_can_be_read_while_running(node):
    first, second = node.add_gpu(), node.add_gpu()
    first.hold(node.start_process("stranger"), 10 * GIB)
    with MemoryMonitor() as monitor:
        assert monitor.peak_gpu_bytes == 0
        first.hold(ME, 4 * GIB)
        second.hold(ME, GIB)
        assert monitor.peak_gpu_bytes == 5 * GIB
        first.hold(ME, GIB)
        second.hold(ME, 3 * GIB)
    assert (monitor.peak_gpu("GiB"), monitor.peak_gpu("mib", gpu=second.uuid)) == (5, 3072)
    assert (monitor.peak_gpu("GiB", gpu=0), monitor.peak_device("GiB", gpu=0)) == (4, 14)
    assert not samplers()


def test_a_held_gil_hides_nothing(node, gpu):
    scenes = [node.directory / name for name in ("high", "low")]
    for scene, size in zip(scenes, (9 * GIB, GIB), strict=True):
        gpu.hold(ME, size)
        scene.write_bytes((node.directory / "nvml.json").read_bytes())
    script = f"cd {node.directory}; mv high nvml.json; sleep 0.5; mv low nvml.json"
    with MemoryMonitor() as monitor:
        ctypes.PyDLL(None).system(script.encode())
    assert monitor.peak_gpu_bytes == 9 * GIB


def test_monitors_nest_and_can_be_reused(gpu):
    inner = MemoryMonitor()
    with MemoryMonitor() as outer:
        for size in (8 * GIB, 2 * GIB):
            gpu.hold(ME, size)
            with inner:
                assert outer.peak_gpu_bytes == 8 * GIB
            assert inner.peak_gpu_bytes == size
        with pytest.raises(RuntimeError, match="running already"):
            outer.start()
    assert outer.peak_gpu_bytes == 8 * GIB


@pytest.mark.parametrize("children", [False, True])
def test_children_count_only_on_request(children, gpu, job):
    parent = job("import subprocess")
    with MemoryMonitor(parent.pid, children=children) as monitor:
        parent.do("child = subprocess.Popen(['cat'], stdin=subprocess.PIPE)")
        gpu.hold(parent.pid, GIB)
        gpu.hold(parent.value("child.pid"), 2 * GIB)
    assert monitor.peak_gpu_bytes == (3 if children else 1) * GIB


@pytest.mark.parametrize("host", ["rss", "pss", "uss"])
def test_host_memory(host, gpu, job):
    worker = job()
    with MemoryMonitor(worker.pid, host=host) as monitor, MemoryMonitor(worker.pid, host=None) as off:
        worker.do(f"held = b'x' * {200 * MIB}")
        wait_for(lambda: monitor.peak_host("MiB") > 200)
        worker.do("del held")
    assert 200 < monitor.peak_host("MiB") < 240
    assert off.peak_host_bytes is None


def test_it_honours_its_interval(gpu):
    with MemoryMonitor(interval=1000) as monitor:
        gpu.hold(ME, GIB)
        time.sleep(0.3)
        gpu.release(ME)
    assert monitor.peak_gpu_bytes == 0


@pytest.mark.parametrize("trouble", ["no driver", "no gpu", "no sizes", "lost", "crash", "hang"])
def test_what_cannot_be_known_is_none_with_a_reason(trouble, node):
    if trouble == "no driver":
        node.driver_fault = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        node.save()
    elif trouble != "no gpu":
        gpu = node.add_gpu()
    with MemoryMonitor() as monitor:
        if trouble == "no sizes":
            gpu.hold(ME, None)
            gpu.unattributed = GIB
            node.save()
        elif trouble in ("lost", "crash", "hang"):
            gpu.fail(pynvml.NVML_ERROR_GPU_IS_LOST if trouble == "lost" else trouble)
    assert monitor.peak_gpu_bytes is None
    assert monitor.peaks.note
    assert not samplers()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="interval"):
        MemoryMonitor(interval=0)
    with pytest.raises(ValueError, match="host"):
        MemoryMonitor(host="vms")
    with pytest.raises(ValueError, match="unit"):
        MemoryMonitor().peak_gpu("GB")
    with pytest.raises(ProcessLookupError, match="4999999"):
        MemoryMonitor(4_999_999).start()


def test_no_sampler_is_left_by_a_forgotten_monitor_or_a_killed_job(gpu, job):
    MemoryMonitor().start()
    gc.collect()
    assert not samplers()
    worker = job("import gpumemd; monitor = gpumemd.MemoryMonitor().start(); gpumemd.process_usage()")
    left = samplers(worker.pid)
    worker.process.kill()
    assert len(left) == 2
    wait_for(lambda: all(map(is_gone, left)))


def test_a_fork_disturbs_neither_monitor_nor_usage(gpu, job):
    worker = job("import gpumemd, os; monitor = gpumemd.MemoryMonitor().start(); gpumemd.process_usage()")
    gpu.hold(worker.pid, GIB)
    seen_by_child = worker.do("""
        if not (child := os.fork()):
            print(*(gpumemd.process_usage(pid).gpu_memory_bytes for pid in (os.getppid(), None)))
            monitor.stop()
            sys.exit()
        os.waitpid(child, 0)
    """)
    assert seen_by_child.split() == [str(GIB), "0"]
    gpu.hold(worker.pid, 2 * GIB)
    assert worker.value("[monitor.peak_gpu_bytes, gpumemd.process_usage().gpu_memory_bytes]") == [2 * GIB] * 2


def test_usage_sums_memory_and_averages_utilization_over_the_gpus_in_use(node, job):
    first, second, _ = (node.add_gpu() for _ in range(3))
    worker = job("import gpumemd")
    first.hold(worker.pid, GIB, busy=80)
    second.hold(worker.pid, 2 * GIB, busy=20)
    assert worker.value("gpumemd.process_usage()[1:3]") == [3 * GIB, 0.5]
    assert worker.value("gpumemd.process_usage().gpus[1]") == [1, second.uuid, 2 * GIB, 0.2]
    first.fail(pynvml.NVML_ERROR_NOT_SUPPORTED, "ProcessUtilization")
    wait_for(lambda: worker.value("gpumemd.process_usage()[1:3]") == [3 * GIB, None])


def test_usage_without_a_gpu_or_a_process_says_so(node, job):
    worker = job("import gpumemd")
    assert worker.value("gpumemd.process_usage()[1:]") == [None, None, [], "NVML lists no GPU"]
    assert "no process" in gpumemd.process_usage(4_999_999).note


def test_the_import_loads_nothing(job):
    worker = job(
        "import importlib, sys; before = set(sys.modules); import gpumemd; loaded = set(sys.modules) - before"
    )
    assert worker.value("list(loaded)") == ["gpumemd"]


@pytest.mark.parametrize("fault", ["hang", "crash"])
def test_peaks_that_were_read_survive_a_fault_of_another_gpu(fault, node, gpu):
    other = node.add_gpu()
    gpu.hold(ME, GIB)
    with MemoryMonitor() as monitor:
        other.fail(fault)
    assert monitor.peak_gpu_bytes == GIB
    assert "hung or crashed" in monitor.peaks.note


def test_usage_goes_on_when_a_hung_driver_returns(gpu, job):
    worker = job("import gpumemd; gpumemd.process_usage()")
    gpu.fail("hang")
    assert worker.value("[gpumemd.process_usage().gpu_memory_bytes for _ in range(100)]") == [None] * 100
    gpu.heal()
    gpu.hold(worker.pid, GIB)
    wait_for(lambda: worker.value("gpumemd.process_usage().gpu_memory_bytes") == GIB)


def test_more_children_than_select_has_descriptors_are_followed(gpu, job):
    worker = job("import gpumemd, subprocess")
    worker.do("""
        with gpumemd.MemoryMonitor(children=True) as monitor:
            children = [subprocess.Popen(["sleep", "60"]) for _ in range(1100)]
            try:
                for _ in range(3):
                    monitor.peak_host_bytes
            finally:
                [child.kill() for child in children]
    """)
    assert worker.value("monitor.peak_gpu_bytes") == 0
