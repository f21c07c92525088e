"""GPUs and drivers that offer less, or other, than a data-centre card on a recent driver."""

import os
import time

import psutil
import pytest
from pynvml import (
    NVML_ERROR_FUNCTION_NOT_FOUND,
    NVML_ERROR_GPU_IS_LOST,
    NVML_ERROR_NO_PERMISSION,
    NVML_ERROR_NOT_SUPPORTED,
    NVML_ERROR_UNKNOWN,
)

from gpumemd.units import GIB, MIB
from harness import wait_for


def put_in_a_container(node):
    (node.proc("self") / "ns").mkdir(parents=True)
    (node.proc("self") / "ns" / "pid").symlink_to("pid:[4026539999]")


def test_a_gpu_that_shares_the_hosts_memory(node, gpu, serve):
    gpu.fail(NVML_ERROR_NOT_SUPPORTED, "GetMemoryInfo")
    first, second = node.start_process("a"), node.start_process("b")
    gpu.hold(first, 2 * GIB)
    gpu.hold(second, 3 * GIB)
    daemon = serve()
    gpu.hold(second, GIB)
    scrape = daemon.wait_for_metric("gpu_memory_used_bytes", 3 * GIB)
    assert scrape.value("gpu_memory_peak_bytes") == 5 * GIB
    assert scrape.value("gpu_info", unified="true") == 1
    assert not scrape.series("gpu_memory_capacity_bytes")


def test_wsl_knows_no_process_sizes_and_garbles_the_name(node, serve):
    gpu, pid = node.add_gpu(name=os.fsdecode(b"\xf8\x95"), unattributed=GIB), node.start_process("job")
    gpu.hold(pid, None)
    scrape = serve().scrape()
    assert scrape.value("gpu_memory_used_bytes") == GIB
    assert scrape.value("process_info", pid=pid, name="job") == 1
    for unknown in ("process_gpu_memory_bytes", "gpu_memory_unattributed_bytes", "workload_gpu_memory_bytes"):
        assert not scrape.series(unknown)


def test_a_pid_in_every_list_counts_once(node, gpu, serve):
    gpu.hold(node.start_process("both"), GIB, lists=["Compute", "Graphics", "MPSCompute"])
    gpu.hold(node.start_process("Xorg"), 2 * GIB, lists=["Graphics"])
    scrape = serve().scrape()
    assert [series.value for series in scrape.series("process_gpu_memory_bytes")] == [GIB, 2 * GIB]
    assert scrape.value("gpu_memory_unattributed_bytes") == 0


def test_mig_without_the_right_to_ask_the_parent(node, gpu, serve):
    gpu.add_mig_instance(10 * GIB).hold(node.start_process("job"), GIB)
    for calls in ("GetMemoryInfo", "RunningProcesses"):
        gpu.fail(NVML_ERROR_NO_PERMISSION, calls)
    scrape = serve().scrape()
    assert scrape.value("gpu_up") == 1
    assert scrape.value("mig_memory_used_bytes") == scrape.value("process_gpu_memory_bytes") == GIB
    assert not scrape.series("gpu_memory_used_bytes")


def test_what_an_old_driver_lacks_is_absent_and_not_logged(node, serve):
    gpu, pid = node.add_gpu(gpm=False), node.start_process("job")
    gpu.hold(pid, GIB, busy=50)
    node.missing_functions = ["nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetComputeRunningProcesses_v3"]
    gpu.faults = {
        "Processes_v3": NVML_ERROR_FUNCTION_NOT_FOUND,
        "Ecc": NVML_ERROR_NOT_SUPPORTED,
        "PowerUsage": NVML_ERROR_UNKNOWN,
        "ProcessUtilization": NVML_ERROR_NOT_SUPPORTED,
    }
    node.save()
    daemon = serve()
    daemon.next_sample()
    scrape = daemon.scrape()
    assert scrape.value("gpu_memory_used_bytes") == GIB + 480 * MIB
    assert scrape.value("process_gpu_memory_bytes") == GIB
    assert scrape.value("gpu_utilization_ratio") == 0.5
    for missing in ("gpu_memory_driver_reserved_bytes", "gpu_ecc_errors_total", "gpu_power_watts"):
        assert not scrape.series(missing)
    assert not scrape.series("gpu_sm_activity_ratio") + scrape.series("process_gpu_utilization_ratio")
    assert "WARNING" not in daemon.log


def test_a_process_list_that_fails_ends_no_process(node, gpu, daemon):
    gpu.hold(node.start_process("job"), GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB)
    gpu.fail(NVML_ERROR_UNKNOWN, "RunningProcesses")
    scrape = daemon.wait_for_metric("process_gpu_memory_bytes", None)
    assert not scrape.series("gpu_memory_unattributed_bytes")
    gpu.heal()
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB)
    assert daemon.get("/v1/exited") == []


def test_utilization_under_other_pids_is_no_false_zero(node, gpu, serve):
    gpu.hold(node.start_process("job"), GIB)
    gpu.hold(987654, 0, busy=90, lists=[])
    scrape = serve().scrape()
    assert scrape.value("process_gpu_memory_bytes") == GIB
    assert not scrape.series("process_gpu_utilization_ratio")


