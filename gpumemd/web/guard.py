"""Decides who may read and who may write."""

import base64
import binascii
import hmac
import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gpumemd.errors import Refusal

_PROBES = {"/healthz", "/livez", "/readyz"}


@dataclass(frozen=True)
class Access:
    token: str | None = None
    token_for_reads: bool = False
    allowed_hosts: tuple[str, ...] = ()

    def demand_token(self) -> Refusal:
        if not self.token:
            return Refusal(403, "this needs a token, and the daemon was started without --token-file")
        return Refusal(401, "this needs the daemon's token, as `Authorization: Bearer TOKEN`")


def refusal_response(refusal: Refusal) -> JSONResponse:
    response = JSONResponse({"detail": str(refusal)}, refusal.status)
    if refusal.status == 401:  # Basic makes a browser ask for the token, as the password.
        response.headers.append("WWW-Authenticate", "Bearer")
        response.headers.append("WWW-Authenticate", 'Basic realm="gpumemd"')
    return response


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._names = {name.lower() for name in ("localhost", socket.gethostname(), *access.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _PROBES and (refusal := self._check(scope)):
            app = refusal_response(refusal)
        await app(scope, receive, send)

    def _check(self, scope: Scope) -> Refusal | None:
        headers, is_read = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        has_token = self._has_token(headers.get("authorization", ""), is_read)
        scope["state"] = {"has_token": has_token, "access": self._access}  # A route may tell the token more.
        if has_token:
            return None
        if not is_read and not self._access.token:
            return Refusal(403, "writes over HTTP are off; start the daemon with --token-file")
        if not is_read or self._access.token_for_reads:
            return self._access.demand_token()
        # A foreign page can point its own name at 127.0.0.1, and the browser then lets it read the answer.
        local = _address(scope["server"][0])
        if local and local.is_loopback and not self._is_ours(headers.get("host", "localhost")):
            return Refusal(403, "the Host header is not this machine's; a proxy's name needs --allow-host")
        return None

    def _has_token(self, authorization: str, is_read: bool) -> bool:
        scheme, _, text = authorization.partition(" ")
        given = text.strip().encode("latin-1")
        if scheme.lower() == "basic" and is_read:  # A browser would add it to a foreign page's writes too.
            try:
                given = base64.b64decode(given).partition(b":")[2]
            except binascii.Error:
                return False
        elif scheme.lower() != "bearer":
            return False
        return self._access.token is not None and hmac.compare_digest(given, self._access.token.encode())

    def _is_ours(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
        except ValueError:
            return False
        return name in self._names or _address(name) is not None
