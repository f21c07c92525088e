"""The verdict's rules, in cases where several explanations have something to them. Sizes are GiB."""

import pytest

from gpumemd.accounting.verdict import Evidence, judge
from gpumemd.model import Holder, Owner
from gpumemd.units import GIB


def holder(pid, holds, grew=0, ago=None, cached=0):
    size = int(holds * GIB)
    return Holder(
        pid=pid,
        owner=Owner(),
        memory_bytes=size,
        growth_bytes=int(grew * GIB),
        grew_seconds_ago=ago,
        pool_reserved_bytes=size,
        pool_used_bytes=size - int(cached * GIB),
    )


@pytest.mark.parametrize(
    ("victim", "neighbor", "requested", "cause", "words"),
    [
        (holder(1, 20, cached=2), holder(2, 59.9, grew=58, ago=2), 1, "neighbor", "from 1.9 GiB to 59.9 GiB"),
        (
            holder(1, 60, cached=30),
            holder(2, 19.9, grew=5, ago=2),
            1,
            "fragmentation",
            "30.0 GiB of its 60.0",
        ),
        (holder(1, 79.99, grew=79.99, cached=1.7), holder(2, 0), 0.02, "own_growth", "from nothing"),
        (holder(1, 3.9, grew=3.9), holder(2, 76), 1, "own_growth", "beside the 76.0 GiB of process (PID 2"),
        (holder(1, 79.99, grew=0.01), holder(2, 0), 0.02, "own_growth", "over more than a minute"),
        (holder(1, 60), holder(2, 0), 30, "too_large", "already held 60.0 GiB"),
        (holder(1, 50, grew=50, ago=20), holder(2, 29, grew=29, ago=3), 2, "neighbor", "PID 2"),
        (holder(1, 39, grew=39, ago=3), holder(2, 40, grew=40, ago=20), 2, "own_growth", "the job itself"),
        (holder(1, 9, grew=9, ago=1), holder(2, 70, grew=70, ago=20), 2, "neighbor", "PID 2"),
        (holder(1, 79, grew=79, ago=20), holder(2, 0.6, grew=0.6, ago=1), 2, "own_growth", "the job itself"),
    ],
)
def test_the_explanation_that_matters_is_given(victim, neighbor, requested, cause, words):
    used = victim.memory_bytes + neighbor.memory_bytes
    verdict = judge(Evidence(victim, [neighbor], int(requested * GIB), used, 80 * GIB - used))
    assert (verdict.cause, verdict.culprit_pid) == (cause, 2 if cause == "neighbor" else None)
    assert words in verdict.reason