@pytest.mark.parametrize(
    ("version", "with_a_stranger", "note"),
    [("535.104", False, "lists the host's PIDs"), ("580.1", True, "cannot find their PIDs")],
)
def test_host_pids_in_a_container_never_name_a_local_process(
    version, with_a_stranger, note, node, gpu, serve
):
    put_in_a_container(node)
    node.driver_version = version
    gpu.hold(local := node.start_process("unrelated"), GIB)
    if with_a_stranger:
        gpu.hold(local + 1000, GIB)
    daemon = serve()
    daemon.next_sample()
    scrape = daemon.scrape()
    assert scrape.value("process_gpu_memory_bytes", pid=local) == GIB
    assert "unrelated" not in scrape.text
    assert not scrape.series("process_host_rss_bytes")
    assert note in daemon.get("/v1/gpus")[0]["note"]


class TestAClientWhosePidIsAStrangersOnTheHost:
    @pytest.fixture
    def client(self, node, gpu, serve, connect):
        put_in_a_container(node)
        node.driver_version = "535.104"
        node.add_gpu()
        node.proc(os.getpid()).mkdir()  # /proc hides it, so only its PID is left to go by.
        gpu.hold(os.getpid(), 10 * GIB)
        self.daemon, client = serve(), connect()
        client.send(name="local", allow_trim=True)
        wait_for(lambda: self.daemon.get("/v1/clients"))
        return client

    def test_its_trim_gets_no_credit_for_what_the_stranger_frees(self, gpu, client, connect):
        asker = connect()
        asker.send(trim={"client": "local"})
        request = client.receive()["trim"]
        gpu.hold(os.getpid(), 7 * GIB)
        client.send(trimmed={"id": request["id"], "released_bytes": GIB})
        [result] = asker.receive()["results"]
        assert (result["pool_released_bytes"], result.get("driver_released_bytes")) == (GIB, None)

    def test_its_oom_is_not_put_on_the_strangers_gpu(self, client):
        client.send(ooms=[{"requested_bytes": GIB}])
        [incident] = wait_for(lambda: self.daemon.get("/v1/incidents"))
        assert (incident["kind"], incident.get("gpu")) == ("oom", None)

    def test_its_incident_does_not_give_it_the_strangers_memory(self, gpu, client):
        client.send(ooms=[{"requested_bytes": GIB, "gpu": gpu.uuid}])
        [incident] = wait_for(lambda: self.daemon.get("/v1/incidents"))
        holders = self.daemon.get(f"/v1/incidents/{incident['id']}")["holders"]
        sizes = {holder.get("name"): holder.get("memory_bytes") for holder in holders}
        assert sizes == {"local": None, None: 10 * GIB}


def test_no_gpu_is_no_failure_and_later_ones_are_found(node, serve):
    daemon = serve()
    scrape = daemon.scrape()
    assert (scrape.value("nvml_up"), scrape.series("gpu_up")) == (1, [])
    for index in range(2):
        node.add_gpu()
        daemon.wait_for_metric("gpu_up", 1, gpu=index)


def test_an_xid_is_counted_from_zero(gpu, daemon):
    scrape = daemon.scrape()
    assert scrape.value("xid_events_total", gpu=0) == scrape.value("oom_events_total", gpu=0) == 0
    gpu.raise_xid(31)
    gpu.raise_xid(31)
    assert daemon.wait_for_metric("xid_events_total", 2).value("gpu_up") == 1


def test_the_sampler_lowers_its_open_file_limit(daemon):
    _, hard = psutil.Process(daemon.process.pid).rlimit(psutil.RLIMIT_NOFILE)
    [sampler] = wait_for(daemon.samplers)
    assert sampler.rlimit(psutil.RLIMIT_NOFILE)[0] == min(hard, 8192)


def test_in_a_container_names_come_back_once_a_vanished_process_is_off_the_list(node, gpu, serve):
    put_in_a_container(node)
    gpu.hold(4_999_999, GIB)
    gpu.hold(node.start_process("local"), GIB)
    daemon = serve()
    gpu.release(4_999_999)
    daemon.wait_for_metric("process_info", 1, name="local")


def test_a_process_in_two_mig_instances_is_summed(node, gpu, serve):
    pid = node.start_process("job")
    for size in (GIB, 2 * GIB):
        gpu.add_mig_instance(10 * GIB).hold(pid, size)
    scrape = serve().scrape()
    assert (scrape.value("process_gpu_memory_bytes"), scrape.value("gpu_memory_unattributed_bytes")) == (
        3 * GIB,
        0,
    )


def test_a_graphics_process_is_seen_between_samples(node, gpu, serve):
    daemon = serve("--interval", "1m")
    gpu.hold(node.start_process("Xorg"), GIB, lists=["Graphics"])
    time.sleep(0.5)
    gpu.fail(NVML_ERROR_GPU_IS_LOST)  # Its incident shows what the watcher saw last.
    [incident] = wait_for(lambda: daemon.get("/v1/incidents"))
    assert [each["name"] for each in daemon.get(f"/v1/incidents/{incident['id']}")["holders"]] == ["Xorg"]


def test_more_processes_than_the_first_buffer_holds(node, gpu, serve):
    gpu.processes = {
        pid: {"size": MIB, "busy": 1, "lists": ["Compute"]} for pid in range(4_999_000, 4_999_300)
    }
    node.save()
    scrape = serve().scrape()
    assert len(scrape.series("process_gpu_utilization_ratio")) == 300
    assert scrape.value("workload_gpu_memory_bytes") == 300 * MIB


def test_a_process_that_dies_while_the_list_fails_is_gone(node, gpu, daemon):
    gpu.hold(pid := node.start_process("job"), GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB)
    gpu.fail(NVML_ERROR_UNKNOWN, "RunningProcesses")
    daemon.wait_for_metric("process_gpu_memory_bytes", None)
    node.end_process(pid)
    daemon.wait_for_metric("process_info", None)
