"""`gpumemd trim`: ask a client to give its cached memory back."""

from pathlib import Path

import click

from gpumemd.cli import local
from gpumemd.cli.options import PATH, Parsed, option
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
    request = {"trim": {"client": client, "pool": pool, "keep_bytes": keep}}
    answer = local.ask(local.connect(socket), request, _PATIENCE_SECONDS)
    for result in answer["results"]:
        driver = result["driver_released_bytes"]
        got = (
            "the driver's figure is not known" if driver is None else f"the driver got {format_bytes(driver)}"
        )
        click.echo(
            f"{result['client_id']}: pools gave up {format_bytes(result['pool_released_bytes'])}; {got}"
        )
