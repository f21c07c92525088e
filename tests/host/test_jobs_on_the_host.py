"""Which real processes make up a job, how much host memory it has, and how they end."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from gpumemd.sampling.host.cgroups import parse_cgroups
from gpumemd.sampling.host.owners import Owners
from gpumemd.sampling.host.procfs import ProcFs
from gpumemd.sampling.host.table import ProcessTable
from gpumemd.simulator.procfs import SimulatedProcFs
from gpumemd.units import GIB, MIB
from harness import GPUMEMD, wait_for

STAY = "import os, sys, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(100)"


@pytest.fixture
def table():
    return ProcessTable(ProcFs(), Owners("/nonexistent"))


@pytest.fixture
def launch(scratch, cleanup):
    """Runs a script, and returns it and the PIDs that its `count` processes print."""

    def start(code, count, name="script.py", prefix=(sys.executable,)):
        (scratch / "stay.py").write_text(STAY)
        (scratch / name).write_text(textwrap.dedent(code))
        process = subprocess.Popen(
            [*prefix, name], cwd=scratch, stdout=subprocess.PIPE, start_new_session=True
        )
        cleanup.enter_context(process)
        family = []
        cleanup.callback(lambda: [each.kill() for each in family if each.is_running()])
        pids = [int(process.stdout.readline()) for _ in range(count)]
        family += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        return process, sorted(pids)

    return start


def on_gpu(table, pids):
    processes = [table.find(pid, on_gpu=True) for pid in pids]
    wait_for(lambda: table.refresh(processes, []) or all(each.name.endswith(".py") for each in processes))
    return processes


SPAWN = """
    import os, subprocess, sys
    for number in range(2):
        child = subprocess.Popen([sys.executable, "stay.py"], env=os.environ | {ENV})
    child.wait()
