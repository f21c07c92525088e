"""/metrics as Prometheus and its tools see it."""

import gzip
import os
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from gpumemd.units import GIB
from gpumemd.web.metric_table import as_markdown
from harness import pool, wait_for

GOLDEN = Path(__file__).with_name("golden.prom")
OF_THIS_MOMENT = r"^(gpumemd_(?:last_sample|watcher|host_memory|gpu_energy|build_info)\w*)\S* .*$"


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
    text = re.sub(OF_THIS_MOMENT, r"\1 1", busy_node.scrape().text, flags=re.MULTILINE)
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
    assert daemon.scrape().value("simulated") == 1
    assert daemon.get("/v1/snapshot")["simulated"]
    for route in ("gpus", "processes", "clients", "history", "exited", "incidents"):
        assert all(record["simulated"] for record in wait_for(lambda route=route: daemon.get(f"/v1/{route}")))
