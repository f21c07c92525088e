"""The advice that an explanation leads to, and how both are shown."""

from dataclasses import replace

import pytest

from gpumemd.accounting.explained_advice import advise
from gpumemd.cli.explanation_text import failure_lines, process_lines
from gpumemd.explanation import (
    Explanation,
    GpuContents,
    JobInternals,
    LineUsage,
    PeakByLine,
    ProcessContents,
    RecordedGrowth,
    Roles,
    SourceLine,
    TensorHolder,
    TrainingFacts,
)
from gpumemd.model import Incident
from gpumemd.units import GIB

WHERE = SourceLine("train.py", 34, "validate")
HISTORY = TensorHolder("history", "list", 70 * GIB, 67, 67, (4, 4), where=WHERE)
LOSSES = TensorHolder("history", "list", 4096, 8, 8, (), graphs=8, where=WHERE)


def explained(phase, roles, holder=None, weights=1, state=2, **facts):
    roles = Roles(*(size * GIB for size in roles))
    training = TrainingFacts(
        weights * GIB,
        weights * GIB,
        state and state * GIB,
        weights * GIB,
        roles.saved_for_backward_bytes,
        **facts,
    )
    private = JobInternals(replace(WHERE, line=42), (holder,) if holder else ())
    return Explanation("pytorch", phase, roles, training, private=private)


@pytest.mark.parametrize(
    ("explanation", "expected"),
    [
        (explained("forward", (1, 0, 0, 78), forward_ratio=0.5), "About 1/4 of this batch"),
        (explained("forward", (1, 0, 0, 78), forward_ratio=0.1), "About 1/16 of this batch"),
        (explained("backward", (1, 0, 2, 76)), "About 1/2 of this batch"),
        (explained("forward", (1, 0, 0, 78), state=None), "if nothing trains here"),
        (explained("forward", (1, 0, 0, 78), replace(LOSSES, in_pass=True)), "Activations fill"),
        (explained("forward", (25, 0, 0, 54), weights=25, state=50), "need 100.0 GiB in all"),
        (explained("optimizer_step", (18, 18, 36, 0, 7), weights=18, state=36), "fused=True"),
        (explained("loading", (79,), weights=140, state=None), "weights alone need at least 140.0 GiB"),
        (explained("forward", (1, 1, 2, 75), evaluating=True), "under torch.no_grad()"),
        (explained("forward", (1, 1, 2, 75), LOSSES), "`history` keeps 8 results with their autograd graphs"),
        (explained("forward", (1, 1, 2, 5, 70), HISTORY), "`history` keeps 67 tensors"),
    ],
)
def test_each_cause_gets_its_own_advice_and_the_public_form_quotes_nothing(explanation, expected):
    advice = advise(explanation, 2 * GIB, 80 * GIB)
    assert expected in advice.private
    assert advice.public == advice.private.replace("`history`", "One list")


@pytest.mark.parametrize(
    ("explanation", "requested"),
    [
        (Explanation(), 2),
        (explained("forward", (1, 1, 2, 5)), 2),  # Most of the memory was not the job's to use.
        (explained("forward", (1, 0, 0, 0, 0, 0, 78)), 2),
        (explained(None, (1, 1, 2, 0, 70), replace(HISTORY, kind="tensor", tensors=1, items=None)), 9),
        (explained(None, (1,)), 1000),
    ],
)
def test_thin_evidence_gets_no_advice(explanation, requested):
    assert advise(explanation, requested * GIB, 80 * GIB) is None


def test_a_failure_in_few_lines_and_without_its_private_part():
    explanation = explained("forward", (1, 1, 2, 5, 70), HISTORY)
    about = {
        "gpu": 0,
        "pid": 4711,
        "name": "train.py",
        "requested_bytes": 2 * GIB,
        "explanation": explanation,
    }
    incident = Incident(id="a", kind="oom", time=0, last_time=0, verdict="", **about)
    assert failure_lines(incident) == [
        "train.py (PID 4711) ran out of memory on GPU 0 in the forward pass, at train.py:42, "
        "asking for 2.0 GiB.",
        "  parameters 1.0 GiB, gradients 1.0, optimizer 2.0, saved for backward 5.0, other tensors 70.0",
        "  70.0 GiB  history, a list of 67 items, in validate (train.py:34)",
    ]
    assert "history" not in repr(incident)
    heading, _, note = failure_lines(replace(incident, fatal=False, name=None, pid=None).for_everyone())
    assert heading == "A process caught a failed allocation on GPU 0 in the forward pass, asking for 2.0 GiB."
    assert "for the job's user" in note


def test_growth_and_peaks_by_line_with_names_kept_as_text():
    private = JobInternals(lines=(LineUsage(10 * GIB, 2, replace(WHERE, file="a\x1b.py")),))
    growth = GpuContents(0, growth=RecordedGrowth("pytorch", 10, 10 * GIB, None, private))
    peak = GpuContents(1, peak=PeakByLine(11 * GIB, unseen_bytes=GIB, private=private))
    assert process_lines(ProcessContents(7, "It", (growth, peak))) == [
        "It (PID 7) grew by 10.0 GiB on GPU 0 in 10 s.",
        "  +10.0 GiB  a\\x1b.py:34 in validate, 2 allocations",
        "It (PID 7) had 11.0 GiB live at its peak on GPU 1.",
        "  10.0 GiB  a\\x1b.py:34 in validate, 2 allocations",
        "   1.0 GiB  not seen",
    ]


def test_records_refuse_what_is_past_their_bounds():
    with pytest.raises(ValueError, match="name must not be longer than 120"):
        replace(HISTORY, name="x" * 121)
    with pytest.raises(ValueError, match="holders must not be longer than 8"):
        JobInternals(holders=(HISTORY,) * 9)
