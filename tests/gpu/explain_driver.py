"""Runs a scenario with the entry points of `gpumemd.agent.explain` around it, and saves what they said.

Usage: explain_driver.py RESULT.json failure|loop|growth|lines SCRIPT [ARGUMENT...]
"""

import json
import os
import runpy
import sys
import threading
import time
import traceback

from gpumemd.agent import explain, libcuda
from gpumemd.agent.failures import fatal_failure

path, mode, *sys.argv = sys.argv[1:]
result = {"pauses": [], "looks": []}
done = threading.Event()


def timed(look, *args):
    start = time.monotonic()
    found = look(*args)
    result["pauses"].append(time.monotonic() - start)
    return found


def observe(device, requested, allowed, free):
    result.update(explanation=timed(explain.explain_failure, device), requested=requested)


for function in (timed, observe):  # They stand in for the agent, whose frames are not the job's.
    function.__code__ = function.__code__.replace(co_filename=explain.__file__)


def beside_the_job():
    libcuda.started().relax_this_thread()
    while mode == "growth" and "end" not in sys.modules["__main__"].__dict__:  # Its loop has begun.
        time.sleep(0.1)
    if mode == "growth":
        result["growth"] = explain.record_growth(4)
    while mode == "lines" and not done.wait(explain.POLL_SECONDS):
        timed(recorder.poll)
    while mode == "loop" and not done.wait(0.02):
        result["looks"] += timed(explain.explain_now)


framework = "jax" if "jax" in os.path.basename(sys.argv[0]) else "pytorch"
if framework == "pytorch":
    import torch

    torch.cuda.init()
    if torch.cuda.get_allocator_backend() == "native":
        torch._C._cuda_attach_out_of_memory_observer(observe)
    recorder = explain.PeakRecorder(torch, path + ".pickle") if mode == "lines" else None
thread = threading.Thread(target=beside_the_job if mode != "failure" else None)
thread.start()
sys.path[0] = os.path.dirname(sys.argv[0])
began = time.monotonic()
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except Exception as error:
    traceback.print_exc(limit=-3)
    result["failed"] = True
    if not result.get("explanation"):
        result["explanation"] = timed(explain.explain_error, error, framework)
        result.setdefault("requested", fatal_failure(error)[1].requested_bytes)
result["seconds"] = time.monotonic() - began
done.set()
thread.join()
if mode == "lines":
    result["peak"] = timed(recorder.finish)
with open(path, "w") as file:
    json.dump(result, file)
