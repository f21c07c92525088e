"""Explanations in the daemon: who gets their names and lines, and what a client can make it keep."""

import json
import os
import subprocess

import pytest
from standin_jobs import KEEPS_OUTPUTS, on_stand_in

from gpumemd import reports
from gpumemd.agent.link import encode
from gpumemd.injection import python_path
from gpumemd.protocol import MOST_OOMS, MOST_REPORT_BYTES
from gpumemd.units import GIB
from harness import GPUMEMD, TOKEN, gpumemd, wait_for

OWNER, STRANGER = 4321, 4322
EXPLANATION = {
    "roles": {"other_tensors_bytes": GIB},
    "private": {"where": {"file": "secret.py", "line": 1, "function": "f"}},
}


def as_user(uid):
    """It keeps root's right to read files, since the interpreter may lie in root's home."""
    return ["setpriv", f"--reuid={uid}", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]


def gpumemd_as(uid, *arguments):
    command = [*as_user(uid), *GPUMEMD, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    return done.stdout + done.stderr


@pytest.fixture
def failed(gpu, daemon, job, monkeypatch):
    """A job of OWNER's that has caught a failure, and goes on."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    injected = {"PYTHONPATH": python_path(os.environ)}
    worker = job(on_stand_in(KEEPS_OUTPUTS, gpu), env=injected, prefix=as_user(OWNER))
    gpu.hold(worker.pid, 20 * GIB)
    worker.do("secret_buffer = Tensor(GIB)\ntry: validate(20)\nexcept RuntimeError: pass")
    [worker.incident] = wait_for(lambda: daemon.get("/v1/incidents"))
    return worker


def is_quoting(text):
    return any(word in text for word in ("secret_", "validate", "<string>"))


@pytest.mark.root
def test_another_user_gets_roles_but_no_name_or_line_by_any_route_or_log(failed, daemon):
    incident_id = failed.incident["id"]
    routes = [path for path, methods in daemon.get("/openapi.json")["paths"].items() if "get" in methods]
    fill = {"pid": failed.pid, "incident_id": incident_id, "job_id": failed.incident["job_id"]}
    paths = [route.format(**fill) for route in routes]
    for path in (*paths, "/metrics", "/v1/snapshot?rows=true", f"/v1/incidents/{incident_id}?rows=true"):
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            response = daemon.http.get(path, headers=headers)
            assert (response.status_code, is_quoting(response.text)) == (200, False), path
    assert daemon.http.get(f"/v1/incidents/{incident_id}?private=true").status_code == 401
    assert daemon.http.post(f"/v1/processes/{failed.pid}/explain").status_code == 401
    assert failed.incident["advice"].startswith("One list keeps 9 tensors")
    assert sum(failed.incident["roles"].values()) == 20 * GIB

    shown = gpumemd_as(STRANGER, "incidents", incident_id, "--url", daemon.url)
    assert ("other tensors 19.0" in shown, "Names and lines are for" in shown) == (True, True)
    refused = gpumemd_as(STRANGER, "explain", failed.pid)
    assert "belongs to another user" in refused
    assert incident_id in daemon.log
    assert not is_quoting(shown + refused + daemon.log)


@pytest.mark.root
def test_the_jobs_user_root_and_the_token_get_them_also_after_a_restart(failed, daemon, serve):
    with_token = ["--url", daemon.url, "--token-file", daemon.token_file]
    for uid, flags in ((OWNER, []), (0, []), (STRANGER, with_token)):
        assert "secret_buffer, a tensor" in gpumemd_as(uid, "explain", failed.pid, *flags)
    daemon.stop()
    again = serve()
    for uid, flags in ((OWNER, []), (0, []), (STRANGER, with_token[2:])):
        shown = gpumemd_as(uid, "incidents", failed.incident["id"], "--url", again.url, *flags)
        assert "secret_history, a list of 9 items, in validate" in shown
        assert "`secret_history` keeps 9 tensors" in shown
    assert "secret_history" in again.http.get(f"/v1/incidents/{failed.incident['id']}", auth=("", TOKEN)).text


def test_a_pod_gets_nothing_of_another_namespace_though_both_run_as_one_user(node, daemon, job):
    def in_pod(cgroup):
        worker = job("import json, socket; line = socket.socket(socket.AF_UNIX)")
        node.start_process("python", "x.py", uid=os.getuid(), cgroup=cgroup, pid=worker.pid)
        worker.do(f"line.connect({daemon.socket!r})")
        worker.send = lambda message: worker.do(f"line.sendall({json.dumps(message).encode()!r} + b'\\n')")
        return worker

    red, also_red, blue = (
        node.start_pod(name.split("-")[0], name, "main") for name in ("red", "red-2", "blue")
    )
    in_pod(red).send({"ooms": [{"explanation": EXPLANATION}]})
    [incident] = wait_for(lambda: daemon.get("/v1/incidents"))
    for cgroup, answer in ((also_red, "secret.py"), (blue, "another user")):
        (asker := in_pod(cgroup)).send({"incident": {"id": incident["id"]}})
        assert answer in asker.do("print(line.recv(9999))")


@pytest.mark.root
def test_an_agent_tells_nothing_to_a_stranger_who_took_the_socket_of_its_run(job):
    name = f"gpumemd-test-{os.getpid()}"
    squatter = job(f"""
        import json, os, socket
        os.setuid({STRANGER})
        server = socket.create_server("\\0{name}", family=socket.AF_UNIX)
    """)
    job("import gpumemd; gpumemd.register().report_oom()", env={"GPUMEMD_RUN_SOCKETS": name}).finish()
    assert squatter.value("len(server.accept()[0].recv(9999))") == 0


def test_a_process_without_an_agent_cannot_be_explained(daemon, connect):
    connect().send(name="by hand")
    wait_for(lambda: daemon.get("/v1/clients"))
    assert "no agent reports from PID" in gpumemd("explain", os.getpid()).stderr
    assert daemon.write("POST", "/v1/processes/1/explain").status_code == 404
    assert daemon.write("POST", "/v1/processes/1/explain", {"seconds": 601}).status_code == 422


@pytest.mark.parametrize(
    "fault",
    [
        {"roles": {"parameters_bytes": 10**30}},
        {"roles": {"parameters_bytes": -1}},
        {"training": {"forward_ratio": 1e-320}},
        {"private": {"advice": "x" * 1000}},
        {"private": {"where": {"file": "x" * 1000, "line": 1, "function": "f"}}},
        {"private": {"holders": [{"name": "x", "kind": "list", "size_bytes": 1}] * 9}},
        {"phase": "of a newer agent"},
    ],
)
def test_an_explanation_past_its_bounds_is_refused_but_costs_an_agent_no_failure(fault):
    report = {"ooms": [{"requested_bytes": 5, "explanation": fault}]}
    with pytest.raises(reports.Refusal, match=r"ooms\[0\].explanation"):
        reports.parse(reports.Report, json.dumps(report).encode())
    [failure] = reports.parse(reports.Report, json.dumps(report | {"agent": "9"}).encode()).ooms
    assert failure.requested_bytes == 5
    kept = failure.explanation
    assert not kept or not (
        kept.roles or kept.training or kept.phase or (kept.private and kept.private.where)
    )


def test_failures_leave_without_their_explanations_if_the_report_would_be_too_large():
    failure = {"requested_bytes": 5, "explanation": {"x": "y" * (MOST_REPORT_BYTES // MOST_OOMS)}}
    assert json.loads(encode({"ooms": [failure] * MOST_OOMS}))["ooms"] == [{"requested_bytes": 5}] * MOST_OOMS
    assert json.loads(encode({"ooms": [failure]}))["ooms"] == [failure]
