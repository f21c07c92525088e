"""Gathers what the engine tells of the command into its report."""

import contextlib
import os
import signal
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpumemd.accounting import events
from gpumemd.accounting.clients import TrackedClient, TrackedPool
from gpumemd.accounting.joining import place
from gpumemd.accounting.series import Outline
from gpumemd.cli.run.command import Outcome
from gpumemd.daemon.inquiry import on_their_gpus
from gpumemd.explanation import ProcessContents
from gpumemd.injection import snapshot_of
from gpumemd.model import Incident
from gpumemd.sampling.readings import highest
from gpumemd.watching.feeder import Feeder
from gpumemd.watching.messages import ProcessPeak
from gpumemd.watching.tree_watch import TreeWatch

RunJson = dict[str, Any]  # With records in it, until it is saved.

MOST_INCIDENTS = 100
_MOST_PROBLEMS = 32


class PoolPeak(NamedTuple):
    gpu: int | None
    name: str
    uuid: str | None
    within: str | None
    peak_reserved_bytes: int
    peak_used_bytes: int
    retried_allocations: int | None


class RunLog:
    def __init__(self, feeder: Feeder, watch: TreeWatch, snapshot: Path | None) -> None:
        self._engine, self._watch, self._snapshot = feeder.engine, watch, snapshot
        self._lines: dict[int, ProcessContents] = {}
        self._pools: dict[int, dict[tuple[str, str | None], PoolPeak]] = {}
        self._names: dict[int, str] = {}
        self._ranks: dict[int, int] = {}
        self._workers: set[int] = set()
        self._problems: dict[str, None] = {}
        self._incidents: dict[str, Incident] = {}
        self._peak_live: int | None = None
        self._oom_events = 0
        feeder.listeners.append(self._hear)

    def _hear(self, event: events.Event) -> None:
        match event:
            case events.PoolsChanged(client) if client.report:
                self._note_problems(client.report.problems)
                self._note_lines(client)
                # Processes that run side by side may all be at their peaks at once.
                peaks = [own.peak_used for each in self._engine.registry for own in each.sums.values()]
                self._peak_live = highest(self._peak_live, sum(peaks) if peaks else None)
            case events.PoolEnded(client, pool, _):
                self._keep(client, pool)
            case events.AllocationFailed(_, report) if not report.counted:
                self._oom_events += report.count
            case events.ProcessAppeared(process) if process.host and process in self._watch.job.processes:
                self._ranks |= {} if process.host.rank is None else {process.pid: process.host.rank}
                self._workers |= {process.pid} if process.host.worker else set()

    def _note_problems(self, problems: list[str]) -> None:
        if len(self._problems) < _MOST_PROBLEMS:
            self._problems |= dict.fromkeys(problems)

    def _note_lines(self, client: TrackedClient) -> None:
        lines, pid = getattr(client.report, "lines", None), client.pid or 0
        if lines and lines.gpus:
            self._lines[pid] = ProcessContents(pid, client.name, on_their_gpus(self._engine.node, lines))
        if lines and lines.error:
            self._note_problems([lines.error])

    def _keep(self, client: TrackedClient, pool: TrackedPool) -> None:
        report, now, pid = pool.report, self._engine.now.monotonic, client.pid or 0
        self._names[pid] = client.host.name if client.host else "python"
        peaks = self._pools.setdefault(pid, {})
        earlier = peaks.get(report.key)
        used = highest(pool.used.peak(now), report.used_peak_bytes, earlier and earlier.peak_used_bytes) or 0
        reserved = highest(
            used, pool.reserved.peak(now), report.reserved_peak_bytes, earlier and earlier.peak_reserved_bytes
        )
        gpu = place(self._engine.node, report.gpu)[0]
        peaks[report.key] = PoolPeak(
            gpu, report.name, report.gpu, report.within, reserved or 0, used, report.retried_allocations
        )

    def take_records(self) -> None:
        """Other programs' ends on the same GPU are not this run's concern."""
        for incident in self._engine.take_records().incidents:
            if incident.kind != "suspected_oom" or incident.job_id == self._watch.job.tally.id:
                self._incidents[incident.id] = incident.for_its_user()
        while len(self._incidents) > MOST_INCIDENTS:
            del self._incidents[
                min(self._incidents.values(), key=lambda each: (bool(each.fatal), each.time)).id
            ]

    def report(self, outcome: Outcome, started: float, ended: float) -> RunJson:
        for client in self._engine.registry:
            for pool in client.pools.values():
                self._keep(client, pool)
        peaks = self._watch.peaks()
        pools = [pool for by_key in self._pools.values() for pool in by_key.values()]
        retries = [pool.retried_allocations for pool in pools if pool.retried_allocations is not None]
        has_exact_mark = peaks.host_measure in ("estimate", "rss")
        incidents = sorted(self._incidents.values(), key=lambda each: each.time)
        lines = sorted(self._lines.values(), key=_highest_peak, reverse=True)
        return {
            "peak_gpu_bytes": peaks.peak_gpu_bytes,
            "peak_live_bytes": self._peak_live,
            "peak_host_bytes": highest(
                peaks.peak_host_bytes, outcome.largest_rss if has_exact_mark else None
            ),
            "host_measure": peaks.host_measure,
            "note": peaks.note,
            "problems": list(self._problems),
            "simulated": self._engine.options.simulated,
            "exit_status": outcome.shell_status,
            "signal": _signal_name(-outcome.status) if outcome.status < 0 else None,
            "seconds": round(ended - started, 3),
            "oom_events": self._oom_events,
            "retried_allocations": sum(retries) if retries else None,
            "incidents": incidents,
            "lines": list(_with_snapshots(lines, self._snapshot)) if self._snapshot else lines,
            "timeline": self._timeline(self._engine.now.monotonic, has_gpu=peaks.peak_gpu_bytes is not None),
            "gpus": [gpu._asdict() for gpu in peaks.gpus],
            "processes": list(self._processes(peaks.processes)),
        }

    def _processes(self, seen: tuple[ProcessPeak, ...]) -> Iterator[RunJson]:
        unseen = self._pools.keys() - {process.pid for process in seen}
        processes = [*seen, *(ProcessPeak(pid, self._names[pid], None, None) for pid in unseen)]
        for each in sorted(
            processes, key=lambda each: (-(each.peak_gpu_bytes or 0), -(each.peak_host_bytes or 0))
        ):
            pools = [pool._asdict() for pool in self._pools.get(each.pid, {}).values()]
            yield each._asdict() | {
                "rank": self._ranks.get(each.pid),
                "worker": each.pid in self._workers,
                "pools": pools,
            }

    def _timeline(self, ended: float, has_gpu: bool) -> RunJson:
        on_gpu, on_host = self._watch.gpu_outline, self._watch.host_outline

        def highs(outline: Outline) -> list[int]:
            outline.add(ended, outline.last)
            return outline.highs

        gpu_bytes, host_bytes = highs(on_gpu), highs(on_host)
        return {
            "step_seconds": on_host.step_seconds,
            "gpu_bytes": gpu_bytes if has_gpu else None,
            "host_bytes": host_bytes if any(host_bytes) else None,
        }


def _highest_peak(process: ProcessContents) -> int:
    return max((each.peak.peak_bytes for each in process.gpus if each.peak), default=0)


def _with_snapshots(processes: list[ProcessContents], file: Path) -> Iterator[ProcessContents]:
    """The first that has saved a snapshot gets the file's own name."""
    is_first = True
    for process in processes:
        path = snapshot_of(str(file), process.pid)
        if not os.path.exists(path):
            yield process
            continue
        if is_first:
            with contextlib.suppress(OSError):  # It then keeps the name that it has.
                path = str(Path(path).replace(file))
        is_first = False
        yield replace(process, snapshot=path)


def _signal_name(number: int) -> str:
    return (
        signal.Signals(number).name
        if number in set(signal.Signals)
        else f"SIGRTMIN+{number - signal.SIGRTMIN}"
    )
