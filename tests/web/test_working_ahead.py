"""What the daemon does before it is asked, and what it leaves until then."""

import time

import pytest

from gpumemd.units import GIB
from gpumemd.web.rhythm import Rhythms
from harness import Daemon, wait_for


def prepared_and_foreseen(scrapes, until):
    """With a sample each second: how many bodies are made ahead, and for how many scrapes."""
    rhythms, prepared, foreseen = Rhythms(), 0, 0
    for second in range(until):
        expected = rhythms.expected(second, interval=1)
        prepared += len(expected)
        for when, scraper in scrapes:
            if int(when) == second:
                foreseen += scraper in expected
                rhythms.note(scraper, when)
    return prepared, foreseen


@pytest.mark.parametrize("phase", [0.01, 0.5, 0.99])
def test_each_regular_scraper_is_foreseen_from_its_third_visit_until_it_stays_away(phase):
    scrapes = [(start + phase + 15 * turn, start) for turn in range(20) for start in (0, 4)]
    prepared, foreseen = prepared_and_foreseen(scrapes, until=1000)
    assert foreseen == 36
    assert prepared <= 2 * len(scrapes)


def test_only_a_few_scrapers_are_remembered():
    rhythms = Rhythms()
    for scraper in range(1000):
        rhythms.note(scraper, 0)
        rhythms.note(scraper, 1)
    assert rhythms.expected(2, interval=1) == list(range(992, 1000))


def test_the_first_reader_after_a_silence_gets_the_latest_sample(node, gpu, serve):
    gpu.hold(pid := node.start_process("job"), GIB)
    gpu.hold(other := node.start_process("other"), GIB)
    daemon = serve()
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB, pid=pid)
    time.sleep(1)  # Five samples that nobody reads.
    gpu.hold(pid, 2 * GIB)
    node.end_process(other)
    wait_for(lambda: daemon.get("/v1/exited"))  # It reads the store alone.
    assert daemon.scrape().value("process_gpu_memory_bytes", pid=pid) == 2 * GIB


def test_fastapi_is_loaded_by_the_first_request_that_needs_it(node, gpu, scratch, cleanup):
    daemon = Daemon(scratch, env={"PYTHONPROFILEIMPORTTIME": "1"})
    cleanup.callback(daemon.stop)
    assert daemon.scrape().value("gpu_up") == 1
    assert "fastapi" not in daemon.log
    assert daemon.get("/v1/gpus")[0]["up"]
    assert "fastapi" in daemon.log


@pytest.mark.parametrize("path", ["/metrics", "/readyz"])
def test_the_routes_ahead_of_fastapi_behave_like_its_own(daemon, path):
    assert daemon.http.get(path + "/").is_success
    assert (daemon.http.head(path).status_code, daemon.http.head(path).content) == (200, b"")
    refused = daemon.write("POST", path)
    assert (refused.status_code, refused.json()) == (405, daemon.write("POST", "/v1/gpus").json())
