"""What a client may say, on the socket and over HTTP alike."""

import contextlib
import dataclasses
import functools
import json
import operator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    field_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError
from pydantic_core.core_schema import ValidationInfo

from gpumemd.errors import Refusal
from gpumemd.explanation import Explanation, GpuContents
from gpumemd.protocol import (
    LARGEST_SIZE,
    LONGEST_NAME,
    LONGEST_RECORDING_SECONDS,
    MOST_EXPLAINED_POOLS,
    MOST_OOMS,
    MOST_POOLS,
    MOST_PROBLEMS,
    MOST_REPORT_BYTES,
    UUID_PATTERN,
    pool_key,
)


def _whole(number: object) -> object:
    """Some languages write every number with a point."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _bounded(record: Any) -> Any:
    """The records of `gpumemd.explanation` are plain dataclasses, since the agent makes them too."""
    _check_bounds(dataclasses.astuple(record))
    return record


def _check_bounds(values: tuple[object, ...]) -> None:
    for value in values:
        if isinstance(value, tuple):
            _check_bounds(value)
        elif isinstance(value, int | float) and not 0 <= value <= LARGEST_SIZE:
            raise PydanticCustomError("out_of_range", f"numbers must be between 0 and {LARGEST_SIZE}")
        elif isinstance(value, str) and len(value) > LONGEST_NAME:
            raise PydanticCustomError("long_text", f"texts may have {LONGEST_NAME} characters")


Size = Annotated[int, Field(ge=0, le=LARGEST_SIZE), BeforeValidator(_whole)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=LONGEST_NAME)]
Uuid = Annotated[
    str,
    StringConstraints(strip_whitespace=True, pattern=UUID_PATTERN),
    Field(description="A GPU's or MIG instance's UUID, as in `nvidia-smi -L`.", examples=["GPU-1b2f…"]),
]
MonotonicTime = Annotated[
    float, Field(ge=0, allow_inf_nan=False, description="Seconds on the node's CLOCK_MONOTONIC.")
]
CounterKind = Literal["gpu", "cpu", "pinned", "managed", "pinned_pool"]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class PoolReport(Strict):
    name: Name
    gpu: Uuid | None = Field(default=None, description="Leave it out for host memory.")
    within: Name | None = Field(default=None, description="The pool that this one is allocated from.")
    reserved_bytes: Size
    used_bytes: Size
    used_peak_bytes: Size | None = Field(default=None, description="The allocator's own high-water mark.")
    reserved_peak_bytes: Size | None = Field(default=None, description="Its mark for reserved bytes.")
    graph_bytes: Size | None = Field(default=None, description="The part of used that CUDA graphs hold.")
    limit_bytes: Size | None = None
    failed_allocations: Size | None = None
    retried_allocations: Size | None = None

    @field_validator("used_bytes")
    @classmethod
    def _fits(cls, used: int, info: ValidationInfo) -> int:
        if used > info.data.get("reserved_bytes", used):
            raise PydanticCustomError("too_large", "must not be more than reserved_bytes")
        return used

    @property
    def key(self) -> tuple[str, str | None]:
        return pool_key(self.name, self.gpu)


class OomReport(Strict):
    """Allocations that failed since the last report."""

    gpu: Uuid | None = None
    requested_bytes: Size | None = None
    limit_bytes: Size | None = None
    count: Annotated[int, Field(ge=1, le=10**9)] = 1
    at: MonotonicTime | None = None
    fatal: bool | None = Field(default=None, description="Whether the process ends of it.")
    counted: bool = Field(default=False, description="It was reported before, and is sent again as fatal.")
    framework: Name | None = Field(default=None, description="Whose allocation failed, such as `pytorch`.")
    allocator: Name | None = Field(default=None, description="Its back end, such as `expandable_segments`.")
    outside_pool: bool = Field(default=False, description="It went to the driver, not through the pool.")
    free_bytes: Size | None = Field(default=None, description="What the framework saw free on the GPU.")
    explanation: Annotated[Explanation, AfterValidator(_bounded)] | None = None


class Report(Strict):
    """A client's whole state, which replaces its last report."""

    name: Name | None = None
    pid: Annotated[int, Field(ge=1, lt=2**31)] | None = Field(
        default=None, description="As the daemon sees it."
    )
    pools: Annotated[list[PoolReport], Field(max_length=MOST_POOLS)] = Field(default_factory=list)
    counters: dict[CounterKind, Size] = Field(default_factory=dict)
    ooms: Annotated[list[OomReport], Field(max_length=MOST_OOMS)] = Field(default_factory=list)
    at: MonotonicTime | None = None
    problems: Annotated[list[Name], Field(max_length=MOST_PROBLEMS)] = Field(
        default_factory=list, description="Why some of its pools are missing."
    )
    agent: Name | None = Field(
        default=None, description="The version of gpumemd's agent. With it, unknown fields are passed over."
    )

    @field_validator("pools")
    @classmethod
    def _distinct(cls, pools: list[PoolReport]) -> list[PoolReport]:
        if len({pool.key for pool in pools}) < len(pools):
            raise PydanticCustomError("duplicate", "two pools have the same name and gpu")
        return pools


