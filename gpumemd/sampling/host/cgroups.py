"""Finds the containers and the Slurm job in a process's cgroup paths."""

import re
from typing import NamedTuple

_CONTAINER_ID = re.compile(r"[/:-]([0-9a-f]{64})(?:\.scope)?(?=/|$)")
# From Slurm 26.05 on, a job's folder is by default named by its SLUID, not by its number.
_SLURM_JOB = re.compile(r"(?:/slurm[^/]*/uid_\d+|slurmstepd\.scope)/(?:job_(\d+)|(s[0-9A-Z]{13}))(?=/|$)")


class Placement(NamedTuple):
    """`containers` are nested, the innermost first. `memory_path` is the process's own memory cgroup."""

    containers: tuple[str, ...] = ()
    slurm_job: str | None = None
    self_made: bool = False
    memory_path: str | None = None
    is_v1: bool = False

    def job_path(self, container_id: str | None) -> str | None:
        """The memory cgroup of the whole Slurm job, else that of this container."""
        path = self.memory_path or ""
        if self.slurm_job:
            found = _SLURM_JOB.search(path)
        else:
            found = next((each for each in _CONTAINER_ID.finditer(path) if each[1] == container_id), None)
        return path[: found.end()] if found else None


def parse_cgroups(text: str) -> Placement:
    """Read /proc/PID/cgroup, version 1 or 2."""
    lines = [line.split(":", 2) for line in text.splitlines() if line.count(":") >= 2]
    paths = [path for _, _, path in lines]
    # Users name the cgroups below their own service manager, and so could pose as another's job or pod.
    self_made = any("/user@" in path for path in paths)
    jobs = [] if self_made else [job[1] or job[2] for job in map(_SLURM_JOB.search, paths) if job]
    v1 = next((path for _, controllers, path in lines if "memory" in controllers.split(",")), None)
    v2 = next((path for _, controllers, path in lines if not controllers), None)
    return Placement(
        containers=tuple(reversed(max(map(_CONTAINER_ID.findall, paths), key=len, default=[]))),
        slurm_job=jobs[0] if jobs else None,
        self_made=self_made,
        memory_path=v1 or v2,
        is_v1=v1 is not None,
    )
