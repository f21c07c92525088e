"""Pod names from the kubelet's log links, POD_NAMESPACE_CONTAINER-ID.log, so no API access is needed."""

import os
import re
import time
from typing import NamedTuple

_LONGEST_LINK = 255  # The kubelet cuts a longer name, and with it the end of the ID.
_WHOLE_LINK = re.compile(r"([^_]+)_([^_]+)_(.+)-([0-9a-f]{64})\.log")
_CUT_LINK = re.compile(r"([^_]+)_([^_]+)_(.+)-([0-9a-f]{4,63})\.log")
_LINK_TARGET = re.compile(r"([^_/]+)_([^_/]+)_([0-9a-f-]{32,36})/([^/]+)/[^/]+$")
_RELIST_SECONDS = 0.5


class PodContainer(NamedTuple):
    pod: str | None = None
    namespace: str | None = None
    container: str | None = None


class PodDirectory:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._by_id: dict[str, PodContainer] = {}
        self._by_start_of_id: dict[str, PodContainer] = {}
        self._by_pod_uid: dict[str, PodContainer] = {}
        self._listed_at = -_RELIST_SECONDS

    def find(self, container_id: str, cgroup: str = "") -> PodContainer | None:
        if not self._look_up(container_id, cgroup) and time.monotonic() - self._listed_at >= _RELIST_SECONDS:
            self._list()
        return self._look_up(container_id, cgroup)

    def _look_up(self, container_id: str, cgroup: str) -> PodContainer | None:
        if found := self._by_id.get(container_id):
            return found
        if starts := [start for start in self._by_start_of_id if container_id.startswith(start)]:
            return self._by_start_of_id[max(starts, key=len)]
        uid = re.search(rf"pod([0-9a-f_-]{{32,36}})[^/]*[/:][^/]*{container_id}", cgroup)
        return self._by_pod_uid.get(uid[1].replace("_", "-")) if uid else None

    def _list(self) -> None:
        self._listed_at = time.monotonic()
        try:
            names = os.listdir(self._directory)
        except OSError:
            return
        self._by_id, self._by_start_of_id, self._by_pod_uid = {}, {}, {}
        for name in names:
            if link := _WHOLE_LINK.fullmatch(name):
                self._by_id[link[4]] = PodContainer(link[1], link[2], link[3])
            elif link := _CUT_LINK.fullmatch(name):
                self._by_start_of_id[link[4]] = PodContainer(link[1], link[2], link[3])
            elif len(name) == _LONGEST_LINK:
                self._follow(name)

    def _follow(self, name: str) -> None:
        """Nothing of the ID is left, but the link's target has the pod's UID."""
        path = os.path.join(self._directory, name)
        if os.path.islink(path) and (target := _LINK_TARGET.search(os.readlink(path))):
            namespace, pod, uid, container = target.groups()
            is_only_one = uid not in self._by_pod_uid or self._by_pod_uid[uid].container == container
            self._by_pod_uid[uid] = PodContainer(pod, namespace, container if is_only_one else None)
