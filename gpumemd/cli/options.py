"""Options that are also environment variables, and the kinds of value that they take."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gpumemd.quantities import parse_duration

Command = TypeVar("Command", bound=Callable[..., Any])

DEFAULT_PORT = 9478


class Parsed(click.ParamType):  # type: ignore[type-arg]  # Generic only in recent releases.
    """A value that a function parses, raising ValueError with the message to show."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip()) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def option(flag: str, help: str, **settings: Any) -> Callable[[Command], Command]:
    """`--state-dir` is also GPUMEMD_STATE_DIR."""
    variable = "GPUMEMD_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, help=help, **settings)


def duration(least: str, most: str, may_be_off: bool = False) -> Parsed:
    def parse(text: str) -> float:
        seconds = parse_duration(text)
        if parse_duration(least) <= seconds <= parse_duration(most) or (may_be_off and not seconds):
            return seconds
        raise ValueError(f"{text} is not between {least} and {most}")

    return Parsed("duration", parse)


def _parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^]]+)\]|([^:/\s]*)):(\d{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT} or :{DEFAULT_PORT}")
    return match[1] or match[2], int(match[3])


def _read_token(path: str) -> str:
    try:
        token = Path(path).expanduser().read_text("utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}"
        ) from None
    if not re.fullmatch(r"[ -~]+", token):
        raise ValueError(f"{path} must hold the token, as one line of ASCII")
    return token


ADDRESS = Parsed("host:port", _parse_address)
TOKEN_FILE = Parsed("file", _read_token)
PATH = Parsed("path", lambda text: Path(text).expanduser().absolute())
TEXT = Parsed("text", str)
