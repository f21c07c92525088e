"""The flight recorder: gathers occurrences into incidents, and finds out how each ended."""

import math
import traceback
from collections.abc import Hashable, Iterator
from dataclasses import replace

from gpumemd.accounting import events
from gpumemd.accounting.clients import Registry
from gpumemd.accounting.clock import Now
from gpumemd.accounting.exits import has_settled
from gpumemd.accounting.fate import STOPPED_FROM_OUTSIDE, Fate, fate_of
from gpumemd.accounting.history import History
from gpumemd.accounting.incidents import bare_incident, judged_incident, with_explanation
from gpumemd.accounting.joining import process_of
from gpumemd.accounting.node import RECENT_SECONDS, Node
from gpumemd.accounting.occurrence import Occurrence, of_exit, of_failed_allocation
from gpumemd.accounting.scene import SETTLE_SECONDS, choose_moment, fill_of, scene_of
from gpumemd.accounting.tracked import TrackedHolding
from gpumemd.model import Incident
from gpumemd.ratelimit import RateLimit
from gpumemd.sampling.host.records import HostJob, HostProcess

NEARLY_FULL = 0.95
REPEAT_SECONDS = 60.0
_LONGEST_WAIT_SECONDS = 3.0
_MOST_NEW_AT_ONCE = 48
_MOST_BUDGETS = 4096


class Case:
    """An occurrence with its repeats. The fate of the `last` is still open while `is_pending`."""

    def __init__(self, first: Occurrence, count: int, fate: Fate | None = None) -> None:
        self.first = self.last = first
        self.count, self.fate = count, fate
        self.is_pending = first.kind == "oom" and fate is None
        self.last_seen_alive = first.at
        self.incident: Incident | None = None
        self.has_news = True

    def repeat(self, occurrence: Occurrence, count: int) -> None:
        self.count, self.last, self.has_news = self.count + count, occurrence, True
        self.is_pending = self.first.kind == "oom" and self.fate != "fatal"

    def take_explanation_of(self, again: Occurrence) -> None:
        """Some failures are explained only once their error has ended the job."""
        if self.first.report and not self.first.report.explanation:
            self.first.report = again.report
            self.incident = self.incident and with_explanation(self.incident, again)

    def settle(self, fate: Fate) -> None:
        self.is_pending, self.has_news = False, True
        self.fate = self.fate if fate == "unknown" and self.fate else fate


