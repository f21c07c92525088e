"""Finds tensors by walking from the job's variables, the likeliest places first, until time is up.

The garbage collector could list them too, but not within a time limit, nor after `gc.freeze()`.
"""

import heapq
import itertools
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any, NamedTuple, Protocol

from gpumemd.agent.explain import objects, stacks
from gpumemd.agent.explain.objects import Anatomy
from gpumemd.agent.explain.stacks import Stack
from gpumemd.agent.explain.variables import local_variables
from gpumemd.explanation import HolderKind, SourceLine

_SLICE = 128
_LATELY_SECONDS = 0.005
# The walk takes the cheapest place next. A path's cost doubles with each attribute, and is multiplied by
# the length of each container, so that a data set of millions cannot hide the model.
_USERS_COST, _LIBRARY_COST, _UNLIKELY_COST = 1, 64, 1 << 20
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Root(NamedTuple):
    """The function or module whose variable a path starts from."""

    where: SourceLine | None
    is_users: bool
    in_pass: bool = False


@dataclass(eq=False, slots=True)
class TensorHolding:
    """A path of attributes that ends in a tensor or a container, and the tensors under it."""

    name: str
    root: Root
    kind: HolderKind
    items: int | None = None
    tensors: list[Any] = field(default_factory=list)


class Collector(Protocol):
    def is_tensor(self, cls: type) -> bool: ...
    def is_model_part(self, cls: type) -> bool: ...
    def take_model_part(self, part: object) -> None: ...
    def take_tensor(self, tensor: object, holding: TensorHolding) -> bool:
        """Returns whether it is on a GPU."""


class _Place(NamedTuple):
    cost: int
    order: int
    entries: Iterator[tuple[object, object]]
    path: str
    root: Root
    holding: TensorHolding | None = None  # Set inside a container, whose keys are never quoted.
    length: int = 1
    in_model: bool = False


