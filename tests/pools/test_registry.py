"""Reports over the socket and over HTTP."""

import json
import os
import time

import pytest
from pynvml import NVML_ERROR_DRIVER_NOT_LOADED

from gpumemd.daemon.admission import MOST_CLIENTS_PER_USER, REPORT_BURST
from gpumemd.units import GIB
from harness import pool, wait_for

ELSEWHERE = "GPU-00000000-0000-0000-0000-000000000001"


def test_pools_are_joined_to_the_process_by_uuid(node, serve, connect):
    _, gpu = node.add_gpu(), node.add_gpu()
    gpu.hold(os.getpid(), 60 * GIB)
    daemon = serve()
    torch_style = gpu.uuid.removeprefix("GPU-").upper()
    nested, host = pool("kv", gpu.uuid, 20 * GIB, GIB, within="pytorch"), pool("pinned", None, GIB, GIB)
    connect().send(name="trainer", pools=[pool("pytorch", torch_style, 59 * GIB, 31 * GIB), nested, host])
    scrape = daemon.wait_for_metric("process_gpu_memory_outside_pools_bytes", GIB, gpu=1, pid=os.getpid())
    assert (
        scrape.value("pool_used_bytes", client="trainer", pool="pytorch", gpu=1, pid=os.getpid()) == 31 * GIB
    )
    assert scrape.value("pool_reserved_bytes", pool="kv", within="pytorch") == 20 * GIB
    assert "gpu" not in scrape.series("pool_used_bytes", pool="pinned")[0].labels
    assert scrape.value("workload_pool_reserved_bytes", gpu=1) == 59 * GIB
    memory = daemon.get("/v1/gpus")[1]["memory"]
    assert (memory["pool_used_bytes"], memory["pool_cached_bytes"]) == (31 * GIB, 28 * GIB)


def test_a_pool_in_a_mig_instance_is_joined_to_its_gpu(gpu, serve, connect):
    instance = gpu.add_mig_instance(10 * GIB)
    instance.hold(os.getpid(), 3 * GIB)
    daemon = serve()
    connect().send(pools=[pool("pytorch", instance.uuid.replace("MIG", "GPU"), 2 * GIB, GIB)])
    scrape = daemon.wait_for_metric("process_gpu_memory_outside_pools_bytes", GIB)
    assert scrape.value("pool_used_bytes", gpu=0, uuid=instance.uuid) == GIB


