"""Job records through the API, and what is left of them after the daemon stops."""

import contextlib
import os
import signal
import sqlite3
import time

import psutil
import pytest

from gpumemd.daemon.storage.database import FILE_NAME
from gpumemd.units import GIB
from harness import wait_for

SLURM = "/system.slice/slurmstepd.scope/job_4242/step_batch/user/task_0"


def hold(daemon, gpu, pid, size, **options):
    gpu.hold(pid, size, **options)
    daemon.wait_for_metric("process_gpu_memory_bytes", size, pid=pid)


def in_file(daemon, query):
    with contextlib.closing(sqlite3.connect(daemon.state_dir / FILE_NAME)) as db, db:
        return db.execute(query).fetchall()


def stop(daemon, how, peak):
    if how == signal.SIGKILL:
        wait_for(lambda: str(peak) in str(in_file(daemon, "SELECT record FROM checkpoint")))
    daemon.stop(how)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_loses_neither_a_peak_nor_what_ended_meanwhile(how, node, gpu, daemon, serve):
    stays, ends = node.start_process("python", "stays.py", cgroup=SLURM), node.start_process("ends")
    hold(daemon, gpu, ends, 5 * GIB)
    hold(daemon, gpu, stays, 70 * GIB)
    hold(daemon, gpu, stays, 10 * GIB)
    job_id = daemon.get("/v1/jobs/4242")["id"]
    idle = wait_for(lambda: daemon.get(f"/v1/processes/{stays}").get("idle_seconds"))
    stop(daemon, how, peak=70 * GIB)
    node.end_process(ends)

    daemon = serve()
    [ended] = wait_for(lambda: daemon.get("/v1/jobs", running=False))
    assert (ended["name"], ended["peak_gpu_bytes"]) == ("ends", 5 * GIB)
    assert ended["unwatched_seconds"] > 0
    assert daemon.get(f"/v1/processes/{stays}")["idle_seconds"] >= idle

    node.end_process(stays)
    wait_for(lambda: not daemon.get("/v1/jobs/4242")["running"])
    [job] = daemon.get("/v1/jobs", slurm_job=4242)
    assert (job["id"], job["peak_gpu_bytes"], job["process_count"]) == (job_id, 70 * GIB, 1)
    assert job["unwatched_seconds"] > 0
    exits = {each["pid"]: each["peaks_by_gpu"][0]["peak_bytes"] for each in daemon.get("/v1/exited")}
    assert exits == {stays: 70 * GIB, ends: 5 * GIB}


WORKER = "if not (child := os.fork()): time.sleep(100); os._exit(0)\nprint(child)"


def start_worker(parent, cleanup):
    worker = psutil.Process(int(parent.do(WORKER)))
    cleanup.callback(lambda: worker.is_running() and worker.kill())
    return worker


def test_workers_whose_parent_ended_meanwhile_stay_one_job(gpu, daemon, serve, job, cleanup):
    parent = job("import os, time")
    for _ in range(2):
        hold(daemon, gpu, start_worker(parent, cleanup).pid, 4 * GIB)
    [before] = daemon.get("/v1/jobs")
    daemon.stop()
    os.kill(parent.pid, signal.SIGKILL)
    daemon = serve()
    daemon.next_sample()
    [after] = daemon.get("/v1/jobs")
    assert (after["id"], after["running"], after["process_count"]) == (before["id"], True, 2)


def test_a_job_with_nothing_on_a_gpu_at_the_restart_goes_on(gpu, daemon, serve, job, cleanup):
    sweep = job("import os, time")
    hold(daemon, gpu, (trial := start_worker(sweep, cleanup)).pid, 40 * GIB)
    daemon.stop()
    gpu.release(trial.pid)
    trial.kill()
    daemon = serve()
    daemon.next_sample()
    assert [each["running"] for each in daemon.get("/v1/jobs")] == [True]
    hold(daemon, gpu, start_worker(sweep, cleanup).pid, 6 * GIB)
    assert [each["peak_gpu_bytes"] for each in daemon.get("/v1/jobs")] == [40 * GIB]


def test_what_was_recorded_before_a_kill_is_not_recorded_again(node, gpu, daemon, serve):
    hold(daemon, gpu, pid := node.start_process("short"), GIB)
    wait_for(lambda: "short" in str(in_file(daemon, "SELECT record FROM checkpoint")))
    node.end_process(pid)
    jobs = wait_for(lambda: daemon.get("/v1/jobs", running=False))
    daemon.stop(signal.SIGKILL)
    daemon = serve()
    daemon.next_sample()
    assert (daemon.get("/v1/jobs"), len(daemon.get("/v1/exited"))) == (jobs, 1)


