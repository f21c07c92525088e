"""Reads a function's variables without `frame.f_locals`.

Before Python 3.13 that makes a copy, which keeps deleted tensors alive and is the job's own `locals()`.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from types import CellType, FrameType

_CO_OPTIMIZED = 1
_WORD = ctypes.sizeof(ctypes.c_void_p)


def local_variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    code = frame.f_code
    if not code.co_flags & _CO_OPTIMIZED:  # A module or a class body.
        return
    shared = code.co_cellvars + code.co_freevars
    names = code.co_varnames + shared
    for slot, name in enumerate(names if sys.version_info < (3, 11) else dict.fromkeys(names)):
        with contextlib.suppress(KeyError, NameError, ValueError):  # It has no value now.
            value = _read(frame, slot, name)
            yield name, value.cell_contents if name in shared and type(value) is CellType else value


if sys.version_info >= (3, 13):

    def _read(frame: FrameType, slot: int, name: str) -> object:
        return frame.f_locals[name]

elif sys.version_info >= (3, 12):
    _get_variable = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))

    def _read(frame: FrameType, slot: int, name: str) -> object:
        return _get_variable(frame, name)

elif sys.version_info >= (3, 11):

    def _read(frame: FrameType, slot: int, name: str) -> object:
        # The frame's second field points to nine words and then the variables. They move when the function
        # returns, so the pointer is followed and the variable read in one step, which no thread can split.
        words = ctypes.POINTER(ctypes.py_object).from_address(id(frame) + object.__basicsize__ + _WORD)
        return words[9 + slot]

else:

    def _read(frame: FrameType, slot: int, name: str) -> object:
        # The variables begin at the frame's last word.
        return ctypes.py_object.from_address(id(frame) + FrameType.__basicsize__ + (slot - 1) * _WORD).value
