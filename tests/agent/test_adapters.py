"""Each adapter against stand-ins for its library and for the driver."""

import contextlib
import queue
import sys
import types
from types import SimpleNamespace

import pytest

from gpumemd.agent import explainer, failures, libcuda
from gpumemd.agent.adapters import Adapters, pytorch
from gpumemd.agent.adapters.pytorch_graphs import GraphPools
from gpumemd.agent.inventory import Inventory

GPU = "GPU-01010101-0101-0101-0101-010101010101"
RELAXED = 2


class Driver:
    """libcuda with two GPUs. The job has a context on the second only."""

    def __init__(self):
        self.count, self.contexts = 2, {1}
        self.capture_mode, self.pool, self.trims = 0, {}, []

    def cuDeviceGetCount(self, count):
        count._obj.value = self.count

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.capture_mode = mode._obj.value

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        active._obj.value = device in self.contexts

    def cuDeviceGetUuid_v2(self, raw, device):
        raw.raw = bytes([device]) * 16

    def cuDeviceGetDefaultMemPool(self, pool, device):
        assert device in self.contexts
        pool._obj.value = 1234

    def cuMemPoolGetAttribute(self, pool, attribute, value):
        assert self.capture_mode == RELAXED, "this would break a graph capture"
        value._obj.value = self.pool.get(attribute, 0)

    def cuMemPoolTrimTo(self, pool, keep):
        assert self.capture_mode == RELAXED, "this would break a graph capture"
        self.trims.append((pool.value, keep.value))


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(libcuda, "_library", libcuda.LibCuda(driver))
    for name in ("torch", "cupy", "jax._src.xla_bridge", "rmm.mr", "gpumemd.cuda.pool"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    return driver


@pytest.fixture
def load(driver, monkeypatch):
    return lambda name, **members: monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))


def pools():
    found, problems = Adapters().read()
    assert problems == []
    return [pool.as_json() for pool in found]


def figures(name, reserved, used, **more):
    return {"name": name, "gpu": GPU, "reserved_bytes": reserved, "used_bytes": used} | more


def trim(keep_bytes=0):
    assert "error" not in Inventory(print).trim(None, keep_bytes)


def test_the_default_pool_is_read_and_trimmed_without_breaking_a_capture(driver):
    driver.pool = {5: 80, 6: 90, 7: 30, 8: 70}
    assert pools() == [figures("cuda-default", 80, 30, used_peak_bytes=70, reserved_peak_bytes=90)]
    trim(40)
    assert driver.trims == [(1234, 40)]


@pytest.mark.parametrize("errand", ["answer", "record_lines"])
def test_looking_inside_a_job_breaks_no_capture(errand, driver, load, monkeypatch):
    modes = queue.Queue()

    def look():
        modes.put(driver.capture_mode)
        return []

    core = SimpleNamespace(
        explain_now=look, PeakRecorder=lambda *_: SimpleNamespace(poll=look), POLL_SECONDS=0.01
    )
    monkeypatch.setattr(explainer, "_core", lambda: core)
    load("torch")
    inside = explainer.Explainer(print)
    inside.answer(None, print) if errand == "answer" else inside.record_lines(print)
    try:
        assert modes.get(timeout=10) == RELAXED
    finally:
        inside.stop()


def test_cupy(load):
    used, freed = [], []
    pool = SimpleNamespace(
        total_bytes=lambda: 80 * used[-1],
        used_bytes=lambda: 30,
        get_limit=lambda: 100,
        free_all_blocks=lambda: freed.append(used[-1]),
    )
    cuda = SimpleNamespace(Device=lambda device: SimpleNamespace(use=lambda: used.append(device)))
    load("cupy", get_default_memory_pool=lambda: pool, cuda=cuda)
    assert pools() == [figures("cupy", 80, 30, limit_bytes=100)]
    trim()
    assert (set(used), freed) == ({1}, [1])


def load_jax(load):
    stats = {"pool_bytes": 80, "peak_pool_bytes": 90, "bytes_in_use": 30, "peak_bytes_in_use": 70}
    stats |= {"bytes_reserved": 0, "bytes_limit": 100}
    device = SimpleNamespace(id=5, local_hardware_id=1, memory_stats=lambda: stats)
    load("jax._src.xla_bridge", _backends={"cuda": SimpleNamespace(local_devices=lambda: [device])})


def test_jax(load):
    load_jax(load)
    assert pools() == [figures("jax", 80, 30, used_peak_bytes=70, reserved_peak_bytes=90, limit_bytes=100)]


def test_a_jax_failure_gets_its_gpu_and_limit(load):
    load_jax(load)
    _, failure = failures.fatal_failure(
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9B.")
    )
    failure.complete(Inventory(print).read())
    assert (failure.gpu, failure.limit_bytes) == (GPU, 100)