class TrimRequest(Strict):
    pool: Name | None = Field(default=None, description="Leave it out for every pool that can be trimmed.")
    keep_bytes: Size = 0


class SocketTrimRequest(TrimRequest):
    client: Name


class TrimAnswer(Strict):
    id: int
    released_bytes: Size = 0
    error: Annotated[str, StringConstraints(max_length=1000)] | None = None


class ExplainRequest(Strict):
    seconds: Annotated[float, Field(gt=0, le=LONGEST_RECORDING_SECONDS)] | None = Field(
        default=None, description="Record for this long, and tell what grew."
    )


class SocketExplainRequest(ExplainRequest):
    pid: int


class IncidentRequest(Strict):
    id: Name


class Contents(Strict):
    """What an agent found inside its job: on request, and then with the request's `id`, or for `--lines`."""

    id: int = 0
    gpus: Annotated[
        list[Annotated[GpuContents, AfterValidator(_bounded)]], Field(max_length=MOST_EXPLAINED_POOLS)
    ] = []
    error: Name | None = None


class Ending(Strict):
    """The client's process is on its way out."""

    status: Annotated[int, Field(ge=0, le=255)] | None = None
    other_error: bool = Field(default=False, description="An error that is no failed allocation ends it.")


class ChildEnded(Strict):
    """`gpumemd run` knows its command's exit status on any kernel."""

    pid: Annotated[int, Field(ge=1)]
    status: Annotated[int, Field(ge=0, le=255)]


class SocketMessage(Report):
    """On the socket a report can also answer the daemon. A line with a request is no report."""

    allow_trim: bool = False
    ending: Ending | None = None
    child_ended: ChildEnded | None = None
    trimmed: TrimAnswer | None = None
    explained: Contents | None = None
    lines: Contents | None = None
    trim: SocketTrimRequest | None = None
    explain: SocketExplainRequest | None = None
    incident: IncidentRequest | None = None

    @property
    def is_request(self) -> bool:
        return bool(self.trim or self.explain or self.incident)

    @property
    def reply(self) -> TrimAnswer | Contents | None:
        return self.trimmed or self.explained


_MOST_ROUNDS = 3

Model = TypeVar("Model", bound=Strict)


def check_size(size: int) -> None:
    if size > MOST_REPORT_BYTES:
        raise Refusal(413, f"a report may have at most {MOST_REPORT_BYTES} bytes")


def parse(model: type[Model], data: bytes) -> Model:
    check_size(len(data))
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        if issubclass(model, Report) and (salvaged := _without_additions(model, data, error)):
            return salvaged
        raise Refusal(422, "; ".join(_describe(error)[:3])) from None


def _without_additions(model: type[Model], data: bytes, error: ValidationError) -> Model | None:
    """An agent may be newer than we are. What it says that we do not understand costs only that."""
    if not error.errors()[0]["loc"]:
        return None
    report = json.loads(data)
    for _ in range(_MOST_ROUNDS if isinstance(report.get("agent"), str) else 0):
        problems = error.errors(include_url=False, include_input=False)
        # A record that lacks a field goes as a whole. From the back, so that the indexes stay right.
        places = {each["loc"][: -1 if each["type"] == "missing" else None]: each for each in problems}
        for path, problem in reversed(places.items()):
            _leave_out(report, [part for part in path if part != "[key]"], problem)
        try:
            return model.model_validate_json(json.dumps(report))
        except ValidationError as remaining:
            error = remaining
    return None


def _leave_out(report: Any, path: list[Any], problem: ErrorDetails) -> None:
    with contextlib.suppress(LookupError, TypeError):
        holder = functools.reduce(operator.getitem, path[:-1], report)
        if problem["type"] == "too_long":
            del holder[path[-1]][problem["ctx"]["max_length"] :]
        else:
            del holder[path[-1]]


def _describe(error: ValidationError) -> list[str]:
    problems = []
    for problem in error.errors(include_url=False, include_input=False):
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
        is_uuid = problem["type"] == "string_pattern_mismatch"
        text = "must be a UUID, as in `nvidia-smi -L`" if is_uuid else problem["msg"]
        problems.append(f"{field[1:LONGEST_NAME] or 'report'}: {text}")
    return problems
