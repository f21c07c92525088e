"""How long each JSON route, each terminal view and the page take."""

import shutil
import statistics
import sys

from benchmarks.exporters import Exporter, median_seconds

ROUTES = ["snapshot", "gpus", "processes", "host", "clients", "history", "exited", "jobs", "incidents"]
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def measure(daemon: Exporter) -> None:
    url = f"http://127.0.0.1:{daemon.port}"
    print(f"{daemon.name}, median of 5:")
    for route in ROUTES:
        bodies, times = zip(*(daemon.fetch(f"/v1/{route}") for _ in range(5)), strict=True)
        print(f"  /v1/{route:12}{statistics.median(times) * 1e3:8.1f} ms{len(bodies[0]) / 1e3:9.1f} kB")
    commands = [["top", "--once"], ["top", "--json"], ["incidents"], ["jobs"]]
    if jobs := daemon.json("/v1/jobs"):
        commands.append(["jobs", max(jobs, key=lambda job: job["process_count"])["id"]])
    for command in commands:
        seconds = median_seconds([sys.executable, "-m", "gpumemd", *command, "--url", url], 5)
        print(f"  {' '.join(command)[:15]:16}{seconds * 1e3:8.1f} ms")
    if chromium := shutil.which("chromium"):
        milliseconds = _page_milliseconds(chromium, url, len(daemon.json("/v1/gpus")))
        print(f"  {'the page':16}{milliseconds:8.1f} ms, until every timeline is drawn")


def _page_milliseconds(chromium: str, url: str, gpus: int) -> float:
    from playwright.sync_api import sync_playwright

    drawn = f"() => document.querySelectorAll('.plot').length == {gpus} && performance.now()"
    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        for _ in range(5):
            with browser.new_page() as page:
                page.goto(url, wait_until="commit")
                times.append(page.wait_for_function(drawn).json_value())
    return statistics.median(times)
