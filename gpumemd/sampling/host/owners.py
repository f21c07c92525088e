"""Whom a process belongs to."""

import functools
import pwd
from typing import NamedTuple

from gpumemd.model import Owner
from gpumemd.sampling.host.background import BackgroundReader, PendingRead
from gpumemd.sampling.host.cgroups import Placement
from gpumemd.sampling.host.pods import PodContainer, PodDirectory

CONTAINER_LOGS = "/var/log/containers"
_DIRECTORY_SERVICE_SECONDS = 0.25  # It may be slow or away.


class Ownership(NamedTuple):
    """It is not complete while a user's or a pod's name may still turn up."""

    owner: Owner
    is_complete: bool


class Owners:
    """A sidecar passes its `own_pod`, to which all that it sees belongs."""

    def __init__(self, container_logs: str = CONTAINER_LOGS, own_pod: PodContainer | None = None) -> None:
        self._pods, self._own_pod = PodDirectory(container_logs), own_pod or PodContainer()
        self._reader = BackgroundReader()
        self._user = functools.lru_cache(maxsize=4096)(self._look_up_user)

    def _look_up_user(self, uid: int) -> PendingRead[str]:
        def name() -> str | None:
            try:
                return pwd.getpwuid(uid).pw_name.encode(errors="replace").decode()
            except KeyError:
                return None

        return self._reader.start(name, _DIRECTORY_SERVICE_SECONDS)

    def of_user(self, uid: int | None) -> Owner:
        """For a client whose process cannot be found."""
        user = None if uid is None else self._user(uid).value or str(uid)
        return Owner(user=user, namespace=self._own_pod.namespace, pod=self._own_pod.pod)

    def of_process(self, uid: int, placement: Placement) -> Ownership:
        container_id, found = next(iter(placement.containers), None), self._own_pod
        # A container inside a pod's container, as with Docker in Docker, belongs to that pod.
        for candidate in () if placement.self_made else placement.containers:
            if in_pod := self._pods.find(candidate, placement.memory_path or ""):
                container_id, found = candidate, in_pod
                break
        user = self._user(uid)
        self._reader.keep_going()
        owner = Owner(
            user.value or str(uid),
            container_id,
            found.namespace,
            found.pod,
            found.container,
            placement.slurm_job,
        )
        return Ownership(owner, user.done and bool(found.pod or not container_id))
