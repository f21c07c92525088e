"""Turns an occurrence into an incident, with its verdict."""

import uuid
from collections.abc import Iterable
from dataclasses import replace

from gpumemd.accounting import advice, explained_advice, xids
from gpumemd.accounting.clock import Now
from gpumemd.accounting.node import Node
from gpumemd.accounting.occurrence import Occurrence
from gpumemd.accounting.scene import Scene, evidence_of
from gpumemd.accounting.verdict import judge, who
from gpumemd.explanation import JobInternals
from gpumemd.model import Holder, Incident
from gpumemd.sampling.host.records import HostJob, HostKill, HostProcess
from gpumemd.sampling.readings import remainder
from gpumemd.units import format_bytes

MOST_HOLDERS = 64


def new_id() -> str:
    return uuid.uuid4().hex[:8]


def _largest_first(holders: Iterable[Holder]) -> tuple[Holder, ...]:
    """The victim and the culprit are never among those that are left out."""
    kept = sorted(
        holders, key=lambda each: (each.role not in ("victim", "culprit"), -(each.memory_bytes or 0))
    )
    return tuple(sorted(kept[:MOST_HOLDERS], key=lambda each: -(each.memory_bytes or 0)))


def _where(occurrence: Occurrence, mig_uuid: str | None) -> str:
    if not occurrence.gpu:
        return occurrence.uuid or "a GPU"
    return f"{'a MIG instance of ' if mig_uuid else ''}GPU {occurrence.gpu.index}"


def bare_incident(occurrence: Occurrence, mig_uuid: str | None, now: Now) -> Incident:
    """What happened, with no figures of the GPU."""
    victim, where = occurrence.victim, _where(occurrence, mig_uuid)
    requested = occurrence.report.requested_bytes if occurrence.report else None
    xid = xids.meaning_of(occurrence.xid) if occurrence.xid else None
    if xid:
        happened = f"{where} reported Xid {occurrence.xid}: {xid.text}"
    elif not victim:
        happened = f"{where} stopped answering ({occurrence.reason})"
    elif occurrence.kind == "suspected_oom":
        happened = f"{who(victim)} ended while {where} was nearly full, and may have run out of memory"
    elif requested is None:
        happened = f"{who(victim)} ran out of memory on {where}"
    else:
        happened = f"{who(victim)} could not get {format_bytes(requested)} on {where}"
    return Incident(
        id=new_id(),
        kind=occurrence.kind,
        inferred=occurrence.kind == "suspected_oom",
        time=now.unix_at(occurrence.at),
        last_time=now.unix_at(occurrence.at),
        gpu=occurrence.gpu.index if occurrence.gpu else None,
        uuid=occurrence.uuid,
        mig_uuid=mig_uuid,
        pid=victim.pid if victim else None,
        name=victim.name if victim else None,
        owner=victim.owner if victim else None,
        verdict=f"{happened}.",
        advice=xids.ADVICE.get(xid.kind) if xid else None,
        xid=occurrence.xid,
        xid_kind=xid.kind if xid else None,
        requested_bytes=requested,
    )


def judged_incident(node: Node, occurrence: Occurrence, scene: Scene, now: Now) -> Incident:
    incident = replace(
        bare_incident(occurrence, scene.mig_uuid, now),
        capacity_bytes=scene.usable,
        used_bytes=scene.used,
        free_bytes=scene.free,
        holders=_largest_first(scene.holders.values()),
    )
    if not occurrence.victim:
        return incident
    evidence = evidence_of(node, occurrence, occurrence.victim, scene)
    explanation = occurrence.report.explanation if occurrence.report else None
    inside = (
        explained_advice.advise(explanation, evidence.requested, evidence.room_for_pool)
        if explanation
        else None
    )
    evidence = replace(evidence, has_known_mistake=bool(inside and inside.is_the_root))
    verdict = judge(evidence)
    others = (
        replace(each, role="culprit") if each is verdict.culprit else each
        for each in (*evidence.siblings, *evidence.neighbors)
    )
    next_step = advice.advise(verdict, evidence, inside)
    return replace(
        with_explanation(incident, occurrence, next_step.private if next_step else None),
        cause=verdict.cause,
        culprit_pid=verdict.culprit.pid if verdict.culprit else None,
        verdict=f"{incident.verdict[:-1]}: {verdict.reason}.",
        advice=next_step.public if next_step else None,
        holders=_largest_first([evidence.victim, *others]),
    )


def with_explanation(incident: Incident, failure: Occurrence, private_advice: str | None = None) -> Incident:
    if not (failure.client and failure.report and (explanation := failure.report.explanation)):
        return incident
    internals = replace(explanation.private or JobInternals(), advice=private_advice, uid=failure.client.uid)
    return replace(incident, roles=explanation.roles, explanation=replace(explanation, private=internals))


def host_incident(kill: HostKill, job: HostJob, stand_in: Holder, used: int | None, now: Now) -> Incident:
    """`stand_in` is the job itself. Its workers have no owner of their own, and the victim may be unknown."""

    def holder(member: HostProcess) -> Holder:
        return replace(
            stand_in,
            pid=member.pid,
            name=member.name,
            rank=member.rank,
            role="victim" if member is kill.victim else "same_job",
            memory_bytes=member.peak_bytes,
        )

    victim = holder(kill.victim) if kill.victim else None
    subject = who(victim) if victim else f"A process of {stand_in.name or 'a job'} ({stand_in.owner})"
    was = "was probably" if kill.inferred else "was"
    limit = (
        f"its {format_bytes(kill.limit_bytes)} of host memory" if kill.limit_bytes else "the host's memory"
    )
    before = f", of which it had {format_bytes(used)} when last measured" if used else ""
    return Incident(
        id=new_id(),
        kind="host_oom",
        inferred=kill.inferred,
        fatal=True,
        time=round(now.unix, 3),
        last_time=round(now.unix, 3),
        count=kill.victims,
        pid=victim.pid if victim else None,
        name=victim.name if victim else stand_in.name,
        owner=stand_in.owner,
        cause="own_limit" if kill.limit_bytes else "unknown",
        verdict=f"{subject} {was} killed by the kernel, as the job ran out of {limit}{before}.",
        advice=advice.HOST_OOM,
        capacity_bytes=kill.limit_bytes,
        used_bytes=used,
        free_bytes=remainder(kill.limit_bytes, used),
        holders=_largest_first([*filter(None, [victim]), *map(holder, job.members.values())]),
    )
