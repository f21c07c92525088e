"""Reads a daemon's JSON over HTTP."""

import functools
import ipaddress
import json
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, TypeVar, cast
from urllib.error import HTTPError
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from pydantic import TypeAdapter, ValidationError

from gpumemd.accounting.rows import ViewSnapshot
from gpumemd.cli.text import printable
from gpumemd.errors import GpumemdError, Refusal
from gpumemd.model import Incident, Job
from gpumemd.snapshot import Host

T = TypeVar("T")

_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class NodeStatus:
    """The part of a snapshot that a list of records needs."""

    host: Host
    store_up: bool


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def as_data(record: Any) -> dict[str, Any]:
    """The record as the API gives it."""
    data: dict[str, Any] = _adapter(record.__class__).dump_python(record, mode="json", exclude_none=True)
    return data


def _query(filters: Mapping[str, Any]) -> str:
    return urlencode({name: value for name, value in filters.items() if value is not None}, errors="replace")


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


class RemoteDaemon:
    def __init__(self, url: str, token: str | None) -> None:
        self.url, self._token = url, token
        self._opener = build_opener(
            ProxyHandler({} if _is_this_machine(urlsplit(url).hostname or "") else None)
        )

    def status(self) -> NodeStatus:
        return self._get(NodeStatus, "snapshot")

    def view_snapshot(self) -> ViewSnapshot:
        return self._get(ViewSnapshot, "snapshot?rows=true")

    def jobs(self, filters: Mapping[str, Any]) -> list[Job]:
        return self._get(list[Job], f"jobs?{_query(filters)}")

    def incidents(self, filters: Mapping[str, Any]) -> list[Incident]:
        return self._get(list[Incident], f"incidents?{_query(filters)}")

    def incident(self, incident_id: str) -> Incident | None:
        try:
            return self._get(Incident, f"incidents/{quote(incident_id, safe='', errors='replace')}")
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        return None

    def _get(
        self, kind: type[T], path: str, sent: bytes | None = None, patience: float = _PATIENCE_SECONDS
    ) -> T:
        body = self._fetch(path, sent, patience)
        try:
            record: T = _adapter(cast(Any, kind)).validate_json(body)
        except ValidationError:
            raise GpumemdError(f"what answers at {self.url} is not gpumemd, or another version") from None
        return record

    def post(self, path: str, body: object, patience: float) -> Any:
        return self._get(dict, path, json.dumps(body).encode(), patience)

    def _fetch(self, path: str, sent: bytes | None, patience: float) -> bytes:
        request = Request(f"{self.url}/v1/{path}", sent)
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with self._opener.open(request, timeout=patience) as response:
                body: bytes = response.read()
        except HTTPError as refusal:
            raise self._explain_refusal(refusal) from None
        except (OSError, HTTPException, UnicodeError) as error:
            raise GpumemdError(printable(self._explain_failure(getattr(error, "reason", error)))) from None
        return body

    def _explain_refusal(self, refusal: HTTPError) -> GpumemdError:
        if refusal.code == 401:
            problem = "refused the token" if self._token else "demands its token; give --token-file"
            return GpumemdError(f"the daemon at {self.url} {problem}")
        try:
            detail = str(json.load(refusal)["detail"])
        except (ValueError, LookupError, TypeError, OSError, HTTPException):
            detail = refusal.reason
        # Only the daemon's own refusals say more than their status does.
        if detail != refusal.reason:
            return Refusal(refusal.code, printable(detail))
        return GpumemdError(printable(f"{self.url} answered {refusal.code} {detail}; check --url"))

    def _explain_failure(self, cause: object) -> str:
        if isinstance(cause, ConnectionRefusedError):
            return (
                f"no daemon answers at {self.url}; start one with `gpumemd serve` "
                "(add --demo if there is no GPU), or give --url"
            )
        if isinstance(cause, TimeoutError):
            return f"the daemon at {self.url} did not answer in time"
        return f"cannot read {self.url}: {cause}"
