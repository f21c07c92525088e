"""Jobs, idle time, and what a restart keeps. Sizes are GiB."""

import copy

import pytest

from bench_node import BenchNode, gib
from gpumemd.model import Owner
from gpumemd.sampling import readings
from gpumemd.sampling.host.records import HostJob, HostKill
from harness import pool

SLURM = Owner(user="ada", slurm_job="4242")


def only_job(node):
    [job] = [*node.engine.running_jobs()] or node.ended_jobs[-1:]
    return job


def test_a_jobs_figures_are_by_gpu_and_its_peak_is_of_the_sum():
    node = BenchNode(gpus=3)
    first = node.start("train.py", owner=SLURM, rank=0)
    second = node.start("train.py", owner=SLURM, job=first, rank=1)
    first.job.memory_bytes, first.job.limit_bytes = gib(8), gib(64)
    node.run(1)
    for gpu, process in enumerate((first, second)):
        node.hold(process, gib(30), gpu)
        node.busy[process.pid, gpu] = 0.8
        node.report(process, pools=[pool("pytorch", f"GPU-{gpu}", gib(29), gib(4), used_peak_bytes=gib(6))])
    node.hold(first, gib(0.5), gpu=2)
    node.run(360)
    node.hold(first, gib(10), gpu=0)
    node.hold(second, gib(45), gpu=1)
    node.report(second, pools=[pool("pytorch", "GPU-1", gib(44), gib(6))])
    assert only_job(node).running
    node.end(first, 0)
    node.end(second, 0)
    node.run(1)

    job = only_job(node)
    assert (job.running, job.ending, job.exit_status, job.ranks) == (False, "completed", 0, (0, 1))
    assert (job.peak_gpu_bytes, job.peak_host_bytes, job.host_limit_bytes) == (gib(60.5), gib(8), gib(64))
    assert [(each.peak_bytes, each.peak_live_bytes, each.needed_bytes, each.used) for each in job.gpus] == [
        (gib(30), gib(6), gib(7), True),
        (gib(45), gib(6), gib(7), True),
        (gib(0.5), None, gib(0.5), False),
    ]
    assert [each.mean_utilization_ratio for each in job.gpus] == [0.8, 0.8, 0]
    assert (job.gpu_hours, job.gib_hours) == pytest.approx((0.3, 6.05), rel=0.01)
    for words in (
        "7.0 GiB of 80.0 GiB on each of GPUs 0 and 1",
        "never used GPU 2",
        "12% of its limit of 64.0",
    ):
        assert words in job.summary
    assert [[each.peak_bytes for each in ended.peaks_by_gpu] for ended in node.exits] == [
        [gib(30), gib(0.5)],
        [gib(45)],
    ]


def test_a_slurm_jobs_later_step_goes_on_with_its_record():
    node = BenchNode()
    node.hold(step := node.start("first.py", owner=SLURM), gib(70))
    node.run(2)
    node.end(step, 0)
    node.run(60)
    node.hold(later := node.start("second.py", owner=SLURM, job=step), gib(5))
    node.run(2)
    node.end(later, 3)
    node.run(1)
    earlier, job = node.ended_jobs
    assert (job.id, job.peak_gpu_bytes, job.process_count, job.ending) == (earlier.id, gib(70), 2, "failed")


def test_another_users_many_jobs_do_not_cost_a_slurm_job_its_earlier_steps():
    node = BenchNode()
    node.hold(step := node.start("first.py", owner=SLURM), gib(70))
    node.end(step, 0)
    for number in range(300):
        node.run(1)
        node.hold(task := node.start("task.py", owner=Owner(user="bob", slurm_job=str(number))), gib(1))
        node.end(task, 0)
    node.run(1)
    assert len(node.engine.jobs.waiting) == 256
    node.hold(node.start("second.py", owner=SLURM, job=step), gib(5))
    assert only_job(node).peak_gpu_bytes == gib(70)


def test_a_process_that_comes_back_to_the_gpu_counts_once_and_keeps_its_peak():
    node = BenchNode()
    node.hold(process := node.start("notebook.py"), gib(20))
    node.show({})
    node.run(5)
    node.hold(process, gib(2))
    job = only_job(node)
    assert (job.process_count, [each.peak_gpu_bytes for each in job.processes]) == (1, [gib(20)])


def test_a_gpu_that_was_allocated_and_never_used_is_on_record():
    node, host = BenchNode(), HostJob("slurm:7", can_resume=True, ended=True)
    node.run(1)
    node.engine.jobs.allocate([(host, Owner(slurm_job="7"), node.engine.node.gpus[0])], node.engine.now)
    node.run(36)
    node.engine.jobs.allocate([], node.engine.now)
    node.run(1)
    [job] = node.ended_jobs
    assert (job.summary, job.gpu_hours, job.gpus[0].idle_seconds) == ("It never used GPU 0.", 0.01, 36)


def test_a_kill_by_the_hosts_oom_killer_is_an_incident_with_the_figures_before():
    node = BenchNode()
    node.hold(trainer := node.start("train.py", owner=SLURM), gib(79))
    trainer.job.memory_bytes = gib(7.9)
    node.run(2)
    worker = node.start("train.py", job=trainer)
    node.end(worker, 137)
    trainer.job.memory_bytes, trainer.job.kills = gib(2), [HostKill(worker, 1, gib(8), inferred=False)]
    node.run(1)
    node.end(trainer, 1)
    snapshot = node.run(3)
    [incident] = node.incidents
    assert (incident.kind, incident.pid, incident.owner) == ("host_oom", worker.pid, SLURM)
    assert (incident.used_bytes, incident.capacity_bytes) == (gib(7.9), gib(8))
    assert (only_job(node).ending, snapshot.last_ooms[0].cause) == ("out_of_host_memory", "host_oom")
    assert "host memory ran out, and its highest reading was 7.9 GiB" in only_job(node).summary


