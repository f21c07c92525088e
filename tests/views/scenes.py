"""States of a node that all three views must show."""

from dataclasses import replace

import pynvml

from gpumemd import model
from gpumemd.accounting.rows import for_views
from gpumemd.simulator.node import SimulatedNode
from gpumemd.snapshot import Gpu, GpuMemory, Holding, Host, PoolClient, Process, Sensors, Snapshot
from gpumemd.units import GIB
from harness import Daemon, pool, wait_for

UNSEEN_GPU = "GPU-00000000-1111-2222-3333-444444444444"
MARKUP = "<img src=x>[red]x[/]"
ESCAPES = "\x1b]0;title\x07\x1b[2J"


def start_job(node, script, slurm_job, uid=0, rank=None):
    pid = node.start_process("python3", script, uid=uid, cgroup=f"/slurm/uid_{uid}/job_{slurm_job}/step_0")
    if rank is not None:
        (node.proc(pid) / "environ").write_text(f"RANK={rank}\0")
    return pid


def hold(daemon, gpu, pid, gib, **options):
    gpu.hold(pid, gib * GIB, **options)
    daemon.wait_for_metric("process_gpu_memory_bytes", gib * GIB, pid=pid)
    return pid


def end(node, daemon, pid):
    """The process, and with it its job."""
    (job,) = daemon.get("/v1/jobs", pid=pid)
    node.end_process(pid)
    return wait_for(lambda: not (record := daemon.get(f"/v1/jobs/{job['id']}"))["running"] and record)


def another_node(scratch, cleanup):
    """With one GPU and a daemon of its own."""
    node = SimulatedNode(scratch / "another" / "node")
    gpu = node.add_gpu()
    daemon = Daemon(scratch / "another", "--interval", "200ms", "--simulator", node.directory)
    cleanup.callback(daemon.stop)
    return node, gpu, daemon


def address_of(daemon):
    """What the views call a node whose host name another has too."""
    return daemon.url.removeprefix("http://")


def train(node, gpu, daemon):
    """A job that holds 30 GiB after a peak of 50: 20 live, 8 cached and 2 outside its pool."""
    pid = start_job(node, "train.py", 7)
    for size in (50, 30):
        gpu.hold(pid, size * GIB, busy=40)
        daemon.wait_for_metric("process_gpu_memory_bytes", size * GIB, pid=pid)
    pools = [
        pool("pytorch", gpu.uuid, 28 * GIB, 20 * GIB),
        pool("kv", gpu.uuid, 10 * GIB, 4 * GIB, within="pytorch"),
        pool("staging", None, 3 * GIB, 1 * GIB),
    ]
    daemon.put("trainer", pid=pid, pools=pools)
    daemon.next_sample()
    return pid


def add_unusual_gpus(node):
    """GPU 0 has two MIG instances, GPU 1 is unified, and GPU 2 does not know its process's size."""
    split, unified, vague = node.add_gpu(), node.add_gpu(), node.add_gpu()
    split.add_mig_instance(10 * GIB)
    split.add_mig_instance(40 * GIB).hold(start_job(node, "sliced.py", 1), 6 * GIB)
    unified.fail(pynvml.NVML_ERROR_NOT_SUPPORTED, "GetMemoryInfo")
    unified.hold(start_job(node, "shared.py", 2), 5 * GIB)
    vague.hold(start_job(node, "vague.py", 3), None)


