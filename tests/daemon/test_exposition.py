"""/metrics as Prometheus and its tools see it."""

import gzip
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from gpumemd.units import GIB
from gpumemd.web.metric_table import as_markdown
from harness import pool, wait_for

GOLDEN = Path(__file__).with_name("golden.prom")
OF_THIS_MACHINE = r"^(gpumemd_(?:host_memory|gpu_energy|build_info)\w*)\S* .*$"
OF_THIS_MOMENT = r"^(gpumemd_\w+_seconds(?:_total)?(?:{.*})?) \S+$"


@pytest.fixture
def busy_node(node, gpu, serve):
    """One of everything."""
    pid = node.start_process("python", "train.py", uid=4321, cgroup=node.start_pod("ml", "trainer-0", "main"))
    gpu.hold(pid, 10 * GIB, busy=50)
    node.add_gpu().add_mig_instance(10 * GIB).hold(node.start_process("render", uid=4321), GIB)
    daemon = serve()
    extras = {"limit_bytes": 9 * GIB, "failed_allocations": 0, "retried_allocations": 2}
    pools = [pool("pytorch", gpu.uuid, 8 * GIB, 6 * GIB, **extras), pool("kv", gpu.uuid, within="pytorch")]
    daemon.put("rank-0", name="trainer", pid=pid, pools=pools, counters={"pinned": GIB})
    daemon.next_sample()
    return daemon


def test_the_golden_scrape(busy_node):
    text = re.sub(r".*_growth_.*\n", "", busy_node.scrape().text)  # It is known only after some seconds.
    for varying in (OF_THIS_MACHINE, OF_THIS_MOMENT):
        text = re.sub(varying, r"\1 1", text, flags=re.MULTILINE)
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text(), "if the change is meant, run `make generated`"


@pytest.mark.promtool
def test_promtool_finds_no_fault(busy_node):
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=busy_node.scrape().text, text=True, capture_output=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_openmetrics_and_gzip(busy_node):
    headers = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}
    with busy_node.http.stream("GET", "/metrics", headers=headers) as response:
        text = gzip.decompress(b"".join(response.iter_raw())).decode()
    assert response.headers["content-type"].startswith("application/openmetrics-text")
    names = {sample.name for family in text_string_to_metric_families(text) for sample in family.samples}
    assert names == {sample.name for sample in busy_node.scrape().samples}


@pytest.mark.parametrize(("cap", "kept"), [(2, [4, 5]), (0, [])])
def test_the_cap_keeps_the_largest_and_whole_workloads(cap, kept, node, gpu, serve):
    pids = [node.start_process("job") for _ in range(5)]
    for size, pid in enumerate(pids, start=1):
        gpu.hold(pid, size * GIB)
    daemon = serve("--max-pids", cap)
    daemon.put("smallest", pid=pids[0], pools=[pool(gpu=gpu.uuid)])
    scrape = daemon.scrape()
    assert [series.value / GIB for series in scrape.series("process_gpu_memory_bytes")] == kept
    assert len({sample.labels["pid"] for sample in scrape.samples if "pid" in sample.labels}) == cap
    assert scrape.value("omitted_pids") == 5 - cap
    assert scrape.value("workload_gpu_memory_bytes") == 15 * GIB
    assert scrape.value("workload_pool_used_bytes") == 5


def test_an_idle_notebook_shows_beside_its_users_busy_process(node, gpu, serve):
    other = node.add_gpu()
    notebook, trainer = (node.start_process("python3", uid=4321) for _ in range(2))
    gpu.hold(notebook, 50 * GIB)
    gpu.hold(trainer, 2 * GIB)
    other.hold(trainer, 3 * GIB, busy=50)
    scrape = serve("--idle-after", "1s").wait_for_metric("workload_gpu_memory_idle_bytes", 50 * GIB, gpu=0)
    idle = scrape.value("process_idle_seconds", pid=notebook)
    assert scrape.value("workload_gpu_memory_idle_seconds", gpu=0) == idle >= 1
    assert scrape.value("process_idle_seconds", pid=trainer) == scrape.value("workload_idle_seconds") == 0
    assert scrape.value("workload_gpu_memory_idle_bytes", gpu=1) == 0
    assert scrape.value("workload_gpu_memory_idle_seconds", gpu=1) is None
    assert scrape.value("workload_all_gpus_memory_peak_bytes") == 55 * GIB

    held = scrape.value("workload_gpu_held_seconds_total", gpu=1)
    assert held == pytest.approx(idle + 0.5, abs=1)
    assert scrape.value("workload_gpu_busy_seconds_total", gpu=1) == pytest.approx(held / 2, rel=0.01)
    in_gib = scrape.value("workload_gpu_memory_byte_seconds_total", gpu=1) / GIB
    assert in_gib == pytest.approx(3 * held, rel=0.01)


def test_the_last_oom_and_xid_say_whose_and_why(node, gpu, daemon):
    gpu.hold(pid := node.start_process("python3", cgroup=node.start_pod("ml", "llm-0", "main")), GIB)
    daemon.next_sample()
    before = time.time()
    daemon.put("llm", pid=pid, ooms=[{"gpu": gpu.uuid, "requested_bytes": 99 * GIB, "fatal": True}])
    gpu.raise_xid(79)
    [oom] = wait_for(lambda: daemon.scrape().series("workload_last_oom_timestamp_seconds"))
    [xid] = wait_for(lambda: daemon.scrape().series("last_xid_timestamp_seconds"))
    owner = {"namespace": "ml", "pod": "llm-0", "container": "main"}
    assert oom.labels == owner | {"gpu": "0", "cause": "too_large", "outcome": "fatal"}
    assert (xid.labels["gpu"], xid.labels["code"], xid.labels["kind"]) == ("0", "79", "hardware")
    assert "no longer be reached" in xid.labels["meaning"]
    assert all(before - 1 < each.value < time.time() + 1 for each in (oom, xid))


def test_a_leaks_growth_is_in_bytes_per_second(node, gpu, daemon):
    pid, began = node.start_process("python3"), time.monotonic()

    def leak():
        gpu.hold(pid, 20 * GIB + int((time.monotonic() - began) * 0.1 * GIB), busy=50)
        return daemon.scrape().value("process_gpu_memory_growth_bytes_per_second")

    assert wait_for(leak) == pytest.approx(0.1 * GIB, rel=0.3)


def test_the_docs_list_every_metric():
    docs = Path(__file__).parents[2] / "docs" / "metrics.md"
    text = docs.read_text()
    expected = text.partition("| Metric | Labels | Meaning |")[0] + as_markdown()
    if os.environ.get("UPDATE_GOLDEN"):
        docs.write_text(expected)
    assert docs.read_text() == expected, "run `make generated`"


def test_the_demo_is_marked_and_has_an_incident(serve, scratch):
    daemon = serve("--demo", env={"GPUMEMD_STATE_DIR": ""})
    [incident] = wait_for(lambda: daemon.get("/v1/incidents"), 60)
    assert (incident["kind"], incident["cause"]) == ("oom", "neighbor")
    assert daemon.get(f"/v1/incidents/{incident['id']}")["explanation"]["private"]["holders"]
    assert daemon.scrape().value("simulated") == 1
    assert daemon.get("/v1/snapshot")["simulated"]
    for route in ("gpus", "processes", "clients", "history", "exited", "incidents"):
        assert all(record["simulated"] for record in wait_for(lambda route=route: daemon.get(f"/v1/{route}")))
