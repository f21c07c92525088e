"""Names and owners of processes."""

import os
import time

from gpumemd.units import GIB
from harness import wait_for


def labels_of(scrape, metric, **labels):
    return [series.labels for series in scrape.series(metric, **labels)]


def test_a_workload_is_a_pods_container_else_a_job_else_a_container_else_a_user(node, gpu, serve):
    docker = "d" * 64
    for size, cgroup in enumerate(
        [
            node.start_pod("ml", "trainer-0", "main"),
            node.start_pod("ml", "trainer-1", "main"),
            f"/system.slice/slurmstepd.scope/job_7/step_0/user/task_0/docker-{'e' * 64}.scope",
            f"/docker/{docker}",
            "/user.slice",
        ],
        start=1,
    ):
        gpu.hold(node.start_process("job", uid=4321, cgroup=cgroup), size * GIB)
    found = {
        series.value // GIB: series.labels for series in serve().scrape().series("workload_gpu_memory_bytes")
    }
    assert found == {
        1: {"gpu": "0", "namespace": "ml", "pod": "trainer-0", "container": "main"},
        2: {"gpu": "0", "namespace": "ml", "pod": "trainer-1", "container": "main"},
        3: {"gpu": "0", "slurm_job": "7", "user": "4321"},
        4: {"gpu": "0", "container_id": docker},
        5: {"gpu": "0", "user": "4321"},
    }


def test_a_pods_name_is_found_when_its_link_comes_late(node, gpu, daemon):
    cgroup = node.start_pod("ml", "late", "main")
    [link] = node.container_logs.iterdir()
    link.unlink()
    gpu.hold(node.start_process("job", cgroup=cgroup), GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB)
    link.touch()
    daemon.wait_for_metric("workload_gpu_memory_bytes", GIB, pod="late")


def test_a_sidecar_gives_its_own_pod_to_all_that_it_sees(node, gpu, serve):
    gpu.hold(node.start_process("job", cgroup=f"/../cri-containerd-{'a' * 64}.scope"), GIB)
    scrape = serve(env={"GPUMEMD_POD_NAME": "web-1\n", "GPUMEMD_POD_NAMESPACE": "prod"}).scrape()
    assert labels_of(scrape, "workload_gpu_memory_bytes") == [
        {"gpu": "0", "namespace": "prod", "pod": "web-1", "container_id": "a" * 64}
    ]


def test_a_real_process_shows_its_script_and_no_argument(gpu, serve, job):
    worker = job("password = 'hunter2'", env={"API_KEY": "hunter2"})
    gpu.hold(worker.pid, GIB)
    gpu.hold(gpu.node.start_process("python3", "-u", "/home/x/train.py", "--key=hunter2"), GIB)
    daemon = serve()
    assert [each["name"][:6] for each in daemon.get("/v1/processes")] == ["python", "train."]
    assert "hunter2" not in daemon.scrape().text + daemon.http.get("/v1/snapshot").text


def test_any_name_stays_a_label(node, gpu, serve):
    name = 'a"b\\c\n) R 1 {x}\x1b[2J' + os.fsdecode(b"\xff")
    gpu.hold(node.start_process("python", name), GIB)
    [labels] = labels_of(serve().scrape(), "process_info")
    assert labels["name"] == name[:-1] + "\ufffd"


def test_a_process_that_is_gone_from_proc_is_still_counted(gpu, serve):
    gpu.hold(4_999_999, GIB)
    scrape = serve().scrape()
    assert scrape.value("process_gpu_memory_bytes") == scrape.value("workload_gpu_memory_bytes") == GIB
    assert labels_of(scrape, "process_info") == [{"pid": "4999999"}]


def test_a_reused_pid_inherits_nothing(node, gpu, daemon):
    pid = node.start_process("first", uid=1001)
    gpu.hold(pid, 9 * GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", 9 * GIB)
    gpu.hold(pid, GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB)
    node.start_process("second", uid=1002, pid=pid)
    scrape = daemon.wait_for_metric("process_info", 1, name="second")
    assert scrape.value("process_gpu_memory_peak_bytes") == GIB
    assert [(each["name"], each["peak_gpu_bytes"]) for each in daemon.get("/v1/exited")] == [
        ("first", 9 * GIB)
    ]


def test_a_command_line_that_blocks_holds_nothing_up(node, gpu, daemon):
    stuck, other = node.start_process("python3", "stuck.py"), node.start_process("python3", "fine.py")
    (node.proc(stuck) / "cmdline").unlink()
    os.mkfifo(node.proc(stuck) / "cmdline")
    gpu.hold(stuck, GIB)
    gpu.hold(other, GIB)
    wait_for(lambda: [each["name"] for each in daemon.get("/v1/processes")] == ["python3", "fine.py"])
    assert daemon.stop() == 0


def test_filters_by_gpu_and_owner(node, serve):
    first, second = node.add_gpu(), node.add_gpu()
    in_pod = node.start_process("a", uid=1001, cgroup=node.start_pod("ml", "p", "main"))
    in_job = node.start_process("b", uid=4321, cgroup="/slurm/uid_4321/job_42/step_0")
    first.hold(in_pod, GIB)
    second.hold(in_pod, 2 * GIB)
    second.hold(in_job, GIB)
    daemon = serve()

    def pids(**query):
        return [process["pid"] for process in daemon.get("/v1/processes", **query)]

    assert pids(gpu=1) == pids(gpu=second.uuid.upper()) == pids() == [in_pod, in_job]
    assert pids(gpu=0) == pids(namespace="ml", pod="p") == [in_pod]
    assert pids(user=4321) == pids(slurm_job=42) == [in_job]
    assert pids(slurm_job=42, gpu=0) == []
    assert [gpu["uuid"] for gpu in daemon.get("/v1/gpus", gpu=1)] == [second.uuid]
    process = daemon.get(f"/v1/processes/{in_pod}")
    assert process["gpu_memory_bytes"] == 3 * GIB
    assert abs(process["started_at"] - time.time()) < 100
    assert pids(container_id=process["owner"]["container_id"][:12]) == [in_pod]
    assert daemon.http.get("/v1/processes/1").status_code == 404
    assert "no filter 'slurm'" in daemon.http.get("/v1/processes?slurm=42").json()["detail"]