def test_a_busy_process_does_not_hide_its_users_idle_one():
    node, ada = BenchNode(gpus=2, idle_after=60), Owner(user="ada")
    notebook, busy, spread, unknown = (node.start(name, owner=ada) for name in "abcd")
    node.show({notebook: gib(50), busy: gib(2), spread: gib(3), unknown: gib(1)})
    node.hold(spread, gib(3), gpu=1)
    node.busy |= {(busy.pid, 0): 0.5, (spread.pid, 1): 0.9, (unknown.pid, 0): None}
    assert node.run(31).workloads[0].idle_memory_bytes == 0
    snapshot = node.run(70)
    assert [each.idle_seconds for each in snapshot.processes] == [100, 0, 0, None]
    assert [each.idle_memory_bytes for each in snapshot.workloads] == [gib(50), 0]
    assert (snapshot.workloads[1].byte_seconds, snapshot.workloads[1].busy_seconds) == (100 * gib(3), 90)
    node.busy[notebook.pid, 0] = 0.01
    assert node.run(1).processes[0].idle_seconds == 0


def test_a_workloads_peak_over_its_gpus_is_the_peak_of_the_sum():
    node = BenchNode(gpus=2)
    process = node.start("job")
    for gpu, size in ((0, 20), (1, 5), (0, 5), (1, 15)):
        node.hold(process, gib(size), gpu)
    assert node.run(1).workload_totals[0].gpu_memory_peak_bytes == gib(25)


def test_a_restart_keeps_the_peaks_and_idle_clocks_and_records_what_ended_meanwhile():
    before = BenchNode()
    stays, ends = before.start("stays"), before.start("ends")
    before.show({stays: gib(70), ends: gib(4)})
    before.hold(stays, gib(10))
    before.run(101)
    checkpoint, job_id = copy.deepcopy(before.engine.checkpoint()), before.run(0).processes[0].job_id

    node = BenchNode(clock=before.clock + 30)
    node.processes[stays.pid] = stays
    node.engine.restore(checkpoint, {stays.pid: stays})
    node.hold(stays, gib(10))
    assert node.run(2).processes[0].idle_seconds == 131
    job = only_job(node)
    assert (job.id, job.peak_gpu_bytes, job.unwatched_seconds, job.process_count) == (job_id, gib(70), 30, 1)
    assert "30 s of its life went unwatched" in job.summary
    assert [(each.name, each.peak_gpu_bytes) for each in node.ended_jobs] == [("ends", gib(4))]
    node.end(stays, 0)
    node.run(1)
    assert [(each.name, each.peak_gpu_bytes) for each in node.exits] == [("ends", gib(4)), ("stays", gib(70))]


def restarted(before, *alive):
    node = BenchNode(clock=before.clock + 3600)
    node.processes = {process.pid: process for process in alive}
    node.engine.restore(copy.deepcopy(before.engine.checkpoint()), node.processes)
    return node


def test_a_job_that_ended_unseen_is_not_said_to_have_completed():
    before = BenchNode()
    prepare = before.start("prepare.py", owner=SLURM)
    before.show({prepare: gib(1), before.start("train.py", job=prepare): gib(9)})
    before.end(prepare, 0)
    before.run(5)
    node = restarted(before)
    node.run(1)
    job = only_job(node)
    assert (job.running, job.ending, job.exit_status) == (False, None, None)
    assert "to run a kernel while it was watched. It ended while no daemon ran, so up to 1 h" in job.summary


def test_a_rank_that_ended_unseen_is_not_listed_as_running():
    before = BenchNode()
    stays = before.start("train.py")
    before.show({stays: gib(1), before.start("train.py", job=stays): gib(1)})
    before.run(1)
    node = restarted(before, stays)
    node.hold(stays, gib(1))
    node.run(1)
    assert [each.running for each in only_job(node).processes] == [True, False]


@pytest.mark.parametrize(
    ("failure", "unwatched"),
    [(readings.GpuFailed(0, "lost"), [20, None]), (readings.DriverFailed("not loaded"), [20, 20])],
)
def test_the_time_for_which_its_gpu_was_down_went_unwatched(failure, unwatched):
    node = BenchNode(gpus=2)
    for gpu in range(2):
        node.hold(node.start("train.py"), gib(1), gpu)
    node.run(1)
    node.clock += 20
    node.apply(failure)
    node.engine.refresh({})
    assert [job.unwatched_seconds for job in node.engine.running_jobs()] == unwatched


@pytest.mark.parametrize(("reserved_mark", "needed"), [(gib(29), 22), (gib(44), 7), (None, 7)])
def test_a_spike_is_needed_unless_it_was_the_cache(reserved_mark, needed):
    node = BenchNode()
    process = node.start("train.py")
    for size in (30, 45, 30):
        node.hold(process, gib(size))
        node.run(1)
    cached = pool("pytorch", "GPU-0", gib(29), gib(6), reserved_peak_bytes=reserved_mark)
    node.report(process, pools=[cached])
    node.run(3)
    assert only_job(node).gpus[0].needed_bytes == gib(needed)


@pytest.mark.parametrize(
    ("busy_by_second", "used"), [([0.03], False), ([0.9], True), ([0, 0, 0, 0, 0, 0.01], True)]
)
def test_making_a_context_is_no_use_of_a_gpu(busy_by_second, used):
    node = BenchNode()
    node.run(1)
    node.hold(process := node.start("notebook.py"), gib(2))
    for ratio in (*busy_by_second, 0, 0, 0):
        node.busy[process.pid, 0] = ratio
        node.run(1)
    assert only_job(node).gpus[0].used is used
