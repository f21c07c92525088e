"""The chart's pod starts the real daemon."""

from dataclasses import replace

import pynvml
import pytest
from containers import Mount, lose_access, pid_namespace, scrape_when
from deploy_tools import render_chart, status
from pods import Pod

from gpumemd.units import GIB
from harness import TOKEN, wait_for

pytestmark = pytest.mark.timeout(300)  # Whichever test comes first builds the image.


@pytest.fixture
def start(image, node, scratch, cleanup):
    def start(**values):
        for path, simulated in {
            "var/log/containers": node.container_logs,
            "sys/fs/cgroup": node.cgroups,
        }.items():
            (scratch / path).parent.mkdir(parents=True)
            (scratch / path).symlink_to(simulated)
        objects = render_chart(**values)
        pod = Pod(objects["DaemonSet"]["spec"]["template"], scratch, cleanup, objects.get("Secret"))
        pod.start_daemon(image, node)
        wait_for(lambda: pod.probe("startup") == pod.probe("readiness") == 200)
        return pod

    return start


def test_it_names_pods_and_keeps_its_records_on_the_node(start, node, gpu, scratch):
    cgroup = node.start_pod("research", "llm-0", "trainer")
    gpu.hold(node.start_process("python3", "train.py", cgroup=cgroup), 5 * GIB)
    start()
    scrape = scrape_when(lambda scrape: scrape.value("store_up") and scrape.series("process_info"))
    owner = {"namespace": "research", "pod": "llm-0", "container": "trainer"}
    assert scrape.value("workload_gpu_memory_bytes", **owner) == 5 * GIB
    assert (scratch / "var/lib/gpumemd/gpumemd.sqlite3").stat().st_uid != 0


def test_it_reads_a_pods_host_memory_from_outside_its_own_cgroup_namespace(start, node, gpu):
    cgroup = node.start_pod("research", "llm-0", "trainer")
    node.set_host_memory(cgroup, 7 * GIB, limit=8 * GIB)
    gpu.hold(node.start_process("python3", cgroup=cgroup.replace("/kubepods/burstable", "/../..")), GIB)
    start()
    scrape = scrape_when(lambda scrape: scrape.value("workload_host_memory_limit_bytes") == 8 * GIB)
    assert scrape.value("workload_host_memory_bytes", pod="llm-0") == 7 * GIB


def test_it_reads_the_hosts_job_mapping(start, gpu, scratch):
    start(hostPaths={"jobMapping": "/var/lib/job-mapping"})
    (scratch / "var/lib/job-mapping/0").write_text("42\n")
    scrape_when(lambda scrape: scrape.value("workload_gpu_never_used", gpu=0, slurm_job=42))


def test_a_job_in_another_pod_reports_through_the_socket_mounted_read_only(
    start, image, gpu, scratch, cleanup, job
):
    start()
    container = replace(
        image.executing(),
        uid=1000,
        gid=1000,
        mounts=[Mount(scratch / "run/gpumemd", "/run/gpumemd", read_only=True)],
        pid_namespace_of=cleanup.enter_context(pid_namespace()),
    )
    code = f"import gpumemd; gpumemd.register('server').add_pool('kv', lambda: (8, 5), gpu={gpu.uuid!r})"
    job(code, prefix=container.command(), python="python3")
    scrape = scrape_when(lambda scrape: scrape.series("pool_used_bytes"))
    (pool,) = scrape.series("pool_used_bytes", client="server", pool="kv", gpu=0)
    assert pool.value == 5
    assert "pid" in pool.labels


def test_the_liveness_probe_asks_for_a_restart_when_access_is_lost(start, node, gpu):
    pod = start()
    assert pod.probe("liveness") == 200
    lose_access(node)
    wait_for(lambda: pod.probe("liveness") == 503, seconds=60)


@pytest.mark.parametrize("fault", [pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_UNKNOWN])
def test_no_probe_fails_where_the_driver_never_worked(start, node, fault):
    node.driver_fault = fault
    node.save()
    pod = start()
    assert scrape_when(bool).value("nvml_up") == 0
    assert pod.probe("liveness") == 200


def test_the_token_guards_reads_but_not_probes(start, gpu):
    pod = start(token={"value": TOKEN, "forReads": True})
    assert pod.probe("liveness") == 200
    assert status("http://127.0.0.1:9478/metrics") == 401
    assert status("http://127.0.0.1:9478/metrics", headers={"Authorization": f"Bearer {TOKEN}"}) == 200


def test_extra_arguments_reach_the_daemon(start, node, gpu):
    gpu.hold(node.start_process("python3"), GIB)
    start(extraArgs=["--max-pids", 0])
    scrape = scrape_when(lambda scrape: scrape.series("workload_gpu_memory_bytes"))
    assert scrape.value("omitted_pids") == 1
