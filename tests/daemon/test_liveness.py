"""No part of the daemon fails unseen, and no client holds the loop."""

import json
import socket
import threading

import psutil
import pynvml
import pytest

from gpumemd.units import GIB
from harness import Daemon, pool, wait_for


@pytest.fixture
def breakable(gpu, scratch, cleanup):
    """A daemon in which the named function raises for as long as a file exists."""

    def start(module, function):
        (scratch / "sitecustomize.py").write_text(
            f"import os, {module} as module\n"
            f"def broken(*args, whole=module.{function}, **more):\n"
            f"    return 1 / 0 if os.path.exists({str(scratch / 'broken')!r}) else whole(*args, **more)\n"
            f"module.{function} = broken\n"
        )
        daemon = Daemon(scratch, "--interval", "50ms", env={"PYTHONPATH": str(scratch)})
        cleanup.callback(daemon.stop)
        (scratch / "broken").touch()
        return daemon

    return start


def livez(daemon):
    return daemon.http.get("/livez")


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("gpumemd.accounting.ledger", "Ledger.gpu"),
        ("gpumemd.accounting.node", "Node.refresh"),
        ("gpumemd.daemon.storage.store", "Store.save"),
    ],
)
def test_a_step_that_keeps_failing_is_logged_once_fails_livez_and_loses_no_incident(
    module, function, breakable, scratch, connect
):
    daemon = breakable(module, function)
    connect().send(ooms=[{}])
    wait_for(lambda: daemon.http.get("/metrics") and livez(daemon).status_code == 503)
    assert "ZeroDivisionError" in livez(daemon).text
    assert daemon.log.count("ZeroDivisionError") == 1
    (scratch / "broken").unlink()
    wait_for(lambda: livez(daemon).is_success and daemon.get("/v1/incidents"))


def test_an_error_of_our_own_in_the_sampler_is_no_lost_gpu(node, gpu, scratch, cleanup):
    daemon = Daemon(scratch, "--interval", "50ms")
    cleanup.callback(daemon.stop)
    gpu.processes[77] = {
        "size": 1,
        "lists": ["Compute"],
    }  # The simulator raises KeyError for the lack of "busy".
    node.save()
    wait_for(lambda: livez(daemon).status_code == 503)
    assert daemon.log.count("KeyError") == 1
    gpu.release(77)
    wait_for(lambda: livez(daemon).is_success)
    assert daemon.get("/v1/incidents") == []


def test_sampling_comes_back_after_the_descriptors_ran_out(node, gpu, scratch, cleanup):
    gpu.hold(pid := node.start_process("job"), GIB)
    daemon = Daemon(scratch, "--interval", "50ms")
    cleanup.callback(daemon.stop)
    process = psutil.Process(daemon.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    daemon.samplers()[0].kill()
    wait_for(lambda: "cannot be started" in daemon.log and livez(daemon).status_code == 503)
    process.rlimit(psutil.RLIMIT_NOFILE, limits)
    gpu.hold(pid, 2 * GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", 2 * GIB)
    assert (livez(daemon).is_success, daemon.get("/v1/exited")) == (True, [])


def test_a_gpu_that_we_may_not_open_is_left_out(node, serve):
    forbidden, _ = node.add_gpu(), node.add_gpu()
    forbidden.fail(pynvml.NVML_ERROR_NO_PERMISSION)
    daemon = serve()
    daemon.next_sample()
    assert ([gpu["gpu"] for gpu in daemon.get("/v1/gpus")], daemon.get("/v1/incidents")) == ([1], [])
    assert (daemon.log.count("may not open"), len(daemon.samplers())) == (1, 1)


def test_scrapes_are_answered_while_a_backlog_of_reports_waits_and_none_is_lost(gpu, daemon, connect):
    report = {"pools": [pool(str(number), gpu.uuid) for number in range(128)], "ooms": [{"gpu": gpu.uuid}]}
    lines, clients = (json.dumps(report).encode() + b"\n") * 100, [connect() for _ in range(8)]

    def send(client):
        client.connection.sendall(lines)
        client.connection.shutdown(socket.SHUT_WR)

    for client in clients:
        threading.Thread(target=send, args=[client], daemon=True).start()
    counts = set()
    wait_for(lambda: counts.add(daemon.scrape().value("oom_events_total")) or 800 in counts, 60)
    assert counts - {0, 800}


def test_what_a_newer_agent_adds_costs_only_that_addition(gpu, daemon, connect):
    connect().send(
        agent="9.0.0",
        hologram={"of": [1, 2]},
        pools=[pool(gpu=gpu.uuid, colour="red"), {"name": "a new kind", "pages": 3}],
        counters={"gpu": 7, "quantum": 1},
        ooms=[{"requested_bytes": GIB, "fatal": "mostly", "story": "long"}] * 40,
    )
    scrape = daemon.wait_for_metric("oom_events_total", 32)
    assert (scrape.value("pool_used_bytes"), scrape.value("client_memory_bytes")) == (5, 7)
    assert wait_for(lambda: daemon.get("/v1/incidents"))[0]["requested_bytes"] == GIB


def test_an_exit_status_that_only_the_parent_knows_is_taken_from_the_parent_alone(node, gpu, daemon, connect):
    child, stranger = node.start_process("child", parent=psutil.Process().pid), node.start_process("stranger")
    for pid in (child, stranger):
        gpu.hold(pid, GIB)
    daemon.wait_for_metric("gpu_memory_used_bytes", 2 * GIB)
    for pid in (child, stranger):
        connect().send(child_ended={"pid": pid, "status": 7})
    daemon.next_sample()
    for pid in (child, stranger):
        node.end_process(pid)
    wait_for(lambda: len(daemon.get("/v1/exited")) == 2)
    assert {each["name"]: each.get("exit_status") for each in daemon.get("/v1/exited")} == {
        "child": 7,
        "stranger": None,
    }