def test_the_real_jax_is_not_started_and_has_what_the_adapter_uses(run_script):
    pytest.importorskip("jax")
    code = """
        import jax, sys
        assert "gpumemd" not in sys.modules
        from jax._src import xla_bridge
        from gpumemd.agent.adapters.jax import read
        assert not list(read(xla_bridge, None)) and not xla_bridge._backends
        assert jax.devices()[0].local_hardware_id == 0
        xla_bridge._backends["cuda"] = xla_bridge._backends["cpu"]
        assert not list(read(xla_bridge, None))  # The CPU has no pool.
    """
    run_script(code, JAX_PLATFORMS="cpu")


@pytest.mark.parametrize(("below", "reserved"), [(SimpleNamespace(pool_size=lambda: 80), 80), (object(), 30)])
def test_rmm(below, reserved, load):
    counts = SimpleNamespace(current_bytes=30, peak_bytes=70)
    statistics = SimpleNamespace(allocation_counts=counts, get_upstream=lambda: below)
    load("rmm.mr", get_per_device_resource={1: SimpleNamespace(get_upstream=lambda: statistics)}.get)
    assert pools() == [figures("rmm", reserved, 30, used_peak_bytes=70)]


@pytest.fixture
def torch_cuda(load, monkeypatch):
    stats = {
        "reserved_bytes": {"all": {"current": 80, "peak": 90}},
        "allocated_bytes": {"all": {"current": 30, "peak": 70}},
    }
    calls = []
    cuda = SimpleNamespace(
        calls=calls,
        is_initialized=lambda: True,
        get_allocator_backend=lambda: "native",
        memory_stats_as_nested_dict={1: stats | {"num_ooms": 2, "num_alloc_retries": 3}}.get,
        device=lambda device: calls.append(device) or contextlib.nullcontext(),
        empty_cache=lambda: calls.append("empty"),
        CUDAGraph=types.new_class("CUDAGraph"),
        graph=SimpleNamespace(default_capture_stream=None),
        memory_snapshot=lambda: calls.append("snapshot") or SEGMENTS,
    )
    load("torch", cuda=cuda)
    monkeypatch.setattr(pytorch, "graph_pools", GraphPools())
    return cuda


SEGMENTS = [
    {"device": device, "segment_pool_id": pool, "total_size": 40, "allocated_size": 15}
    for device, pool in ((1, (0, 0)), (1, (1, 0)), (0, (0, 2)))
]
MARKS = {"used_peak_bytes": 70, "reserved_peak_bytes": 90}
COUNTS = {"failed_allocations": 2, "retried_allocations": 3}


def test_pytorch(torch_cuda):
    assert pools() == [figures("pytorch", 80, 30, **MARKS, **COUNTS)]
    trim()
    assert torch_cuda.calls == [1, "empty"]


def test_pytorchs_async_pool_is_counted_once(torch_cuda, driver):
    torch_cuda.get_allocator_backend = lambda: "cudaMallocAsync"
    driver.pool = {5: 8, 6: 90, 7: 3, 8: 70}
    assert pools() == [figures("pytorch", 8, 3, **MARKS)]


@pytest.mark.parametrize(
    "names", [("allocated_bytes", "active_bytes"), ("reserved_bytes", "allocated_bytes")]
)
def test_pytorchs_pinned_memory(names, torch_cuda):
    torch_cuda.host_memory_stats_as_nested_dict = lambda: {names[0]: {"current": 8}, names[1]: {"current": 5}}
    assert pools()[1] == {"name": "pytorch-pinned", "reserved_bytes": 8, "used_bytes": 5}


@pytest.mark.parametrize("capture", ["with the context manager", "by hand"])
def test_graph_pools_are_used_memory_and_cost_one_snapshot(capture, torch_cuda):
    assert "graph_bytes" not in pools()[0]
    if capture == "by hand":
        torch_cuda.kept = torch_cuda.CUDAGraph()
    else:
        torch_cuda.graph.default_capture_stream = object()
    for _ in range(3):
        assert pools() == [figures("pytorch", 80, 55, **MARKS, graph_bytes=25, **COUNTS)]
    assert torch_cuda.calls == ["snapshot"]


@pytest.mark.parametrize(("count", "gpu"), [(1, GPU.replace("01", "00")), (2, None)])
def test_a_failure_without_a_context_names_the_gpu_only_if_there_is_no_other(count, gpu, driver):
    driver.count, driver.contexts = count, set()
    assert failures.fatal_failure(RuntimeError("CUDA error: out of memory"))[1].gpu == gpu
