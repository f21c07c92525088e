"""Looks into any object without running its code: no property, `__getattr__`, `__len__` or `__iter__`."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

from gpumemd.explanation import HolderKind

_CONTAINERS: dict[int, tuple[Any, HolderKind]] = {
    id(list): (list, "list"),
    id(tuple): (tuple, "tuple"),
    id(dict): (dict, "dict"),
    id(set): (set, "set"),
    id(frozenset): (frozenset, "set"),
    id(deque): (deque, "deque"),
}
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


# A metaclass can override these too, so they are read as `type` itself would.
def bases(cls: type) -> tuple[type, ...]:
    return type.__dict__["__mro__"].__get__(cls) or ()


def class_namespace(cls: type) -> Mapping[str, Any]:
    namespace: Mapping[str, Any] = type.__dict__["__dict__"].__get__(cls)
    return namespace


def class_name(cls: type) -> str:
    return str(type.__dict__["__name__"].__get__(cls))


def is_a(value: object, cls: type) -> bool:
    """`isinstance` would ask the value for its `__class__`."""
    return type.__subclasscheck__(cls, type(value))


def namespace(value: object) -> dict[str, Any]:
    try:
        found = _generic_dict(ctypes.py_object(value), None)
    except AttributeError:
        return {}
    return found if type(found) is dict else dict(dict.items(found))


class Anatomy(NamedTuple):
    """Where the instances of one class keep other objects."""

    container: Any
    kind: HolderKind | None
    has_namespace: bool
    slots: tuple[tuple[str, MemberDescriptorType], ...]

    @classmethod
    def of(cls, subject: type) -> "Anatomy":
        known = (_CONTAINERS[id(base)] for base in bases(subject) if id(base) in _CONTAINERS)
        container, kind = next(known, (None, None))
        slots = tuple(
            (name, member)
            for base in bases(subject)
            if base is MethodType or "__slots__" in class_namespace(base)
            for name, member in class_namespace(base).items()
            if type(member) is MemberDescriptorType
        )
        return cls(container, kind, bool(type.__dict__["__dictoffset__"].__get__(subject)), slots)

    @property
    def is_opaque(self) -> bool:
        return not (self.kind or self.has_namespace or self.slots)

    def length(self, value: object) -> int:
        return int(self.container.__len__(value))

    def items(self, value: Any) -> Iterator[object]:
        return iter(dict.values(value)) if self.container is dict else self.container.__iter__(value)

    def attributes(self, value: object) -> Iterator[tuple[object, object]]:
        if type(value) is FunctionType:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):
                    yield name, cell.cell_contents
            return
        for name, slot in self.slots:
            with contextlib.suppress(AttributeError):
                yield name, slot.__get__(value)
        if self.has_namespace:
            yield from namespace(value).items()
