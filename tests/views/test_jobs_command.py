import json
import re
import socket
import subprocess

import pytest
from scenes import ESCAPES, address_of, another_node, crowd_out, end, hold, start_job, train
from terminal import Terminal

from gpumemd.units import GIB
from harness import GPUMEMD, gpumemd, wait_for


def jobs(daemon, *args):
    return gpumemd("jobs", "--url", daemon.url, *args)


def test_lists_and_filters_jobs(node, gpu, daemon):
    assert (jobs(daemon).stdout, jobs(daemon, "--json").stdout) == ("No job is on record.\n", "[]\n")
    ended = end(node, daemon, hold(daemon, gpu, start_job(node, "old.py", 1, uid=4321), 5))
    hold(daemon, gpu, start_job(node, "new.py", 2), 3)

    *_, first, second = jobs(daemon).stdout.splitlines()
    assert re.search(r"Slurm job 2 +new.py +root +running .* 3.0 GiB", first)
    assert re.search(rf"{ended['id']} +Slurm job 1 +old.py +4321 +ended .* 5.0 GiB", second)
    for flags in ("--ended", "--user 4321", "--slurm-job 1 --since 1h"):
        assert json.loads(jobs(daemon, "--json", *flags.split()).stdout) == [
            ended | {"node": socket.gethostname()}
        ]
    assert jobs(daemon, "--running", "--user", 4321).stdout == "No job matches.\n"
    newest = jobs(daemon, "--limit", 1)
    assert ("old.py" in newest.stdout, "There are more" in newest.stderr) == (False, True)


def test_reports_what_a_job_needed(node, gpu, daemon):
    record = end(node, daemon, train(node, gpu, daemon))
    report = jobs(daemon, "7\r\n").stdout
    assert report == jobs(daemon, record["id"].upper()).stdout
    assert report.startswith("Slurm job 7  train.py  ended\nSIMULATED")
    assert record["summary"] in report
    assert re.search(r"0  \S{30} +22.0 GiB +20.0 GiB +50.0 GiB +79.5 GiB +\d+%", report)
    missing = jobs(daemon, 8)
    assert (missing.returncode, missing.stdout, missing.stderr) == (1, "", "gpumemd: there is no job '8'\n")


def test_a_pods_name_gives_its_latest_record_and_tells_of_the_others(node, gpu, daemon):
    for namespace, gib in (("old", 1), ("new", 2)):
        pid = node.start_process("serve", cgroup=node.start_pod(namespace, "chat-0", "main"))
        end(node, daemon, hold(daemon, gpu, pid, gib))
    latest = jobs(daemon, "chat-0")
    assert latest.stdout.startswith("pod new/chat-0")
    assert "`gpumemd jobs --pod chat-0` lists 1 other record." in latest.stderr
    assert json.loads(jobs(daemon, "old/chat-0", "--json").stdout)["peak_gpu_bytes"] == GIB


def test_has_only_its_own_incidents_and_fits_a_terminal(node, gpu, daemon):
    incident = crowd_out(node, gpu, daemon, script=ESCAPES)
    for args in ([], ["4242"], ["4243"]):
        with Terminal("jobs", "--url", daemon.url, *args) as terminal:
            assert terminal.exit_status() == 0
            assert (incident["id"] in terminal.screen) == (args == ["4242"])
            assert "\x07" not in terminal.output
            assert max(map(len, terminal.screen.splitlines())) <= 80


def test_waits_for_the_end_but_no_longer_than_it_was_told(node, gpu, daemon):
    pid = hold(daemon, gpu, start_job(node, "train.py", 7), 1)
    command = [*GPUMEMD, "jobs", "7", "--url", daemon.url, "--json", "--wait", "1m"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as patient:
        assert json.loads(jobs(daemon, 7, "--json", "--wait", "2s").stdout)["running"]
        node.end_process(pid)
        assert not json.load(patient.stdout)["running"]


def test_one_report_over_several_nodes(node, gpu, daemon, scratch, cleanup):
    far_node, far_gpu, far = another_node(scratch, cleanup)
    near_pid = hold(daemon, gpu, start_job(node, "train.py", 7, rank=0), 10)
    far_pid = hold(far, far_gpu, start_job(far_node, "train.py", 7, rank=1), 20)
    wait_for(lambda: far.get("/v1/jobs/7")["gpu_hours"])
    parts = [end(node, daemon, near_pid), end(far_node, far, far_pid)]
    again = daemon.url.replace("127.0.0.1", "localhost")

    whole = json.loads(jobs(daemon, 7, "--url", far.url, "--url", again, "--json").stdout)
    assert [part["peak_gpu_bytes"] for part in whole["nodes"]] == [10 * GIB, 20 * GIB]
    assert (whole["ranks"], whole["process_count"], whole["ended_at"]) == ([0, 1], 2, parts[1]["ended_at"])
    for total in ("gpu_hours", "gib_hours"):
        assert whole[total] == pytest.approx(parts[0][total] + parts[1][total])
    assert "peak_gpu_bytes" not in whole
    report = jobs(daemon, 7, "--url", far.url).stdout
    assert re.search(rf"{address_of(far)} +{parts[1]['id']} +ended +20.0 GiB", report)
    assert "30.0 GiB" not in report

    far.stop()
    partial = jobs(daemon, 7, "--url", far.url)
    assert partial.returncode == 3
    assert f"No answer from {address_of(far)}" in partial.stdout
    assert parts[0]["summary"] in partial.stdout
