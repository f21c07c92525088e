"""CPU, memory and scrape time of both exporters side by side, and the time of each of our routes."""

import contextlib
import json
import random
import socket
import statistics
import threading
import time
from collections.abc import Iterator

from benchmarks import cuda_load, exporters, sampler_profile, views
from benchmarks.exporters import PROMETHEUS_HEADERS, Exporter
from gpumemd.units import GIB, MIB

SCRAPE_SECONDS = 1.5  # Longer than a sample takes to come, so that each scrape is the first after one.


@contextlib.contextmanager
def reporting_clients(daemon: Exporter, count: int) -> Iterator[None]:
    """Clients whose pools change every second. Like the agent, they report on the second."""
    uuids = [gpu["uuid"] for gpu in daemon.json("/v1/gpus")]
    connections = [socket.socket(socket.AF_UNIX) for _ in range(count)]
    stop = threading.Event()

    def report() -> None:
        while not stop.wait(1 - time.monotonic() % 1):
            for number, connection in enumerate(connections):
                used = random.randrange(GIB)
                pool = {"name": "pytorch", "gpu": uuids[number % len(uuids)], "used_bytes": used}
                pool |= {"reserved_bytes": used + random.randrange(GIB), "used_peak_bytes": GIB}
                connection.sendall(json.dumps({"name": "trainer", "pools": [pool]}).encode() + b"\n")

    for connection in connections:
        connection.connect(daemon.socket)
    thread = threading.Thread(target=report)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        for connection in connections:
            connection.close()


def measure(
    processes: int, restless: bool, busy: bool, clients: int, watch_interval: str, seconds: float
) -> None:
    """With one daemon only. Several would share their libraries' pages, and wait for each other's calls."""
    with contextlib.ExitStack() as stack:
        if cuda_load.cuda_is_present():
            stack.enter_context(cuda_load.workers(processes, restless, busy))
        peer = stack.enter_context(exporters.peer())
        daemon = stack.enter_context(exporters.ours("--watch-interval", watch_interval))
        contenders, sampler = [peer, daemon], daemon.processes()[1]
        if clients:
            stack.enter_context(reporting_clients(daemon, clients))

        all_before, sampler_before = daemon.cpu_seconds(), exporters.cpu_seconds(sampler.pid)
        cpu = _cpu_shares(contenders, seconds)
        share = (exporters.cpu_seconds(sampler.pid) - sampler_before) / (daemon.cpu_seconds() - all_before)
        scrapes = [_scrape_seconds(contenders, is_regular) for is_regular in (True, False)]
        print(f"{'':32}{'CPU':>16}{'regular scrape':>20}{'lone scrape':>20}{'PSS':>10}{'start':>8}")
        for each in contenders:
            times = "".join(f"{took[each] * 1e3:9.2f} ms {took[each] / took[peer]:6.2f}x" for took in scrapes)
            print(
                f"{each.name:32}{cpu[each]:8.2%} {cpu[each] / cpu[peer]:6.2f}x{times}"
                f"{each.pss_bytes() / MIB:6.0f} MiB{each.seconds_to_first_scrape:6.2f} s"
            )
        print(f"the sampler has {share:.0%} of our CPU, and {sampler.memory_full_info().pss / MIB:.0f} MiB")
        snapshot = daemon.json("/v1/snapshot")
        gpus = snapshot["gpus"]
        print(f"with the JSON routes loaded, our PSS is {daemon.pss_bytes() / MIB:.0f} MiB")
        print(f"{len(gpus)} x {gpus[0].get('name')}, driver {snapshot['driver_version']}")
        print(f"{len(snapshot['processes'])} processes; CPU over {seconds:g} s, with a scrape every 15 s")
        views.measure(daemon)
        sampler_profile.measure(min(seconds, 10))


def _cpu_shares(contenders: list[Exporter], seconds: float) -> dict[Exporter, float]:
    time.sleep(5)  # The watcher takes that long to rest on an empty GPU.
    before, started = {each: each.cpu_seconds() for each in contenders}, time.monotonic()
    while (left := started + seconds - time.monotonic()) > 0:
        for each in contenders:
            each.fetch("/metrics", PROMETHEUS_HEADERS)
        time.sleep(min(left, 15))
    return {each: (each.cpu_seconds() - before[each]) / (time.monotonic() - started) for each in contenders}


def _scrape_seconds(contenders: list[Exporter], is_regular: bool) -> dict[Exporter, float]:
    """With a header that was never seen before, a scrape cannot have been foreseen."""
    times: dict[Exporter, list[float]] = {each: [] for each in contenders}
    for number in range(11):
        accept = PROMETHEUS_HEADERS["Accept"] + ("" if is_regular else f",x/{number};q=0.1")
        for each in contenders:
            time.sleep(SCRAPE_SECONDS / len(contenders) * random.uniform(0.8, 1.2))
            times[each].append(each.fetch("/metrics", PROMETHEUS_HEADERS | {"Accept": accept})[1])
    return {each: statistics.median(taken) for each, taken in times.items()}
