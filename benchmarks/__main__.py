import click

from benchmarks import cost, cuda_load, library, slowdown, spikes, stored_jobs

PARTS = ["cost", "jobs", "library", "spikes", "slowdown"]
NEED_A_GPU = {"spikes", "slowdown"}


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--processes", default=32, help="CUDA processes to start for `cost`, where there is CUDA.")
@click.option("--restless", is_flag=True, help="Have each of them free and allocate once a second.")
@click.option("--busy", is_flag=True, help="Have one of them run kernels.")
@click.option("--clients", default=0, help="Clients for `cost`, whose pools change each second.")
@click.option("--watch-interval", default="20ms", help="The daemon's, for `cost`.")
@click.option("--seconds", default=30, help="How long `cost` and `slowdown` measure. 900 fills the history.")
@click.option("--spike-count", default=100, help="Spikes of each length.")
def main(
    parts: list[str],
    processes: int,
    restless: bool,
    busy: bool,
    clients: int,
    watch_interval: str,
    seconds: int,
    spike_count: int,
) -> None:
    """Run these PARTS of the benchmark, or all."""
    measures = {
        "cost": lambda: cost.measure(processes, restless, busy, clients, watch_interval, seconds),
        "jobs": stored_jobs.measure,
        "library": library.measure,
        "spikes": lambda: spikes.measure(spike_count),
        "slowdown": lambda: slowdown.measure(seconds),
    }
    for part in parts or PARTS:
        print(f"== {part}", flush=True)
        if part in NEED_A_GPU and not cuda_load.cuda_is_present():
            print("left out: it needs CUDA")
        else:
            measures[part]()


if __name__ == "__main__":
    main()