class Search:
    def __init__(self, collector: Collector, deadline: float) -> None:
        self._collector, self._deadline = collector, deadline
        self._queue: list[_Place] = []
        self._order = itertools.count()
        self._seen: set[int] = set()
        self._classes: dict[int, tuple[bool, bool, Anatomy | None]] = {}
        self._last_find = 0.0
        self._users_modules = {"__main__"}
        self._libraries: list[tuple[str, dict[str, Any]]] = []

    @property
    def cut_short(self) -> bool:
        """Whether time ran out while tensors were turning up, or in a container that had some."""
        return self._last_find > self._deadline - _LATELY_SECONDS or any(
            place.holding and place.holding.tensors for place in self._queue
        )

    def through_job(self, threads: list[Stack], unlikely_seconds: float) -> None:
        for stack in threads:
            self._add_stack(stack)
        self._add_modules()
        self._run(self._deadline, _UNLIKELY_COST)
        self._run(min(self._deadline, time.monotonic() + unlikely_seconds))

    def through_libraries(self, seconds: float) -> None:
        """Their globals are many and seldom hold tensors. The last to be imported come first."""
        deadline = min(self._deadline, time.monotonic() + seconds)
        self._queue.clear()
        for name, variables in reversed(self._libraries):
            self._add(_USERS_COST, iter(variables.items()), name + ".", Root(None, False))
        self._run(deadline)

    def _add_stack(self, stack: Stack) -> None:
        outermost_forward = max((i for i, call in enumerate(stack) if call.is_module_call), default=-1)
        for depth, call in enumerate(stack):
            if time.monotonic() > self._deadline:
                return
            if id(call.frame) in self._seen:
                continue
            self._seen.add(id(call.frame))
            users = stacks.is_users(call.position[0])
            root = Root(stacks.source_line(*call.position), users, depth <= outermost_forward)
            self._add(_USERS_COST if users else _LIBRARY_COST, local_variables(call.frame), "", root)
            if users and call.position[2] == "<module>":
                self._add_globals(call.frame.f_globals, "", root._replace(in_pass=False))

    def _add_modules(self) -> None:
        for name, module in list(sys.modules.items()):
            variables = module.__dict__ if type(module) is ModuleType else objects.namespace(module)
            file = variables.get("__file__")
            if name == "__main__" or (type(file) is str and stacks.is_users.__wrapped__(file)):
                self._users_modules.add(name)
                self._add_globals(variables, "" if name == "__main__" else name + ".", Root(None, True))
            elif not name.startswith("gpumemd") and name.partition(".")[0] not in sys.stdlib_module_names:
                self._libraries.append((name, variables))

    def _add_globals(self, variables: dict[str, Any], path: str, root: Root) -> None:
        if id(variables) not in self._seen:
            self._seen.add(id(variables))
            self._add(_USERS_COST, iter(dict.items(variables)), path, root)

    def _add(self, cost: int, entries: Iterator[tuple[object, object]], *rest: Any) -> None:
        heapq.heappush(self._queue, _Place(cost, next(self._order), entries, *rest))

    def _run(self, deadline: float, dearest: float = float("inf")) -> None:
        while self._queue and self._queue[0].cost < dearest and time.monotonic() < deadline:
            place = heapq.heappop(self._queue)
            try:
                entries = list(itertools.islice(place.entries, _SLICE))
            except RuntimeError:  # Another thread got a turn, and changed it.
                continue
            found = [self._visit(name, value, place) for name, value in entries]
            if any(found):
                self._last_find = time.monotonic()
            if len(entries) == _SLICE:
                cost = place.cost + (1 if any(found) else max(_SLICE, place.cost // 8))
                heapq.heappush(self._queue, place._replace(cost=cost, order=next(self._order)))

    def _visit(self, name: object, value: Any, place: _Place) -> bool:
        is_tensor, is_model_part, anatomy = self._classes.get(id(type(value))) or self._classify(type(value))
        if not is_tensor and (not anatomy or id(value) in self._seen):
            return False
        holding, root = place.holding, place.root
        path = place.path if holding or type(name) is not str else place.path + name
        if is_tensor or not anatomy:
            return self._collector.take_tensor(value, holding or TensorHolding(path, root, "tensor"))
        self._seen.add(id(value))
        # In a container that has shown tensors, more are likely.
        cost = place.cost * (2 if holding and holding.tensors else 1 + place.length)
        if is_model_part:
            self._collector.take_model_part(value)
            if "._" in path:  # The way there is through a library's insides.
                path = objects.class_name(type(value))
            root = root._replace(in_pass=False)  # Its attributes outlive the pass.
            self._add(place.cost, anatomy.attributes(value), path + ".", root, None, 1, True)
        elif place.in_model and type(name) is str and name in _MODULE_TABLES and anatomy.kind == "dict":
            self._add(place.cost, iter(dict.items(value)), place.path, root)
        elif objects.is_a(value, type):
            variables = objects.class_namespace(value)
            if type(module := variables.get("__module__")) is str and module in self._users_modules:
                self._add(cost, iter(variables.items()), path + ".", root, holding)
        else:
            if anatomy.kind and (length := anatomy.length(value)):
                items = zip(itertools.repeat(None), anatomy.items(value))
                inside = holding or TensorHolding(path, root, anatomy.kind, length)
                self._add(
                    cost,
                    items,
                    path,
                    root,
                    inside,
                    length,
                )
            if anatomy.has_namespace or anatomy.slots:
                self._add(cost, anatomy.attributes(value), path + ".", root, holding)
        return is_model_part

    def _classify(self, cls: type) -> tuple[bool, bool, Anatomy | None]:
        anatomy = Anatomy.of(cls)
        skipped = anatomy.is_opaque or cls is FrameType or type.__subclasscheck__(ModuleType, cls)
        known = (
            self._collector.is_tensor(cls),
            self._collector.is_model_part(cls),
            None if skipped else anatomy,
        )
        self._classes[id(cls)] = known
        return known
