"""Bounds the records in memory so that one user cannot push out another's."""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol, TypeVar

from gpumemd.model import Owner


class Owned(Protocol):
    @property
    def owner(self) -> Owner | None: ...


T = TypeVar("T", bound=Owned)


def keep_fairly(oldest_first: Iterable[T], most: int) -> list[T]:
    """The namespace or user with the most loses its oldest, as on disk."""
    records = list(oldest_first)
    if len(records) <= most:
        return records
    counts: Counter[str | None] = Counter()
    newer_of_same_tenant = {}
    for index in reversed(range(len(records))):
        owner = records[index].owner or Owner()
        tenant = owner.namespace or owner.user
        newer_of_same_tenant[index] = counts[tenant]
        counts[tenant] += 1
    kept = sorted(newer_of_same_tenant, key=newer_of_same_tenant.__getitem__)[:most]
    return [records[index] for index in sorted(kept)]