def crowd_out(node, gpu, daemon, script="sweep.py", name="finetune"):
    """A neighbour takes the room that a job then asks for. Returns the incident."""
    victim, neighbor = start_job(node, "finetune.py", 4242), start_job(node, script, 4243)
    gpu.hold(victim, 20 * GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", 20 * GIB, pid=victim)
    gpu.hold(neighbor, 59 * GIB)
    daemon.wait_for_metric("process_gpu_memory_bytes", 59 * GIB, pid=neighbor)
    failure = {"gpu": gpu.uuid, "requested_bytes": 2 * GIB}
    pools = [pool("pytorch", gpu.uuid, 19 * GIB, 18 * GIB)]
    daemon.put("victim", name=name, pid=victim, pools=pools, ooms=[failure])
    return wait_for(lambda: daemon.get("/v1/incidents", pid=victim))[0]


def raise_xids(gpu, daemon, codes):
    for count, code in enumerate(codes, len(daemon.get("/v1/incidents")) + 1):
        gpu.raise_xid(code)
        wait_for(lambda count=count: len(daemon.get("/v1/incidents")) == count)


def serve_without_store(serve, scratch):
    (scratch / "file").touch()
    daemon = serve("--state-dir", scratch / "file" / "state")
    wait_for(lambda: not daemon.get("/v1/snapshot")["store_up"])
    return daemon


def job_record(**fields):
    usual = {
        "id": "0123456789ab", "owner": model.Owner("ada", slurm_job="7"), "running": False,
        "started_at": 1, "ended_at": 3601, "process_count": 1, "processes": (), "incidents": (), "gpus": (),
        "gpu_hours": 1, "gib_hours": 10, "summary": "",
    }  # fmt: skip
    return model.Job(**usual | fields)


def leak_and_idler():
    """As a snapshot: on one GPU, two processes that grow and one that has long been idle."""

    def process(pid, name, idle, **holding):
        return Process(
            pid=pid, name=name, owner=model.Owner("ada"), job_id=f"a{pid}", idle_seconds=idle,
            gpus=(Holding(gpu=0, memory_bytes=pid * GIB, **holding),), simulated=False,
        )  # fmt: skip

    processes = (
        process(
            1, "leak.py", 0, utilization_ratio=0.9, growth_bytes_per_minute=2 * GIB, seconds_until_full=713
        ),
        process(2, "drip.py", 0, utilization_ratio=0.5, growth_bytes_per_minute=GIB, seconds_until_full=1440),
        process(3, "notebook", 7500, utilization_ratio=0, growth_bytes_per_minute=0),
        process(4, "pausing", 30, utilization_ratio=0),
        process(5, "unknown", None),
    )
    snapshot, _ = caught_failure()
    return for_views(replace(snapshot, processes=processes, clients=(), idle_after_seconds=900), [])


def caught_failure():
    """As records: a rank caught five failures, and its agent has a problem and no pools."""
    owner = model.Owner("ada")
    gpu = Gpu(
        gpu=0, up=True, unified=False, memory=GpuMemory(), sensors=Sensors(), mig=(),
        oom_events=5, xid_events=0, simulated=False,
    )  # fmt: skip
    process = Process(
        pid=7, name="train.py", rank=0, worker=True, owner=owner,
        gpus=(Holding(gpu=0),), simulated=False,
    )  # fmt: skip
    client = PoolClient(
        id="7", name="agent", pid=7, owner=owner, transport="socket", allow_trim=False, reported_at=1,
        pools=(), counters={}, problems=("the jax adapter failed",), simulated=False,
    )  # fmt: skip
    snapshot = Snapshot(
        time=1, sampled_at=1, interval_seconds=1, peak_window_seconds=120, version="0", simulated=False,
        nvml_up=True, store_up=True, oom_events_on_unknown_gpus=0, host=Host(2, 1),
        gpus=(gpu,), processes=(process,), workloads=(), clients=(client,),
    )  # fmt: skip
    holders = (
        model.Holder(pid=7, owner=owner, role="victim"),
        model.Holder(pid=8, rank=1, owner=owner, role="same_job"),
    )
    incident = model.Incident(
        id="0badf00d", kind="oom", fatal=False, time=1, last_time=2, count=5, gpu=0, mig_uuid="MIG-1", pid=7,
        cause="leak", verdict="It could not get 1 GiB.", advice="Drop what each step keeps.", holders=holders,
    )  # fmt: skip
    return for_views(snapshot, [incident]), incident
