import os

from gpumemd.sampling.host.procfs import ProcFs


class SimulatedProcFs(ProcFs):
    """The real /proc, with a simulated node's made-up processes laid over it."""

    def __init__(self, directory: str) -> None:
        super().__init__()
        self._overlay = os.path.join(directory, "proc")

    def path(self, pid: int | str, name: str) -> str:
        made_up = f"{self._overlay}/{pid}"
        return f"{made_up}/{name}" if os.path.isdir(made_up) else super().path(pid, name)