"""


@pytest.mark.parametrize(
    ("name", "environment", "is_one_job", "ranks"),
    [
        ("torchrun", "{}", True, [None, None]),
        ("launch.py", "{'RANK': str(number)}", True, [0, 1]),
        ("launch.py", "{'RANK': '0', 'MASTER_PORT': str(number)}", False, [0, 0]),
        ("jupyter-lab", "{'RANK': 'a secret'}", False, [None, None]),
    ],
)
def test_only_ranks_that_were_started_together_are_one_job(
    name, environment, is_one_job, ranks, launch, table
):
    first, second = on_gpu(table, launch(SPAWN.replace("{ENV}", environment), 2, name)[1])
    assert (first.job is second.job, [first.rank, second.rank]) == (is_one_job, ranks)


def test_two_commands_from_one_shell_are_two_jobs(launch, table):
    script = f"{sys.executable} stay.py & {sys.executable} stay.py"
    first, second = on_gpu(table, launch(script, 2, "two.sh", ["sh"])[1])
    assert first.job is not second.job


def test_a_child_that_reached_the_gpu_first_joins_its_parents_job(launch, table):
    parent, children = launch(SPAWN.replace("{ENV}", "{}"), 2)
    assert len({process.job for process in on_gpu(table, [*children, parent.pid])}) == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_is_a_worker_with_its_parents_script(method, launch, table):
    code = f"""
        import multiprocessing
        if __name__ == "__main__":
            for _ in range(2):
                multiprocessing.get_context({method!r}).Process(target=exec, args=[{STAY!r}]).start()
    """
    first, second = on_gpu(table, launch(code, 2, "train.py")[1])
    assert (first.name, first.worker, first.job) == ("train.py", True, second.job)


def test_a_title_that_is_set_late_is_shown(table, job):
    worker = job("import ctypes")
    process = table.find(worker.pid)
    worker.do("""
        start, end = map(int, open("/proc/self/stat").read().split()[47:49])
        ctypes.memmove(start, b"VLLM::Worker_TP1 --key=SECRET".ljust(end - start, b"\\0"), end - start)
    """)
    wait_for(lambda: table.refresh([process], []) or process.name == "VLLM::Worker_TP1")


BATCHES = "[mmap.mmap(-1, 1 << 20).write(bytes(1 << 20)) for _ in range(120)]"  # As a DataLoader's worker.


def wait_for_estimate(launch, table, work, most_times_pss):
    """Of a parent that holds 100 MiB, and four forked children that have each done this work."""
    code = f"""
        import mmap, os
        held = bytearray(b"x" * {100 * MIB})
        for _ in range(4):
            if not os.fork():
                {work}
                break
        {STAY}
    """
    parent, pids = launch(code, 5)
    [process] = on_gpu(table, [parent.pid])
    pss = sum(psutil.Process(pid).memory_full_info().pss for pid in pids)
    wait_for(
        lambda: table.refresh([process], []) or 0.9 * pss < process.job.memory_bytes < most_times_pss * pss
    )


@pytest.mark.parametrize("work", ["pass", "own = b'y' * (60 << 20)", "held[::4096] = held[::4096]"])
def test_shared_pages_are_counted_once(work, launch, table):
    wait_for_estimate(launch, table, work, most_times_pss=1.3)


@pytest.mark.parametrize("copied", [0, 50 * MIB])
def test_workers_that_fault_for_each_batch_have_not_copied_their_parent(copied, launch, table):
    work = f"held[:{copied}:4096] = held[:{copied}:4096]; {BATCHES}"
    wait_for_estimate(launch, table, work, most_times_pss=1.5)


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", 3), ("os.kill(os.getpid(), 9)", 137)])
@pytest.mark.parametrize("is_reaped", [False, True])
def test_the_kernel_tells_the_exit_status(ending, status, is_reaped, table, job):
    if is_reaped and tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15):
        pytest.skip("needs Linux 6.15")
    worker = job("import os")
    process = table.find(worker.pid)
    worker.do(ending)
    if is_reaped:
        worker.finish()
    wait_for(lambda: table.refresh([process], []) or process.ended)
    assert process.status == status


FILES = {
    False: {
        "memory.current": "{used}\n",
        "memory.stat": "anon 1\nactive_file 7\ninactive_file {cache}\n",
        "memory.max": "{limit}\n",
        "memory.events": "oom 9\noom_kill {kills}\noom_group_kill 0\n",
    },
    True: {
        "memory.usage_in_bytes": "{used}\n",
        "memory.stat": "inactive_file 1\ntotal_inactive_file {cache}\n",
        "memory.limit_in_bytes": "{limit}\n",
        "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n",
    },
}


@pytest.mark.parametrize(("is_v1", "victim_shows"), [(False, False), (True, True)])
@pytest.mark.parametrize(
    ("seen_as", "directory"),
    [
        ("/slurm/uid_1/job_7/step_0/task_0", "slurm/uid_1/job_7"),
        (f"/../../pod1/docker-{'a' * 64}.scope", f"kubepods/besteffort/pod1/docker-{'a' * 64}.scope"),
    ],
)
def test_a_job_with_a_cgroup_gets_its_figures_from_there(
    seen_as, directory, is_v1, victim_shows, node, scratch
):
    def write(**figures):
        (folder := scratch / "cgroup" / ("memory" * is_v1) / directory).mkdir(parents=True, exist_ok=True)
        for name, text in FILES[is_v1].items():
            (folder / name).write_text(text.format(used=7 * GIB, cache=2 * GIB, limit=8 * GIB, **figures))
        (node.directory / "proc" / "vmstat").write_text(f"oom_kill {figures['kills']}\n")

    pid = node.start_process("python", "train.py")
    (node.proc(pid) / "cgroup").write_text(f"{'4:memory' if is_v1 else '0:'}:{seen_as}\n")
    write(kills=3)
    table = ProcessTable(
        SimulatedProcFs(str(node.directory)), Owners("/nonexistent"), str(scratch / "cgroup")
    )
    [process] = on_gpu(table, [pid])
    job = process.job
    assert (job.measure, job.memory_bytes, job.limit_bytes, job.kills) == (
        "working_set",
        5 * GIB,
        8 * GIB,
        [],
    )
    write(kills=4)
    table.refresh([process], [])
    assert job.kills == []  # The victim may yet show.
    if victim_shows:
        node.end_process(pid)
    table.refresh([process], [])
    assert job.kills == [(process if victim_shows else None, 1, 8 * GIB, False)]


@pytest.fixture
def limited(cleanup):
    """A command prefix that enters a new cgroup below our own, with 150 MiB."""
    placement = parse_cgroups(ProcFs().cgroups(os.getpid()))
    own = Path("/sys/fs/cgroup", "memory" * placement.is_v1, (placement.memory_path or "").lstrip("/"))
    folder = own / f"gpumemd-test-{os.getpid()}"
    try:
        folder.mkdir()
        cleanup.callback(
            lambda: wait_for(lambda: not (folder / "cgroup.procs").read_text()) and folder.rmdir()
        )
        with open(folder / ("memory.limit_in_bytes" if placement.is_v1 else "memory.max"), "r+") as limit:
            limit.write(str(150 * MIB))
    except OSError as error:
        pytest.skip(f"needs the right to make a memory cgroup: {error}")
    if psutil.swap_memory().total:
        pytest.skip("needs a machine without swap")
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(folder / "cgroup.procs")]


GROW = "held = [(b'x' * (10 << 20), time.sleep(0.1)) for _ in range(99)]"


@pytest.mark.parametrize("victim", ["the process", "a worker"])
def test_a_real_kill_at_the_limit_is_a_host_oom(victim, limited, gpu, daemon, job):
    worker = job("import os, time", prefix=limited)
    gpu.hold(worker.pid, GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB)
    if victim == "a worker":
        pid = int(worker.do(f"if not (child := os.fork()): {GROW}\nprint(os.wait()[0])"))
    else:
        pid, _ = worker.pid, worker.do(GROW)
    [incident] = wait_for(lambda: daemon.get("/v1/incidents"))
    assert (incident["kind"], incident["pid"], incident["capacity_bytes"]) == ("host_oom", pid, 150 * MIB)
    assert 50 * MIB < incident["used_bytes"] <= 150 * MIB


def test_run_says_that_the_kernel_killed_its_command(limited):
    result = subprocess.run(
        [*limited, *GPUMEMD, "run", sys.executable, "-c", f"import time; {GROW}"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == -signal.SIGKILL
    assert "was killed by the kernel, as the job ran out of its 150.0 MiB of host memory" in result.stderr
