"""Churn, rubbish and faults all at once, on loopback. `make soak` runs the long form."""

import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from pynvml import NVML_ERROR_GPU_IS_LOST

from gpumemd.units import GIB, MIB
from harness import SocketClient, pool, wait_for

SECONDS = int(os.environ.get("SOAK_SECONDS", 30))
KILLS = int(os.environ.get("SOAK_KILLS", 4))

OWN_JOB = f'host_memory_bytes{{user="{psutil.Process().username()}"}}'
HOLDER = {"name": "history", "kind": "list", "size_bytes": GIB, "tensors": 64, "items": 64}
EXPLANATION = {
    "framework": "pytorch",
    "roles": {"other_tensors_bytes": GIB},
    "private": {"holders": [HOLDER]},
}

STEPPING_CLOCK = """
import time
real = time.time
time.time = lambda: real() + (0, 86400, -3600)[int(time.monotonic() / 7) % 3]
"""


class Storm:
    """Each public method is one step of an actor. The simulated node has one writer at a time."""

    def __init__(self, node, daemon):
        self.node, self.daemon = node, daemon
        self.chance, self.writing = random.Random(0), threading.Lock()
        self.processes, self.clients = deque(), deque()
        self.started = itertools.count()
        self.steady_readings = 0
        self.footprints = []

    def churn_processes(self):
        number, gpu = next(self.started), self.chance.choice(self.node.gpus)
        with self.writing:
            cgroup = f"/slurm/uid_1/job_{number // 5}/step_0"
            self.processes.append(pid := self.node.start_process("python", f"{number}.py", cgroup=cgroup))
            gpu.hold(pid, self.chance.randint(1, 1000) * MIB, busy=number % 9)
            if len(self.processes) > 60:
                self.node.end_process(self.processes.popleft())

    def churn_clients(self):
        self.clients.append(client := SocketClient(self.daemon.socket))
        uuid, kind = self.chance.choice(self.node.gpus).uuid, self.chance.randrange(10)
        if kind == 0:
            client.connection.sendall(self.chance.randbytes(3000))
        elif kind == 1:
            client.connection.sendall(b'{"pools": [')  # And then it stalls.
        else:
            client.send(
                name="rank",
                pools=[pool(f"p{self.chance.random()}", uuid)],
                ooms=[{"gpu": uuid, "explanation": EXPLANATION}] * (kind == 2),
            )
        if len(self.clients) > 40:
            self.clients.popleft().close()

    def break_a_gpu(self):
        with self.writing:
            if broken := [gpu for gpu in self.node.gpus if gpu.faults]:
                broken[0].heal()
            else:
                self.chance.choice(self.node.gpus).fail(
                    self.chance.choice([NVML_ERROR_GPU_IS_LOST, "hang", "crash"])
                )

    def scrape(self):
        response = self.daemon.http.get("/metrics")
        series = [line.rpartition(" ")[0] for line in response.text.splitlines() if line[0] != "#"]
        assert response.is_success
        assert len(set(series)) == len(series)
        # An OOM's time stays for long enough to alert on. This process's own failures made it a job.
        return {each for each in series if "last_oom" not in each and OWN_JOB not in each}

    def check_the_ledger(self):
        snapshot = self.daemon.get("/v1/snapshot")
        holdings = [holding for process in snapshot["processes"] for holding in process["gpus"]]
        for gpu in snapshot["gpus"]:
            memory = gpu["memory"]
            assert gpu["up"] or not memory
            if "unattributed_bytes" in memory:
                parts = [memory[f"{name}_bytes"] for name in ("driver_reserved", "free", "unattributed")]
                parts += [holding["memory_bytes"] for holding in holdings if holding["gpu"] == gpu["gpu"]]
                assert sum(parts) == memory["capacity_bytes"]
                self.steady_readings += 1

    def measure(self):
        process = psutil.Process(self.daemon.process.pid)
        self.daemon.get("/v1/history", seconds=60)
        self.daemon.get("/v1/jobs", limit=100)
        self.footprints.append(
            {
                "rss": process.memory_info().rss,
                "descriptors": process.num_fds(),
                "threads": process.num_threads(),
                "samplers": len(process.children()),
                "series": len(self.scrape()),
            }
        )


def repeat(step, pause, end):
    while time.monotonic() < end:
        step()
        time.sleep(pause)


