"""The limits on HTTP. The real server runs in this process, so that its times can be made short."""

import asyncio
import contextlib
import importlib
import socket
import ssl
import threading
from types import SimpleNamespace

import httpx
import psutil
import pytest
import trustme
import uvloop

from gpumemd.model import Series
from gpumemd.web import limits, server
from gpumemd.web.front import create_front
from gpumemd.web.guard import Access
from harness import TOKEN, wait_for

HEAD = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
HISTORY = b"GET /v1/history HTTP/1.1\r\nHost: localhost\r\n\r\n"
PUT = f"PUT /v1/clients/a HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n".encode()


class Web:
    """The daemon behind it has a history that never ends."""

    def __init__(self, cleanup, pem):
        self.reading = 0
        self._cleanup = cleanup
        listener = server.listen("127.0.0.1", 0)
        self.address = listener.getsockname()
        daemon = SimpleNamespace(history=self._history, put_client=print, interval=1)
        importlib.import_module("gpumemd.web.app")  # Or the first request would spend its deadline on that.
        http = server.Server(create_front(daemon, Access(TOKEN), 0), pem, pem)
        loop = uvloop.new_event_loop()
        thread = threading.Thread(target=loop.run_until_complete, args=[http.serve([listener])])
        thread.start()
        cleanup.callback(loop.close)
        cleanup.callback(lambda: loop.run_until_complete(asyncio.sleep(0)))
        cleanup.callback(self.stop)
        self._stop, self._thread = lambda: loop.call_soon_threadsafe(http.stop), thread

    def stop(self):
        self._stop()
        self._thread.join()

    def _history(self, *_):
        self.reading += 1
        try:
            while True:
                yield Series(kind="gpu", name="x" * 100_000, bytes=[])
        finally:
            self.reading -= 1

    def connect(self, sent=b""):
        connection = self._cleanup.enter_context(socket.create_connection(self.address, timeout=20))
        connection.sendall(sent)
        return connection

    def status(self, path="/healthz", scheme="http", verify=False, **options):
        url = f"{scheme}://127.0.0.1:{self.address[1]}{path}"
        return httpx.get(url, trust_env=False, verify=verify, **options).status_code


@pytest.fixture
def web(monkeypatch, caplog):
    def start(pem=None, **changed):
        for name, value in changed.items():
            monkeypatch.setattr(limits, name, value)
        return Web(cleanup, pem)

    with contextlib.ExitStack() as cleanup:
        yield start
    records = caplog.get_records("call") + caplog.get_records("teardown")
    assert not [record for record in records if record.levelname == "ERROR"]


def is_established(connection):
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)[0] == 1


def read_to_end(connection):
    received = bytearray()
    with contextlib.suppress(ConnectionError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return received


def test_long_urls_and_headers_are_refused(web):
    site = web()
    assert site.status(headers={"Cookie": "x" * 60_000}) == 200
    assert site.status(headers={"Cookie": "x" * 66_000}) in (400, 431)
    assert site.status("/healthz?" + "x" * 9000) == 414
    assert read_to_end(site.connect(HEAD + b"X: " + b"x" * 66_000)).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        HEAD,
        PUT + b"Content-Length: 1000\r\n\r\n{",
        HEAD + b"Content-Length: 1000\r\n\r\n",
        HEAD + b"\r\nG",
    ],
)
def test_a_request_that_trickles_in_is_cut_off(sent, web):
    connection = web(REQUEST_SECONDS=0.2).connect(sent)

    def is_cut_off():
        with contextlib.suppress(ConnectionError):
            connection.send(b"x" if sent else b"")
        return not is_established(connection)

    wait_for(is_cut_off, 10)


def test_a_body_in_too_many_chunks_is_cut_off(web):
    site = web(REQUEST_SECONDS=100)

    def sent_in(chunks):
        head = PUT + b"Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        return read_to_end(site.connect(head + b"1\r\n \r\n" * chunks + b"2\r\n{}\r\n0\r\n\r\n"))[:12]

    assert (sent_in(1000), sent_in(3000)) == (b"HTTP/1.1 204", b"")


def test_a_connection_is_kept_between_requests_but_not_for_ever(web):
    site = web(REQUEST_SECONDS=0.3, IDLE_SECONDS=2)
    kept = site.connect(HEAD + b"\r\n")
    read_to_end(site.connect())
    kept.sendall(HEAD + b"\r\n" + HEAD + b"\r\n")
    assert read_to_end(kept).count(b"200 OK") == 3


@pytest.mark.parametrize("uses_tls", [False, True])
def test_idle_connections_and_handshakes_make_room_and_free_their_descriptors(uses_tls, web, scratch):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(scratch / "pem")
    site = web(scratch / "pem" if uses_tls else None, MOST_CONNECTIONS=8, REQUEST_SECONDS=100)
    assert site.status(scheme="https" if uses_tls else "http", verify=trust) == 200
    before = psutil.Process().num_fds()
    idle = [site.connect() for _ in range(100)]
    assert site.status(scheme="https" if uses_tls else "http", verify=trust) == 200
    wait_for(lambda: psutil.Process().num_fds() <= before + len(idle) + 8)
    assert not any(map(is_established, idle[:90]))


def test_readers_that_never_read_keep_nobody_out(web):
    site = web(SLOW_READER_SECONDS=0.1, MOST_SLOW_READERS=2, MOST_READS_AT_ONCE=3)
    stalled = [site.connect(HISTORY) for _ in range(6)]
    assert site.status() == 200
    assert site.reading <= 3
    assert site.connect(HISTORY).recv(12) == b"HTTP/1.1 200"
    assert b"200 OK" in read_to_end(stalled[0])


def test_an_answer_that_is_not_taken_ends(web):
    site = web(RESPONSE_SECONDS=0.3)
    assert b"200 OK" in read_to_end(site.connect(HISTORY))


def test_a_stop_ends_waiting_reads_quietly(web, caplog):
    site = web(MOST_READS_AT_ONCE=0)
    waiting = site.connect(HISTORY)
    assert site.status() == 200
    site.stop()
    assert (read_to_end(waiting), caplog.text) == (b"", "")


def test_a_low_descriptor_limit_lowers_the_connections(gpu, serve, cleanup):
    daemon = serve(prefix=["sh", "-c", 'ulimit -n 128; exec "$@"', "sh"])
    address = daemon.http.base_url.host, daemon.http.base_url.port
    for _ in range(300):
        cleanup.enter_context(socket.create_connection(address))
    wait_for(lambda: "32 HTTP connections are open" in daemon.log)
    assert httpx.get(f"{daemon.url}/metrics", trust_env=False).is_success
    assert psutil.Process(daemon.process.pid).num_fds() < 100


def test_uvicorn_still_has_the_names_that_we_use():
    from uvicorn import Config
    from uvicorn.protocols.http.h11_impl import H11Protocol
    from uvicorn.server import ServerState

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        protocol = H11Protocol(
            Config(lambda: None, log_config=None, interface="asgi3"), ServerState(), {}, loop
        )
    used = {"config", "conn", "cycle", "loop", "transport", "on_response_complete", "pause_writing"}
    assert used <= set(dir(protocol))
    assert ServerState().tasks == set()
