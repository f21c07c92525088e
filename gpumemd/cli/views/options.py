"""The options that the views share: which daemons to read, and which of their records."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

import click

from gpumemd.cli.options import DEFAULT_PORT, TOKEN_FILE, Command, Parsed, option

_LOOPBACK = "127.0.0.1"


def _parse_url(text: str) -> str:
    """Without a scheme, it is an address as `--listen` takes it, whose host or port may be left out."""
    has_scheme = "://" in text
    complaint = ValueError(f"{text!r} is not a daemon's URL, such as http://node7:{DEFAULT_PORT} or node7")
    try:
        parts = urlsplit(text if has_scheme else f"http://{_LOOPBACK if text[:1] == ':' else ''}{text}")
        port = "" if parts.port is not None or has_scheme else f":{DEFAULT_PORT}"
    except ValueError:
        raise complaint from None
    if "@" in parts.netloc:
        raise ValueError("a URL cannot carry the token; use --token-file")
    if parts.scheme not in ("http", "https") or not parts.hostname or " " in parts.netloc:
        raise complaint
    return f"{parts.scheme}://{parts.netloc}{port}{quote(parts.path.rstrip('/'), safe='/%:')}"


def _not_empty(text: str) -> str:
    if not text:
        raise ValueError("it is empty")
    return text


RECORD_ID, _FILTER = Parsed("id", _not_empty), Parsed("text", _not_empty)


def _only_one(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Left to click, the last of several would silently win."""
    if len(values) > 1:
        raise click.BadParameter("it may be given only once")
    return values[0] if values else None


def _connection_options(command: Command, help: str, **url_settings: Any) -> Command:
    default = [f"http://{_LOOPBACK}:{DEFAULT_PORT}"]
    url = option(
        "--url", help, type=Parsed("url", _parse_url), default=default, multiple=True, **url_settings
    )
    token = option("--token-file", "File with the token, if the daemon demands it.", type=TOKEN_FILE)
    return url(token(command))


def daemon_options(command: Command) -> Command:
    """For a command that talks to one daemon."""
    return _connection_options(command, "The daemon's address.", callback=_only_one)


def view_options(command: Command) -> Command:
    """For a command that reads any number of daemons."""
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, as the API has it.")
    return as_json(_connection_options(command, "A daemon's address. Repeat it for several nodes."))


def _filter(flag: str, help: str, metavar: str | None = None) -> Callable[[Command], Command]:
    """The daemon checks its value."""
    return click.option(flag, type=_FILTER, multiple=True, callback=_only_one, help=help, metavar=metavar)


def record_filters(command: Command) -> Command:
    options = [
        _filter("--since", "An age such as 12h, a date, an ISO 8601 time or Unix seconds.", "TIME"),
        _filter("--until", "Like --since.", "TIME"),
        _filter("--gpu", "Only on the GPU with this index or UUID."),
        _filter("--pid", "Only of this process.", "PID"),
        _filter("--user", "Only of this user."),
        _filter("--slurm-job", "Only of this Slurm job."),
        _filter("--namespace", "Only in this Kubernetes namespace."),
        _filter("--pod", "Only of this pod."),
        _filter("--container", "Only of the pods' containers with this name."),
        _filter("--container-id", "Only of the container whose ID starts so."),
        click.option("--limit", type=click.IntRange(1, 9999), default=20, help="How many to list."),
    ]
    for add in reversed(options):
        command = add(command)
    return command
