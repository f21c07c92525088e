import functools
import http.server
import os
import socket
import threading

import pytest

from harness import gpumemd


@pytest.fixture
def closed_address():
    """Ours, but nothing listens there."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def complaint(*args):
    result = gpumemd(*args)
    assert (bool(result.returncode), result.stdout, result.stderr.count("\n")) == (True, "", 1), result.stderr
    return result.stderr


@pytest.mark.parametrize("command", ["top", "incidents", "jobs"])
def test_says_how_to_start_a_daemon(command, closed_address):
    message = complaint(command, "--url", closed_address)
    assert f"no daemon answers at http://{closed_address}; start one with `gpumemd serve`" in message


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1", "127.0.0.1:port", "http://", "http://x:secret@127.0.0.1:1"]
)
def test_refuses_what_is_no_url(url):
    message = complaint("top", "--url", url)
    assert "Invalid value for '--url'" in message
    assert "secret" not in message


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["top", "--gpu", "first"], "'first' is not a GPU's index or UUID"),
        (["top", "--user", ""], "'' is not a name"),
        (["top", "--sort", "size"], "'size' is not one of"),
        (["jobs", "--user", "a", "--user", "b"], "'--user': it may be given only once"),
        (["jobs", " "], "it is empty"),
        (["jobs", "--wait", "5s"], "--wait needs a job's ID"),
    ],
)
def test_refuses_bad_options(args, message, closed_address):
    assert message in complaint(*args, "--url", closed_address)


def test_takes_a_bare_address_and_passes_a_proxy_by(daemon, closed_address):
    port = daemon.url.rpartition(":")[2]
    for url in (f"localhost:{port}", f":{port}", f"{daemon.url}/"):
        settings = {"GPUMEMD_URL": url, "http_proxy": f"http://{closed_address}", "no_proxy": ""}
        assert "Simulated H100" in gpumemd("top", env=os.environ | settings).stdout
    assert "answered 404 Not Found; check --url" in complaint("top", "--url", f"{daemon.url}/metrics")


def test_sends_the_token(gpu, serve, scratch):
    daemon = serve("--token-for-reads")
    (scratch / "wrong").write_text("wrong")
    assert "give --token-file" in complaint("top", "--url", daemon.url)
    assert "refused the token" in complaint("top", "--url", daemon.url, "--token-file", scratch / "wrong")
    assert "Simulated H100" in gpumemd("top", "--url", daemon.url, "--token-file", daemon.token_file).stdout


@pytest.mark.parametrize("answer", ["<html>", '{"time": 1}', "[]"])
def test_notices_another_kind_of_server(answer, scratch):
    (scratch / "v1").mkdir()
    (scratch / "v1" / "snapshot").write_text(answer)
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=scratch)
    with http.server.HTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert "is not gpumemd" in complaint("top", "--url", f":{server.server_port}")


def test_loads_only_what_it_needs(daemon):
    def imported(*args):
        log = gpumemd(*args, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        return {line.rpartition("|")[2].strip() for line in log.splitlines()} & {
            "rich",
            "fastapi",
            "pydantic",
        }

    assert (
        imported("top", "--url", daemon.url)
        == imported("incidents", "--url", daemon.url)
        == {"pydantic", "rich"}
    )
    assert imported("--help") == set()
