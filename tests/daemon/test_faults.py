"""GPUs, drivers and samplers that fail."""

import signal
import time

import pytest
from pynvml import (
    NVML_ERROR_DRIVER_NOT_LOADED,
    NVML_ERROR_GPU_IS_LOST,
    NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    NVML_ERROR_UNKNOWN,
)

from gpumemd.units import GIB
from harness import is_gone, wait_for

FAULTS = [NVML_ERROR_GPU_IS_LOST, "hang", "crash"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_gpu_is_set_aside_and_comes_back(fault, node, serve):
    gpus = [node.add_gpu() for _ in range(3)]
    pids = [node.start_process("job") for _ in gpus]
    for gpu, pid in zip(gpus, pids, strict=True):
        gpu.hold(pid, GIB)
    daemon = serve()

    gpus[1].fail(fault)
    scrape = daemon.wait_for_metric("gpu_up", 0, gpu=1)
    left = {
        sample.name.removeprefix("gpumemd_") for sample in scrape.samples if sample.labels.get("gpu") == "1"
    }
    assert left == {"gpu_up", "gpu_info", "xid_events_total", "oom_events_total"}
    for index in (0, 2):
        gpus[index].hold(pids[index], 2 * GIB)
        assert daemon.wait_for_metric("gpu_memory_used_bytes", 2 * GIB, gpu=index).value("nvml_up") == 1

    gpus[1].heal()
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB, gpu=1, pid=pids[1])
    assert [(each["kind"], each["gpu"]) for each in daemon.get("/v1/incidents")] == [("gpu_lost", 1)]
    assert daemon.get("/v1/exited") == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gpu_that_is_broken_from_the_start(fault, node, serve):
    broken, _ = node.add_gpu(), node.add_gpu()
    broken.fail(fault)
    daemon = serve()
    assert daemon.wait_for_metric("gpu_up", 1, gpu=1).value("gpu_up", gpu=0) == 0
    broken.heal()
    daemon.wait_for_metric("gpu_up", 1, gpu=0, uuid=broken.uuid)


def test_stuck_samplers_do_not_pile_up(node, serve):
    gpu, _ = node.add_gpu(), node.add_gpu()
    daemon = serve()
    gpu.fail("hang", "Energy")  # Not read each sample, so a retry must read it too.
    gpu.fail("hang")
    daemon.wait_for_metric("gpu_up", 0, gpu=0)
    del gpu.faults[""]
    node.save()
    seen = set()

    def has_retried_twice():
        samplers = daemon.samplers()
        assert len(samplers) <= 3
        assert daemon.scrape().value("gpu_up", gpu=0) == 0
        seen.update(sampler.pid for sampler in samplers)
        return len(seen) >= 4

    wait_for(has_retried_twice, 60)


def test_a_gpu_that_stays_well_rejoins_the_others(node, serve, scratch):
    (scratch / "sitecustomize.py").write_text(
        "import gpumemd.daemon.supervisor as s; s.PROBATION_SECONDS = 1"
    )
    gpu, _ = node.add_gpu(), node.add_gpu()
    daemon = serve(env={"PYTHONPATH": str(scratch)})
    gpu.fail(NVML_ERROR_GPU_IS_LOST)
    daemon.wait_for_metric("gpu_up", 0, gpu=0)
    gpu.heal()
    daemon.wait_for_metric("gpu_up", 1, gpu=0)
    wait_for(lambda: len(daemon.samplers()) == 1)
    gpu.hold(node.start_process("job"), GIB)
    daemon.wait_for_metric("gpu_memory_used_bytes", GIB, gpu=0)


def test_a_gpu_that_leaves_the_list_reads_as_down(node, serve):
    gone, stays = node.add_gpu(), node.add_gpu()
    daemon = serve()
    node.gpus.remove(gone)
    node.save()
    daemon.wait_for_metric("gpu_up", 0, uuid=gone.uuid)
    daemon.wait_for_metric("gpu_up", 1, uuid=stays.uuid, gpu=0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(NVML_ERROR_DRIVER_NOT_LOADED, "Driver Not Loaded"), (NVML_ERROR_LIB_RM_VERSION_MISMATCH, "mismatch")],
)
def test_with_no_driver_it_serves_the_host_logs_once_and_retries(fault, cause, node, gpu, serve):
    node.driver_fault = fault
    node.save()
    daemon = serve()
    time.sleep(2)  # Several retries.
    scrape = daemon.scrape()
    assert scrape.value("nvml_up") == 0
    assert scrape.value("host_memory_available_bytes") > 0
    assert daemon.log.count(cause) == daemon.log.count("--demo") == 1
    assert daemon.http.get("/livez").is_success
    node.driver_fault = None
    node.save()
    assert daemon.wait_for_metric("gpu_up", 1).value("nvml_up") == 1


def test_it_serves_while_starting_nvml_hangs(node, gpu, serve):
    node.driver_fault = "hang"
    node.save()
    daemon = serve(ready=False)
    assert daemon.scrape().value("nvml_up") == 0
    assert daemon.http.get("/readyz").status_code == 503
    node.driver_fault = None
    node.save()
    daemon.wait_for_metric("gpu_up", 1)


def test_lost_device_access_asks_for_a_restart(node, gpu, daemon):
    node.driver_fault = NVML_ERROR_UNKNOWN
    gpu.fail(NVML_ERROR_UNKNOWN)
    wait_for(lambda: daemon.http.get("/livez").status_code == 503)
    assert "systemd reload" in daemon.log
    assert daemon.http.get("/healthz").is_success


def test_a_killed_sampler_is_replaced_and_no_gpu_is_blamed(node, gpu, daemon):
    daemon.samplers()[0].kill()
    gpu.hold(node.start_process("job"), GIB)
    daemon.wait_for_metric("gpu_memory_used_bytes", GIB)
    assert daemon.get("/v1/incidents") == []


@pytest.mark.parametrize("hung", [False, True])
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_sampler_outlives_the_daemon(how, hung, gpu, daemon, scratch):
    [sampler] = daemon.samplers()
    if hung:
        gpu.fail("hang")
    assert daemon.stop(how) == (-how if how == signal.SIGKILL else 0)
    wait_for(lambda: is_gone(sampler))
    assert (scratch / "socket").exists() == (how == signal.SIGKILL)


def test_a_stuck_sampler_gets_a_grace_period_in_which_it_may_still_leave(gpu, daemon):
    [sampler] = daemon.samplers()
    gpu.fail("hang")
    time.sleep(0.5)
    daemon.process.terminate()
    time.sleep(0.5)
    assert not is_gone(sampler)
    gpu.heal()
    assert daemon.process.wait(30) == 0
