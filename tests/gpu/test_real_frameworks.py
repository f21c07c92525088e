"""The injected agent against the real frameworks on a real GPU."""

import importlib.util
import os
import subprocess
import sys

import pytest

from gpumemd.injection import python_path
from gpumemd.units import GIB, MIB
from harness import gpumemd, wait_for
from report_listener import ReportListener, failures_in

pytestmark = pytest.mark.gpu

BACKENDS = {
    "native": "",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
TORCH = f"""
import torch
def take(size): return torch.empty(size, dtype=torch.uint8, device="cuda")
live = take({GIB}); take({2 * GIB}); torch.cuda.synchronize()
def own(): return torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
"""
CUPY = f"""
import cupy
live = cupy.empty({GIB}, "u1"); cupy.empty({2 * GIB}, "u1")
def own(pool=cupy.get_default_memory_pool()): return pool.total_bytes(), pool.used_bytes()
"""
JAX = f"""
import jax
live = jax.numpy.ones({GIB}, "uint8").block_until_ready()
def own(): return [jax.local_devices()[0].memory_stats()[name] for name in ("pool_bytes", "bytes_in_use")]
"""
DEFAULT_POOL = f"""
import ctypes as c
from benchmarks.cuda_load import Context
cuda, pool, pointer, value = Context(), c.c_void_p(), c.c_void_p(), c.c_uint64(2**63)
cuda.call("cuDeviceGetDefaultMemPool", c.byref(pool), 0)
cuda.call("cuMemPoolSetAttribute", pool, 4, c.byref(value))
for size in ({GIB}, {2 * GIB}):
    cuda.call("cuMemAllocAsync", c.byref(pointer), c.c_size_t(size), None)
cuda.call("cuMemFreeAsync", pointer, None); cuda.call("cuCtxSynchronize")
def read(attribute): return cuda.call("cuMemPoolGetAttribute", pool, attribute, c.byref(value)) or value.value
def own(): return read(5), read(7)
"""
RMM = f"""
import rmm, rmm.statistics
rmm.reinitialize(pool_allocator=True, initial_pool_size={3 * GIB}); rmm.statistics.enable_statistics()
live = rmm.DeviceBuffer(size={GIB})
def own(): return {3 * GIB}, rmm.statistics.get_statistics().current_bytes
"""
TORCH_ON_RMM = """
import torch
from rmm.allocators.torch import rmm_torch_allocator
torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
more = torch.ones(1000, device="cuda")
"""
# Name: the package that it needs, its pool, its code, PyTorch's setting, and whether it can be trimmed.
JOBS = {
    **{name: ("torch", "pytorch", TORCH, setting, True) for name, setting in BACKENDS.items()},
    "cupy": ("cupy", "cupy", CUPY, "", True),
    "jax": ("jax", "jax", JAX, "", False),
    "default-pool": ("ctypes", "cuda-default", DEFAULT_POOL, "", True),
    "rmm": ("rmm", "rmm", RMM, "", False),
    "torch-on-rmm": ("rmm", "rmm", RMM + TORCH_ON_RMM, "", False),
}
HURRY = "import gpumemd.agent.reporter; gpumemd.agent.reporter.INTERVAL_SECONDS = 1e-4\n"


def injected(package, setting=""):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    return {
        "PYTHONPATH": python_path(os.environ),
        "GPUMEMD_ALLOW_TRIM": "1",
        "PYTORCH_CUDA_ALLOC_CONF": setting,
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05",
    }


def mebibytes_in_nvidia_smi():
    command = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    return dict(
        map(int, line.split(",")) for line in subprocess.check_output(command, text=True).splitlines()
    )


@pytest.mark.parametrize("name", JOBS)
def test_served_figures_are_the_frameworks_own_and_a_trim_frees_memory(name, serve, job):
    package, pool, code, setting, can_trim = JOBS[name]
    env, daemon = injected(package, setting), serve()
    worker = job(code, env=env)
    reserved, used = worker.value("own()")
    daemon.wait_for_metric("pool_reserved_bytes", reserved, pool=pool, pid=worker.pid)
    daemon.wait_for_metric("pool_used_bytes", used, pool=pool, pid=worker.pid)
    daemon.next_sample()
    wait_for(lambda: daemon.scrape().series("process_gpu_memory_outside_pools_bytes", pid=worker.pid))
    scrape = daemon.scrape()
    assert scrape.value("pool_reserved_bytes", gpu=0) == reserved  # And so there is only this one.
    whole = scrape.value("process_gpu_memory_bytes", pid=worker.pid)
    outside = scrape.value("process_gpu_memory_outside_pools_bytes", pid=worker.pid)
    assert outside + reserved == whole == mebibytes_in_nvidia_smi()[worker.pid] * MIB
    assert 0 < outside < GIB

    result = gpumemd("trim", worker.pid)
    print(result.stdout, result.stderr)
    assert result.returncode == (0 if can_trim else 1)
    if can_trim:
        assert whole - mebibytes_in_nvidia_smi()[worker.pid] * MIB > 1.9 * GIB
        assert "the driver got 2.0 GiB" in result.stdout


def test_pinned_memory_is_a_host_pool(serve, job):
    daemon = serve()
    worker = job(
        f"""
        import torch
        torch.cuda.init()
        live = torch.empty({64 * MIB}, dtype=torch.uint8, pin_memory=True)
        torch.empty({128 * MIB}, dtype=torch.uint8, pin_memory=True)
        """,
        env=injected("torch"),
    )
    live = worker.value("torch.cuda.host_memory_stats()['active_bytes.current']")
    scrape = daemon.wait_for_metric("pool_reserved_bytes", 192 * MIB, seconds=5, pool="pytorch-pinned")
    [used] = scrape.series("pool_used_bytes", pool="pytorch-pinned")
    assert (used.value, "gpu" in used.labels) == (live, False)


@pytest.mark.parametrize("backend", BACKENDS)
def test_graph_captures_survive_an_agent_that_reads_without_pause(backend, serve, job):
    env, daemon = injected("torch", BACKENDS[backend]), serve()
    worker = job(HURRY + TORCH + CUPY * bool(importlib.util.find_spec("cupy")), env=env)
    worker.do("""
        import time
        readings, captures, x = [], 0, torch.ones(1024, device="cuda")
        gpumemd.register().add_pool("probe", lambda: readings.append(1) or (1, 1))
        while len(readings) < 3000 or captures < 100:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = x * 2
                time.sleep(0.005)
                y = y + 1
            graph.replay()
            assert y.sum().item() == 3 * 1024
            captures += 1
    """)
    print(worker.value("[len(readings), captures]"))
    assert worker.value("captures") >= 100
    assert daemon.scrape().series("pool_reserved_bytes", pool="pytorch")


@pytest.mark.parametrize("kind", [*BACKENDS, "cupy"])
def test_a_trim_during_a_capture_leaves_it_whole(kind, serve, job):
    env, daemon = injected("cupy" if kind == "cupy" else "torch", BACKENDS.get(kind, "")), serve()
    worker = job(TORCH + CUPY * (kind == "cupy"), env=env)
    wait_for(lambda: daemon.get("/v1/clients"))
    worker.do("""
        graph, x = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
        torch.cuda.set_stream(torch.cuda.Stream())
        graph.capture_begin()
        y = x * 2
    """)
    print(gpumemd("trim", worker.pid))
    worker.do("y += 1; graph.capture_end(); graph.replay()")
    assert worker.value("y.sum().item()") == 24


@pytest.mark.parametrize("package", ["torch", "cupy", "jax"])
def test_a_job_that_only_imports_is_left_alone(package, job):
    worker = job(
        HURRY + f"import {package}, ctypes, gpumemd, os, time\n"
        "readings = []; gpumemd.register().add_pool('probe', lambda: readings.append(1) or (1, 1))\n"
        "while len(readings) < 50: time.sleep(0.01)",
        env=injected(package),
    )
    assert worker.pid not in mebibytes_in_nvidia_smi()
    output = worker.do("""
        from benchmarks.cuda_load import Context
        if not (child := os.fork()):
            Context().allocate(1024)
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(ctypes.CDLL("libcuda.so.1").cuInit(0))
    """)
    assert output.split() == ["7", "100"]  # CUDA_ERROR_NO_DEVICE: the late setting counted.


@pytest.mark.parametrize(
    ("package", "setting", "code"),
    [
        ("torch", "", "try: torch.empty(2**40, dtype=torch.uint8, device='cuda')\nfinally: os._exit(1)"),
        *[
            ("torch", each, "torch.empty(2**40, dtype=torch.uint8, device='cuda')")
            for each in BACKENDS.values()
        ],
        ("cupy", "", "cupy.empty(2**40, 'u1')"),
        ("jax", "", "jax.numpy.ones((2**20, 2**20), 'uint8').block_until_ready()"),
    ],
)
def test_a_real_out_of_memory_error_is_counted_once(package, setting, code, reports_of):
    failures = failures_in(reports_of(f"import os, {package}\n{code}", injected(package, setting), status=1))
    [counted] = [each for each in failures if not each.get("counted")]
    assert counted["gpu"] in subprocess.check_output(["nvidia-smi", "-L"], text=True)
    assert counted.get("requested_bytes") == 2**40 or "cudaMallocAsync" in setting
    assert failures[-1].get("fatal", False) == ("os._exit" not in code)


@pytest.fixture
def reports_of(scratch, cleanup):
    """Runs a program to its end, and returns what its agent sent."""
    listener = ReportListener(scratch / "socket").start()
    cleanup.callback(listener.close)

    def run(code, env, status=0):
        (scratch / "job.py").write_text(code)
        result = subprocess.run([sys.executable, scratch / "job.py"], env=os.environ | env)
        reports = listener.all()
        print(*reports[-4:], sep="\n")
        assert result.returncode == status
        assert not any(report["problems"] for report in reports)
        return reports

    return run


@pytest.mark.parametrize("backend", BACKENDS)
def test_both_peaks_outlast_a_reset(backend, reports_of):
    code = f"""{TORCH}
take({8 * GIB}); torch.cuda.synchronize(); torch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()
assert torch.cuda.max_memory_allocated() <= {GIB}
"""
    pool = reports_of(code, injected("torch", BACKENDS[backend]))[-1]["pools"][0]
    assert pool["used_peak_bytes"] == 9 * GIB
    assert pool["reserved_bytes"] < 2 * GIB < 9 * GIB <= pool["reserved_peak_bytes"] < 12 * GIB


@pytest.mark.parametrize(
    "capture",
    [
        f"with torch.cuda.graph(graph): take({4 * GIB}).zero_()",
        "torch.cuda.set_stream(torch.cuda.Stream())\n"
        f"graph.capture_begin(); take({4 * GIB}).zero_(); graph.capture_end()",
    ],
    ids=["context-manager", "by-hand"],
)
def test_a_graphs_pool_is_no_cache(capture, reports_of):
    code = f"{TORCH}graph = torch.cuda.CUDAGraph()\n{capture}\ntake(2**40)"
    pool = failures_in(reports_of(code, injected("torch"), status=1))[-1]["pools"][0]
    assert 4 * GIB <= pool["graph_bytes"] < 4.01 * GIB
    assert 5 * GIB <= pool["used_bytes"] < 5.01 * GIB


def test_a_start_on_a_full_card(reports_of, job):
    code = """
        import torch
        held = torch.empty(torch.cuda.mem_get_info()[0] - 2**26, dtype=torch.uint8, device="cuda")
    """
    job(code)
    reports = reports_of("import torch; torch.ones(1, device='cuda')", injected("torch"), status=1)
    [failure] = failures_in(reports)
    assert (failure["fatal"], failure["outside_pool"], failure["framework"]) == (True, True, "pytorch")
    assert failure["gpu"] in subprocess.check_output(["nvidia-smi", "-L"], text=True)


@pytest.mark.parametrize(
    ("package", "code"),
    [
        ("jax", JAX + "jax.numpy.ones((2**15, 2**20), 'uint8').block_until_ready()"),
        ("cupy", CUPY + f"cupy.get_default_memory_pool().set_limit({4 * GIB}); cupy.empty({32 * GIB}, 'u1')"),
    ],
    ids=["jax", "cupy"],
)
def test_a_fatal_failure_keeps_its_pool_and_limit(package, code, reports_of):
    [failure] = failures_in(reports_of(code, injected(package), status=1))
    pool = next(pool for pool in failure["pools"] if pool["name"] == package)
    assert (failure["fatal"], failure["framework"], failure["requested_bytes"]) == (True, package, 32 * GIB)
    assert (failure["gpu"], failure["limit_bytes"]) == (pool["gpu"], pool["limit_bytes"])
    assert pool["used_bytes"] >= GIB


def test_a_spawned_rank_that_dies_of_a_failure_says_so_and_its_parent_does_not(reports_of):
    code = """
import torch
def rank(number): torch.empty(2**40, dtype=torch.uint8, device="cuda")
if __name__ == "__main__": torch.multiprocessing.spawn(rank)
"""
    seen, fatal = failures_in(reports_of(code, injected("torch"), status=1))
    assert (fatal["fatal"], fatal["counted"], fatal["at"]) == (True, True, seen["at"])


@pytest.mark.parametrize("package", ["torch", "jax"])
def test_an_import_alone_starts_no_agent(package, job):
    worker = job(f"import {package}", env=injected(package))
    assert not worker.value("'gpumemd' in sys.modules")


@pytest.mark.namespaces
def test_a_client_in_another_pid_namespace_is_joined_to_its_process(serve, job):
    daemon = serve()
    worker = job(DEFAULT_POOL, env=injected("ctypes"), prefix=["unshare", "--pid", "--fork", "--mount-proc"])
    assert worker.value("__import__('os').getpid()") == 1
    [client] = wait_for(lambda: daemon.get("/v1/clients"))
    assert client["pid"] in mebibytes_in_nvidia_smi()
    wait_for(lambda: daemon.scrape().value("process_gpu_memory_outside_pools_bytes", pid=client["pid"]))
