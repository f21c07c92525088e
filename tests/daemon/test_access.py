"""Flags, the token, TLS and foreign web pages."""

import socket
import ssl

import pytest
import trustme

from harness import TOKEN, gpumemd

BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--interval", "soon"], "'soon' is not a duration"),
        (["--interval", "0"], "--interval"),
        (["--watch-interval", "-5ms"], "not a duration"),
        (["--listen", "9478"], "HOST:PORT"),
        (["--listen", "127.0.0.1:99999"], "HOST:PORT"),
        (["--max-pids", "-1"], "--max-pids"),
        (["--token-file", "/nonexistent"], "No such file"),
        (["--token-file", "/dev/null"], "must hold the token"),
        (["--token-for-reads"], "needs --token-file"),
        (["--tls-cert", "/dev/null"], "--tls-key"),
        (["--tls-cert", "/dev/null", "--tls-key", "/dev/null"], "TLS certificate"),
        (["--listen", "127.0.0.1:0", "--socket", "/dev/null"], "no socket"),
        (["--intervall", "1s"], "--intervall"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, cause):
    result = gpumemd("serve", *flags)
    [line] = result.stderr.splitlines()
    assert result.returncode != 0
    assert cause in line


def test_a_busy_port_or_socket_gets_one_line(daemon, scratch, monkeypatch):
    monkeypatch.setenv("GPUMEMD_STATE_DIR", str(scratch / "second"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        on_port = gpumemd("serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    on_socket = gpumemd("serve", "--listen", "127.0.0.1:0")
    for result, cause in ((on_port, "already in use"), (on_socket, "another daemon")):
        [line] = result.stderr.splitlines()
        assert (result.returncode, cause in line) == (1, True)


def test_values_work_as_people_save_and_type_them(gpu, serve, scratch):
    (scratch / "saved").write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b" \r\n")
    env = {"GPUMEMD_PEAK_WINDOW": " 1M30S\r\n", "GPUMEMD_TOKEN_FOR_READS": "True"}
    daemon = serve("--token-file", scratch / "saved", env=env)
    response = daemon.http.get("/v1/snapshot", headers={"Authorization": f"bearer {TOKEN}"})
    assert response.json()["peak_window_seconds"] == 90


def test_writes_need_the_token(daemon):
    for method, path in (("PUT", "a"), ("DELETE", "a"), ("POST", "a/trim")):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            assert daemon.http.request(method, f"/v1/clients/{path}", headers=headers).status_code == 401
    assert daemon.http.put("/v1/clients/a", content="{}", auth=("", TOKEN)).status_code == 401
    assert daemon.get("/v1/clients") == []


def test_with_no_token_file_there_are_no_writes(gpu, serve):
    response = serve(env={"GPUMEMD_TOKEN_FILE": ""}).write("PUT", "/v1/clients/a", {})
    assert (response.status_code, "--token-file" in response.text) == (403, True)


def test_reads_can_be_put_behind_the_token(gpu, serve):
    daemon = serve("--token-for-reads")
    for path in ("/", "/metrics", "/v1/history", "/openapi.json"):
        assert daemon.http.get(path).status_code == 401
        assert daemon.http.get(path, headers=BEARER).is_success
        assert daemon.http.get(path, auth=("browser", TOKEN)).is_success
    assert all(daemon.http.get(path).is_success for path in ("/healthz", "/readyz", "/livez"))


def test_a_foreign_page_cannot_read_the_loopback_api(gpu, serve):
    daemon = serve("--allow-host", "GPU.example")

    def status(host):
        return daemon.http.get("/v1/gpus", headers={"Host": host}).status_code

    assert [status(host) for host in ("rebound.example", "127.0.0.1.example", "[oops")] == [403] * 3
    assert [status(host) for host in ("LOCALHOST:1", "[::1]:9478", "gpu.example")] == [200] * 3
    response = daemon.http.get("/v1/gpus", headers={"Origin": "https://foreign.example"})
    assert "access-control-allow-origin" not in response.headers


def test_tls(gpu, serve, scratch):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(scratch / "pem")
    daemon = serve("--tls-cert", scratch / "pem", "--tls-key", scratch / "pem", verify=trust)
    assert daemon.url.startswith("https://")
    assert daemon.scrape().value("gpu_up") == 1
