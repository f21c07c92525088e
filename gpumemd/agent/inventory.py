"""All of a job's pools, found and added, and what can be done with them."""

import time
from collections.abc import Callable
from typing import NamedTuple

from gpumemd.agent.adapters import Adapters
from gpumemd.agent.link import Json
from gpumemd.agent.pools import PoolReading, checked_size, clean_name, problem
from gpumemd.protocol import MOST_POOLS, MOST_PROBLEMS

Read = Callable[[], tuple[int, int]]


class JobReading(NamedTuple):
    at: float
    pools: list[PoolReading]
    problems: list[str]

    @classmethod
    def within_limits(
        cls, at: float, pools: dict[tuple[str, str | None], PoolReading], problems: list[str]
    ) -> "JobReading":
        return cls(at, list(pools.values())[:MOST_POOLS], problems[:MOST_PROBLEMS])


class Inventory:
    """The job's threads add and remove. Only the agent's thread reads and trims."""

    def __init__(self, complain: Callable[[str, object], None]) -> None:
        self._adapters, self._complain = Adapters(), complain
        self._added: dict[tuple[str, str | None], tuple[PoolReading, Read]] = {}

    def add(self, blank: PoolReading, read: Read) -> None:
        self._added[blank.key] = blank, read

    def remove(self, name: str) -> None:
        for key in self._added.copy():
            if key[0] == name:
                self._added.pop(key, None)

    def read(self, added: bool = True) -> JobReading:
        """Without `added`, no code of the job's is run."""
        pools: dict[tuple[str, str | None], PoolReading] = {}
        problems = []
        for key, (blank, read) in self._added.copy().items() if added else ():
            try:
                reserved, used = map(checked_size, read())
                if used > reserved:
                    raise ValueError(f"read() gave more used bytes ({used}) than reserved ({reserved})")
                pools[key] = blank._replace(reserved_bytes=reserved, used_bytes=used)
            except BaseException as error:  # Even SystemExit, which would end the agent's thread.
                self._complain(f"pool {blank.name!r} is left out", repr(error))
                problems.append(problem(f"pool {blank.name}", error))
        # The frameworks come last, beside the clock: the job's own `read` may be slow.
        at = time.monotonic()
        found, failed = self._adapters.read()
        pools = {pool.key: pool for pool in found} | pools
        if len(pools) > MOST_POOLS:
            self._complain("some pools are left out", f"a client may have {MOST_POOLS}")
            failed.append(f"pools past the first {MOST_POOLS} are left out")
        return JobReading.within_limits(at, pools, failed + problems)

    def trim(self, name: str | None, keep_bytes: int) -> Json:
        """Trim the pools of this name, or all. Returns the answer for the daemon."""
        chosen = {pool.key: pool for pool in self.read().pools if pool.trim and name in (None, pool.name)}
        if not chosen:
            which = f"pool named {name!r}" if name else "pool"
            return {"error": f"the client has no {which} that can be trimmed"}
        # Nested pools first, so that their parents can pass the memory on.
        for pool in sorted(chosen.values(), key=lambda pool: not pool.within):
            try:
                if pool.trim and pool.reserved_bytes > keep_bytes:
                    pool.trim(keep_bytes)
            except Exception as error:
                return {"error": clean_name(f"trimming {pool.name!r} failed: {error!r}")}
        names = {pool.name for pool in chosen.values()}
        released = sum(
            max(chosen[pool.key].reserved_bytes - pool.reserved_bytes, 0)
            for pool in self.read().pools
            if pool.key in chosen and pool.within not in names
        )
        return {"released_bytes": released}
