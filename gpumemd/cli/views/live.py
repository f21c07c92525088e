"""Keeps the overview on the screen: fresh, scrollable and sortable."""

import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

from rich.console import Console
from rich.live import Live
from rich.segment import SegmentLines

from gpumemd.accounting.rows import ViewSnapshot
from gpumemd.cli.views.keyboard import TerminalEvent, keyboard
from gpumemd.cli.views.layout import StyledLine, styled
from gpumemd.cli.views.narrowing import Narrowing
from gpumemd.cli.views.nodes import Survey, ask, survey_of
from gpumemd.cli.views.orders import RowOrder
from gpumemd.cli.views.overview import host_name, overview
from gpumemd.cli.views.remote import RemoteDaemon
from gpumemd.errors import GpumemdError

_REFRESH_SECONDS = 1.0
_WAIT_SECONDS = 0.25  # A slower node's answer is shown at the next refresh.


class LatestSnapshots:
    """Each node's last snapshot. A node that is slow holds up neither the others nor the keys."""

    def __init__(self, daemons: Sequence[RemoteDaemon]) -> None:
        self._daemons = {daemon.url: daemon for daemon in daemons}
        self._pending: dict[str, Future[ViewSnapshot]] = {}
        self._snapshots: dict[str, ViewSnapshot] = {}
        self._errors = dict.fromkeys(self._daemons, "it is still being asked")

    def first(self) -> Survey[ViewSnapshot]:
        """Raises `GpumemdError` if no node answers."""
        found = self.refresh()
        while self._pending and not found.answers:
            found = self._collect()
        found.require_an_answer()
        return found

    def refresh(self) -> Survey[ViewSnapshot]:
        for url in self._daemons.keys() - self._pending.keys():
            self._pending[url] = ask(self._daemons[url], RemoteDaemon.view_snapshot)
        return self._collect()

    def _collect(self) -> Survey[ViewSnapshot]:
        wait(self._pending.values(), _WAIT_SECONDS)
        for url in [url for url, future in self._pending.items() if future.done()]:
            try:
                self._snapshots[url] = self._pending.pop(url).result()
                self._errors.pop(url, None)
            except GpumemdError as error:
                self._errors[url] = str(error)
        return survey_of(list(self._daemons), self._snapshots, self._errors, host_name)


class LiveView:
    def __init__(
        self, daemons: Sequence[RemoteDaemon], narrowing: Narrowing, order: RowOrder, console: Console
    ) -> None:
        self._narrowing, self._order, self._console = narrowing, order, console
        self._latest = LatestSnapshots(daemons)
        self._found = self._latest.first()
        self._scrolled = 0
        self._lay_out()

    def run(self) -> None:
        while self._run_until_left() == "suspend":
            os.kill(os.getpid(), signal.SIGSTOP)

    def _run_until_left(self) -> TerminalEvent:
        with keyboard() as events, Live(console=self._console, screen=True, auto_refresh=False) as screen:
            due = time.monotonic() + _REFRESH_SECONDS
            while True:
                screen.update(SegmentLines(self._visible_lines(), new_lines=True), refresh=True)
                for event in events(due - time.monotonic()):
                    if event in ("quit", "suspend"):
                        return event
                    self._react(event)
                if time.monotonic() >= due:
                    self._found = self._latest.refresh()
                    self._lay_out()
                    due = time.monotonic() + _REFRESH_SECONDS

    def _lay_out(self) -> None:
        width, height = self._console.size
        self._status, gpus, processes = overview(self._found, self._narrowing, self._order, width)
        self._body, self._heading = gpus + processes, len(gpus)
        self._room = max(height - len(self._status) - 1, 1)
        self._scroll(0)

    def _react(self, event: TerminalEvent) -> None:
        page, everything, order = self._room - 1, len(self._body), self._order
        steps = {
            "up": -1,
            "down": 1,
            "page up": -page,
            "page down": page,
            "home": -everything,
            "end": everything,
        }
        if event in steps:
            self._scroll(steps[event])
            return
        orders = {
            "next order": order.step(1),
            "previous order": order.step(-1),
            "reverse": order._replace(reverse=not order.reverse),
        }
        self._order = orders.get(event, order)
        self._lay_out()
        if event in orders and not self._scrolled <= self._heading < self._scrolled + self._room - 1:
            self._scroll(self._heading - self._scrolled)  # To the rows that now come first.

    def _scroll(self, lines: int) -> None:
        self._scrolled = max(min(self._scrolled + lines, len(self._body) - self._room), 0)

    def _visible_lines(self) -> list[StyledLine]:
        shown = self._body[self._scrolled : self._scrolled + self._room]
        if self._scrolled > self._heading:
            shown[0] = self._body[self._heading]
        hint = f"q quits  ← → sort: {self._order.by}  r reverse{'d' if self._order.reverse else 's'}"
        if len(shown) < len(self._body):
            hint += f"  ↑ ↓ scroll: line {self._scrolled + len(shown)} of {len(self._body)}"
        return self._status + shown + [[]] * (self._room - len(shown)) + [styled(hint, "dim")]
