"""The panels' values in a scene whose answers are known.

Node a has a pod on two GPUs. A Slurm job spans a and b, and b's daemon restarts. Node m is in MIG mode.
"""

import contextlib
from types import SimpleNamespace

import pynvml
import pytest
from deploy_tools import private_network
from panel_queries import shown
from scenes import Scene

from gpumemd.units import GIB

pytestmark = pytest.mark.timeout(300)

POD, JOB, SERVER = "research llm-0 trainer", "42 nobody", "serving small-0 server"


def play(scene):
    a, b, m = map(scene.add_node, "abm")
    first, second, third, remote = a.add_gpu(), a.add_gpu(), a.add_gpu(), b.add_gpu()
    split = m.add_gpu()
    left, right = split.add_mig_instance(10 * GIB), split.add_mig_instance(20 * GIB)
    split.fail(pynvml.NVML_ERROR_NO_PERMISSION, "MemoryInfo")  # As for any unprivileged reader.
    trainer = a.start_process("python3", cgroup=a.start_pod("research", "llm-0", "trainer"))
    in_slurm = {"uid": 65534, "cgroup": "/slurm/uid_65534/job_42/step_0"}
    ranks = a.start_process("python3", **in_slurm), b.start_process("python3", **in_slurm)
    servers = [m.start_process("python3", cgroup=m.start_pod("serving", "small-0", "server")) for _ in "lr"]

    def hold(*sizes):
        places = [(first, trainer), (second, trainer), (third, ranks[0]), (remote, ranks[1])]
        for (gpu, pid), size in zip([*places, (left, servers[0]), (right, servers[1])], sizes, strict=True):
            gpu.hold(pid, size * GIB, busy=50)

    hold(20, 5, 30, 10, 9, 2)
    for name in "abm":
        scene.start(name)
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

    where = {"job": "gpumemd", "instance": "a", "gpu": "1", "uuid": second.uuid}
    scene.set("gpumemd_gpu_ecc_errors_total", 3, kind="uncorrected", **where)
    scene.set("gpumemd_gpu_row_remap_pending", 1, **where)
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
    assert in_gib(table["Held"]) == {f"a {POD}": 20, f"a {JOB}": 10, f"b {JOB}": 20, f"m {SERVER}": 9}
    assert in_gib(table["Recent peak"]) == {f"a {POD}": 25, f"a {JOB}": 30, f"b {JOB}": 20, f"m {SERVER}": 11}


def test_a_peak_that_only_the_daemon_knows_counts_too(times):
    assert in_gib(shown("fleet/Largest workloads", times.end)["Recent peak"])[f"a {JOB}"] == 30


def test_a_job_on_two_nodes_has_a_total(times):
    expected = {"Held": 30 * GIB, "Recent peak": 40 * GIB, "Nodes": 2, "GPUs": 2}
    assert shown("fleet/Slurm jobs", times.shifted) == {name: {JOB: each} for name, each in expected.items()}


def test_the_peaks_of_two_mig_instances_are_not_added(times):
    (peaks,) = shown("node/Workload peak", times.shifted, instance="m").values()
    assert in_gib(peaks) == {f"0 {SERVER}": 11}


def test_a_mig_node_counts_in_the_totals(times):
    assert shown("fleet/Used", times.end) == {"": {"": 59 * GIB}}
    assert shown("node/Free", times.end, instance="m") == {"": {"": 21 * GIB}}
    nodes = shown("fleet/Nodes", times.end)
    assert in_gib(nodes["Used"]) == {"a": 30, "b": 20, "m": 9}
    assert nodes["Most free on a GPU"]["m"] == 14 * GIB
    assert nodes["Fullest GPU's peak"]["m"] == 0.3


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


def test_only_faulty_gpus_are_listed_for_the_fleet(times):
    table = shown("fleet/Faulty GPUs", times.end)
    assert table["Uncorrected ECC errors"] == {"1 a": 3, "0 b": 0}
    assert table["Remap pending"] == {"1 a": 1, "0 b": 0}
    assert table["Xid errors"] == {"1 a": 0, "0 b": 2}
    assert shown("node/Hardware", times.end, instance="a")["Remap pending"] == {"0 a": 0, "1 a": 1, "2 a": 0}


def test_only_pods_with_unused_gpus_are_listed(times):
    expected = {"Unused now": 3, "Never used": 2, "Allocated": 4}
    table = shown("fleet/Allocated and unused GPUs", times.end)
    assert table == {name: {"a research lazy": count} for name, count in expected.items()}
