"""The short cuts by which real processes are read again and again."""

import os
import resource
import time

import pytest

from gpumemd.sampling.host import forest as forest_module
from gpumemd.sampling.host.forest import Forest
from gpumemd.sampling.host.owners import Owners
from gpumemd.sampling.host.procfs import ProcFs
from gpumemd.sampling.host.table import ProcessTable
from gpumemd.units import MIB
from harness import wait_for


@pytest.mark.parametrize("most_unlisted", [0, 10_000])
def test_new_children_are_found_and_threads_are_none(most_unlisted, job, monkeypatch):
    monkeypatch.setattr(forest_module, "_MOST_UNLISTED_PIDS", most_unlisted)
    forest, worker, children = Forest(ProcFs()), job("import subprocess, threading, time"), set()
    for _ in range(3):
        forest.refresh()
        worker.do("threading.Thread(target=time.sleep, args=[60], daemon=True).start()")
        children.add(worker.value("subprocess.Popen(['sleep', '5']).pid"))
        forest.refresh()
        assert set(forest.descendants([os.getpid()])) >= {worker.pid, *children}
        assert set(forest.descendants([worker.pid])) == children
        threads = set(map(int, os.listdir(f"/proc/{worker.pid}/task"))) - {worker.pid}
        assert threads.isdisjoint(forest.descendants([os.getpid()]))


class ScriptedProcFs(ProcFs):
    def __init__(self):
        self.parents, self.last, self.listings = {10: 1}, 100, 0
        self._stat = ProcFs().stat(os.getpid())

    def last_pid(self):
        return self.last

    def pids(self):
        self.listings += 1
        return set(self.parents)

    def stat(self, pid):
        parent = self.parents.get(pid)
        return self._stat._replace(parent=parent, start_ticks=parent) if parent else None


def test_proc_is_listed_only_when_the_new_pids_are_many_or_unknown():
    forest = Forest(procfs := ScriptedProcFs())
    forest.refresh()
    procfs.last = 101  # Its process does not show yet.
    forest.refresh()
    for pid, last, listings in [(101, 101, 1), (105, 106, 1), (500, 900, 2), (20, 20, 3), (21, None, 4)]:
        procfs.parents[pid], procfs.last = 10, last
        forest.refresh()
        assert (pid in forest.descendants([10]), procfs.listings) == (True, listings)


@pytest.mark.parametrize(("earlier_last", "last"), [(100, 102), (100, 5000), (30_000, 102)])
def test_a_reused_pid_has_its_own_parent(earlier_last, last):
    forest = Forest(procfs := ScriptedProcFs())
    procfs.parents |= {101: 10, 102: 1}
    procfs.last = earlier_last
    forest.refresh()
    procfs.parents |= {101: 1, 102: 10}
    procfs.last = last
    forest.refresh()
    assert list(forest.descendants([10])) == [102]


def test_a_followed_stat_shows_each_change_and_the_end(job):
    worker = job()
    file = ProcFs().follow_stat(worker.pid)
    before = wait_for(lambda: (stat := file.read()) is file.read() and stat)
    worker.do(f"held = b'x' * {64 * MIB}")
    assert file.read().rss_bytes > before.rss_bytes + 60 * MIB
    worker.finish()
    assert file.read() is None


def test_followed_stats_leave_most_descriptors_to_others(cleanup):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    resource.setrlimit(resource.RLIMIT_NOFILE, (800, limits[1]))
    before = len(os.listdir("/proc/self/fd"))
    files = [ProcFs().follow_stat(os.getpid()) for _ in range(1000)]
    assert len(os.listdir("/proc/self/fd")) <= before + 50
    assert all(file.read().parent == os.getppid() for file in files)
    for file in files:
        file.close()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_title_that_is_set_late_becomes_the_name(job, monkeypatch):
    monkeypatch.setattr("gpumemd.sampling.host.process._RENAME_SECONDS", 0.05)
    table, worker = ProcessTable(ProcFs(), Owners("/nonexistent")), job("import ctypes, time")
    process, quiet_until = table.find(worker.pid, on_gpu=True), time.monotonic() + 0.3
    wait_for(lambda: table.refresh([process], []) or time.monotonic() > quiet_until)
    worker.do("""
        start, end = map(int, open("/proc/self/stat").read().split()[47:49])
        ctypes.memmove(start, b"VLLM::Worker".ljust(end - start, b"\\0"), end - start)
        sum(range(5_000_000))
    """)
    wait_for(lambda: table.refresh([process], []) or process.name == "VLLM::Worker")
