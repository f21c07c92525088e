"""The ledger, peaks, utilization and sensors, through a real daemon on simulated GPUs."""

import os
import time

import psutil
import pynvml
import pytest

from gpumemd.units import GIB, MIB
from harness import wait_for


def test_the_ledger_adds_up(node, serve):
    gpu = node.add_gpu(unattributed=9 * MIB)
    for size in (3 * GIB, 5 * GIB):
        gpu.hold(node.start_process("job"), size)
    scrape = serve().scrape()
    parts = {
        name: scrape.value(f"gpu_memory_{name}_bytes") for name in ("driver_reserved", "free", "unattributed")
    }
    processes = sum(series.value for series in scrape.series("process_gpu_memory_bytes"))
    assert (processes, parts["unattributed"], parts["driver_reserved"]) == (8 * GIB, 9 * MIB, 480 * MIB)
    assert sum(parts.values()) + processes == scrape.value("gpu_memory_capacity_bytes") == 80 * GIB


def test_each_process_has_its_own_utilization(node, gpu, serve):
    busy, idle = node.start_process("busy"), node.start_process("idle")
    gpu.hold(busy, GIB, busy=80)
    gpu.hold(idle, GIB)
    daemon = serve()
    scrape = daemon.scrape()
    assert [scrape.value("process_gpu_utilization_ratio", pid=pid) for pid in (busy, idle)] == [0.8, 0]
    gpu.hold(busy, GIB)  # With no sample at all, the driver says "not found".
    daemon.wait_for_metric("process_gpu_utilization_ratio", 0, pid=busy)


def test_a_spike_between_samples_reaches_every_peak(node, gpu, serve):
    pid = node.start_process("job")
    gpu.hold(pid, GIB)
    daemon = serve("--interval", "3s")
    gpu.hold(pid, 9 * GIB)
    time.sleep(0.5)
    gpu.hold(pid, GIB)
    daemon.wait_for_metric("gpu_memory_peak_bytes", 9 * GIB)
    for _ in range(2):  # No scrape resets it.
        scrape = daemon.scrape()
        assert scrape.value("process_gpu_memory_peak_bytes") == 9 * GIB
        assert scrape.value("workload_gpu_memory_peak_bytes") == 9 * GIB
    assert scrape.value("process_gpu_memory_bytes") == GIB


def test_a_process_that_lives_between_samples_is_named(node, gpu, serve):
    daemon = serve("--interval", "3s")
    pid = node.start_process("python", "brief.py", uid=4321)
    gpu.hold(pid, 2 * GIB)
    time.sleep(0.5)
    node.end_process(pid)
    daemon.wait_for_metric("workload_gpu_memory_peak_bytes", 2 * GIB, user="4321")
    assert [each["name"] for each in daemon.get("/v1/exited")] == ["brief.py"]


def test_a_workloads_peak_is_the_peak_of_its_sum_and_outlasts_it_by_a_window(node, gpu, serve):
    daemon = serve("--peak-window", "5s")
    first, second = node.start_process("a"), node.start_process("b")
    gpu.hold(first, 4 * GIB)
    gpu.hold(second, GIB)
    daemon.wait_for_metric("workload_gpu_memory_bytes", 5 * GIB)
    gpu.hold(first, GIB)
    gpu.hold(second, 3 * GIB)
    daemon.wait_for_metric("workload_gpu_memory_bytes", 4 * GIB)
    node.end_process(first)
    node.end_process(second)
    scrape = daemon.wait_for_metric("workload_gpu_memory_bytes", None)
    assert scrape.value("workload_gpu_memory_peak_bytes") == 5 * GIB
    assert not scrape.series("process_info")
    daemon.wait_for_metric("workload_gpu_memory_peak_bytes", None)
    daemon.wait_for_metric("gpu_memory_peak_bytes", 0)


@pytest.mark.parametrize("watch_interval", ["0", "1m"])
def test_without_the_watcher_it_is_blind_between_samples_and_says_so(watch_interval, gpu, serve):
    daemon = serve("--watch-interval", watch_interval, "--interval", "500ms")
    daemon.next_sample()
    assert daemon.scrape().value("watcher_longest_gap_seconds") > 0.4


def test_a_stall_in_the_driver_is_a_gap_and_no_failure(gpu, daemon):
    gpu.fail("hang")
    time.sleep(1)
    gpu.heal()
    wait_for(lambda: daemon.scrape().value("watcher_longest_gap_seconds") > 0.5)
    assert daemon.get("/v1/incidents") == []


def test_a_rise_in_the_accounting_mark_is_an_exact_peak(node, serve):
    gpu, pid = node.add_gpu(accounting=True), node.start_process("job")
    gpu.hold(pid, GIB, peak=30 * GIB)
    time.sleep(2)  # The process, and so perhaps its mark, is now older than the window.
    daemon = serve("--peak-window", "2s")
    assert daemon.scrape().value("process_gpu_memory_peak_bytes") == GIB
    gpu.hold(pid, GIB, peak=40 * GIB)
    scrape = daemon.wait_for_metric("process_gpu_memory_peak_bytes", 40 * GIB)
    assert scrape.value("workload_gpu_memory_peak_bytes") == scrape.value("gpu_memory_peak_bytes") == 40 * GIB


def test_no_setting_changes_unless_asked(node, gpu, serve):
    serve().stop()
    assert node.settings_changed() == []
    serve("--enable-accounting")
    assert node.settings_changed() == ["nvmlDeviceSetAccountingMode"]


def test_enabling_accounting_says_that_it_needs_root(gpu, serve):
    gpu.fail(pynvml.NVML_ERROR_NO_PERMISSION, "SetAccountingMode")
    daemon = serve("--enable-accounting")
    assert "needs root" in daemon.log
    assert daemon.scrape().value("gpu_up") == 1


def test_host_memory_is_rss_unless_more_is_asked_for(gpu, serve, job):
    worker = job(f"held = b'x' * {100 * MIB}")
    gpu.hold(worker.pid, GIB)
    daemon = serve()
    scrape = daemon.scrape()
    assert scrape.value("host_memory_capacity_bytes") == psutil.virtual_memory().total
    assert scrape.value("process_host_rss_bytes") == pytest.approx(
        psutil.Process(worker.pid).memory_info().rss, rel=0.05
    )
    assert not scrape.series("process_host_pss_bytes")
    daemon.stop()
    daemon = serve("--pss")
    wait_for(lambda: daemon.scrape().series("process_host_pss_bytes"))
    [process] = daemon.get("/v1/processes")
    assert 100 * MIB < process["host_uss_bytes"] <= process["host_pss_bytes"] < 130 * MIB


def test_mig_instances_are_counted_apart_even_when_made_later(node, gpu, daemon):
    instance, pid = gpu.add_mig_instance(10 * GIB), os.getpid()
    gpu.add_mig_instance(10 * GIB, partition=instance.partition)  # A second compute instance, same memory.
    instance.hold(pid, 2 * GIB, busy=50)
    scrape = daemon.wait_for_metric("mig_memory_used_bytes", 2 * GIB)
    assert scrape.value("mig_memory_capacity_bytes", mig_uuid=instance.uuid, uuid=gpu.uuid) == 10 * GIB
    assert scrape.value("gpu_memory_used_bytes") == 2 * GIB
    assert scrape.value("process_gpu_memory_bytes", pid=pid, mig_uuid=instance.uuid) == 2 * GIB
    assert not scrape.series("gpu_utilization_ratio")
    assert not scrape.series("process_gpu_utilization_ratio")
