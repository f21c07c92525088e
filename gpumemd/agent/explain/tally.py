"""Sums the tensors that a search found, each piece of memory once, by role and by holder."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

from gpumemd.agent.explain import stacks
from gpumemd.agent.explain.search import TensorHolding
from gpumemd.explanation import (
    LEAST_KEPT,
    MOST_DIMENSIONS,
    MOST_HOLDERS,
    LineUsage,
    Roles,
    SourceLine,
    TensorHolder,
)

_CANDIDATES = 32
_LEAST_SHARE = 0.01
_LEAST_SHARE_IN_A_LIBRARYS_PASS = 0.25  # Its passing variables seldom tell the user anything.

Piece = tuple[int, int, int]  # A device's ordinal, what identifies the memory, and its size.


class Role(IntEnum):
    """Memory with several roles counts under the first."""

    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER = 2
    OTHER = 3


class DeviceTally:
    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.role_of: dict[int, Role] = {}
        self.held: defaultdict[TensorHolding, set[int]] = defaultdict(set)
        self.with_graph: Counter[TensorHolding] = Counter()
        self.of_the_pass: set[int] = set()

    def add(self, key: int, size: int, role: Role, holding: TensorHolding | None = None) -> None:
        self.sizes[key] = size
        self.role_of[key] = min(role, self.role_of.get(key, role))
        if holding and role is Role.OTHER:
            self.held[holding].add(key)

    def other_bytes(self, keys: Iterable[int]) -> int:
        return sum(self.sizes[key] for key in keys if self.role_of[key] is Role.OTHER)

    def roles(self, allocated: int, rest_is_saved: bool, graph_pools: int = 0) -> Roles:
        by_role = [0] * len(Role)
        for key, role in self.role_of.items():
            by_role[role] += self.sizes[key]
        rest = allocated
        for role in Role:  # A tensor can wrap memory that is not the pool's.
            by_role[role] = min(by_role[role], rest)
            rest -= by_role[role]
        parameters, gradients, optimizer, other = by_role
        saved = rest if rest_is_saved else 0
        return Roles(parameters, gradients, optimizer, saved, other, graph_pools, rest - saved)

    def holders(
        self,
        live_bytes: int,
        for_growth: bool,
        shape_of: Callable[[Any], Iterable[int]],
        graphs_in: Callable[[TensorHolding], int] = lambda holding: 0,
    ) -> tuple[TensorHolder, ...]:
        """Memory with several holders goes to the user's, and then to the largest."""
        sizes = {holding: self.other_bytes(keys) for holding, keys in self.held.items()}

        def least(holding: TensorHolding) -> float:
            if for_growth:  # A leak starts small, and in a container.
                return 1 if holding.items and not holding.root.in_pass else math.inf
            is_passing = holding.root.in_pass and not holding.root.is_users
            return max(1, live_bytes * (_LEAST_SHARE_IN_A_LIBRARYS_PASS if is_passing else _LEAST_SHARE))

        largest = heapq.nlargest(
            _CANDIDATES, (h for h in sizes if sizes[h] >= least(h)), key=sizes.__getitem__
        )
        with_graphs = sorted(self.with_graph, key=lambda h: (not h.root.is_users, -self.with_graph[h]))
        candidates = dict.fromkeys(largest + with_graphs[:_CANDIDATES])
        claimed: set[int] = set()
        found = []
        for holding in sorted(candidates, key=lambda h: (not h.root.is_users, -sizes[h])):
            keys = self.held[holding] - claimed
            size, graphs = self.other_bytes(keys), graphs_in(holding)
            keeps_graphs = graphs >= LEAST_KEPT and holding.root.is_users and not holding.root.in_pass
            if size >= least(holding) or keeps_graphs:
                claimed |= keys
                holder = TensorHolder(
                    stacks.quote(holding.name),
                    holding.kind,
                    size,
                    len(self.held[holding]),
                    holding.items,
                    tuple(shape_of(holding.tensors[0]))[:MOST_DIMENSIONS],
                    graphs,
                    holding.root.in_pass,
                    holding.root.where,
                )
                found.append((keeps_graphs, holder))
        # Kept graphs hold far more than their own size.
        found.sort(key=lambda entry: (not entry[0], -entry[1].size_bytes))
        return tuple(holder for _, holder in found[:MOST_HOLDERS])


def by_line(blocks: Iterable[tuple[SourceLine | None, int]]) -> list[LineUsage]:
    sizes: defaultdict[SourceLine | None, list[int]] = defaultdict(list)
    for where, size in blocks:
        sizes[where].append(size)
    lines = [LineUsage(sum(each), len(each), where) for where, each in sizes.items()]
    return sorted(lines, key=lambda line: -line.size_bytes)
