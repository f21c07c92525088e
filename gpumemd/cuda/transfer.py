"""Copies and fills of raw memory. The caller makes the stream's context current."""

import contextlib
import ctypes
import os
from collections import deque
from typing import Any

import numpy as np

from gpumemd.cuda.toolkit import core

WIDEST_MEMSET = 4


def copy_bytes(source: int, destination: int, nbytes: int, stream: core.Stream) -> None:
    if nbytes:
        _at(destination, nbytes).copy_from(_at(source, nbytes), stream=stream)


def fill_on_host(address: int, nbytes: int, element: np.ndarray[Any, Any], stream: core.Stream) -> None:
    stream.sync()
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    np.ctypeslib.as_array(memory).view(element.dtype)[:] = element


def fill_on_gpu(address: int, nbytes: int, element: np.ndarray[Any, Any], stream: core.Stream) -> None:
    pattern = element.tobytes()
    words = [pattern[start : start + WIDEST_MEMSET] for start in range(0, len(pattern), WIDEST_MEMSET)]
    if len(set(words)) == 1:
        _at(address, nbytes).fill(words[0], stream=stream)
        return
    # The driver cannot repeat so wide a pattern: write one element, then keep doubling what is filled.
    for position, word in enumerate(words):
        _at(address + position * WIDEST_MEMSET, WIDEST_MEMSET).fill(word, stream=stream)
    filled = len(pattern)
    while filled < nbytes:
        copy_bytes(address, address + filled, min(filled, nbytes - filled), stream)
        filled *= 2


def _at(address: int, nbytes: int) -> core.Buffer:
    return core.Buffer.from_handle(address, nbytes)


class InFlight:
    """Keeps foreign arrays alive until the copies that use them are done."""

    def __init__(self) -> None:
        self._held: deque[tuple[core.Event, object]] = deque()
        self._pid = os.getpid()

    def hold(self, arrays: object, stream: core.Stream) -> None:
        self.release_finished()
        self._held.append((stream.record(), arrays))

    def release_finished(self) -> None:
        # An entry leaves only when it is done. These errors mean that none is left, or that another thread
        # is releasing them too.
        with contextlib.suppress(IndexError, ValueError):
            while (oldest := self._held[0])[0].is_done:
                self._held.remove(oldest)

    def __del__(self) -> None:
        if self._pid == os.getpid():  # A forked child cannot use CUDA.
            for done, _ in self._held:
                done.sync()
