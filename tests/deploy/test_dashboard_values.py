"""The panels' values in a scene whose answers are known.

Node a has a pod on two GPUs. A Slurm job spans a and b, and b's daemon restarts. Node m is in MIG mode.
On b, the job leaves a second GPU unused, and a user has an idle notebook beside a busy process.
"""

import contextlib
from types import SimpleNamespace

import pynvml
import pytest
from deploy_tools import private_network
from panel_queries import shown
from scenes import Scene

from gpumemd.units import GIB
from harness import wait_for

pytestmark = pytest.mark.timeout(300)

POD, JOB, SERVER = "research llm-0 trainer", "42 nobody", "serving small-0 server"
USER = "4321"
GROWTH, LAST_OOM = "process_gpu_memory_growth_bytes_per_second", "workload_last_oom_timestamp_seconds"


def play(scene):
    a, b, m = map(scene.add_node, "abm")
    first, second, third, remote = a.add_gpu(), a.add_gpu(), a.add_gpu(), b.add_gpu()
    split = m.add_gpu()
    left, right = split.add_mig_instance(10 * GIB), split.add_mig_instance(20 * GIB)
    split.fail(pynvml.NVML_ERROR_NO_PERMISSION, "MemoryInfo")  # As for any unprivileged reader.
    a.set_host_memory(pod := a.start_pod("research", "llm-0", "trainer"), 12 * GIB, limit=16 * GIB)
    trainer = a.start_process("python3", cgroup=pod)
    in_slurm = {"uid": 65534, "cgroup": "/slurm/uid_65534/job_42/step_0"}
    ranks = a.start_process("python3", **in_slurm), b.start_process("python3", **in_slurm)
    servers = [m.start_process("python3", cgroup=m.start_pod("serving", "small-0", "server")) for _ in "lr"]
    _, shared = b.add_gpu(), b.add_gpu()
    shared.hold(b.start_process("python3", "notebook.py", uid=4321), 50 * GIB)
    shared.hold(b.start_process("python3", "train.py", uid=4321), 2 * GIB, busy=90)

    def hold(*sizes):
        places = [(first, trainer), (second, trainer), (third, ranks[0]), (remote, ranks[1])]
        for (gpu, pid), size in zip([*places, (left, servers[0]), (right, servers[1])], sizes, strict=True):
            gpu.hold(pid, size * GIB, busy=0 if gpu is second else 50)

    hold(20, 5, 30, 10, 9, 2)
    for name in "abm":
        scene.start(name)
    for gpu in (0, 1):
        scene.allocate("b", gpu, job=42)
    for name, pid in (("a", trainer), ("b", ranks[1])):  # By then the idle clocks are past their limit.
        wait_for(lambda name=name, pid=pid: scene.daemons[name].scrape().series(GROWTH, pid=pid))
    scene.pass_minutes(1)
    remote.raise_xid(79)
    scene.daemons["b"].wait_for_metric("xid_events_total", 1, gpu=0)
    scene.pass_minutes(10)

    # Each job's peaks on its two GPUs come at different moments.
    hold(5, 15, 10, 20, 3, 6)
    shifted = scene.pass_minutes(1)

    scene.stop("b")
    away = scene.pass_minutes(1)
    scene.start("b")
    scene.pass_minutes(1)
    remote.raise_xid(79)
    scene.daemons["b"].wait_for_metric("xid_events_total", 1, gpu=0)

    second.uncorrected_ecc_errors, second.row_remap_pending = 3, True
    first.raise_xid(13)
    for name, pid, gpu, fatal in (("b", ranks[1], remote, True), ("a", trainer, first, False)):
        failure = {"gpu": gpu.uuid, "requested_bytes": 99 * GIB, "fatal": fatal}
        scene.daemons[name].put("job", pid=pid, ooms=[failure])
        wait_for(lambda name=name: scene.daemons[name].scrape().series(LAST_OOM))
    scene.daemons["a"].wait_for_metric("gpu_row_remap_pending", 1, gpu=1)
    long_ago = {"job": "gpumemd", "instance": "a", "user": "4321", "cause": "leak", "outcome": "fatal"}
    scene.set(f"gpumemd_{LAST_OOM}", scene.now - 7200, **long_ago)
    for pod, (allocated, unused, never) in {"llm-0": (2, 0, 0), "lazy": (4, 3, 2)}.items():
        owner = {"instance": "a", "namespace": "research", "pod": pod}
        scene.set("pod:gpumemd_gpus_allocated:sum", allocated, **owner)
        scene.set("pod:gpumemd_gpus_unused:sum", unused, **owner)
        scene.set("pod_uid:gpumemd_gpus_never_used:min", never, uid="1", **owner)
    return SimpleNamespace(shifted=shifted, away=away, end=scene.pass_minutes(5))


