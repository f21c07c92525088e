"""The report of a run, as JSON and as text. It does without rich, which would double the start-up."""

from collections.abc import Iterator
from typing import Any

from gpumemd.cli.run.collector import Collector
from gpumemd.cli.run.command import Outcome
from gpumemd.cli.text import printable, size_or_dash
from gpumemd.protocol import uuid_key
from gpumemd.sampling.peaks import HostMeasure, Peaks, ProcessPeak
from gpumemd.sampling.readings import highest

Json = dict[str, Any]

_MOST_HOST_ONLY_ROWS = 5


def as_json(peaks: Peaks, collector: Collector, outcome: Outcome, seconds: float, host: HostMeasure) -> Json:
    indexes = {uuid_key(gpu.uuid): gpu.gpu for gpu in peaks.gpus}
    unseen = collector.pools.keys() - {process.pid for process in peaks.processes}
    processes = sorted(
        [*peaks.processes, *(ProcessPeak(pid, "python", None, None) for pid in unseen)],
        key=lambda process: (-(process.peak_gpu_bytes or 0), -(process.peak_host_bytes or 0)),
    )

    def pools_of(pid: int) -> Iterator[Json]:
        for pool in collector.pools.get(pid, {}).values():
            yield {"gpu": indexes.get(uuid_key(pool.uuid or "")), **pool._asdict()}

    return {
        "peak_gpu_bytes": peaks.peak_gpu_bytes,
        "peak_host_bytes": highest(peaks.peak_host_bytes, outcome.largest_rss if host == "rss" else None),
        "host_measure": host,
        "note": peaks.note,
        "exit_status": outcome.status if outcome.status >= 0 else 128 - outcome.status,
        "seconds": round(seconds, 3),
        "oom_events": collector.oom_events,
        "gpus": [gpu._asdict() for gpu in peaks.gpus],
        "processes": [each._asdict() | {"pools": list(pools_of(each.pid))} for each in processes],
    }


def as_text(report: Json) -> str:
    gpu, host = (size_or_dash(report[f"peak_{kind}_bytes"]) for kind in ("gpu", "host"))
    lines = [
        f"gpumemd: exit status {report['exit_status']} after {report['seconds']:.1f} s",
        f"  peak GPU memory   {gpu}" + (f" ({report['note']})" if report["note"] else ""),
        f"  peak host memory  {host} ({report['host_measure'].upper()}, summed over the processes)",
    ]
    if report["oom_events"]:
        lines.append(f"  out of memory     {report['oom_events']} failed allocation(s)")
    for each in report["gpus"]:
        if each["peak_bytes"]:
            ours, whole = size_or_dash(each["peak_bytes"]), size_or_dash(each["device_peak_bytes"])
            lines.append(f"  {'on GPU ' + str(each['gpu']):<17} {ours} (the whole GPU: {whole})")

    on_gpu, others = [], []
    for process in report["processes"]:
        if process["peak_gpu_bytes"] or process["pools"]:
            on_gpu.append(process)
        elif process["peak_host_bytes"]:
            others.append(process)
    if shown := on_gpu + others[:_MOST_HOST_ONLY_ROWS]:
        lines += ["", f"  {'PID':>8}  {'PEAK GPU':>10}  {'PEAK HOST':>10}  PROCESS"]
    for process in shown:
        gpu, host = (size_or_dash(process[f"peak_{kind}_bytes"]) for kind in ("gpu", "host"))
        lines.append(f"  {process['pid']:>8}  {gpu:>10}  {host:>10}  {process['name']}")
        lines += [f"{'':38}{_describe(pool)}" for pool in process["pools"]]
    return "\n".join(map(printable, lines))


def _describe(pool: Json) -> str:
    where = f"GPU {pool['gpu']}" if pool["gpu"] is not None else pool["uuid"] or "the host"
    live, reserved = size_or_dash(pool["peak_used_bytes"]), size_or_dash(pool["peak_reserved_bytes"])
    return f"pool {pool['name']} on {where}: peak {live} live, {reserved} reserved"
