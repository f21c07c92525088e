import pytest

from gpumemd.units import MIB
from harness import gpumemd, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

REGISTERED = """
import gpumemd
from cuda.core import DeviceMemoryResource, DeviceMemoryResourceOptions
from gpumemd.cuda import BufferManager, MemoryPool

gpumemd.register("engine", allow_trim=True)
manager = BufferManager()
"""


def test_a_registered_client_reports_and_trims_the_pools(serve, job):
    daemon, engine = serve(), job(REGISTERED)
    engine.do("""
        resource = DeviceMemoryResource(0, DeviceMemoryResourceOptions())
        wrapped = MemoryPool.wrap(resource.handle, 0, "theirs")
        theirs = resource.allocate(8 << 20, stream=manager.stream)
        weights, staging = manager.gpu(256 << 20), manager.pinned(1 << 20)
    """)
    daemon.wait_for_metric("pool_used_bytes", 256 * MIB, client="engine", pool="gpumemd")
    daemon.wait_for_metric("pool_used_bytes", 8 * MIB, client="engine", pool="theirs")
    daemon.wait_for_metric("client_memory_bytes", 256 * MIB, client="engine", kind="gpu")
    daemon.wait_for_metric("client_memory_bytes", MIB, client="engine", kind="pinned")

    engine.do("weights.close(); manager.synchronize()")
    assert engine.value("manager.pool_reserved") >= 256 * MIB
    trimmed = gpumemd("trim", "engine", "--pool", "gpumemd")
    assert trimmed.returncode == 0, trimmed.stderr
    assert engine.value("manager.pool_reserved") == 0


def test_running_out_becomes_an_incident(serve, job):
    daemon, engine = serve(), job(REGISTERED)
    error = engine.do("""
        try:
            manager.gpu(1 << 40)
        except MemoryError as error:
            print(error)
    """)
    assert error == "out of gpu memory: asked for 1.0 TiB"
    (incident,) = wait_for(lambda: daemon.get("/v1/incidents"))
    assert (incident["kind"], incident["pid"], incident["requested_bytes"]) == ("oom", engine.pid, 1 << 40)
    assert incident["uuid"] == engine.value("manager.pool.uuid")
