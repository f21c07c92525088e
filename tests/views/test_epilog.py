"""deploy/slurm/epilog, run as Slurm runs it: as root, with no PATH."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from scenes import end, hold, start_job

from harness import GPUMEMD

pytestmark = pytest.mark.root

EPILOG = Path(__file__).parents[2] / "deploy" / "slurm" / "epilog"
NOBODY = 65534
REPORT = "gpumemd-7-node7.txt"


class Slurm:
    """Its `logger` writes to a file."""

    def __init__(self, scratch, daemon):
        self.work, self._syslog, programs = scratch / "-work $(dir)\n", scratch / "syslog", scratch / "bin"
        self.work.mkdir()
        os.chown(self.work, NOBODY, NOBODY)
        self._syslog.touch()
        programs.mkdir()
        scripts = {
            "gpumemd": f'exec {shlex.join(GPUMEMD)} "$@"',
            "logger": f'if [ $# -gt 2 ]; then echo "$3"; else cat; fi >>{self._syslog}',
        }
        for name, script in scripts.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        self._env = {
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_UID": str(NOBODY),
            "SLURM_JOB_WORK_DIR": str(self.work),
            "SLURMD_NODENAME": "node7",
            "GPUMEMD_BIN": str(programs),
            "GPUMEMD_URL": daemon.url,
            "GPUMEMD_EPILOG_TIMEOUT": "60s",
        }

    def start_epilog(self, **env):
        return subprocess.Popen(EPILOG, env=self._env | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def finish(self, epilog):
        """Returns what it logged."""
        assert (epilog.communicate()[0], epilog.returncode) == (b"", 0)
        return self._syslog.read_text()

    def epilog(self, **env):
        return self.finish(self.start_epilog(**env))


@pytest.fixture
def slurm(scratch, daemon):
    return Slurm(scratch, daemon)


@pytest.fixture
def pid(node, gpu, daemon):
    return hold(daemon, gpu, start_job(node, "train.py", 7, uid=NOBODY), 5)


def test_waits_for_the_record_to_close_and_gives_the_report_to_the_user(node, slurm, pid):
    patient = slurm.start_epilog(GPUMEMD_EPILOG_WAIT="1m")
    assert slurm.epilog(GPUMEMD_EPILOG_WAIT="1s") == ""
    assert "train.py  running" in (slurm.work / REPORT).read_text()
    node.end_process(pid)
    assert slurm.finish(patient) == ""
    (report,) = slurm.work.iterdir()
    assert report.read_text().startswith("Slurm job 7  train.py  ended\n")
    assert (report.stat().st_uid, report.stat().st_gid, report.stat().st_mode & 0o777) == (
        NOBODY,
        NOBODY,
        0o600,
    )


def test_writes_only_where_the_user_may(node, daemon, slurm, pid, scratch):
    end(node, daemon, pid)
    (roots := scratch / "roots").mkdir()
    (roots / "precious").write_text("kept")
    for in_the_way in (
        lambda path: path.symlink_to(roots / "precious"),
        lambda path: path.symlink_to(roots),
        os.mkfifo,
    ):
        in_the_way(slurm.work / REPORT)
        assert slurm.epilog() == ""
        assert (slurm.work / REPORT).read_text().startswith("Slurm job 7")
        (slurm.work / REPORT).unlink()

    (slurm.work / "link").symlink_to(roots)
    assert "Permission denied" in slurm.epilog(SLURM_JOB_WORK_DIR=str(slurm.work / "link"))
    assert [(path.name, path.read_text()) for path in roots.iterdir()] == [("precious", "kept")]


def test_never_fails_or_holds_the_node(daemon, slurm):
    assert slurm.epilog() == ""  # A job that used no GPU.
    assert "SLURM_JOB_UID" in slurm.epilog(SLURM_JOB_UID="")
    daemon.process.send_signal(signal.SIGSTOP)
    assert "not saved in time" in slurm.epilog(GPUMEMD_EPILOG_TIMEOUT="1s")
    daemon.stop()
    assert "no daemon answers" in slurm.epilog()
    assert list(slurm.work.iterdir()) == []