@pytest.fixture(scope="module")
def times(tmp_path_factory):
    with private_network(), contextlib.ExitStack() as cleanup:
        scene = Scene(tmp_path_factory.mktemp("scene"), cleanup)
        times = play(scene)
        with scene.served():
            yield times


def in_gib(values):
    return {row: size / GIB for row, size in values.items()}


def test_a_pods_peak_is_the_most_that_it_held_at_once(times):
    table = shown("fleet/Largest workloads", times.shifted)
    rows = f"a {POD}", f"a {JOB}", f"b {JOB}", f"m {SERVER}", f"b {USER}"
    assert in_gib(table["Held"]) == dict(zip(rows, (20, 10, 20, 9, 52), strict=True))
    assert in_gib(table["Recent peak"]) == dict(zip(rows, (25, 30, 20, 11, 52), strict=True))


def test_a_peak_that_only_the_daemon_knows_counts_too(times):
    assert in_gib(shown("fleet/Largest workloads", times.end)["Recent peak"])[f"a {JOB}"] == 30


def test_a_job_on_two_nodes_has_a_total(times):
    expected = {"Held": 30 * GIB, "Recent peak": 40 * GIB, "Host memory": 2 * GIB, "Nodes": 2, "GPUs": 2}
    assert shown("fleet/Slurm jobs", times.shifted) == {name: {JOB: each} for name, each in expected.items()}


def test_the_peaks_of_two_mig_instances_are_not_added(times):
    (peaks,) = shown("node/Workload peak", times.shifted, instance="m").values()
    assert in_gib(peaks) == {f"0 {SERVER}": 11}


def test_a_mig_node_counts_in_the_totals(times):
    assert shown("fleet/Used", times.end) == {"": {"": 111 * GIB}}
    assert shown("node/Free", times.end, instance="m") == {"": {"": 21 * GIB}}
    nodes = shown("fleet/Nodes", times.end)
    assert in_gib(nodes["Used"]) == {"a": 30, "b": 72, "m": 9}
    assert nodes["Most free on a GPU"]["m"] == 14 * GIB
    assert nodes["Fullest GPU's peak"]["m"] == 0.3
    (used,) = shown("node/Used", times.end, instance="m").values()
    assert {word: size / GIB for row, size in used.items() for word in row.split() if "g." in word} == {
        "1g.10gb": 3,
        "1g.20gb": 6,
    }


@pytest.mark.parametrize(
    ("chosen", "rows"),
    [
        ({"namespace": "research"}, {f"a {POD}"}),
        ({"namespace": "(research|serving)"}, {f"a {POD}", f"m {SERVER}"}),
        ({"user": "nobody"}, {f"a {JOB}", f"b {JOB}"}),
    ],
)
def test_the_filters_choose_workloads(times, chosen, rows):
    table = shown("fleet/Largest workloads", times.end, **chosen)
    assert table["Held"].keys() == table["Recent peak"].keys() == rows


