import gc

import pytest

from gpumemd import counters


@pytest.fixture
def cuda():
    pytest.importorskip("cuda.core")
    import gpumemd.cuda

    return gpumemd.cuda


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def manager(cuda):
    gc.collect()
    with cuda.BufferManager(trim_pool=True) as manager:
        manager.trim_to(0)
        yield manager


@pytest.fixture
def counted():
    """Return a function that gives how far each counter has moved during the test."""
    gc.collect()
    start = {kind: counters.current(kind) for kind in counters.KINDS}
    return lambda: {kind: moved for kind in start if (moved := counters.current(kind) - start[kind])}


@pytest.fixture
def stall(torch):
    """Return a function that keeps a stream busy for a while, so that work out of order gives wrong data."""

    def stall(stream, cycles=200_000_000):
        handle, legacy = stream.__cuda_stream__()[1], 1
        same = torch.cuda.default_stream() if handle == legacy else torch.cuda.ExternalStream(handle)
        with torch.cuda.stream(same):
            torch.cuda._sleep(cycles)

    return stall
