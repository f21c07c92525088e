"""What is in a job's GPU memory, as the agent found it from inside. None means "not known".

Everything that quotes the job (files, lines, variables, shapes) is under a record's `private` field, which is
for the job's user, root and the token. It is left out of a record's `repr`, and so of every log.
"""

from collections.abc import Sized
from dataclasses import astuple, dataclass, field
from typing import Literal

LONGEST_QUOTE = 120
MOST_HOLDERS = 8
MOST_LINES = 16
MOST_DIMENSIONS = 8
MOST_EXPLANATION_BYTES = 16 << 10  # As JSON. It follows from the bounds above.
LEAST_KEPT = 4  # Fewer tensors are one step's results, not a collection that grows.
_LEAST_RATIO = 1e-6

Framework = Literal["pytorch", "jax"]
Phase = Literal["forward", "backward", "optimizer_step", "loading"]
HolderKind = Literal["tensor", "list", "tuple", "dict", "set", "deque"]
LinesObstacle = Literal["own_recording", "async_allocator", "too_many_blocks"]


def _check_length(most: int, **values: Sized | None) -> None:
    for name, value in values.items():
        if value is not None and len(value) > most:
            raise ValueError(f"{name} must not be longer than {most}")


@dataclass(frozen=True, slots=True)
class Roles:
    """A pool's live bytes by what they are for. Views and tied weights count once."""

    parameters_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_bytes: int = 0
    saved_for_backward_bytes: int = 0
    other_tensors_bytes: int = 0
    cuda_graphs_bytes: int = 0  # Idle in the graphs' pools, where nothing else can use it.
    unseen_bytes: int = 0

    @property
    def live_bytes(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True, slots=True)
class TrainingFacts:
    """What advice needs besides the roles. A first step fails before all of its memory exists."""

    weights_bytes: int = 0  # While loading, this includes those that are still on the host.
    full_gradients_bytes: int = 0  # Once every trained weight has a gradient.
    full_optimizer_bytes: int | None = None  # Once it has stepped. None: no optimizer was found.
    step_scratch_bytes: int = 0  # What a step that is not fused borrows.
    activations_bytes: int = 0  # Saved for backward, and the other tensors of the current pass.
    forward_ratio: float | None = None  # How much of the model the forward pass has been through.
    evaluating: bool = False  # The model is in eval mode.

    def __post_init__(self) -> None:
        if self.forward_ratio is not None and not _LEAST_RATIO <= self.forward_ratio <= 1:
            raise ValueError(f"forward_ratio must be between {_LEAST_RATIO} and 1")


@dataclass(frozen=True, slots=True)
class SourceLine:
    file: str
    line: int
    function: str

    def __post_init__(self) -> None:
        _check_length(LONGEST_QUOTE, file=self.file, function=self.function)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, slots=True)
class TensorHolder:
    """A variable or attribute that holds tensors other than weights, gradients and optimizer state."""

    name: str
    kind: HolderKind
    size_bytes: int
    tensors: int = 1
    items: int | None = None
    shape: tuple[int, ...] | None = None  # Of its first tensor.
    graphs: int = 0  # How many of its tensors keep what autograd saved alive.
    in_pass: bool = False  # It belongs to a module's `forward`, and ends with it.
    where: SourceLine | None = None  # Where the variable's function is now. None: a module's global.

    def __post_init__(self) -> None:
        _check_length(LONGEST_QUOTE, name=self.name)
        _check_length(MOST_DIMENSIONS, shape=self.shape)


@dataclass(frozen=True, slots=True)
class LineUsage:
    """The live memory that one line allocated. What backward allocates has no line."""

    size_bytes: int
    blocks: int
    where: SourceLine | None = None


@dataclass(frozen=True, slots=True)
class JobInternals:
    """The private part. The largest come first."""

    where: SourceLine | None = None
    holders: tuple[TensorHolder, ...] = ()
    lines: tuple[LineUsage, ...] = ()
    advice: str | None = None  # An incident's advice, with names.
    uid: int | None = None  # Whose job an incident's is. The daemon sets both.

    def __post_init__(self) -> None:
        _check_length(MOST_HOLDERS, holders=self.holders)
        _check_length(MOST_LINES, lines=self.lines)


@dataclass(frozen=True, slots=True)
class Explanation:
    """One pool on one GPU, at a failed allocation or on request. Other frameworks have only their line."""

    framework: Framework | None = None
    phase: Phase | None = None
    roles: Roles | None = None
    training: TrainingFacts | None = None
    cut_short: bool = False  # Time ran out among tensors, so holders are larger than they say.
    after_unwinding: bool = False  # It is from the exception, when the failed call had freed its own memory.
    private: JobInternals | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class RecordedGrowth:
    """What grew while a job was watched. The sizes of its holders and lines are what they gained."""

    framework: Framework
    seconds: float
    grown_bytes: int
    obstacle: LinesObstacle | None = None
    private: JobInternals | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class PeakByLine:
    """peak = the lines + other lines + rounding + unseen"""

    peak_bytes: int
    other_lines_bytes: int = 0
    rounding_bytes: int = 0  # The allocator's blocks are larger than the requests.
    unseen_bytes: int = 0
    obstacle: LinesObstacle | None = None
    private: JobInternals | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class GpuContents:
    """What was asked for, of one framework on one GPU."""

    gpu: int | None = None
    uuid: str | None = None
    explanation: Explanation | None = None
    growth: RecordedGrowth | None = None
    peak: PeakByLine | None = None


@dataclass(frozen=True, slots=True)
class ProcessContents:
    pid: int
    name: str
    gpus: tuple[GpuContents, ...]
    snapshot: str | None = None  # The file that `run --lines` saved.
