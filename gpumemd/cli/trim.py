"""`gpumemd trim`: ask a client to give its cached memory back."""

import json
from pathlib import Path

import click

from gpumemd import sockets
from gpumemd.cli.options import PATH, Parsed, option
from gpumemd.cli.text import printable
from gpumemd.errors import GpumemdError
from gpumemd.quantities import parse_size
from gpumemd.units import format_bytes

_PATIENCE_SECONDS = 150  # The daemon waits for two samples, and for the client.


@click.command()
@click.argument("client")
@click.option("--pool", help="Only this pool.")
@click.option("--to", "keep", type=Parsed("size", parse_size), default="0", help="What each pool may keep.")
@option("--socket", "The daemon's socket, if it is not at a default place.", type=PATH)
def trim(client: str, pool: str | None, keep: int, socket: Path | None) -> None:
    """Ask CLIENT, which is a name, ID or PID, to give its cached memory back."""
    connection = sockets.connect_to_daemon(str(socket) if socket else None)
    if not connection:
        raise GpumemdError(f"no daemon listens {f'at {socket}' if socket else 'here'}; see `gpumemd serve`")
    request = {"trim": {"client": client, "pool": pool, "keep_bytes": keep}}
    try:
        with connection, connection.makefile("rb") as lines:
            connection.settimeout(_PATIENCE_SECONDS)
            connection.sendall(json.dumps(request).encode() + b"\n")
            answer = json.loads(lines.readline())
    except (OSError, ValueError):
        raise GpumemdError("the daemon did not answer") from None
    for result in answer.get("results", ()):
        driver = result["driver_released_bytes"]
        got = (
            "the driver's figure is not known" if driver is None else f"the driver got {format_bytes(driver)}"
        )
        click.echo(
            f"{result['client_id']}: pools gave up {format_bytes(result['pool_released_bytes'])}; {got}"
        )
    if "error" in answer:
        raise GpumemdError(printable(answer["error"]))
