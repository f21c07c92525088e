"""Keeps the overview on the screen, fresh and scrollable."""

import os
import signal
import time

from rich.console import Console
from rich.live import Live
from rich.segment import SegmentLines

from gpumemd.cli.views.keyboard import TerminalEvent, keyboard
from gpumemd.cli.views.layout import StyledLine, paragraph, styled
from gpumemd.cli.views.overview import overview
from gpumemd.cli.views.remote import RemoteDaemon
from gpumemd.errors import GpumemdError

_REFRESH_SECONDS = 1.0


class LiveView:
    def __init__(self, daemon: RemoteDaemon, console: Console) -> None:
        self._daemon, self._console = daemon, console
        self._snapshot = daemon.view_snapshot()
        self._problem: str | None = None
        self._scrolled = 0
        self._lay_out()

    def run(self) -> None:
        while self._run_until_left() == "suspend":
            os.kill(os.getpid(), signal.SIGSTOP)

    def _run_until_left(self) -> TerminalEvent:
        with keyboard() as wait, Live(console=self._console, screen=True, auto_refresh=False) as screen:
            due = time.monotonic() + _REFRESH_SECONDS
            while True:
                screen.update(SegmentLines(self._visible_lines(), new_lines=True), refresh=True)
                for event in wait(due - time.monotonic()):
                    if event in ("quit", "suspend"):
                        return event
                    self._react(event)
                if time.monotonic() >= due:
                    self._refresh()
                    due = time.monotonic() + _REFRESH_SECONDS

    def _refresh(self) -> None:
        try:
            self._snapshot, self._problem = self._daemon.view_snapshot(), None
        except GpumemdError as error:
            self._problem = f"STALE: these are the last figures, as {error}"
        self._lay_out()

    def _lay_out(self) -> None:
        width, height = self._console.size
        status, gpus, processes = overview(self._snapshot, width)
        self._status = paragraph(self._problem or "", width, "bold white on red") + status
        self._body, self._heading = gpus + processes, len(gpus)
        self._room = max(height - len(self._status) - 1, 1)
        self._scroll(0)

    def _react(self, event: TerminalEvent) -> None:
        if event == "resize":
            self._lay_out()
            return
        page, everything = self._room - 1, len(self._body)
        steps = {
            "up": -1,
            "down": 1,
            "page up": -page,
            "page down": page,
            "home": -everything,
            "end": everything,
        }
        self._scroll(steps[event])

    def _scroll(self, lines: int) -> None:
        self._scrolled = max(min(self._scrolled + lines, len(self._body) - self._room), 0)

    def _visible_lines(self) -> list[StyledLine]:
        shown = self._body[self._scrolled : self._scrolled + self._room]
        if self._scrolled > self._heading:
            shown[0] = self._body[self._heading]
        hint = "q quits"
        if len(shown) < len(self._body):
            hint += f"  ↑ ↓ PgUp PgDn scroll  line {self._scrolled + len(shown)} of {len(self._body)}"
        return self._status + shown + [[]] * (self._room - len(shown)) + [styled(hint, "dim")]
