"""Key presses and the terminal's signals, as one stream of events."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from typing import Literal

Scrolling = Literal["up", "down", "page up", "page down", "home", "end"]
Sorting = Literal["next order", "previous order", "reverse"]
TerminalEvent = Literal["quit", "suspend", "resize"] | Scrolling | Sorting

_KEYS: dict[TerminalEvent, bytes] = {
    "up": rb"k|\x1b[\[O]A",
    "down": rb"j|\x1b[\[O]B",
    "page up": rb"b|\x1b\[5~",
    "page down": rb" |\x1b\[6~",
    "home": rb"g|\x1b[\[O]H|\x1b\[1~",
    "end": rb"G|\x1b[\[O]F|\x1b\[4~",
    "next order": rb"[s>]|\x1b[\[O]C",
    "previous order": rb"[S<]|\x1b[\[O]D",
    "reverse": rb"[rR]",
    "quit": rb"[qQ]",
}
_ONE_KEY = rb"\x1b[\[O][0-9;]*.|."
_SIGNALS: dict[int, TerminalEvent] = {
    signal.SIGTERM: "quit",
    signal.SIGTSTP: "suspend",
    signal.SIGWINCH: "resize",
}


@contextlib.contextmanager
def keyboard() -> Iterator[Callable[[float], list[TerminalEvent]]]:
    """Gives a function that waits up to some seconds for events. Leaves the terminal as it was found."""
    keys = sys.stdin.fileno()
    signals, signals_in = os.pipe()

    def wait(seconds: float) -> list[TerminalEvent]:
        ready, _, _ = select.select([signals, keys], [], [], max(seconds, 0))
        if signals in ready:
            return [_SIGNALS[number] for number in os.read(signals, 64)]
        if not ready:
            return []
        typed = os.read(keys, 1024)
        return _events_of(typed) if typed else ["quit"]

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, signals)
        stack.callback(os.close, signals_in)
        for number in _SIGNALS:
            before = signal.signal(number, lambda number, _: os.write(signals_in, bytes([number])))
            stack.callback(signal.signal, number, before)
        stack.callback(termios.tcsetattr, keys, termios.TCSADRAIN, termios.tcgetattr(keys))
        tty.setcbreak(keys)
        yield wait


def _events_of(typed: bytes) -> list[TerminalEvent]:
    return [
        event
        for key in re.findall(_ONE_KEY, typed)
        for event, pattern in _KEYS.items()
        if re.fullmatch(pattern, key)
    ]
