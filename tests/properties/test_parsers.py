"""Cgroup paths, /proc, command lines, quantities and reports."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumemd.errors import Refusal
from gpumemd.quantities import parse_duration, parse_size
from gpumemd.reports import Report, SocketMessage, parse
from gpumemd.sampling.host.cgroups import parse_cgroups
from gpumemd.sampling.host.names import parse_script
from gpumemd.sampling.host.procfs import PAGE_BYTES, parse_stat

CONTAINER_PATHS = [
    "/kubepods/burstable/pod{uid}/{id}",
    "/kubepods.slice/kubepods-pod{unit}.slice/cri-containerd-{id}.scope",
    "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{unit}.slice/crio-{id}.scope",
    "/kubepods.slice/kubepods-pod{unit}.slice/crio-{id}.scope/container",
    "/system.slice/containerd.service/kubepods-burstable-pod{unit}.slice:cri-containerd:{id}",
    "/docker/{id}",
    "/docker/" + "0" * 64 + "/kubepods/pod{uid}/{id}",
    "/system.slice/docker-{id}.scope",
    "/machine.slice/libpod-{id}.scope",
]
SLURM_PATHS = [
    "/slurm/uid_1000/job_{job}/step_0",
    "/slurm_node7/uid_1000/job_{job}",
    "/system.slice/slurmstepd.scope/job_{job}/step_batch/user/task_0",
    "/system.slice/node7_slurmstepd.scope/job_{job}/step_0/user/task_0",
]
FILES = st.sampled_from(
    ["0::{}\n", "0::/../..{}\n", "12:pids:/\n4:cpu,cpuacct:{}\n1:name=systemd:/init.scope\n0::/\n"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from([*SocketMessage.model_fields, "gpu", "used_bytes", "reserved_bytes"]), inner
        )
    ),
    max_leaves=10,
)


@given(st.sampled_from(CONTAINER_PATHS), FILES, st.uuids(), st.binary(min_size=32, max_size=32))
def test_every_runtimes_container_is_found(path, file, uid, raw_id):
    text = file.format(path.format(uid=uid, unit=str(uid).replace("-", "_"), id=raw_id.hex()))
    placement = parse_cgroups(text)
    assert (placement.containers[0], placement.slurm_job) == (raw_id.hex(), None)


@given(st.sampled_from(SLURM_PATHS), FILES, st.integers(1, 2**32))
def test_every_slurm_layouts_job_is_found(path, file, job):
    placement = parse_cgroups(file.format(path.format(job=job)))
    assert (placement.containers, placement.slurm_job) == ((), str(job))


@pytest.mark.parametrize(
    ("path", "job"),
    [
        ("/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0", "sEKNKTV3WPV500"),
        ("/system.slice/slurmstepd.scope/system", None),
        ("/user.slice/user-1000.slice/user@1000.service/slurmstepd.scope/job_1/step_0", None),
    ],
)
def test_sluids_count_and_imitations_do_not(path, job):
    assert parse_cgroups(f"0::{path}\n").slurm_job == job


@given(st.text())
def test_no_cgroup_text_yields_what_it_does_not_hold(text):
    placement = parse_cgroups(text)
    assert all(found in text for found in (*placement.containers, placement.slurm_job) if found)


@given(st.text(max_size=15), st.integers(0, 2**40), st.integers(0, 2**30))
def test_no_command_name_shifts_the_fields_of_stat(command, start, pages):
    stat = parse_stat(f"7 ({command}) S 3 {'0 ' * 17}{start} 99 {pages} 0 0\n")
    assert (stat.command, stat.parent, stat.start_ticks, stat.rss_bytes) == (
        command,
        3,
        start,
        pages * PAGE_BYTES,
    )


OPTIONS = st.lists(
    st.sampled_from(
        [
            ["-u"],
            ["-OO"],
            ["-W", "SECRET"],
            ["-WSECRET"],
            ["-uX", "SECRET"],
            ["--check-hash-based-pycs", "SECRET"],
        ]
    )
)
PROGRAMS = st.sampled_from(
    [
        (["/home/SECRET/train.py"], "train.py"),
        (["-m", "vllm.serve"], "vllm.serve"),
        (["-umvllm.serve"], "vllm.serve"),
        (["-c", "SECRET"], None),
        (["-ucSECRET"], None),
        (["-"], None),
    ]
)


@given(st.sampled_from(["python", "/opt/bin/python3.13t"]), OPTIONS, PROGRAMS, st.lists(st.text()))
def test_only_the_script_or_module_gets_out(python, options, program, arguments):
    words, name = program
    assert (
        parse_script([python, *(word for option in options for word in option), *words, *arguments]) == name
    )
    assert parse_script(["ffmpeg", *words, *arguments]) is None


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("20ms", 0.02), ("1.5", 1.5), (" 2M\r\n", 120), ("1h 30m", 5400), ("5 s", 5), ("0", 0)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("1.5GiB", 3 << 29), ("2g", 2 << 30), ("2 GB\n", 2 * 10**9)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@given(st.text("0123456789.-e msdgibnaf", max_size=8), st.sampled_from([parse_duration, parse_size]))
def test_a_quantity_is_finite_and_not_negative_or_is_named_in_the_error(text, parser):
    try:
        outcome = 0 <= parser(text) < 1e30
    except ValueError as error:
        outcome = repr(text) in str(error)
    assert outcome


@given(JSON.map(lambda value: json.dumps(value).encode()) | st.binary())
def test_any_bytes_are_a_report_or_a_refusal_that_can_be_sent(data):
    try:
        outcome = isinstance(parse(SocketMessage, data), Report)
    except Refusal as refusal:
        outcome = refusal.status == 422 and b": " in str(refusal).encode()
    assert outcome


@given(st.text(min_size=1, max_size=200), st.lists(st.integers(0, 2**53), min_size=2, max_size=2), st.uuids())
def test_a_good_report_keeps_its_values(name, sizes, uuid):
    pool = {"name": name, "gpu": f"GPU-{uuid}", "reserved_bytes": max(sizes), "used_bytes": min(sizes)}
    [parsed] = parse(Report, json.dumps({"pools": [pool]}).encode()).pools
    assert parsed.model_dump(exclude_none=True) == pool
