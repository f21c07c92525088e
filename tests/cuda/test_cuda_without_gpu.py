import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest


def error_of(script):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("missing", ["cuda", "numpy"])
def test_a_missing_package_names_the_extra(missing):
    error = error_of(f"import sys; sys.modules[{missing!r}] = None; import gpumemd.cuda")
    assert error.startswith("ImportError: gpumemd.cuda needs the cuda extra: cuda-core")


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("use", ["BufferManager()", "BufferManager(0)", "MemoryPool.primary(0)"])
def test_a_missing_driver_or_gpu_is_named(use):
    error = error_of(f"from gpumemd.cuda import *; {use}")
    assert error.startswith("RuntimeError: gpumemd.cuda needs an NVIDIA driver and a visible GPU")


def test_something_that_is_no_stream_is_refused(cuda):
    with pytest.raises(TypeError, match="__cuda_stream__"):
        cuda.BufferManager("default")


def test_contiguity_agrees_with_numpy(cuda):
    import numpy as np

    block = np.zeros((4, 1, 6), np.uint8)
    views = [
        block,
        block.T,
        block[1:],
        block[::2],
        block[::4],
        block[..., :3],
        block[::-1],
        block[:0, :, ::2],
    ]
    found = [cuda.layout.is_contiguous(view.shape, view.strides) for view in views]
    assert found == [view.flags.c_contiguous for view in views]


def test_racing_threads_create_one_pool_per_gpu(cuda):
    created = []

    def create(_):
        created.append(pool := object())
        time.sleep(0.05)
        return pool

    gpus = [SimpleNamespace(device_id=index) for index in [0, 1] * 4]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda gpu: cuda.pool.one_per_gpu(create, gpu), gpus))
    assert len(created) == len(set(found)) == 2
    assert found == found[:2] * 4
