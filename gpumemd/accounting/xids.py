"""What the driver's Xid codes mean, and whether each points at a job or at the hardware."""

from typing import NamedTuple

from gpumemd.model import XidKind


class XidMeaning(NamedTuple):
    kind: XidKind
    text: str


_MEANINGS = {
    8: XidMeaning("job", "work on the GPU stopped making progress"),
    13: XidMeaning("job", "a kernel faulted, as on an access out of bounds"),
    31: XidMeaning("job", "a kernel used an address that is not mapped"),
    32: XidMeaning("hardware", "commands were corrupted on their way over PCIe"),
    43: XidMeaning("job", "a job's work was stopped after its own fault"),
    45: XidMeaning("job", "a job's work was cleared away, after a kill or an earlier error"),
    48: XidMeaning("hardware", "memory had an error that ECC could not correct"),
    61: XidMeaning("hardware", "an internal controller hit a breakpoint"),
    62: XidMeaning("hardware", "an internal controller halted"),
    63: XidMeaning("hardware", "a bad memory row was marked for replacement at the next reset"),
    64: XidMeaning("hardware", "a bad memory row could not be marked for replacement"),
    68: XidMeaning("job", "the video decoder faulted"),
    69: XidMeaning("job", "the graphics engine was given an invalid command"),
    74: XidMeaning("hardware", "an NVLink connection failed"),
    79: XidMeaning("hardware", "the GPU can no longer be reached on its bus"),
    92: XidMeaning("hardware", "memory has many errors that ECC corrects"),
    94: XidMeaning("hardware", "a memory error that ECC could not correct hit one job"),
    95: XidMeaning("hardware", "a memory error that ECC could not correct may have hit every job"),
    109: XidMeaning("job", "a job's work did not yield the GPU in time"),
    119: XidMeaning("hardware", "the GPU's system processor did not answer"),
    120: XidMeaning("hardware", "the GPU's system processor failed"),
    140: XidMeaning("hardware", "the driver could not recover from a memory error"),
    154: XidMeaning("hardware", "the GPU needs a reset or a reboot after another error"),
}
_UNKNOWN = XidMeaning("unknown", "see NVIDIA's catalogue of Xid codes")

ADVICE: dict[XidKind, str] = {
    "job": "This points at a job: run the one that failed under compute-sanitizer to find the kernel.",
    "hardware": "This points at the hardware: drain the GPU, reset it, and have it checked if that recurs.",
}


def meaning_of(code: int) -> XidMeaning:
    return _MEANINGS.get(code, _UNKNOWN)
