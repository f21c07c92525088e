"""A pool's reading, and the checks that keep one bad pool from spoiling a whole report."""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gpumemd.protocol import LARGEST_SIZE, LONGEST_NAME, UUID_PATTERN, pool_key


class PoolReading(NamedTuple):
    """The fields of a report's pool. `trim(keep_bytes)` gives cached memory back.

    `handle` is the CUDA pool behind it, where there is one, so that it is counted once.
    """

    name: str
    gpu: str | None
    reserved_bytes: int
    used_bytes: int
    used_peak_bytes: int | None = None
    reserved_peak_bytes: int | None = None
    graph_bytes: int | None = None
    limit_bytes: int | None = None
    failed_allocations: int | None = None
    retried_allocations: int | None = None
    within: str | None = None
    trim: Callable[[int], object] | None = None
    handle: int | None = None

    @property
    def key(self) -> tuple[str, str | None]:
        return pool_key(self.name, self.gpu)

    def as_json(self) -> dict[str, Any]:
        fields = self._replace(trim=None, handle=None)._asdict()
        return {name: value for name, value in fields.items() if value is not None}


def clean_name(name: object) -> str:
    return str(name).encode(errors="replace").decode()[:LONGEST_NAME]


def problem(subject: str, error: BaseException) -> str:
    """Every local user can read this, so it leaves out the error's text."""
    return clean_name(f"{subject[: LONGEST_NAME - 50]} raised {type(error).__name__}")


def checked_uuid(gpu: object) -> str | None:
    if gpu is None:
        return None
    uuid = str(gpu).strip()
    if not re.match(UUID_PATTERN, uuid):
        raise ValueError(f"gpu must be a UUID, since CUDA_VISIBLE_DEVICES reorders ordinals; got {gpu!r}")
    return uuid


def checked_size(size: Any) -> int:
    number = int(size) if isinstance(size, float) else operator.index(size)
    if not 0 <= number <= LARGEST_SIZE:
        raise ValueError(f"{number} is not a size in bytes")
    return number
