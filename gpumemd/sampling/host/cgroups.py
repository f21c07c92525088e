"""Finds the container or Slurm job in a process's cgroup paths, and the pod of a container."""

import os
import re
import time
from typing import NamedTuple

_CONTAINER_ID = re.compile(r"[/:-]([0-9a-f]{64})(?=\.scope|/|$)")
# From Slurm 26.05 on, a job's folder is by default named by its SLUID, not by its number.
_SLURM_JOB = re.compile(r"(?:/slurm[^/]*/uid_\d+|slurmstepd\.scope)/(?:job_(\d+)|(s[0-9A-Z]{13}))(?:/|$)")
_LOG_LINK = re.compile(r"([^_]+)_([^_]+)_(.+)-([0-9a-f]{64})\.log")


class Placement(NamedTuple):
    container_id: str | None = None
    slurm_job: str | None = None
    self_made: bool = False


class PodContainer(NamedTuple):
    pod: str | None = None
    namespace: str | None = None
    container: str | None = None


def parse_cgroups(text: str) -> Placement:
    """Read /proc/PID/cgroup, version 1 or 2. The innermost container counts."""
    container_id = slurm_job = None
    paths = [line.split(":", 2)[-1] for line in text.splitlines()]
    # Users name the cgroups below their own service manager, and so could pose as another's job or pod.
    self_made = any("/user@" in path for path in paths)
    for path in paths:
        if ids := _CONTAINER_ID.findall(path):
            container_id = ids[-1]
        if not self_made and (job := _SLURM_JOB.search(path)):
            slurm_job = job[1] or job[2]
    return Placement(container_id, slurm_job, self_made)


class PodDirectory:
    """Pod names from the kubelet's log links, POD_NAMESPACE_CONTAINER-ID.log, so no API access is needed."""

    _RELIST_SECONDS = 0.5

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._containers: dict[str, PodContainer] = {}
        self._listed_at = -self._RELIST_SECONDS

    def find(self, container_id: str) -> PodContainer | None:
        now = time.monotonic()
        if container_id not in self._containers and now - self._listed_at >= self._RELIST_SECONDS:
            self._listed_at = now
            try:
                links = filter(None, map(_LOG_LINK.fullmatch, os.listdir(self._directory)))
            except OSError:
                return None
            self._containers = {link[4]: PodContainer(link[1], link[2], link[3]) for link in links}
        return self._containers.get(container_id)
