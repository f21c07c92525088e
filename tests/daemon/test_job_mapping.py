"""Slurm jobs in dcgm-exporter's mapping directory have a record and series, with or without using a GPU."""

import shutil

import pytest

from gpumemd.units import GIB
from harness import wait_for

NOBODY = 65534


@pytest.fixture
def mapping(scratch):
    (scratch / "mapping").mkdir()
    return scratch / "mapping"


@pytest.fixture
def start(node, mapping, serve):
    return lambda **options: serve("--job-mapping-dir", mapping, "--cgroup-root", node.cgroups, **options)


def in_job(node, number, script="train.py", uid=NOBODY):
    return node.start_process("python3", script, uid=uid, cgroup=f"/slurm/uid_{NOBODY}/job_{number}/step_0")


def by_job(scrape, metric):
    return {(each.labels["slurm_job"], each.labels["gpu"]): each.value for each in scrape.series(metric)}


def test_files_are_read_as_prologs_write_them(node, mapping, start):
    gpus = [node.add_gpu() for _ in range(5)]
    instance = gpus[4].add_mig_instance(10 * GIB)
    files = {
        "0": b"10",
        "1": b"\xef\xbb\xbf11\r\n12\r\n\r\n11\n",
        "2": b"",
        gpus[3].uuid.upper(): b'13\n"}\n\xff\n',
        "4.7": b"14\n",
        instance.uuid: b"15\n",
        "2.tmp": b"16\n",
        "9": b"17\n",
    }
    for name, content in files.items():
        (mapping / name).write_bytes(content)
    scrape = start().wait_for_metric("workload_gpu_never_used", 1, slurm_job=15)
    expected = [("10", "0"), ("11", "1"), ("12", "1"), ("13", "3"), ("14", "4"), ("15", "4")]
    for metric in ("allocated", "unused", "never_used"):
        assert by_job(scrape, f"workload_gpu_{metric}") == dict.fromkeys(expected, 1)


def test_a_job_that_opens_no_gpu_has_its_user_and_its_host_memory(node, gpu, mapping, start):
    (mapping / "0").write_text("42\n")
    daemon = start()
    daemon.wait_for_metric("workload_gpu_never_used", 1, slurm_job=42)
    node.set_host_memory(f"/slurm/uid_{NOBODY}/job_42", 3 * GIB, limit=64 * GIB)
    pids = in_job(node, 42, "slurmstepd", uid=0), in_job(node, 42, "prepare.py")
    scrape = daemon.wait_for_metric("workload_host_memory_bytes", 3 * GIB, slurm_job=42, user="nobody")
    assert scrape.value("workload_gpu_never_used", slurm_job=42, user="nobody") == 1

    for pid in pids:
        node.end_process(pid)
    shutil.rmtree(node.cgroups / "slurm")
    (mapping / "0").unlink()
    [record] = wait_for(
        lambda: [each for each in daemon.get("/v1/jobs", user="nobody") if not each["running"]]
    )
    assert (record["name"], record["owner"]["slurm_job"]) == ("prepare.py", "42")
    assert record["summary"].startswith("It never used GPU 0. Its host memory peaked at 3.0 GiB, 5% of")
    assert record["gpu_hours"] > 0
    daemon.wait_for_metric("workload_gpu_allocated", None)


def test_a_gpu_that_was_used_once_is_unused_but_not_never_used(node, mapping, start):
    first, _ = node.add_gpu(), node.add_gpu()
    for name in "01":
        (mapping / name).write_text("42\n")
    daemon = start()
    first.hold(pid := in_job(node, 42), GIB, busy=50)
    daemon.wait_for_metric("workload_gpu_unused", 0, gpu=0)
    first.release(pid)
    scrape = daemon.wait_for_metric("workload_gpu_unused", 1, gpu=0)
    assert by_job(scrape, "workload_gpu_never_used") == {("42", "0"): 0, ("42", "1"): 1}

    [before] = daemon.get("/v1/jobs")
    daemon.stop()
    daemon = start()
    daemon.next_sample()
    assert by_job(daemon.scrape(), "workload_gpu_never_used") == {("42", "0"): 0, ("42", "1"): 1}
    [after] = daemon.get("/v1/jobs")
    assert (after["id"], after["running"], after["peak_gpu_bytes"]) == (before["id"], True, GIB)


def test_a_job_that_uses_its_mig_instance_is_not_said_to_waste_the_gpu(node, gpu, mapping, start):
    used, _ = gpu.add_mig_instance(10 * GIB), gpu.add_mig_instance(10 * GIB)
    (mapping / "0.0").write_text("42\n")
    (mapping / "0.1").write_text("43\n")
    daemon = start()
    daemon.wait_for_metric("workload_gpu_never_used", 1, slurm_job=42)
    used.hold(in_job(node, 42), GIB)
    scrape = daemon.wait_for_metric("workload_gpu_never_used", 0, slurm_job=42)
    assert by_job(scrape, "workload_gpu_unused") == {("42", "0"): 0, ("43", "0"): 1}
    records = {each["owner"]["slurm_job"]: each for each in daemon.get("/v1/jobs")}
    assert [each["mig_uuid"] for each in records["42"]["gpus"]] == [used.uuid]
    assert [number for number, each in records.items() if "never used" in each["summary"]] == ["43"]


@pytest.mark.parametrize("cgroup", ["/", "/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0", None])
def test_use_is_not_known_once_the_gpu_has_had_a_process_without_a_job_number(
    cgroup, node, gpu, mapping, start
):
    (mapping / "0").write_text("42\n")
    gpu.hold(node.start_process("Xorg", uid=0), GIB)
    daemon = start()
    daemon.wait_for_metric("workload_gpu_never_used", 1)
    gpu.hold(pid := node.start_process("python3", uid=NOBODY, cgroup=cgroup) if cgroup else 6_000_000, GIB)
    daemon.wait_for_metric("workload_gpu_never_used", None)
    gpu.release(pid)
    daemon.next_sample()
    scrape = daemon.scrape()
    assert scrape.value("workload_gpu_allocated") == 1
    assert scrape.value("workload_gpu_unused") is scrape.value("workload_gpu_never_used") is None
    assert not any("never used" in each["summary"] for each in daemon.get("/v1/jobs", slurm_job=42))


def test_a_missing_directory_is_logged_once_and_found_later(gpu, mapping, start):
    mapping.rmdir()
    daemon = start()
    daemon.next_sample()
    assert daemon.log.count(f"cannot read the job mapping in {mapping}: No such file") == 1
    mapping.mkdir()
    (mapping / "0").write_text("42\n")
    wait_for(lambda: daemon.scrape().series("workload_gpu_allocated"))
