"""The report of a run as text. For a quick start it does without rich, and loads the rare parts late."""

import math
from collections.abc import Iterator

from gpumemd.accounting.job_wording import HOST_MEASURES
from gpumemd.cli.run.report import RunJson
from gpumemd.cli.text import SIMULATED, printable, size_or_dash
from gpumemd.model import Incident

_LEVELS = "▁▂▃▄▅▆▇█"
_SPARK_CELLS = 60
_MOST_HOST_ONLY_ROWS = 5
_SMALL_SHARE = 0.25  # A process with no GPU memory and less than this share of the largest is a helper.
_MOST_PEAKS_SHOWN = 2
_MOST_HOLDERS_SHOWN = 3
_MOST_FATAL_SHOWN = 4


def as_text(report: RunJson, wants_lines: bool) -> str:
    parts = (
        _totals(report),
        _processes(report),
        _lines(report) if wants_lines else (),
        _incidents(report["incidents"]) if report["incidents"] else (),
    )
    return "\n".join(printable(line) for part in parts for line in part)


def _totals(report: RunJson) -> Iterator[str]:
    def fact(name: str, text: str) -> str:
        return f"  {name:<17} {text}"

    signal = f" ({report['signal']})" if report["signal"] else ""
    yield f"gpumemd: exit status {report['exit_status']}{signal} after {report['seconds']:.1f} s"
    if report["simulated"]:
        yield f"  {SIMULATED}"
    note = f" ({report['note']})" if report["note"] else ""
    yield fact("peak GPU memory", size_or_dash(report["peak_gpu_bytes"]) + note)
    if report["peak_live_bytes"] is not None:
        yield fact(
            "peak live memory", f"{size_or_dash(report['peak_live_bytes'])} (in pools, without their cache)"
        )
    kind = report["host_measure"]
    measure = HOST_MEASURES[kind] if kind == "estimate" else f"{kind.upper()}, summed over the processes"
    yield fact("peak host memory", f"{size_or_dash(report['peak_host_bytes'])} ({measure})")
    for each in report["gpus"]:
        if each["peak_bytes"]:
            ours, whole = size_or_dash(each["peak_bytes"]), size_or_dash(each["device_peak_bytes"])
            yield fact(f"on GPU {each['gpu']}", f"{ours} (the whole GPU: {whole})")
    if report["peak_gpu_bytes"]:
        yield fact("GPU over the run", _sparkline(report["timeline"]["gpu_bytes"]))
    if retries := report["retried_allocations"]:
        yield fact("allocator retries", f"{retries} (each emptied the cache, which is slow)")
    if failures := report["oom_events"]:
        were_caught = all(each.fatal is False for each in report["incidents"] if each.kind == "oom")
        yield fact(
            "failed to get", f"{failures} allocation{'s' * (failures > 1)}{', and went on' * were_caught}"
        )
    for problem in report["problems"]:
        yield fact("problem", problem)


def _sparkline(sizes: list[int]) -> str:
    width, top = math.ceil(len(sizes) / _SPARK_CELLS), max(sizes) or 1
    cells = (max(sizes[i : i + width]) for i in range(0, len(sizes), width))
    return "".join(_LEVELS[round(size / top * (len(_LEVELS) - 1))] for size in cells)


def _processes(report: RunJson) -> Iterator[str]:
    def row(pid: object, gpu: int | None, host: int | None, name: str) -> str:
        return f"  {pid:>8}  {size_or_dash(gpu):>10}  {size_or_dash(host):>10}  {name}"

    on_gpu = [each for each in report["processes"] if each["peak_gpu_bytes"] or each["pools"]]
    others = [each for each in report["processes"] if each["peak_host_bytes"] and each not in on_gpu]
    largest = max((each["peak_host_bytes"] or 0 for each in report["processes"]), default=0)
    large = [each for each in others if each["peak_host_bytes"] >= _SMALL_SHARE * largest][
        :_MOST_HOST_ONLY_ROWS
    ]
    helpers = others[len(large) :]
    if on_gpu or others:
        yield from ("", f"  {'PID':>8}  {'PEAK GPU':>10}  {'PEAK HOST':>10}  PROCESS")
    for each in on_gpu + large + helpers[: len(helpers) == 1]:
        detail = f" rank {each['rank']}" if each["rank"] is not None else " worker" * each["worker"]
        yield row(each["pid"], each["peak_gpu_bytes"], each["peak_host_bytes"], each["name"] + detail)
        yield from (f"{'':38}{_describe(pool)}" for pool in each["pools"])
    if len(helpers) > 1:
        names = list(dict.fromkeys(each["name"] for each in helpers))
        listed = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
        yield row("", None, helpers[0]["peak_host_bytes"], f"smaller helpers, at most this each: {listed}")


def _describe(pool: RunJson) -> str:
    where = f"GPU {pool['gpu']}" if pool["gpu"] is not None else pool["uuid"] or "the host"
    live, reserved = size_or_dash(pool["peak_used_bytes"]), size_or_dash(pool["peak_reserved_bytes"])
    return f"pool {pool['name']} on {where}: peak {live} live, {reserved} reserved"


def _lines(report: RunJson) -> Iterator[str]:
    from gpumemd.cli.explanation_text import process_lines

    if not report["lines"]:
        yield from (
            "",
            "There are no lines: no process used PyTorch on a GPU for long enough to tell its peak.",
        )
    for process in report["lines"][:_MOST_PEAKS_SHOWN]:
        yield from ("", *process_lines(process))
    if more := len(report["lines"][_MOST_PEAKS_SHOWN:]):
        yield f"The lower peaks of {more} more are in the report of --json."
    if paths := [process.snapshot for process in report["lines"] if process.snapshot]:
        yield f"Open in https://pytorch.org/memory_viz: {', '.join(paths)}"


def _incidents(incidents: list[Incident]) -> Iterator[str]:
    """Last, where the eye falls. Beside a crash, the failures that were caught are only counted."""
    from gpumemd.cli.explanation_text import failure_lines

    serious = [each for each in incidents if each.fatal is not False]
    for incident in serious[:_MOST_FATAL_SHOWN]:
        yield from ("", incident.verdict)
        if explanation := failure_lines(incident, _MOST_HOLDERS_SHOWN):
            yield from ("", *explanation)
        yield from filter(None, [incident.advice])
    if more := len(serious[_MOST_FATAL_SHOWN:]):
        yield from ("", f"{more} more failed. The report of --json has them.")
    if not serious:
        yield from ("", f"The command caught this and went on: {incidents[0].verdict}")
