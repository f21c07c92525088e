"""The directory in which a scheduler's prolog says which job has which GPU, as dcgm-exporter reads it.

Each file is named after a GPU's index or UUID, and has a job's ID on each line.
"""

import os
import re

from gpumemd.sampling.host.procfs import read_text

_JOB_ID = re.compile(r"[\w.+\[\]-]{1,64}")
_MOST_FILES = 256
_MOST_JOBS_PER_GPU = 64


def read_allocations(directory: str) -> dict[str, list[str]]:
    """Job IDs by file name. Raises `OSError` if the directory cannot be listed."""
    with os.scandir(directory) as entries:
        files = [entry for entry in entries if entry.is_file()][:_MOST_FILES]
    lines = {file.name: (read_text(file.path) or "").removeprefix("\ufeff").split() for file in files}
    return {name: list(filter(_JOB_ID.fullmatch, ids))[:_MOST_JOBS_PER_GPU] for name, ids in lines.items()}
