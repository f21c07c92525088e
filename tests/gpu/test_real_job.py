"""One record for a real torchrun job, over a kill of the daemon."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from scenario_runs import TORCHRUN

from gpumemd.injection import python_path
from gpumemd.units import GIB, MIB
from harness import wait_for

pytestmark = pytest.mark.gpu

TRAIN = """
import json, os, pathlib, torch
data = torch.randn(100_000, 1024)
loader = torch.utils.data.DataLoader(data, batch_size=512, num_workers=2, persistent_workers=True)
model = torch.nn.Sequential(torch.nn.Linear(1024, 8192), torch.nn.Linear(8192, 8192)).cuda()
optimizer = torch.optim.Adam(model.parameters())
def epoch():
    for batch in loader:
        model(batch.cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
ballast = torch.empty(3 << 30, dtype=torch.uint8, device="cuda")
while not os.path.exists("shrink"):
    epoch()
    pathlib.Path(f"{os.environ['RANK']}.large").touch()
del ballast
torch.cuda.empty_cache()
peaks = {"live": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
pathlib.Path(f"{os.environ['RANK']}.json").write_text(json.dumps(peaks))
while not os.path.exists("end"):
    epoch()
"""


@pytest.mark.timeout(240)
def test_a_torchrun_job_has_one_true_record_though_the_daemon_was_killed(serve, job, scratch, cleanup):
    pytest.importorskip("torch")
    daemon = serve("--interval", "1s")
    holder = job(f"from benchmarks.cuda_load import Context; Context().allocate({2 * GIB})")
    (scratch / "train.py").write_text(TRAIN)
    launcher = subprocess.Popen(
        [sys.executable, *TORCHRUN, "train.py"],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": python_path(os.environ)},
    )
    cleanup.callback(launcher.terminate)
    wait_for(lambda: len([*scratch.glob("*.large")]) == 2, 120)
    daemon.next_sample()
    tree = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    pss, rss = (sum(getattr(each.memory_full_info(), kind) for each in tree) for kind in ("pss", "rss"))
    (scratch / "shrink").touch()
    shrunk_at = time.time()
    wait_for(lambda: daemon.get("/v1/snapshot")["time"] > shrunk_at + 7)  # Past the next checkpoint.
    daemon.stop(signal.SIGKILL)
    daemon = serve("--interval", "1s")
    daemon.next_sample()
    idle = {each["name"] == "train.py": each["idle_seconds"] for each in daemon.get("/v1/processes")}
    (scratch / "end").touch()
    assert launcher.wait(60) == 0

    ended = wait_for(lambda: daemon.get("/v1/jobs", running=False))
    by_torch = [json.loads((scratch / f"{rank}.json").read_text()) for rank in (0, 1)]
    print(json.dumps({"pytorch": by_torch, "pss": pss, "rss": rss, "idle": idle, "jobs": ended}))
    [record] = ended
    [gpu] = record["gpus"]
    assert (record["name"], record["ranks"], record["ending"]) == ("train.py", [0, 1], "completed")
    assert gpu["peak_live_bytes"] == sum(each["live"] for each in by_torch)
    assert 0 < record["peak_gpu_bytes"] - sum(each["reserved"] for each in by_torch) < 2 * 900 * MIB
    assert 0.9 * pss < record["peak_host_bytes"] < 1.5 * pss
    assert record["unwatched_seconds"] > 0
    assert idle[True] < 3 < 7 < idle[False]
    assert daemon.get("/v1/jobs", pid=holder.pid)[0]["gpus"][0]["used"] is False
