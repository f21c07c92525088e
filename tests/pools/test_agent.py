"""The agent inside real processes, with pools of the job's own and a stand-in for PyTorch."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from gpumemd import sockets
from gpumemd.daemon.listener import listen
from gpumemd.units import GIB
from harness import wait_for

REGISTER = """
import gpumemd, os, time
state = [8, 5]
client = gpumemd.register("trainer")
client.add_pool("arena", lambda: state)
"""

FAKE_TORCH = {
    "__init__.py": "from torch import _C, cuda, nn",
    "nn.py": "",
    "_C.py": "observers = []; _cuda_attach_out_of_memory_observer = observers.append",
    "cuda.py": """
        import os, types
        started, queue, broken = False, [], False
        def is_initialized(): return started
        def _lazy_call(call): call() if started else queue.append(call)
        def init():
            global started; started = True
            for call in queue: call()
        def device_count(): return 1
        def get_allocator_backend(): return "native"
        def get_device_properties(device):
            return types.SimpleNamespace(uuid=os.environ["UUID"][4:], total_memory=2**36)
        def memory_stats_as_nested_dict(device):
            assert started and not broken
            sizes = {"reserved_bytes": (800, 900), "allocated_bytes": (300, 700)}
            return {name: {"all": {"current": now, "peak": peak}} for name, (now, peak) in sizes.items()}
    """,
}


@pytest.fixture
def with_torch(gpu, scratch):
    (scratch / "torch").mkdir()
    for name, code in FAKE_TORCH.items():
        (scratch / "torch" / name).write_text(textwrap.dedent(code))
    return {"PYTHONPATH": str(scratch), "UUID": gpu.uuid}


def test_pools_and_counters_are_reported_as_they_change(daemon, job):
    worker = job(REGISTER)
    daemon.wait_for_metric("pool_used_bytes", 5, client="trainer", pool="arena", pid=worker.pid)
    worker.do("state[1] = 7; gpumemd.counters.allocate('pinned', 64)")
    daemon.wait_for_metric("pool_used_bytes", 7)
    daemon.wait_for_metric("client_memory_bytes", 64, kind="pinned")
    worker.do("client.remove_pool('arena')")
    daemon.wait_for_metric("pool_used_bytes", None)
    worker.do("client.close()")
    wait_for(lambda: not daemon.get("/v1/clients"))


def test_it_finds_a_daemon_that_starts_late_or_again(gpu, serve, job):
    job(REGISTER)
    for _ in range(2):
        daemon = serve()
        daemon.wait_for_metric("pool_used_bytes", 5)
        daemon.stop(signal.SIGKILL)


def test_a_stopped_daemon_holds_the_job_up_nowhere(daemon, job):
    worker = job(REGISTER)
    daemon.wait_for_metric("pool_used_bytes", 5)
    daemon.process.send_signal(signal.SIGSTOP)
    worker.do("""
        for number in range(100):  # Reports so large that the socket fills up.
            client.add_pool("x" * 150 + str(number), lambda: state)
        for _ in range(1000):
            client.report_oom(1)
    """)
    assert worker.finish() == 0


def test_a_pool_that_fails_is_left_out_and_one_that_blocks_holds_no_job_up(daemon, job, capfd):
    worker = job(
        REGISTER + "for name, read in dict(a=lambda: 1 / 0, b=lambda: None, c=lambda: (1, 2)).items():\n"
        "    client.add_pool(name, read)"
    )
    daemon.wait_for_metric("pool_used_bytes", 5)
    worker.do("client.report_oom('many', gpu=object())")
    daemon.wait_for_metric("oom_events_total", 1)
    worker.do("client.add_pool('stuck', lambda: time.sleep(1000)); client.report_oom(1)")
    daemon.wait_for_metric("oom_events_total", 2)
    assert worker.finish() == 0
    assert capfd.readouterr().err.count("pool 'a' is left out") == 1


def test_a_job_can_still_block_a_signal_and_wait_for_it(job):
    worker = job(REGISTER + "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})")
    worker.process.terminate()
    assert worker.value("signal.sigwait({signal.SIGTERM})") == signal.SIGTERM


def test_an_ordinal_for_a_gpu_is_a_clear_error(job):
    worker = job(REGISTER)
    assert "must be a UUID" in worker.do(
        "try: client.add_pool('x', tuple, gpu=0)\nexcept ValueError as e: print(e)"
    )


def test_a_failure_arrives_though_the_process_ends_on_the_next_line(gpu, daemon):
    code = f"{REGISTER}client.report_oom({200 * GIB}, gpu={gpu.uuid!r}); os._exit(1)"
    subprocess.run([sys.executable, "-c", code])
    [incident] = wait_for(lambda: daemon.get("/v1/incidents"))
    assert (incident["name"], incident["cause"]) == ("trainer", "too_large")


def test_a_storm_of_failures_is_counted_exactly(gpu, daemon, job):
    job(f"{REGISTER}for _ in range(5000): client.report_oom(1, gpu={gpu.uuid!r})").finish()
    daemon.wait_for_metric("oom_events_total", 5000, gpu=0)
    assert len(wait_for(lambda: daemon.get("/v1/incidents"))) == 1


def test_a_forked_child_neither_speaks_for_its_parent_nor_keeps_it_registered(daemon, job):
    worker = job(REGISTER)
    daemon.wait_for_metric("pool_used_bytes", 5)
    worker.do("""
        hold, release = os.pipe()
        if not os.fork():
            os.close(release)
            client.add_pool("child", lambda: (1, 1)); client.report_oom(1)
            os.read(hold, 1); os._exit(0)
    """)
    daemon.next_sample()
    assert [(each["pid"], len(each["pools"])) for each in daemon.get("/v1/clients")] == [(worker.pid, 1)]
    worker.do("client.close()")
    wait_for(lambda: not daemon.get("/v1/clients"))
    assert daemon.scrape().value("oom_events_total") == 0


def test_a_framework_is_found_when_it_comes_later_and_fails_alone(with_torch, daemon, job):
    worker = job(REGISTER, env=with_torch)
    daemon.wait_for_metric("pool_used_bytes", 5)
    assert not worker.value("'torch' in sys.modules")
    worker.do("import torch; client.report_oom()")
    assert worker.value("torch._C.observers") == []  # Attaching one would start CUDA.
    worker.do("torch.cuda.init()")
    scrape = daemon.wait_for_metric("pool_used_bytes", 300, pool="pytorch", gpu=0)
    assert scrape.value("pool_used_peak_bytes", pool="pytorch") == 700
    worker.do("torch.cuda.broken = True; state[1] = 6")
    assert not daemon.wait_for_metric("pool_used_bytes", 6, pool="arena").series("pool_used_bytes", gpu=0)


def test_pytorchs_failures_need_no_call_even_in_the_first_instant(with_torch, daemon):
    code = REGISTER + "import torch; torch.cuda.init(); torch._C.observers[0](0, 600, 500, 0); os._exit(1)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | with_torch)
    [incident] = wait_for(lambda: daemon.get("/v1/incidents"))
    assert (incident["gpu"], incident["requested_bytes"], incident["cause"]) == (0, 600, "own_limit")


def test_an_uncaught_out_of_memory_error_is_reported(daemon):
    code = REGISTER + textwrap.dedent("""
        error = type("OutOfMemoryError", (RuntimeError,), {"__module__": "torch"})
        raise SystemError from error("Allocation would exceed allowed memory.\\nRequested   : 1.50 GiB\\n")
    """)
    subprocess.run([sys.executable, "-c", code])
    assert wait_for(lambda: daemon.get("/v1/incidents"))[0]["requested_bytes"] == 1.5 * GIB


def test_the_agent_needs_only_the_standard_library(job):
    worker = job("import sys; before = set(sys.modules)\n" + REGISTER + "gpumemd.MemoryMonitor")
    loaded = worker.value("sorted({name.partition('.')[0] for name in set(sys.modules) - before})")
    assert set(loaded) - set(sys.stdlib_module_names) == {"gpumemd"}


@pytest.mark.namespaces
def test_with_no_flags_they_meet_in_run(gpu, serve, job, scratch):
    (scratch / "run").mkdir()
    prefix = ["unshare", "--mount", "sh", "-c", 'mount --bind $0 /run && exec "$@"', scratch / "run"]
    daemon = serve(prefix=prefix, env={"GPUMEMD_SOCKET": ""})
    job(REGISTER, prefix=prefix, env={"GPUMEMD_SOCKET": ""})
    daemon.wait_for_metric("pool_used_bytes", 5)
    assert (scratch / "run" / "gpumemd" / "gpumemd.sock").is_socket()


def test_without_run_they_meet_in_a_private_directory_and_nowhere_else(scratch, monkeypatch):
    private = scratch / "private"
    monkeypatch.delenv("GPUMEMD_SOCKET")
    monkeypatch.setattr(sockets, "SYSTEM_SOCKET", "/proc/none/gpumemd.sock")
    monkeypatch.setattr(sockets, "user_socket", lambda: str(private / "gpumemd.sock"))
    with listen(None):
        sockets.connect_to_daemon().close()
        assert private.stat().st_mode & 0o777 == 0o700
        private.chmod(0o777)
        assert sockets.connect_to_daemon() is None
        private.chmod(0o700)
        monkeypatch.setattr(os, "geteuid", lambda: private.stat().st_uid + 1)
        assert sockets.connect_to_daemon() is None
    assert listen(None) is None


def test_a_job_that_waits_for_all_its_threads_ends(job):
    worker = job(REGISTER + "client.add_pool('bad', lambda: None); client.report_oom(); import threading")
    assert worker.value("threading.active_count()") == 1


def test_a_job_that_closes_all_descriptors_keeps_its_new_ones(daemon, job):
    worker = job(REGISTER + "import socket")
    daemon.wait_for_metric("pool_used_bytes", 5)
    worker.do("""
        os.closerange(3, 1024)
        ends = [end for _ in range(4) for end in socket.socketpair()]
        for end in ends: end.send(b"mine")
        state[1] = 6
    """)
    daemon.wait_for_metric("pool_used_bytes", 6)
    assert worker.value("[end.recv(99, socket.MSG_DONTWAIT).decode() for end in ends]") == ["mine"] * 8


def test_a_failure_is_not_lost_to_a_stalled_daemon(gpu, daemon, job):
    worker = job(REGISTER)
    daemon.wait_for_metric("pool_used_bytes", 5)
    daemon.process.send_signal(signal.SIGSTOP)
    worker.do("time.sleep(1.5); client.report_oom(1); os._exit(1)")
    worker.finish()
    daemon.process.send_signal(signal.SIGCONT)
    daemon.wait_for_metric("oom_events_total", 1)


def test_a_flurry_of_changes_stays_within_the_daemons_rate(daemon, job, capfd):
    worker = job(REGISTER)
    worker.do("""
        for number in range(1000):
            client.add_pool("busy", lambda number=number: (number, 0))
            time.sleep(0.002)
        client.report_oom(1)
    """)
    daemon.wait_for_metric("oom_events_total", 1)
    daemon.wait_for_metric("pool_reserved_bytes", 999, pool="busy")
    assert "refused" not in capfd.readouterr().err
