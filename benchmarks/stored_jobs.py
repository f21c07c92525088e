"""How long filtered queries take with the most jobs that the store keeps."""

import contextlib
import random
import statistics
import tempfile
import time
import uuid
from pathlib import Path

from benchmarks import exporters
from gpumemd.daemon.storage.database import Database
from gpumemd.daemon.storage.retention import MOST_JOBS
from gpumemd.model import Job, JobGpu, JobProcess, Owner
from gpumemd.units import GIB

UUIDS = [f"GPU-{uuid.UUID(int=index + 1)}" for index in range(8)]
QUERIES = [
    "/4242",
    "?pod=trainer-4243",
    "?user=user7",
    "?user=user7&limit=50",
    "?user=nobody",
    "?pid=123",
    f"?gpu={UUIDS[3]}&namespace=team3&since=1d",
    "?container_id=abc&gpu=7",
]


def _job(number: int, ended_at: float) -> Job:
    user, indexes = f"user{number % 50}", range(random.choice([1, 1, 1, 2, 4, 8]))
    in_pod = Owner(user, random.randbytes(32).hex(), f"team{number % 10}", f"trainer-{number}", "main")
    size = random.randrange(80 * GIB)
    sizes = dict.fromkeys(["capacity_bytes", "peak_bytes", "peak_live_bytes", "needed_bytes"], size)
    return Job(
        id=f"{number:012x}",
        name="train.py",
        owner=in_pod if number % 2 else Owner(user=user, slurm_job=str(number)),
        running=False,
        started_at=ended_at - 600,
        ended_at=ended_at,
        process_count=len(indexes),
        processes=tuple(
            JobProcess(pid=8 * number + rank, name="train.py", rank=rank, running=False, peak_gpu_bytes=size)
            for rank in indexes
        ),
        incidents=(),
        gpus=tuple(JobGpu(gpu=index, uuid=UUIDS[index], held_seconds=600, **sizes) for index in indexes),
        peak_gpu_bytes=size,
        gpu_hours=1,
        gib_hours=1,
        summary="It needed 10.0 GiB of 79.2 GiB on GPU 0. Its host memory peaked at 3.0 GiB.",
    )


def measure() -> None:
    with tempfile.TemporaryDirectory() as directory:
        first = time.time() - 20 * MOST_JOBS
        with contextlib.closing(Database(Path(directory))) as stored:
            stored.write([], [], [_job(number, first + 20 * number) for number in range(MOST_JOBS)])
        with exporters.ours("--state-dir", directory) as daemon:
            print(
                f"{MOST_JOBS} jobs; the daemon starts in {daemon.seconds_to_first_scrape:.1f} s; median of 5:"
            )
            for query in QUERIES:
                bodies, times = zip(*(daemon.fetch(f"/v1/jobs{query}") for _ in range(5)), strict=True)
                found = bodies[0].count(b'"summary"')
                print(f"{statistics.median(times) * 1e3:8.1f} ms{found:6} found  /v1/jobs{query}")
