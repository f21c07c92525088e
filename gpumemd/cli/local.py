"""Requests over a Unix socket, where the kernel vouches for who is asking."""

import contextlib
import json
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpumemd import sockets
from gpumemd.cli.text import printable
from gpumemd.errors import GpumemdError
from gpumemd.explanation import Explanation
from gpumemd.model import Incident

_READ_PATIENCE_SECONDS = 5


def connect(path: Path | None) -> socket.socket:
    if connection := sockets.connect_to_daemon(str(path) if path else None):
        return connection
    raise GpumemdError(f"no daemon listens {f'at {path}' if path else 'here'}; see `gpumemd serve`")


def ask(connection: socket.socket, request: dict[str, Any], patience: float) -> Any:
    try:
        with connection, connection.makefile("rb") as lines:
            connection.settimeout(patience)
            connection.sendall(json.dumps(request).encode() + b"\n")
            answer = json.loads(lines.readline())
    except (OSError, ValueError):
        raise GpumemdError("the daemon did not answer") from None
    if "error" in answer:
        raise GpumemdError(printable(answer["error"]))
    return answer


def with_internals(incident: Incident) -> Incident:
    """Over HTTP only the token gets an explanation's names and lines. The job's own user gets them here."""
    from pydantic import TypeAdapter

    if incident.explanation and not incident.internals:
        with contextlib.suppress(GpumemdError):
            answer = ask(connect(None), {"incident": {"id": incident.id}}, _READ_PATIENCE_SECONDS)
            explanation = TypeAdapter(Explanation).validate_python(answer["explanation"])
            return replace(incident, explanation=explanation).for_its_user()
    return incident
