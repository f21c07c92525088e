"""Tells when reading a tensor's `grad` could crash the job.

In the middle of `tensor.grad = None`, PyTorch frees the gradient and lets other threads run, while the
attribute still points to it. So no thread may be stopped in such a statement.
"""

import dis
import itertools
import opcode
import sys
from collections.abc import Iterator
from types import FrameType

_STORES = {opcode.opmap["STORE_ATTR"], opcode.opmap["DELETE_ATTR"]}
_SETTERS = {"setattr", "delattr", "__setattr__", "__delattr__"}
_NAMES = {"grad", "_grad"}
_CALL_INSTRUCTIONS = 6  # At most, from the name that `setattr` is given to the call.
_DEEPEST = 6  # The statement may have called a subclass's handler, or a finalizer.


class GradientGuard:
    """Ask right before each read, since any call that lets go of the interpreter lets the job move on."""

    def __init__(self) -> None:
        self._positions: list[tuple[int, int]] | None = None
        self._is_safe = False

    def is_safe(self) -> bool:
        positions = [(id(frame.f_code), frame.f_lasti) for frame in _other_threads()]
        if positions != self._positions:
            frames = (each for top in _other_threads() for each in itertools.islice(_outwards(top), _DEEPEST))
            self._positions, self._is_safe = positions, not any(map(_may_be_setting_grad, frames))
        return self._is_safe


def _other_threads() -> list[FrameType]:
    return [frame for frame in sys._current_frames().values() if frame.f_globals is not globals()]


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _may_be_setting_grad(frame: FrameType) -> bool:
    code, position = frame.f_code, max(frame.f_lasti, 0)
    operation = next((each for each in code.co_code[position::2] if each != opcode.EXTENDED_ARG), None)
    if operation in _STORES:
        return not _NAMES.isdisjoint(code.co_names)
    if _SETTERS.isdisjoint(code.co_names) or not any(map(_is_its_name, code.co_consts)):
        return False
    so_far = [each for each in dis.get_instructions(code) if each.offset <= position]
    return any(_is_its_name(each.argval) for each in so_far[-_CALL_INSTRUCTIONS:])


def _is_its_name(value: object) -> bool:
    return type(value) is str and value in _NAMES
