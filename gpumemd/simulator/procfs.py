import os

from gpumemd.sampling.host.procfs import ProcFs, StatFile


class SimulatedProcFs(ProcFs):
    """The real /proc, with a simulated node's made-up processes and files laid over it."""

    def __init__(self, directory: str) -> None:
        super().__init__()
        self._overlay = os.path.join(directory, "proc")

    def pids(self) -> set[int]:
        made_up = ProcFs(self._overlay).pids() if os.path.isdir(self._overlay) else set()
        return super().pids() | made_up

    def follow_stat(self, pid: int) -> StatFile:
        """A made-up process's file is replaced or removed, which one that is kept open would not show."""
        return StatFile(self, pid, keep_open=not os.path.exists(f"{self._overlay}/{pid}"))

    def last_pid(self) -> int | None:
        return None if os.path.isdir(self._overlay) else super().last_pid()

    def path(self, pid: int | str, name: str) -> str:
        made_up = f"{self._overlay}/{pid}"
        is_made_up = os.path.exists(f"{made_up}/{name}" if pid == "." else made_up)
        return f"{made_up}/{name}" if is_made_up else super().path(pid, name)


def procfs_of(directory: str | None) -> ProcFs:
    """That of the simulated node in this directory, or with none the real one."""
    return SimulatedProcFs(directory) if directory else ProcFs()