class Recorder:
    def __init__(self, node: Node, registry: Registry, history: History, emit: events.Emit) -> None:
        self._node, self._registry, self._history, self._emit = node, registry, history, emit
        self.ooms_on_unknown_gpus = 0
        self._cases: dict[Hashable, Case] = {}
        self._suspicions: list[Occurrence] = []  # They wait for the process's exit status.
        self._failed_at: dict[Hashable, float] = {}  # By job: its processes' ends are no news for a while.
        self._budgets: dict[Hashable, RateLimit] = {}

    def awaited(self) -> Iterator[HostProcess]:
        """The processes whose exit would tell something."""
        occurrences = (
            *self._suspicions,
            *(case.last for case in self._cases.values() if case.is_pending or not case.incident),
        )
        return filter(None, (occurrence.host for occurrence in occurrences))

    def allocation_failed(self, event: events.AllocationFailed, now: Now) -> None:
        client, report = event
        failure = of_failed_allocation(self._node, client, report, now)
        if not report.counted:
            if failure.gpu:
                failure.gpu.oom_events += report.count
            else:
                self.ooms_on_unknown_gpus += report.count
        self.excuse(client.host.job if client.host else None, now)
        if process := process_of(self._node, client):
            process.explained_until = max(process.explained_until, now.monotonic + REPEAT_SECONDS)

        own = (client.host.key if client.host else client.pid or client.id, failure.gpu)
        shared = (client.uid, client.workload, failure.gpu)
        if report.fatal:
            self._record_fatal(own, shared, failure, report.counted)
        elif own in self._cases or self._has_budget(failure, is_fatal=False):
            self._record(own, failure, report.count, "caught" if report.fatal is False else None)
        else:  # Where new processes fail by the hundred, they are counted with one incident.
            self._record(shared, failure, report.count, "unknown")

    def excuse(self, job: HostJob | None, now: Now) -> None:
        if job:
            self._failed_at[job.key] = now.monotonic

    def _has_budget(self, failure: Occurrence, is_fatal: bool) -> bool:
        assert failure.client
        owner = failure.client.owner
        tenant = (failure.client.uid, owner.namespace, owner.slurm_job, is_fatal)
        budget = self._budgets.pop(tenant, None) or (
            RateLimit(2, burst=256) if is_fatal else RateLimit(0.5, burst=32)
        )
        self._budgets[tenant] = budget
        if len(self._budgets) > _MOST_BUDGETS:
            del self._budgets[next(iter(self._budgets))]
        return budget.allow(failure.noticed_at)

    def _record(
        self, key: Hashable, occurrence: Occurrence, count: int = 1, fate: Fate | None = None
    ) -> None:
        if case := self._cases.get(key):
            case.repeat(occurrence, count)
        else:
            self._cases[key] = case = Case(occurrence, count)
        if fate:
            case.settle(fate)

    def _record_fatal(self, own: Hashable, shared: Hashable, failure: Occurrence, was_counted: bool) -> None:
        """A fatal failure has an incident of its own, with its own figures."""
        earlier = self._cases.get(own) or self._cases.get(shared)
        if earlier and was_counted:
            if earlier.count == 1 or earlier.first.at == failure.at:
                earlier.settle("fatal")
                earlier.take_explanation_of(failure)
                return
            earlier.count, earlier.has_news = earlier.count - 1, True
            if earlier.last.at == failure.at:
                failure = replace(earlier.last, report=failure.report)
        if own in self._cases and self._cases[own].fate != "fatal":
            self._cases[own].settle("caught")
        is_apart = ("fatal", own) in self._cases or self._has_budget(failure, is_fatal=True)
        self._record(("fatal", own if is_apart else shared), failure, fate="fatal")

    def holding_ended(self, holding: TrackedHolding, when: float, now: Now) -> None:
        gpu = holding.gpu
        if not gpu.level or (gpu.reading and gpu.reading.mig and not holding.mig_uuid):
            return
        moments = (each for each in gpu.moments_between(when - RECENT_SECONDS, when) if each.size_of(holding))
        fills = [(fill_of(gpu, holding.mig_uuid, moment), moment) for moment in moments]
        if fills:
            (usable, used, _), moment = max(fills, key=lambda each: each[0].used or 0)
            if usable and (used or 0) >= NEARLY_FULL * usable:
                self._suspicions.append(of_exit(holding, moment, when, now))

    def gpu_trouble(self, event: events.XidRaised | events.GpuLost, now: Now) -> None:
        gpu, at = event.gpu, now.monotonic
        occurrence = Occurrence(kind="xid", gpu=gpu, uuid=gpu.uuid, at=at, noticed_at=at)
        if isinstance(event, events.XidRaised):
            occurrence.xid = event.code
        else:
            occurrence.kind, occurrence.reason = "gpu_lost", event.reason
            occurrence.moment = gpu.recent[-1] if gpu.recent else None
        self._record((occurrence.kind, gpu, occurrence.xid), occurrence)

    def flush(self, now: Now, final: bool) -> list[tuple[Case, Incident]]:
        """Once a sample: the incidents that are new or have changed."""
        for key, case in list(self._cases.items()):
            self._pin_moments(case, now, final)
            if case.is_pending:
                self._follow(key, case, now)
        self._open_cases(now, final)
        self._weigh_suspicions(now, final)

        news = [
            (case, self._update(case, case.incident, now))
            for case in self._cases.values()
            if case.incident and case.has_news
        ]
        horizon = now.monotonic - REPEAT_SECONDS
        self._cases = {
            key: case
            for key, case in self._cases.items()
            if case.last.noticed_at > horizon or not case.incident
        }
        self._failed_at = {job: at for job, at in self._failed_at.items() if at > horizon}
        return news

    def _has_evidence(self, occurrence: Occurrence, now: Now, final: bool) -> bool:
        gpu = occurrence.gpu
        is_unseen = gpu and gpu.reading and gpu.last_look < occurrence.at + SETTLE_SECONDS
        return final or not is_unseen or now.monotonic > occurrence.noticed_at + _LONGEST_WAIT_SECONDS

    def _pin_moments(self, case: Case, now: Now, final: bool) -> None:
        """The node keeps a moment for some seconds only, and any failure may turn out to be the fatal one."""
        for occurrence in (case.first, case.last):
            if not occurrence.moment and self._has_evidence(occurrence, now, final):
                occurrence.moment = choose_moment(self._node, occurrence)

    def _follow(self, key: Hashable, case: Case, now: Now) -> None:
        last = case.last
        if last.host and not last.host.ended and not last.host.exiting:
            case.last_seen_alive = now.monotonic
        fate = fate_of(last, case.last_seen_alive, now.monotonic)
        if fate == "fatal" and case.count > 1:
            case.count -= 1
            case.settle("caught")
            self._record(("fatal", key), last, fate="fatal")
        elif fate:
            case.settle(fate)

    def _weigh_suspicions(self, now: Now, final: bool) -> None:
        suspicions, self._suspicions = self._suspicions, []
        for each in suspicions:
            process, host = each.process, each.host
            assert process
            is_failure_open = any(
                not case.incident for case in self._cases.values() if case.first.gpu is each.gpu
            )
            is_waiting = is_failure_open and now.monotonic < each.noticed_at + _LONGEST_WAIT_SECONDS
            if not final and (is_waiting or not has_settled(host, each.noticed_at, now.monotonic)):
                self._suspicions.append(each)
                continue
            is_explained = process.explained_until > each.at or (
                process.job and process.job.key in self._failed_at
            )
            if not is_explained and not (host and host.status in (0, *STOPPED_FROM_OUTSIDE)):
                self._record(key := ("suspected_oom", process.workload, process.name, each.gpu), each)
                self._open(self._cases[key], now)

    def _open_cases(self, now: Now, final: bool) -> None:
        ready = [
            case
            for case in self._cases.values()
            if not case.incident and self._has_evidence(case.first, now, final)
        ]
        for case in ready if final else ready[:_MOST_NEW_AT_ONCE]:
            self._pin_moments(case, now, final)
            self._open(case, now)

    def _open(self, case: Case, now: Now) -> None:
        if not case.incident:
            try:
                case.incident = self._judge(case.first, now)
            except Exception:  # The incident matters more than its verdict.
                self._emit(events.LogLine(f"an incident could not be judged\n{traceback.format_exc()}"))
                case.incident = bare_incident(case.first, case.first.mig_uuid, now)
            self._emit(events.LogLine(f"incident {case.incident.id}: {case.incident.verdict!a}"))

    def _judge(self, occurrence: Occurrence, now: Now) -> Incident:
        scene = scene_of(self._node, occurrence)
        incident = judged_incident(self._node, occurrence, scene, now)
        for holding in filter(None, scene.holders if incident.kind == "oom" else ()):
            if holding.process.pid == incident.culprit_pid:
                holding.process.explained_until = math.inf
            elif holding is scene.victim:
                holding.process.explained_until = max(
                    holding.process.explained_until, occurrence.at + REPEAT_SECONDS
                )
        return replace(incident, timeline=self._history.timeline(occurrence, scene, now))

    def _update(self, case: Case, incident: Incident, now: Now) -> Incident:
        fatal = {"fatal": True, "caught": False}.get(case.fate or "")
        last_time = now.unix_at(case.last.at) if case.count > 1 else incident.time
        case.incident, case.has_news = (
            replace(incident, count=case.count, last_time=last_time, fatal=fatal),
            False,
        )
        return case.incident
