"""How a process was started: as a worker, as a rank, or on its own. All of this can block."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from gpumemd.sampling.host.names import first_word, is_python, program_name
from gpumemd.sampling.host.procfs import ProcFs, Stat

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}
_LAUNCHERS = {
    *("torchrun", "pt_elastic", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
    *("deepspeed", "deepspeed.launcher.launch", "horovodrun"),
    *("mpirun", "mpiexec", "mpiexec.hydra", "hydra_pmi_proxy", "orterun", "orted", "prterun", "prted"),
}
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "LOCAL_RANK")
_RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE")
_MULTIPROCESSING_STARTS = ("from multiprocessing.spawn import", "from multiprocessing.forkserver import")
_MOST_ANCESTORS = 32


class Relative(NamedTuple):
    pid: int
    stat: Stat


class Lineage(NamedTuple):
    """The job that it would start is the tree of `root`, or with `group` that group's processes."""

    name: str
    rank: int | None
    worker: bool
    root: Relative
    group: str | None
    ancestors: tuple[Relative, ...]


def ancestors_of(procfs: ProcFs, stat: Stat) -> Iterator[Relative]:
    """Nearest first, and no further than the shell at which somebody typed the command."""
    for _ in range(_MOST_ANCESTORS):
        parent = procfs.stat(stat.parent) if stat.parent > 1 else None
        if not parent or (parent.command in _SHELLS and parent.group != stat.group):
            return
        yield Relative(stat.parent, parent)
        stat = parent


def trace_lineage(procfs: ProcFs, pid: int, stat: Stat) -> Lineage:
    return _trace(procfs, Relative(pid, stat), tuple(ancestors_of(procfs, stat)))


def _trace(procfs: ProcFs, process: Relative, ancestors: tuple[Relative, ...]) -> Lineage:
    argv, environment = procfs.command_line(process.pid), procfs.environment(process.pid)
    name, rank = program_name(argv, process.stat.command), _rank(environment)
    alone = Lineage(name, rank, False, process, None, ancestors)
    if not ancestors:
        return alone

    parent_argv = procfs.command_line(ancestors[0].pid)
    is_spawned = any(word.startswith(_MULTIPROCESSING_STARTS) for word in argv[1:16])
    is_worker = is_python(argv) and (is_spawned or (process.stat.forked and argv == parent_argv))
    if is_worker or (_has_title(argv) and (is_python(parent_argv) or _has_title(parent_argv))):
        parent = _trace(procfs, ancestors[0], ancestors[1:])
        return parent._replace(
            name=parent.name if is_worker else name,
            rank=parent.rank if rank is None else rank,
            worker=is_worker,
            ancestors=ancestors,
        )

    starter = next((each for each in ancestors if each.stat.command not in _SHELLS), None)
    if starter and program_name(procfs.command_line(starter.pid), starter.stat.command) in _LAUNCHERS:
        return alone._replace(root=starter)
    if rank is None:
        return alone
    # A wrapper script has its rank's number too. The first ancestor without it started all the ranks.
    for ancestor in ancestors:
        if _rank(procfs.environment(ancestor.pid)) != rank:
            rendezvous = zlib.crc32(repr([environment.get(name) for name in _RENDEZVOUS_VARIABLES]).encode())
            return alone._replace(group=f"{ancestor.pid}:{ancestor.stat.start_ticks}:{rendezvous}")
        if ancestor.stat.command not in _SHELLS:
            break
    return alone


def _has_title(argv: list[str]) -> bool:
    """As the processes of vLLM and SGLang have: `VLLM::Worker_TP0`."""
    return "::" in first_word(argv[0])


def _rank(environment: dict[str, str]) -> int | None:
    """Only a small whole number gets out of the environment."""
    values = (environment.get(name, "").strip() for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal() and len(value) <= 6), None)
