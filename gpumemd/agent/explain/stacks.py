"""Where a job is: its frames, which of them are the user's, and the phase of training."""

import functools
import json
import os
import sys
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import NamedTuple

from gpumemd.explanation import LONGEST_QUOTE, Phase, SourceLine

_DEEPEST = 500
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_NOT_THE_USERS = (_OURS, os.path.dirname(os.__file__) + os.sep, "<frozen", "<eval_with_key")
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", "/torchinductor_")
_FRAMEWORK_FOLDERS = ("/torch/", "/jax/", "/jaxlib/", "/cupy/")
# The phase, a part of the file's path, and the functions (none: any). The innermost call that fits decides.
_PHASES: tuple[tuple[Phase, str, tuple[str, ...]], ...] = (
    ("forward", "/torch/nn/modules/", ("_call_impl",)),
    ("forward", "", ("forward", "training_step", "validation_step", "compute_loss")),
    ("forward", "/torch/nn/functional.py", ()),
    ("loading", "/torch/nn/modules/", ("_apply", "__init__")),
    ("loading", "/torch/serialization.py", ()),
    ("loading", "/safetensors/", ()),
    ("loading", "", ("load_state_dict", "from_pretrained")),
    ("optimizer_step", "/torch/optim/", ()),
)


class Call(NamedTuple):
    frame: FrameType
    line: int

    @property
    def position(self) -> tuple[str, int, str]:
        return self.frame.f_code.co_filename, self.line, self.frame.f_code.co_name

    @property
    def is_module_call(self) -> bool:
        file, _, function = self.position
        return function == "forward" or (function.endswith("_call_impl") and "/torch/nn/" in file)


Stack = list[Call]  # The innermost call comes first.


def stack_from(frame: FrameType | None) -> Stack:
    stack: Stack = []
    while frame and len(stack) < _DEEPEST:
        if not frame.f_code.co_filename.startswith(_OURS):
            stack.append(Call(frame, frame.f_lineno or 0))
        frame = frame.f_back
    return stack


def stack_of_traceback(traceback: TracebackType | None) -> Stack:
    stack = []
    while traceback:
        stack.append(Call(traceback.tb_frame, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return stack[::-1][:_DEEPEST]


def thread_stacks() -> list[Stack]:
    """The oldest thread, which is the main one, comes first."""
    stacks = [stack for frame in sys._current_frames().values() if (stack := stack_from(frame))]
    return sorted(stacks, key=lambda stack: stack[-1].frame.f_globals.get("__name__") == "threading")


def is_in_backward(stack: Stack) -> bool:
    positions = (call.position for call in stack)
    return any("/torch/autograd/" in file and name in ("backward", "grad") for file, _, name in positions)


def phase_of(stack: Stack) -> Phase | None:
    if is_in_backward(stack):  # Also where checkpointing runs a forward pass again.
        return "backward"
    for file, _, function in (call.position for call in stack):
        for phase, path, functions in _PHASES:
            if path in file and (not functions or function in functions):
                return phase
    return None


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and not any(folder in file for folder in _LIBRARY_FOLDERS)


def users_line(positions: Iterable[tuple[str, int, str]]) -> SourceLine | None:
    """The innermost line of the user's. In an installed program, the innermost outside the framework."""
    fallback = None
    for position in positions:
        if is_users(position[0]):
            return source_line(*position)
        if not fallback and not any(folder in position[0] for folder in _FRAMEWORK_FOLDERS):
            fallback = position
    return source_line(*fallback) if fallback else None


@functools.lru_cache(4096)
def source_line(file: str, line: int, function: str) -> SourceLine:
    for folder in sorted((entry for entry in sys.path if type(entry) is str), key=len, reverse=True):
        if folder and file.startswith(folder + os.sep):
            file = file[len(folder) + 1 :]
            break
    return SourceLine(quote(file), line, quote(function))


def quote(text: str) -> str:
    """Keeps the end of a name that is too long as JSON, where one character can take twelve bytes."""
    kept = text[-LONGEST_QUOTE:].encode(errors="replace").decode()
    while len(json.dumps(kept)) > LONGEST_QUOTE:
        kept = "..." + kept[4:]
    return kept
