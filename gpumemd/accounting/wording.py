"""What the terminal and the page call things. The page imports these tables as /static/wording.js."""

from typing import NamedTuple

STORE_DOWN = "The store is down: new incidents are in memory only, and older ones may be missing."


class KindWording(NamedTuple):
    """`victim` marks the process that it happened to. What is not `grave` is shown in a milder colour."""

    name: str
    victim: str = "failed"
    grave: bool = True
    outcome: str | None = None


class CauseWording(NamedTuple):
    short: str
    long: str | None


# An incident with `fatal` is looked up as "KIND fatal" or "KIND caught" first.
KINDS = {
    "oom": KindWording("out of memory"),
    "oom fatal": KindWording("fatal OOM", outcome="the process ended of it"),
    "oom caught": KindWording("caught OOM", "caught it", False, "the process caught it and went on"),
    "suspected_oom": KindWording("inferred OOM", "ended", False),
    "host_oom": KindWording("host OOM", "killed"),
    "xid": KindWording("Xid error"),
    "gpu_lost": KindWording("GPU lost"),
}
CAUSES = {
    "neighbor": CauseWording("neighbour", "a neighbour's memory"),
    "own_growth": CauseWording("own growth", "the job's own memory"),
    "leak": CauseWording("leak", "a leak"),
    "outside_pools": CauseWording("outside pools", "memory outside its pools"),
    "fragmentation": CauseWording("fragmentation", "fragmentation"),
    "too_large": CauseWording("too large", "could never fit"),
    "own_limit": CauseWording("own limit", "its own limit"),
    "unknown": CauseWording("not known", None),
}
ROLES = {"culprit": "culprit", "same_job": "same job"}
