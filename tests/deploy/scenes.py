"""Scrapes real daemons on simulated nodes, and gives Prometheus that history on a clock of the test's own."""

import contextlib
import json
import time
from collections import defaultdict

from deploy_tools import run
from prometheus_client.parser import text_string_to_metric_families
from prometheus_server import prometheus

from gpumemd.simulator.node import SimulatedNode
from harness import Daemon

SCRAPE_SECONDS = 15


class Cluster:
    """Simulated nodes by name, each with a real daemon for which 2 s without a kernel are long."""

    def __init__(self, directory, cleanup):
        self._directory, self._cleanup = directory, cleanup
        self.nodes, self.daemons = {}, {}

    def add_node(self, name):
        self.nodes[name] = SimulatedNode(self._directory / name / "node")
        return self.nodes[name]

    def start(self, name, *flags):
        directory = self._directory / name
        (directory / "mapping").mkdir(exist_ok=True)
        node = self.nodes[name]
        simulated = ("--simulator", node.directory, "--container-log-dir", node.container_logs)
        host = ("--cgroup-root", node.cgroups, "--job-mapping-dir", directory / "mapping")
        quick = ("--interval", "200ms", "--idle-after", "2s")
        self.daemons[name] = Daemon(directory, *simulated, *host, *quick, *flags)
        self._cleanup.callback(self.stop, name)

    def stop(self, name):
        if daemon := self.daemons.pop(name, None):
            daemon.stop()

    def allocate(self, name, gpu, job):
        (self._directory / name / "mapping" / str(gpu)).write_text(f"{job}\n")


class Scene(Cluster):
    """Change the nodes, then let minutes pass. A daemon's own clock, and so its peak window, stays real."""

    def __init__(self, directory, cleanup):
        super().__init__(directory, cleanup)
        self.now = (int(time.time()) // 7200 - 6) * 7200
        self._samples = defaultdict(list)
        self._others = {}

    def set(self, metric, value, **labels):
        """From now on, a series that no simulated node gives, or gives with another value."""
        self._others[_series(metric, labels)] = value

    def _scrape(self, name):
        target = {"job": "gpumemd", "instance": name}
        found = {_series("up", target): int(name in self.daemons)}
        if daemon := self.daemons.get(name):
            daemon.next_sample()
            for family in text_string_to_metric_families(daemon.http.get("/metrics").text):
                found |= {_series(each.name, each.labels | target): each.value for each in family.samples}
        return found

    def pass_minutes(self, minutes):
        """Repeats one scrape of each node for that long, and returns the time of the last."""
        values = {series: value for name in self.nodes for series, value in self._scrape(name).items()}
        for _ in range(round(minutes * 60 / SCRAPE_SECONDS)):
            self.now += SCRAPE_SECONDS
            for series, value in (values | self._others).items():
                self._samples[series].append(f"{series} {value} {self.now}\n")
        return self.now

    @contextlib.contextmanager
    def served(self):
        """Stops the daemons and starts Prometheus."""
        for name in self.nodes:
            self.stop(name)
        history, config, data = (self._directory / name for name in ("history", "config.yml", "data"))
        history.write_text("".join(line for lines in self._samples.values() for line in lines) + "# EOF\n")
        config.write_text("{}")
        run("promtool", "tsdb", "create-blocks-from", "openmetrics", history, data)
        # Such a history has no staleness markers, so a short lookback ends a series in their place.
        with prometheus(config, data, f"--query.lookback-delta={SCRAPE_SECONDS - 1}s"):
            yield


def _series(metric, labels):
    pairs = (f"{name}={json.dumps(value)}" for name, value in sorted(labels.items()) if value)
    return f"{metric}{{{','.join(pairs)}}}"
