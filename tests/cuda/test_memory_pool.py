import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpumemd.units import MIB

np = pytest.importorskip("numpy")
core = pytest.importorskip("cuda.core")

from gpumemd.cuda import BufferManager, MemoryPool  # noqa: E402
from gpumemd.cuda import pool as pool_module  # noqa: E402
from gpumemd.cuda.pool import reported_pools  # noqa: E402
from gpumemd.cuda.toolkit import call, driver  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.fixture
def no_pools_yet(monkeypatch):
    monkeypatch.setattr(pool_module, "_shared", {})
    monkeypatch.setattr(pool_module, "_by_handle", weakref.WeakValueDictionary())


@pytest.fixture
def foreign():
    return core.DeviceMemoryResource(0, core.DeviceMemoryResourceOptions())


@pytest.mark.usefixtures("no_pools_yet")
def test_racing_threads_get_one_private_pool():
    start = threading.Barrier(16)

    def get(_):
        start.wait()
        return MemoryPool.primary(0)

    with ThreadPoolExecutor(16) as threads:
        (pool,) = set(threads.map(get, range(16)))
    assert MemoryPool.supported(0)
    assert reported_pools() == [pool]
    assert pool.handle != int(call(driver.cuDeviceGetDefaultMemPool, 0))


def test_the_uuid_is_one_that_nvidia_smi_lists():
    assert f"(UUID: {MemoryPool.primary(0).uuid})" in subprocess.check_output(["nvidia-smi", "-L"], text=True)


@pytest.mark.usefixtures("no_pools_yet")
def test_freed_memory_stays_until_it_is_trimmed():
    manager = BufferManager()
    pool = manager.pool
    with manager.gpu(256 * MIB):
        assert pool.used == manager.pool_used == 256 * MIB
    manager.synchronize()
    assert pool.used == 0
    assert pool.free == pool.reserved == manager.pool_free == manager.pool_reserved >= 256 * MIB
    pool.trim_to(256 * MIB)
    assert pool.reserved >= 256 * MIB
    pool.trim_to(0)
    assert pool.reserved == 0
    assert pool.reserved_peak >= pool.used_peak == 256 * MIB


@pytest.mark.parametrize("trim_pool", [False, True])
@pytest.mark.usefixtures("no_pools_yet")
def test_closing_trims_only_if_asked(trim_pool):
    with BufferManager(trim_pool=trim_pool) as manager:
        manager.gpu(64 * MIB)
    assert (manager.pool_reserved == 0) == trim_pool


@pytest.mark.usefixtures("no_pools_yet")
def test_a_failed_creation_is_logged_and_not_tried_again(monkeypatch, caplog):
    def refuse(*_):
        raise core.CUDAError("no address space left")

    monkeypatch.setattr(core, "DeviceMemoryResource", refuse)
    assert [MemoryPool.primary(0), MemoryPool.primary(0)] == [None, None]
    assert caplog.text.count("no address space left") == 1


@pytest.mark.usefixtures("no_pools_yet")
def test_without_pools_gpu_buffers_are_plain(monkeypatch, counted):
    monkeypatch.setattr(MemoryPool, "supported", staticmethod(lambda _: False))
    with BufferManager(trim_pool=True) as manager, manager.gpu(4, "int32") as buffer:
        assert [manager.pool, manager.pool_reserved, manager.pool_used, manager.pool_free] == [None] * 4
        assert counted() == {"gpu": 16}
        manager.fill(buffer, 3)
        assert np.asarray(manager.copy_from(buffer, "cpu")).tolist() == [3] * 4


def test_a_wrapped_pool_is_read_but_not_reconfigured(manager, foreign):
    threshold = foreign.attributes.release_threshold
    pool = MemoryPool.wrap(foreign.handle, 0, "theirs")
    with foreign.allocate(8 * MIB, stream=manager.stream):
        assert pool.used == 8 * MIB
    manager.synchronize()  # The fixture is about to destroy the pool.
    assert foreign.attributes.release_threshold == threshold


def test_a_wrapped_pool_is_reported_once_while_it_is_referenced(foreign):
    handle = int(foreign.handle)
    first, second = MemoryPool.wrap(handle), MemoryPool.wrap(handle)
    del first
    assert [pool for pool in reported_pools() if pool.handle == handle] == [second]
    del second
    assert handle not in [pool.handle for pool in reported_pools()]


def test_bad_arguments_are_refused(foreign):
    with pytest.raises(ValueError, match="not the handle"):
        MemoryPool.wrap(0)
    with pytest.raises(ValueError, match="'gpumemd' is taken"):
        MemoryPool.wrap(foreign.handle, name="gpumemd")
    with pytest.raises(ValueError, match="negative"):
        MemoryPool.primary(0).trim_to(-1)
    with pytest.raises(ValueError, match="99"):
        MemoryPool.primary(99)


def test_reading_and_trimming_create_no_context():
    script = """
from gpumemd.cuda import MemoryPool
from gpumemd.cuda.toolkit import driver
pool = MemoryPool.primary(0)
pool.trim_to(0)
print(pool.reserved, pool.used_peak, driver.cuDevicePrimaryCtxGetState(0)[2])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "0", "0"]


def test_another_thread_can_read_and_trim_during_a_graph_capture(manager, torch):
    def read_and_trim():
        manager.pool.trim_to(0)
        return manager.pool.used, int(call(driver.cuCtxGetCurrent))

    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with manager.gpu(MIB), torch.cuda.graph(graph), ThreadPoolExecutor(1) as thread:
        total += 1
        assert thread.submit(read_and_trim).result() == (MIB, 0)
    graph.replay()
    assert total.item() == 1
