"""The options that say which daemon to read."""

from urllib.parse import quote, urlsplit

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


def daemon_options(command: Command) -> Command:
    url = option(
        "--url",
        "The daemon's address.",
        type=Parsed("url", _parse_url),
        default=f"http://{_LOOPBACK}:{DEFAULT_PORT}",
    )
    token = option(
        "--token-file", "File with the token, if the daemon demands it for reads.", type=TOKEN_FILE
    )
    return url(token(command))
