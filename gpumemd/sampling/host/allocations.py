"""The directory in which a scheduler's prolog says which job has which GPU, as dcgm-exporter reads it.

Each file is named after a GPU or a MIG instance, and has a job's ID on each line.
"""

import os
import re

from gpumemd.sampling.host.cgroups import parse_cgroups
from gpumemd.sampling.host.procfs import ProcFs

_JOB_ID = re.compile(r"[\w.+\[\]-]{1,64}")
_MOST_FILES = 256
_MOST_JOBS_PER_GPU = 64
_MOST_CHARACTERS = 8192


def read_allocations(directory: str) -> dict[str, list[str]]:
    """Job IDs by file name. Raises `OSError` if the directory or one of its files cannot be read."""
    with os.scandir(directory) as entries:
        files = [entry for entry in entries if entry.is_file()][:_MOST_FILES]
    return {file.name: _read_ids(file.path) for file in files}


def _read_ids(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            words = file.read(_MOST_CHARACTERS).split()
    except FileNotFoundError:  # An epilog has just removed it.
        return []
    return list(filter(_JOB_ID.fullmatch, words))[:_MOST_JOBS_PER_GPU]


def find_job_processes(procfs: ProcFs) -> dict[str, int]:
    """The first PID of each Slurm job's user. Slurm's own processes in a job are root's."""
    pids: dict[str, int] = {}
    for pid in sorted(procfs.pids()):
        if (job := parse_cgroups(procfs.cgroups(pid)).slurm_job) and job not in pids and procfs.uid(pid):
            pids[job] = pid
    return pids
