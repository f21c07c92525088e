"""Where the sampler's CPU goes, by NVML call."""

import collections
import contextlib
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import pynvml

from gpumemd.sampling.children.heartbeat import Heartbeat
from gpumemd.sampling.nvml.driver import Driver
from gpumemd.sampling.readings import Assignment
from gpumemd.sampling.sampler import Sampler

_ROWS = 8
_SETTLING_SECONDS = 6  # Until an empty GPU rests, and the saved allowance of lists is spent.


def measure(seconds: float) -> None:
    spent: collections.Counter[str] = collections.Counter()
    calls: collections.Counter[str] = collections.Counter()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: object) -> Any:
            began = time.thread_time()
            result = function(*args)
            spent[name] += time.thread_time() - began
            calls[name] += 1
            return result

        return call

    find, sleep = pynvml._nvmlGetFunctionPointer, timed("waking up", time.sleep)
    with (
        mock.patch.object(pynvml, "_nvmlGetFunctionPointer", lambda name: timed(name, find(name))),
        contextlib.closing(Driver(pynvml)) as driver,
    ):
        sampler = Sampler(driver, Assignment(1, 0.02, False, 3, frugal=True), id, Heartbeat())
        for span in (_SETTLING_SECONDS, seconds):
            spent.clear()
            calls.clear()
            start, began = time.monotonic(), time.thread_time()
            while (seconds := time.monotonic() - start) < span:
                sampler.work()
                sampler.wait(sleep)
        whole = time.thread_time() - began
        print(f"a sampler alone takes {whole / seconds:.2%} of a core, with the timing itself:")
        for name, cpu in spent.most_common(_ROWS):
            print(f"  {name:48}{calls[name] / seconds:6.1f} a second{cpu / seconds:8.3%}")
        print(f"  {'Python':63}{(whole - spent.total()) / seconds:8.3%}")