def test_on_a_node_they_choose_processes_and_leave_the_ledger_whole(times):
    chosen = {"instance": "a", "user": "nobody"}
    assert list(shown("node/Processes", times.end, **chosen)["Held"].values()) == [10 * GIB]
    assert [in_gib(each) for each in shown("node/Held", times.end, **chosen).values()] == [{f"2 {JOB}": 10}]
    assert sum(each.get("", 0) for each in shown("node/GPU $gpu", times.end, **chosen).values()) == 240 * GIB


def test_a_restart_shows_as_a_node_down_and_loses_no_count(times):
    assert shown("fleet/Nodes down", times.away) == {"": {"": 1}}
    assert shown("fleet/Nodes down", times.end) == {"": {"": 0}}
    assert shown("fleet/Nodes", times.end)["Xid errors"]["b"] == 2


def test_an_idle_notebook_is_listed_over_a_restart_and_a_pod_that_is_busy_on_its_other_gpu_is_not(times):
    before, after = (shown("fleet/Held by idle workloads", at) for at in (times.shifted, times.end))
    assert before["Held"] == after["Held"] == {f"b {USER}": 50 * GIB}
    assert 5 <= before["Idle for"][f"b {USER}"] < after["Idle for"][f"b {USER}"]
    assert shown("fleet/Held idle", times.end) == {"": {"": 50 * GIB}}
    idle_for = shown("node/Processes", times.end, instance="b", user=USER)["Idle for"]
    assert sorted(idle_for.values()) == [0, after["Idle for"][f"b {USER}"]]


def test_host_memory_is_shown_against_its_limit(times):
    expected = {"Of its limit": 0.75, "Host memory": 12 * GIB, "Host limit": 16 * GIB}
    table = shown("fleet/Nearest to their host limit", times.end)
    assert table == {name: {f"a {POD}": each} for name, each in expected.items()}
    used, limits = shown("node/Workloads' host memory", times.end, instance="a").values()
    assert (in_gib(used), in_gib(limits)) == ({POD: 12, JOB: 1}, {POD: 16})


def test_only_the_fatal_ooms_of_the_time_range_are_shown(times):
    assert list(shown("fleet/Recent OOMs", times.end)["Last"]) == [f"too_large 0 b fatal {JOB}"]
    assert shown("fleet/OOMs", times.end) == {"": {"": 1}}
    assert shown("fleet/OOMs", times.end, namespace="research") == {"": {"": 0}}


def test_only_faulty_gpus_are_listed_for_the_fleet_and_a_jobs_xid_is_no_fault(times):
    table = shown("fleet/Faulty GPUs", times.end)
    assert table["Uncorrected ECC errors"] == {"1 a": 3, "0 b": 0}
    assert table["Remap pending"] == {"1 a": 1, "0 b": 0}
    assert table["Xid errors"] == {"1 a": 0, "0 b": 2}
    assert list(table["Last hardware Xid"]) == ["0 b"]
    assert shown("node/Hardware", times.end, instance="a")["Remap pending"] == {"0 a": 0, "1 a": 1, "2 a": 0}


def test_xids_have_their_meaning(times):
    assert shown("fleet/Recent Xids", times.end)["Last"].keys() == {
        "13 0 a job a kernel faulted, as on an access out of bounds",
        "79 0 b hardware the GPU can no longer be reached on its bus",
    }


def test_only_pods_and_slurm_jobs_with_unused_gpus_are_listed(times):
    expected = {"Unused now": (3, 1), "Never used": (2, 1), "Allocated": (4, 2)}
    assert shown("fleet/Allocated and unused GPUs", times.end) == {
        name: {"a research lazy": pod, f"b {JOB}": job} for name, (pod, job) in expected.items()
    }
    assert shown("fleet/Allocated and unused GPUs", times.end, user="nobody")["Allocated"] == {f"b {JOB}": 2}


def test_unused_gpus_add_up_to_hours(times):
    """Three GPUs for five minutes, and one for all but the minute of the restart."""
    hours = shown("fleet/Use by owner", times.end)["Unused GPU-hours"]
    assert hours == pytest.approx({"research": 3 * 5 / 60, "nobody": 18 / 60})
