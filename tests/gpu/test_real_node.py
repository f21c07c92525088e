"""The daemon and the library on a real GPU, which nothing else may be using."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest
from scenario_runs import TORCHRUN

from gpumemd.units import GIB, MIB
from harness import GPUMEMD, gpumemd, wait_for

pytestmark = pytest.mark.gpu

CONTEXT = "from benchmarks.cuda_load import Context; cuda = Context()\n"
BUSY = """
import threading, torch
def work(x=torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)):
    while not stop.is_set():
        (x @ x).sum().item()
stop = threading.Event()
(worker := threading.Thread(target=work, daemon=True)).start()
"""


def nvidia_smi(query):
    command = ["nvidia-smi", "--id=0", query, "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [[int(field) for field in line.split(",")] for line in lines]


def test_memory_agrees_with_nvidia_smi(serve, job):
    jobs = [job(CONTEXT + f"cuda.allocate({size * MIB})") for size in (100, 1000, 3000)]
    scrape = serve().scrape()
    [figures] = nvidia_smi("--query-gpu=memory.total,memory.used,memory.free,memory.reserved")
    for name, mebibytes in zip(("capacity", "used", "free", "driver_reserved"), figures, strict=True):
        assert abs(scrape.value(f"gpu_memory_{name}_bytes", gpu=0) / MIB - mebibytes) < 1
    listed = dict(nvidia_smi("--query-compute-apps=pid,used_memory"))
    for each in jobs:
        assert scrape.value("process_gpu_memory_bytes", pid=each.pid) == listed[each.pid] * MIB
    processes = sum(series.value for series in scrape.series("process_gpu_memory_bytes", gpu=0))
    unattributed = scrape.value("gpu_memory_unattributed_bytes", gpu=0)
    assert processes + unattributed == scrape.value("gpu_memory_used_bytes", gpu=0)


def test_busy_and_idle_processes_show_their_own_utilization(serve, job):
    pytest.importorskip("torch")
    idle, busy, daemon = job(CONTEXT), job(BUSY), serve("--interval", "1s")
    wait_for(lambda: (daemon.scrape().value("process_gpu_utilization_ratio", pid=busy.pid) or 0) > 0.8)
    for _ in range(2):
        daemon.next_sample()
        scrape = daemon.scrape()
        assert scrape.value("process_gpu_utilization_ratio", pid=busy.pid) > 0.8
        assert scrape.value("process_gpu_utilization_ratio", pid=idle.pid) == 0
    sensors = daemon.get("/v1/gpus")[0]["sensors"]
    print(sensors)
    assert sensors["utilization_ratio"] > 0.8
    assert 20 < sensors["temperature_celsius"] < 100
    assert 50 < sensors["power_watts"] < 1.5 * sensors["power_limit_watts"]
    assert 0.3 < sensors.get("tensor_activity_ratio", 1) <= 1
    assert busy.value("__import__('gpumemd').process_usage().gpu_utilization") > 0.8

    busy.do("stop.set(); worker.join()")
    daemon.wait_for_metric("process_gpu_utilization_ratio", 0, pid=busy.pid)


def test_a_moment_of_work_on_an_idle_gpu_ends_the_idle_time(serve, job):
    worker, daemon = job(CONTEXT), serve("--interval", "1s")

    def idle_seconds():
        return daemon.get(f"/v1/processes/{worker.pid}").get("idle_seconds", 0)

    for _ in range(3):
        wait_for(lambda: idle_seconds() >= 3)
        worker.do("for _ in range(5): cuda.work()")
        wait_for(lambda: idle_seconds() < 3, seconds=4)


def test_spikes_of_25_ms_reach_every_peak(serve, job):
    worker, daemon = job(CONTEXT), serve("--interval", "100ms")
    peaks = {
        "gpu_memory_peak_bytes": {"gpu": 0},
        "process_gpu_memory_peak_bytes": {"pid": worker.pid},
        "workload_gpu_memory_peak_bytes": {"gpu": 0},
    }
    resting = {name: daemon.scrape().value(name, **labels) for name, labels in peaks.items()}
    seen, chance = 0, random.Random(0)
    for size in range(8 * MIB, 808 * MIB, 8 * MIB):
        time.sleep(chance.random() * 0.1)  # At any phase of the watcher and the sample.
        worker.do(f"cuda.spike({size}, 0.025)")
        daemon.next_sample()
        scrape = daemon.scrape()
        seen += all(scrape.value(name, **labels) >= resting[name] + size for name, labels in peaks.items())
    print(f"saw {seen} of 100")
    assert seen >= 99


def test_the_first_spike_on_an_empty_gpu_is_seen(serve, job):
    daemon = serve("--interval", "1s")
    for size in (GIB, 2 * GIB):
        time.sleep(7)  # The watcher rests.
        worker = job(CONTEXT + f"cuda.spike({size}, 0.025)")
        daemon.next_sample()
        [holding] = daemon.get(f"/v1/processes/{worker.pid}")["gpus"]
        assert holding["peak_bytes"] >= holding["memory_bytes"] + size
        worker.finish()


def test_monitor_sees_a_spike_under_a_held_gil_and_usage_works_after_a_fork(job):
    worker = job(CONTEXT + "import ctypes, gpumemd, os")
    resting = worker.value("gpumemd.process_usage().gpu_memory_bytes")
    assert resting == dict(nvidia_smi("--query-compute-apps=pid,used_memory"))[worker.pid] * MIB
    worker.do(f"""
        cuda._cuda = ctypes.PyDLL("libcuda.so.1")
        sys.setswitchinterval(100)
        with gpumemd.MemoryMonitor() as monitor:
            cuda.spike({GIB}, 0.05)
    """)
    assert worker.value("monitor.peak_gpu_bytes") == resting + GIB
    assert worker.value("monitor.peak_device()") >= resting + GIB
    seen_by_child = worker.do("""
        if not (child := os.fork()):
            print(gpumemd.process_usage(os.getppid()).gpu_memory_bytes, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """)
    assert int(seen_by_child) == resting


def test_run_reports_each_rank_of_torchrun(scratch):
    pytest.importorskip("torch")
    script = scratch / "rank.py"
    script.write_text(f"import torch; torch.empty({GIB}, dtype=torch.uint8, device='cuda')")
    result = gpumemd("run", "--json", scratch / "report", "--", sys.executable, *TORCHRUN, script)
    print(result.stderr)
    report = json.loads((scratch / "report").read_text())
    ranks = [process for process in report["processes"] if process["name"] == "rank.py"]
    assert [pool["peak_used_bytes"] for rank in ranks for pool in rank["pools"]] == [GIB, GIB]
    assert report["peak_gpu_bytes"] > GIB


START = """
import sys, time, torch
def take(gib): return torch.empty(int(gib * 2**30), dtype=torch.uint8, device="cuda")
def free_gib(): return torch.cuda.mem_get_info()[0] / 2**30
"""
WAYS_TO_RUN_OUT = {
    "own_growth": "held = []\nwhile True: held.append(take(2)); time.sleep(0.02)",
    "fragmentation": """
take(free_gib() - 1)
held = [take(0.5) for _ in range(int(torch.cuda.memory_reserved() / 2**29))][::2]
take(4)
""",
    "neighbor": "held = take(10); print(flush=True); sys.stdin.readline(); take(4)",
    "own_limit": "torch.cuda.set_per_process_memory_fraction(0.1); take(free_gib() / 2)",
    "too_large": "take(1000)",
}


def test_each_way_to_run_out_gets_its_verdict_and_survives_a_kill(serve, job, scratch):
    pytest.importorskip("torch")
    daemon, expected = serve("--interval", "1s"), {}
    for cause, code in WAYS_TO_RUN_OUT.items():
        script = scratch / f"{cause}.py"
        script.write_text(START + code)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        victim = subprocess.Popen([*GPUMEMD, "run", "--", sys.executable, script], text=True, **pipes)
        if cause == "neighbor":
            victim.stdout.readline()
            [[free]] = nvidia_smi("--query-gpu=memory.free")
            neighbor = job(CONTEXT + f"cuda.allocate({free * MIB - 2 * GIB})")
        assert "OutOfMemoryError" in victim.communicate("\n")[1]
        if cause == "neighbor":
            neighbor.finish()
        expected[script.name] = cause

    def verdicts():
        return {each["name"]: each for each in daemon.get("/v1/incidents") if each["kind"] == "oom"}

    daemon.wait_for_metric("oom_events_total", len(expected), gpu=0)
    wait_for(lambda: len(verdicts()) == len(expected))
    daemon.stop(signal.SIGKILL)
    daemon = serve()
    print(*(incident["verdict"] for incident in daemon.get("/v1/incidents")), sep="\n")
    assert {name: incident["cause"] for name, incident in verdicts().items()} == expected
    assert verdicts()["neighbor.py"]["culprit_pid"] == neighbor.pid