def test_a_pid_that_was_reused_meanwhile_inherits_nothing(node, gpu, daemon, serve):
    hold(daemon, gpu, pid := node.start_process("first"), 70 * GIB)
    daemon.stop()
    node.end_process(pid)
    gpu.hold(node.start_process("second", pid=pid), GIB)
    daemon = serve()
    wait_for(lambda: daemon.get("/v1/jobs", running=False))
    found = [(job["name"], job["running"], job["peak_gpu_bytes"]) for job in daemon.get("/v1/jobs")]
    assert found == [("second", True, GIB), ("first", False, 70 * GIB)]


def test_peaks_outlast_a_daemon_that_found_no_driver(node, gpu, daemon, serve):
    hold(daemon, gpu, pid := node.start_process("train"), 70 * GIB)
    daemon.stop()
    node.driver_fault = 9
    gpu.hold(pid, GIB)
    serve().stop()
    node.driver_fault = None
    node.save()
    [job] = serve().get("/v1/jobs")
    assert (job["running"], job["peak_gpu_bytes"]) == (True, 70 * GIB)


def test_peaks_outlast_a_file_that_is_locked_at_the_start(node, gpu, daemon, serve):
    hold(daemon, gpu, pid := node.start_process("train"), 70 * GIB)
    daemon.stop()
    gpu.hold(pid, GIB)
    with contextlib.closing(sqlite3.connect(daemon.state_dir / FILE_NAME)) as db:
        db.execute("BEGIN EXCLUSIVE")
        daemon = serve()
        assert daemon.scrape().value("store_up") == 0
    assert [job["peak_gpu_bytes"] for job in daemon.get("/v1/jobs")] == [70 * GIB]


def test_a_damaged_checkpoint_costs_only_itself(node, gpu, daemon, serve):
    hold(daemon, gpu, node.start_process("train"), GIB)
    daemon.stop()
    in_file(daemon, "UPDATE checkpoint SET record = '{'")
    daemon = serve()
    assert daemon.scrape().value("store_up") == 1
    assert "damaged" in daemon.log
    assert [job["name"] for job in daemon.get("/v1/jobs")] == ["train"]


def test_a_slurm_job_with_two_steps_has_one_record(node, gpu, daemon):
    for size in (30 * GIB, 2 * GIB):
        hold(daemon, gpu, pid := node.start_process("step", cgroup=SLURM), size)
        assert [job["running"] for job in daemon.get("/v1/jobs")] == [True]
        assert daemon.get("/v1/jobs", running=False) == []
        node.end_process(pid)
        [job] = wait_for(lambda: daemon.get("/v1/jobs", running=False))
    assert (job["process_count"], job["peak_gpu_bytes"]) == (2, 30 * GIB)


def test_filters_find_running_and_ended_jobs_alike(node, gpu, serve):
    other_gpu, began = node.add_gpu(), time.time()
    daemon = serve()
    in_slurm = node.start_process("slurm", cgroup=SLURM)
    in_pod = node.start_process("pod", cgroup=node.start_pod("team", "trainer-0", "main"), uid=65534)
    hold(daemon, gpu, in_slurm, GIB)
    hold(daemon, other_gpu, in_pod, GIB)
    daemon.next_sample()
    during, pod_job = time.time(), daemon.get("/v1/jobs/Trainer-0%20")
    expected = [
        ({"job": "4242"}, ["slurm"]),
        ({"job": "trainer-0"}, ["pod"]),
        ({"job": pod_job["id"].upper()}, ["pod"]),
        ({"job": "424"}, []),
        ({"gpu": 0}, ["slurm"]),
        ({"gpu": other_gpu.uuid}, ["pod"]),
        ({"pid": in_slurm}, ["slurm"]),
        ({"user": "nobody"}, ["pod"]),
        ({"namespace": "team", "gpu": 0}, []),
        ({"since": during, "until": during}, ["pod", "slurm"]),
        ({"until": began - 60}, []),
    ]

    def found():
        return [
            (wanted, sorted(job["name"] for job in daemon.get("/v1/jobs", **wanted)))
            for wanted, _ in expected
        ]

    assert found() == expected
    daemon.next_sample()
    node.end_process(in_slurm)
    node.end_process(in_pod)
    wait_for(lambda: not daemon.get("/v1/jobs", running=True))
    assert found() == expected
    assert daemon.get("/v1/jobs", since=time.time() + 60) == []
    assert len(daemon.get("/v1/jobs", limit=1)) == 1
    assert daemon.http.get("/v1/jobs/424").status_code == 404
