"""Real daemons, sockets and jobs for the tests."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

GPUMEMD = [sys.executable, "-m", "gpumemd"]
TOKEN = "s3cret-token"


def wait_for(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.02)
    return value


def gpumemd(*args, **options):
    return subprocess.run([*GPUMEMD, *map(str, args)], capture_output=True, text=True, timeout=100, **options)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]
        identities = [(sample.name, frozenset(sample.labels.items())) for sample in self.samples]
        assert len(set(identities)) == len(identities), "a series is there twice"

    def series(self, metric, /, **labels):
        wanted = {(name, str(value)) for name, value in labels.items()}
        return [s for s in self.samples if s.name == f"gpumemd_{metric}" and wanted <= s.labels.items()]

    def value(self, metric, /, **labels):
        """The value of the one matching series, or None if there is none."""
        found = self.series(metric, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


class Daemon:
    """`gpumemd serve` on a free port, with its files in `directory`."""

    def __init__(self, directory, *flags, env=None, prefix=(), ready=True, verify=True):
        self.socket = str(directory / "socket")
        self.state_dir = directory / "state"
        self.token_file = directory / "token"
        self.token_file.write_text(TOKEN + "\n")
        self._log = directory / f"log-{time.monotonic_ns()}"
        defaults = {
            "GPUMEMD_LISTEN": "127.0.0.1:0",
            "GPUMEMD_SOCKET": self.socket,
            "GPUMEMD_STATE_DIR": str(self.state_dir),
            "GPUMEMD_TOKEN_FILE": str(self.token_file),
        }
        with open(self._log, "w") as log:
            command = [*prefix, *GPUMEMD, "serve", *map(str, flags)]
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | defaults | (env or {}))
        try:
            wait_for(lambda: "serving" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
            self.url = re.search(r"https?://\S+", self.log)[0]
            self.http = httpx.Client(base_url=self.url, timeout=30, verify=verify, trust_env=False)
            wait_for(lambda: self.http.get("/readyz" if ready else "/healthz").is_success)
        except BaseException:
            self.process.kill()
            raise

    @property
    def log(self):
        return self._log.read_text()

    def get(self, path, **params):
        response = self.http.get(path, params=params)
        assert response.is_success, response.text
        return response.json()

    def write(self, method, path, body=None):
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        return self.http.request(method, path, content=content, headers={"Authorization": f"Bearer {TOKEN}"})

    def put(self, client_id, **report):
        response = self.write("PUT", f"/v1/clients/{client_id}", report)
        assert response.status_code == 204, response.text

    def scrape(self):
        response = self.http.get("/metrics")
        assert response.is_success, response.text
        return Scrape(response.text)

    def wait_for_metric(self, metric, expected, /, seconds=30, **labels):
        """The first scrape in which the series has this value, or is absent if that is None."""
        deadline = time.monotonic() + seconds
        while (value := (scrape := self.scrape()).value(metric, **labels)) != expected:
            assert time.monotonic() < deadline, f"{metric}{labels} is {value}, not {expected}\n{self.log}"
            time.sleep(0.05)
        return scrape

    def next_sample(self):
        """Wait for a sample that began after this call."""
        for _ in range(2):
            since = time.time()
            wait_for(lambda since=since: self.get("/v1/snapshot").get("sampled_at", 0) > since)

    def samplers(self):
        return [child for child in psutil.Process(self.process.pid).children() if not is_gone(child)]

    def stop(self, how=signal.SIGTERM):
        self.http.close()
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(how)
        return self.process.wait(30)


class SocketClient:
    """A client that speaks the socket's protocol by hand."""

    def __init__(self, path):
        self.connection = socket.socket(socket.AF_UNIX)
        self.connection.connect(path)
        self.connection.settimeout(30)
        self._lines = self.connection.makefile("rb")

    def send(self, **message):
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self):
        return json.loads(self._lines.readline())

    def close(self):
        self._lines.close()
        self.connection.close()


class Job:
    """A Python program that runs `code`, then each statement that it is told."""

    LOOP = textwrap.dedent("""
        import sys
        print("done", flush=True)
        for _ in sys.stdin:
            exec(eval(_))
            print("done", flush=True)
    """)

    def __init__(self, code="", env=None, prefix=(), python=sys.executable):
        self.process = subprocess.Popen(
            [*map(str, prefix), python, "-c", textwrap.dedent(code) + self.LOOP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )
        self.pid = self.process.pid
        self.output = self._read()

    def _read(self):
        lines = []
        while (line := self.process.stdout.readline()) not in ("done\n", ""):
            lines.append(line)
        return "".join(lines).strip()

    def do(self, code):
        """Returns what it printed."""
        print(repr(textwrap.dedent(code)), file=self.process.stdin, flush=True)
        return self._read()

    def value(self, expression):
        return json.loads(self.do(f"import json; print(json.dumps({expression}))"))

    def finish(self):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
            self.process.stdout.close()


def pool(name="arena", gpu=None, reserved=8, used=5, **more):
    return {
        "name": name,
        "reserved_bytes": reserved,
        "used_bytes": used,
        **({"gpu": gpu} if gpu else {}),
        **more,
    }
