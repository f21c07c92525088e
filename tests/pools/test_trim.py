"""Who may trim what, and what is reported."""

import os

import pytest

from gpumemd.units import GIB
from harness import gpumemd, wait_for

TRIMMABLE = """
import gpumemd
pools = {{"big": [10 * 2**30, 2**30], "small": [3 * 2**30, 0]}}
client = gpumemd.register("trainer", allow_trim={allow})
for name, state in pools.items():
    def trim(keep, state=state): state[0] = max(keep, state[1])
    client.add_pool(name, lambda state=state: state, trim=trim)
"""


@pytest.fixture
def trainer(daemon, job):
    def start(allow=True):
        worker = job(TRIMMABLE.format(allow=allow))
        daemon.wait_for_metric("pool_reserved_bytes", 3 * GIB, pool="small", pid=worker.pid)
        return worker

    return start


def test_every_rank_of_a_name_is_trimmed_down_to_the_size(trainer):
    ranks = [trainer(), trainer()]
    result = gpumemd("trim", "trainer", "--pool", "big", "--to", "4gib")
    assert result.stdout.count("pools gave up 6.0 GiB") == 2
    assert [rank.value("pools") for rank in ranks] == [{"big": [4 * GIB, GIB], "small": [3 * GIB, 0]}] * 2


def test_the_http_route_trims_too(daemon, trainer):
    worker = trainer()
    result = daemon.write("POST", f"/v1/clients/socket:{worker.pid}/trim").json()
    assert result == {"client_id": f"socket:{worker.pid}", "pid": worker.pid, "pool_released_bytes": 12 * GIB}


def test_what_the_driver_got_is_measured(gpu, daemon, connect):
    gpu.hold(os.getpid(), 10 * GIB)
    client, asker = connect(), connect()
    client.send(name="by-hand", allow_trim=True)
    wait_for(lambda: daemon.get("/v1/clients"))
    asker.send(trim={"client": "by-hand"})
    request = client.receive()["trim"]
    gpu.hold(os.getpid(), 7 * GIB)
    client.send(trimmed={"id": request["id"], "released_bytes": 4 * GIB})
    [result] = asker.receive()["results"]
    assert (result["pool_released_bytes"], result["driver_released_bytes"]) == (4 * GIB, 3 * GIB)


def test_each_refusal_says_why(daemon, trainer):
    willing, unwilling = trainer(), trainer(allow=False)
    willing.do("client.add_pool('bad', lambda: (2, 1), trim=lambda keep: 1 / 0)")
    daemon.put("remote")
    for arguments, cause in (
        ([unwilling.pid], "does not allow trims"),
        (["nobody"], "no client has"),
        (["remote"], "over HTTP"),
        ([willing.pid, "--pool", "none"], "no pool named 'none'"),
        ([willing.pid, "--pool", "bad"], "ZeroDivisionError"),
        ([willing.pid, "--to", "lots"], "not a size"),
        ([willing.pid, "--socket", daemon.socket + "-none"], "no daemon"),
    ):
        result = gpumemd("trim", *arguments)
        [line] = result.stderr.splitlines()
        assert result.returncode != 0
        assert cause in line
    assert unwilling.value("pools['big'][0]") == 10 * GIB


@pytest.mark.root
def test_another_user_may_not_trim(daemon, trainer, job):
    worker = trainer()
    stranger = job(f"""
        import os, socket
        os.setuid(65534)
        line = socket.socket(socket.AF_UNIX); line.connect({daemon.socket!r})
        line.sendall(b'{{"trim": {{"client": "trainer"}}}}\\n'); print(line.recv(1000).decode())
    """)
    assert "belongs to another user" in stranger.output
    assert worker.value("pools['big'][0]") == 10 * GIB