def test_a_pool_larger_than_the_card_is_shown_with_no_remainder(gpu, daemon, connect):
    gpu.hold(os.getpid(), GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", GIB)
    connect().send(pools=[pool("asleep", gpu.uuid, 200 * GIB, 150 * GIB)])
    scrape = daemon.wait_for_metric("pool_reserved_bytes", 200 * GIB)
    assert not scrape.series("process_gpu_memory_outside_pools_bytes")


def test_pools_and_failures_are_served_without_nvml(node, serve, connect):
    node.driver_fault = NVML_ERROR_DRIVER_NOT_LOADED
    node.save()
    daemon = serve("--pod-name", "web-1")
    assert daemon.scrape().value("oom_events_total") == 0
    other = ELSEWHERE.replace("1", "2")
    connect().send(pools=[pool(gpu=ELSEWHERE), pool(gpu=other, used=6)], ooms=[{"gpu": other, "count": 3}])
    scrape = daemon.wait_for_metric("pool_used_bytes", 5, uuid=ELSEWHERE)
    assert scrape.value("workload_pool_used_bytes", uuid=other, pod="web-1") == 6
    assert scrape.value("oom_events_total") == 3
    assert wait_for(lambda: daemon.get("/v1/incidents"))[0]["uuid"] == other


def test_an_http_client_is_named_by_its_id_and_can_leave(gpu, daemon):
    daemon.put("arena-1", pools=[pool(gpu=gpu.uuid)])
    for rank in ("a", "b"):
        daemon.put(rank, name="ranks", pools=[pool(gpu=gpu.uuid)])
    scrape = daemon.scrape()
    assert scrape.value("pool_used_bytes", client="arena-1", client_id="arena-1", gpu=0) == 5
    assert len(scrape.series("pool_used_bytes", client="ranks")) == 2
    assert [daemon.write("DELETE", "/v1/clients/a").status_code for _ in range(2)] == [204, 404]
    assert [client["id"] for client in daemon.get("/v1/clients")] == ["arena-1", "b"]


def test_a_silent_http_client_expires(daemon):
    daemon.put("silent")
    assert daemon.get("/v1/clients")
    wait_for(lambda: not daemon.get("/v1/clients"), 60)


def test_a_socket_client_goes_with_its_process_even_if_a_fork_holds_the_socket(daemon, job):
    worker = job(f"""
        import ctypes, os, socket, time
        line = socket.socket(socket.AF_UNIX); line.connect({daemon.socket!r}); line.sendall(b"{{}}\\n")
        if not ctypes.CDLL(None).fork():
            os.closerange(0, 3); line.recv(1); os._exit(0)
    """)
    assert wait_for(lambda: daemon.get("/v1/clients"))[0]["pid"] == worker.pid
    worker.process.kill()
    wait_for(lambda: not daemon.get("/v1/clients"))


def test_a_change_of_the_allocators_mark_is_an_exact_peak(gpu, serve):
    daemon = serve("--peak-window", "2s")

    def peak_after(mark):
        daemon.put("job", pools=[pool(reserved=100, used=5, used_peak_bytes=mark)])
        return daemon.scrape().value("pool_used_peak_bytes")

    assert [peak_after(90), peak_after(95)] == [5, 95]  # The first mark's age is not known.
    daemon.wait_for_metric("pool_used_peak_bytes", 5)
    assert peak_after(40) == 40  # The job reset its mark, and has reached this since.


BAD_REPORTS = {
    "pools[0].reserved_bytes": {"pools": [pool(reserved=-1)]},
    "pools[0].used_bytes": {"pools": [pool(reserved=1, used=2)]},
    "pools[1].used_bytes": {"pools": [pool(), pool("b", used="5")]},
    "pools[0].gpu: must be a UUID": {"pools": [pool(gpu="0")]},
    "pools[0].name": {"pools": [pool("x" * 201)]},
    "pools: two pools": {"pools": [pool(gpu=ELSEWHERE), pool(gpu=ELSEWHERE.lower())]},
    "pools: List should have at most 128": {"pools": [pool(str(number)) for number in range(129)]},
    "counters.disk": {"counters": {"disk": 1}},
    "poools": {"poools": []},
    "report: Invalid JSON: expected": b"hello",
    "report: Invalid JSON: recursion": b"[" * 30_000,
    "at most 524288 bytes": {"name": "x" * 900_000},
}


def test_a_bad_report_names_its_field_and_the_last_good_one_stays(daemon, connect):
    client = connect()
    client.send(pools=[pool()])
    daemon.put("http", pools=[pool()])
    for problem, report in BAD_REPORTS.items():
        body = report if isinstance(report, bytes) else json.dumps(report).encode()
        response = daemon.write("PUT", "/v1/clients/http", body)
        client.connection.sendall(body + b"\n")
        assert response.status_code in (413, 422)
        assert problem in response.json()["detail"]
        assert client.receive() == {"error": response.json()["detail"]}
    daemon.next_sample()
    assert [series.value for series in daemon.scrape().series("pool_used_bytes")] == [5, 5]
    client.connection.sendall(b"\r\n" + json.dumps({"pools": [pool(used=7.0)]}).encode() + b"\r\n")
    daemon.wait_for_metric("pool_used_bytes", 7, pid=os.getpid())


def test_a_client_speaks_for_itself_only(daemon, connect):
    client = connect()
    client.send(name="mine")
    client.send(pid=1)
    assert client.receive()["error"].startswith("pid:")
    [listed] = daemon.get("/v1/clients")
    assert listed["pid"] == os.getpid()
    assert daemon.write("PUT", f"/v1/clients/{listed['id']}", {}).status_code == 403


def test_a_flood_is_refused_and_the_client_can_go_on(daemon, connect):
    client = connect()
    client.connection.sendall(b"{}\n" * 4 * REPORT_BURST)
    assert "reports a second" in client.receive()["error"]
    time.sleep(0.2)
    client.send(pools=[pool()])
    daemon.wait_for_metric("pool_used_bytes", 5)
    wait_for(lambda: any(daemon.write("PUT", "/v1/clients/a", {}).status_code == 429 for _ in range(100)), 90)


@pytest.mark.root
def test_one_user_cannot_use_up_the_room(daemon, job, connect):
    greedy = job(f"""
        import json, os, resource, socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        os.setuid(65534)
        lines = [socket.socket(socket.AF_UNIX) for _ in range({MOST_CLIENTS_PER_USER} + 1)]
        for line in lines:
            line.connect({daemon.socket!r})
        print(lines[-1].recv(1000).decode())
    """)
    assert "one user may have" in greedy.output
    connect().send(name="modest")
    assert wait_for(lambda: daemon.get("/v1/clients"))[0]["name"] == "modest"


@pytest.mark.namespaces
def test_a_client_in_a_child_pid_namespace_is_known_by_its_outer_pid(gpu, daemon, job):
    code = f"import gpumemd, os; gpumemd.register().add_pool('a', lambda: (8, 5), gpu={gpu.uuid!r})"
    worker = job(code, prefix=["unshare", "--pid", "--fork"])
    assert worker.value("os.getpid()") == 1
    gpu.hold(wait_for(lambda: daemon.get("/v1/clients"))[0]["pid"], 10)
    daemon.wait_for_metric("process_gpu_memory_outside_pools_bytes", 2)


@pytest.mark.namespaces
def test_clients_outside_the_daemons_namespace_are_served_without_a_pid(gpu, serve, connect):
    daemon = serve(prefix=["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"])
    for _ in range(2):
        connect().send(name="sibling", pools=[pool(gpu=gpu.uuid)])
    wait_for(lambda: len(daemon.scrape().series("pool_used_bytes", gpu=0)) == 2)
    assert all("pid" not in client for client in daemon.get("/v1/clients"))
    daemon.process.kill()  # `unshare` passes no other signal on.
