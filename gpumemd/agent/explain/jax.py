"""Explains JAX's pool on each device: its live arrays by line and by holder."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gpumemd.agent.explain import stacks
from gpumemd.agent.explain.pause import LOOK_SECONDS, Look
from gpumemd.agent.explain.search import Search, TensorHolding
from gpumemd.agent.explain.tally import DeviceTally, Piece, Role, by_line
from gpumemd.explanation import MOST_LINES, Explanation, JobInternals, LineUsage, SourceLine

PLATFORM = "cuda"


def started_backend() -> Any:
    """The public ways to ask would start JAX, with a context."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return getattr(bridge, "_backends", {}).get(PLATFORM)


class JaxArrays:
    def __init__(self, backend: Any, deadline: float) -> None:
        self.tallies: defaultdict[int, DeviceTally] = defaultdict(DeviceTally)
        self.cut_short = False
        self._backend = backend
        self._arrays = backend.live_arrays()  # Kept, so that their identities stay theirs.
        self._class = type(self._arrays[0]) if self._arrays else None
        self._pieces: dict[int, list[Piece]] = {}
        self._made_at: defaultdict[int, list[tuple[SourceLine | None, int]]] = defaultdict(list)
        for array in self._arrays:
            if time.monotonic() > deadline:
                self.cut_short = True
                break
            self._pieces[id(array)] = list(_pieces(array))
            where = _line_of(array)
            for device, key, size in self._pieces[id(array)]:
                self.tallies[device].add(key, size, Role.OTHER)
                self._made_at[device].append((where, size))

    def lines(self, device: int) -> list[LineUsage]:
        return by_line(self._made_at[device])

    def live_bytes(self) -> dict[int, int]:
        """For each device that the job has used."""
        live = {}
        for device in self._backend.local_devices():
            stats, ordinal = device.memory_stats() or {}, device.local_hardware_id
            if stats.get("peak_bytes_in_use") or ordinal in self.tallies:
                live[ordinal] = stats.get("bytes_in_use", sum(self.tallies[ordinal].sizes.values()))
        return live

    def is_tensor(self, cls: type) -> bool:
        return cls is self._class

    def is_model_part(self, cls: type) -> bool:
        return False

    def take_model_part(self, part: object) -> None:
        """JAX's weights are arrays like any other."""

    def take_tensor(self, tensor: object, holding: TensorHolding) -> bool:
        pieces = self._pieces.get(id(tensor), [])
        for device, key, size in pieces:
            self.tallies[device].add(key, size, Role.OTHER, holding)
        if pieces:
            holding.tensors.append(tensor)
        return bool(pieces)


def explain(backend: Any, look: Look) -> dict[int, Explanation]:
    arrays = JaxArrays(backend, look.deadline - LOOK_SECONDS / 2)
    search = Search(arrays, look.deadline)
    search.through_job(look.threads, look.unlikely_seconds)
    explanations = {}
    for device, live in arrays.live_bytes().items():
        tally = arrays.tallies[device]
        holders = tally.holders(live, look.for_growth, lambda array: array.shape)
        private = JobInternals(look.where, holders, tuple(arrays.lines(device)[:MOST_LINES]))
        cut_short = arrays.cut_short or search.cut_short
        explanations[device] = Explanation(
            "jax", None, tally.roles(live, False), None, cut_short, private=private
        )
    return explanations


def _pieces(array: Any) -> Iterator[Piece]:
    """From the array's description alone. Its buffers may still be being computed, and would block."""
    size = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    if "host" not in (array.sharding.memory_kind or "") or PLATFORM == "cpu":
        for device in array.sharding.addressable_devices:
            yield device.local_hardware_id, id(array), size


def _line_of(array: Any) -> SourceLine | None:
    if (traceback := array.traceback) is None:
        return None
    calls = zip(*traceback.raw_frames(), strict=True)
    return stacks.users_line((c.co_filename, traceback.code_addr2line(c, at), c.co_name) for c, at in calls)