@pytest.mark.timeout(SECONDS + 120)
def test_a_storm_breaks_no_scrape_and_leaves_nothing_behind(node, serve, scratch):
    for _ in range(4):
        node.add_gpu(unattributed=9 * MIB)
    (scratch / "sitecustomize.py").write_text(STEPPING_CLOCK)
    daemon = serve("--interval", "1s", "--peak-window", "5s", env={"PYTHONPATH": str(scratch)})
    storm = Storm(node, daemon)
    daemon.wait_for_metric("gpu_sm_activity_ratio", 0, gpu=3)  # The last to appear.
    series_at_rest = storm.scrape()
    actors = [
        (storm.churn_processes, 0.03),
        (storm.churn_clients, 0.03),
        (storm.break_a_gpu, 6),
        (storm.check_the_ledger, 0.3),
        (storm.measure, SECONDS / 60),
        *[(storm.scrape, 0.5)] * 20,
    ]
    end = time.monotonic() + SECONDS
    with ThreadPoolExecutor(len(actors)) as threads:
        for actor in [threads.submit(repeat, step, pause, end) for step, pause in actors]:
            actor.result()

    quarter = len(storm.footprints) // 4
    third, last = (
        {name: statistics.median(each[name] for each in part) for name in part[0]}
        for part in (storm.footprints[-2 * quarter : -quarter], storm.footprints[-quarter:])
    )
    print(f"{next(storm.started)} processes, {storm.steady_readings} steady readings\n{third}\n{last}")
    assert storm.steady_readings
    assert last["rss"] < third["rss"] + 10 * MIB
    assert max(each["samplers"] for each in storm.footprints) <= 2 * len(node.gpus) + 2
    assert last["descriptors"] < 120
    assert last["threads"] < 10

    for gpu in node.gpus:
        gpu.heal()
    for pid in storm.processes:
        node.end_process(pid)
    for client in storm.clients:
        client.close()
    wait_for(lambda: all(gpu["up"] for gpu in daemon.get("/v1/gpus")))
    wait_for(lambda: storm.scrape() == series_at_rest)
    wait_for(lambda: not any(job["processes"] for job in daemon.get("/v1/jobs", running=True)))
    jobs = [
        each["owner"]["slurm_job"]
        for each in daemon.get("/v1/jobs", limit=10_000)
        if "slurm_job" in each["owner"]
    ]
    assert len(set(jobs)) == len(jobs) > 0
    assert any("roles" in each for each in daemon.get("/v1/incidents"))


@pytest.mark.timeout(20 * KILLS + 60)
def test_nothing_that_was_shown_is_lost_to_a_kill(node, gpu, serve):
    chance, incidents, exits = random.Random(0), {}, set()
    jobs, survivor = set(), node.start_process("survivor")
    for life in range(KILLS + 1):
        gpu.hold(survivor, GIB if life else 70 * GIB)
        daemon = serve("--interval", "20ms")
        assert [each["peak_gpu_bytes"] for each in daemon.get("/v1/jobs", pid=survivor)] == [70 * GIB]
        assert jobs <= {json.dumps(each) for each in daemon.get("/v1/jobs", running=False, limit=10_000)}
        now_shown = {each["id"]: each["count"] for each in daemon.get("/v1/incidents", limit=10_000)}
        assert all(now_shown.get(shown, 0) >= count for shown, count in incidents.items())
        assert exits <= {json.dumps(each) for each in daemon.get("/v1/exited", limit=10_000)}
        pids = [each["pid"] for each in daemon.get("/v1/exited", limit=10_000)]
        assert len(set(pids)) == len(pids)

        gpu.hold(pid := node.start_process("job"), GIB)
        killer = threading.Timer(chance.uniform(0.2, 1), daemon.process.send_signal, [signal.SIGKILL])
        with contextlib.suppress(httpx.TransportError):
            for step in itertools.count():
                node.end_process(pid)
                gpu.hold(pid := node.start_process("job"), GIB)
                daemon.put(f"job-{life}-{step % 20}", ooms=[{"gpu": gpu.uuid}])
                incidents |= {each["id"]: each["count"] for each in daemon.get("/v1/incidents", limit=20)}
                exits |= {json.dumps(each) for each in daemon.get("/v1/exited", limit=20)}
                jobs |= {json.dumps(each) for each in daemon.get("/v1/jobs", running=False, limit=20)}
                if incidents and jobs and not killer.ident:
                    killer.start()
        node.end_process(pid)
        daemon.process.wait()
    print(f"{len(incidents)} incidents, {len(exits)} exits and {len(jobs)} jobs were shown")
