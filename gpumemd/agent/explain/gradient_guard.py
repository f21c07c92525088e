"""Tells when reading a tensor's `grad` could crash the job.

In the middle of `tensor.grad = None`, PyTorch frees the gradient and lets other threads run, while the
attribute still points to it. So no thread may be stopped in such a statement.
"""

import itertools
import opcode
import sys
from collections.abc import Iterator
from types import FrameType

_STORES = {opcode.opmap["STORE_ATTR"], opcode.opmap["DELETE_ATTR"]}
_SETTERS = {"setattr", "delattr", "__setattr__", "__delattr__"}
_NAMES = {"grad", "_grad"}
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
    code = frame.f_code
    texts = (each for each in code.co_consts if type(each) is str)
    if not _SETTERS.isdisjoint(code.co_names) and not _NAMES.isdisjoint(texts):
        return True
    operations = (each for each in code.co_code[max(frame.f_lasti, 0) :: 2] if each != opcode.EXTENDED_ARG)
    return not _NAMES.isdisjoint(code.co_names) and next(operations, None) in _STORES
