"""Who a process is, read once. A process is its PID and its start time."""

import functools
import pwd
import time

from gpumemd.model import Owner
from gpumemd.sampling.host.background import Lookup
from gpumemd.sampling.host.cgroups import PodContainer, PodDirectory, parse_cgroups
from gpumemd.sampling.host.procfs import ProcFs, Stat

_NEW_CONTAINER_SECONDS = 120  # The kubelet makes a container's link after starting it.


@functools.lru_cache(maxsize=4096)
def _user_lookup(uid: int) -> Lookup[str]:
    def name() -> str | None:
        try:
            return pwd.getpwuid(uid).pw_name.encode(errors="replace").decode()
        except KeyError:
            return None

    return Lookup(name, wait_seconds=0.25)  # The directory service may be slow or away.


def user_name(uid: int) -> str:
    return _user_lookup(uid).value or str(uid)


class Identities:
    """Makes identities. A sidecar passes its `own_pod`, to which all that it sees belongs."""

    def __init__(self, procfs: ProcFs, pods: PodDirectory, own_pod: PodContainer) -> None:
        self.procfs, self.pods, self.own_pod = procfs, pods, own_pod

    def identify(self, pid: int) -> "Identity | None":
        stat = self.procfs.stat(pid)
        uid = self.procfs.uid(pid)
        return None if stat is None or uid is None else Identity(self, pid, uid, stat)

    def owner_without_process(self, uid: int | None) -> Owner:
        user = None if uid is None else user_name(uid)
        return Owner(user=user, namespace=self.own_pod.namespace, pod=self.own_pod.pod)


class Identity:
    def __init__(self, source: Identities, pid: int, uid: int, stat: Stat) -> None:
        self.pid, self.uid, self.stat = pid, uid, stat
        self.started_at = round(time.time() - stat.age_seconds, 2)
        self._source = source
        self._placement = parse_cgroups(source.procfs.cgroups(pid))
        self._script = Lookup(lambda: source.procfs.script(pid))
        self._incomplete_until = time.monotonic() + _NEW_CONTAINER_SECONDS
        self._pod: PodContainer | None = None
        self._find_owner()

    @property
    def name(self) -> str:
        return self._script.value or self.stat.command

    def is_same(self, other: "Identity | None") -> bool:
        return other is not None and (other.pid, other.stat.start_ticks) == (self.pid, self.stat.start_ticks)

    def refresh(self) -> Stat | None:
        """The present state, or None if the process is gone. Its PID may then be another's."""
        stat = self._source.procfs.stat(self.pid)
        if stat is None or stat.start_ticks != self.stat.start_ticks:
            return None
        self.stat = stat
        if self._incomplete and time.monotonic() < self._incomplete_until:
            self._find_owner()
        return stat

    def is_alive(self) -> bool:
        stat = self.refresh()
        return stat is not None and not stat.zombie

    def _find_owner(self) -> None:
        container_id, slurm_job, self_made = self._placement
        if container_id and not self_made and not self._pod:
            self._pod = self._source.pods.find(container_id)
        pod, namespace, container = self._pod or self._source.own_pod
        self._incomplete = not _user_lookup(self.uid).done or bool(container_id and not pod)
        self.owner = Owner(user_name(self.uid), container_id, namespace, pod, container, slurm_job)
        self.workload = self.owner.workload()
