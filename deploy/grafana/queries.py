"""The PromQL that both dashboards share."""

CHOSEN_OWNERS = 'namespace=~"$namespace", user=~"$user"'

_OWNER_LABELS = '"namespace", "pod", "container", "slurm_job", "user", "container_id"'


def by_workload(series: str, *labels: str, combine: str = "sum") -> str:
    """Combines by `workload`, which joins whichever labels the owner has, and by `labels`."""
    named = f'label_join({series}, "workload", " ", {_OWNER_LABELS})'
    return f"{combine} by ({', '.join((*labels, 'workload'))}) ({named})"


class Scope:
    """The series that a dashboard's variables select."""

    def __init__(self, selector: str) -> None:
        self.selector = selector

    def __call__(self, metric: str) -> str:
        return f"gpumemd_{metric}{{{self.selector}}}"

    def highest(self, metric: str, over: str = "$__rate_interval") -> str:
        """A graph's step would skip the peaks between its points."""
        return f"max_over_time({self(metric)}[{over}])"

    def events(self, metric: str, over: str = "$__rate_interval") -> str:
        return f"round(increase({self(metric)}[{over}]))"

    def latest(self, metric: str) -> str:
        """The timestamps that lie in the time range, in milliseconds as Grafana takes them."""
        return f"1000 * ({self.highest(metric, '$__range')} > time() - $__range_s)"

    def where(self, selector: str) -> "Scope":
        return Scope(f"{self.selector}, {selector}")

    @property
    def owners(self) -> "Scope":
        """For series with an owner's labels: only those of the chosen namespaces and users."""
        return self.where(CHOSEN_OWNERS)

    def _or_instances(self, metric: str, of_instances: str) -> str:
        """Under MIG an unprivileged daemon cannot read the whole GPU, so its instances stand for it."""
        return f"({self(metric)} or sum without (mig_uuid) ({of_instances}))"

    @property
    def used(self) -> str:
        return self._or_instances("gpu_memory_used_bytes", self("mig_memory_used_bytes"))

    @property
    def _free_in_instances(self) -> str:
        return f"{self('mig_memory_capacity_bytes')} - {self('mig_memory_used_bytes')}"

    @property
    def free(self) -> str:
        return self._or_instances("gpu_memory_free_bytes", self._free_in_instances)

    @property
    def free_in_one_piece(self) -> str:
        return f"({self._free_in_instances} or ignoring (mig_uuid) {self('gpu_memory_free_bytes')})"

    @property
    def peak_over_nodes(self) -> str:
        """The most that a workload is known to have held at once. Peaks of its nodes must not be added."""
        on_one = by_workload(self("workload_all_gpus_memory_peak_bytes"), combine="max")
        together = f"max_over_time({by_workload(self('workload_gpu_memory_bytes'))}[2m:15s])"
        return f"({on_one} > {together} or {together} or {on_one})"

    @property
    def _pools(self) -> str:
        """Pools larger than their workload, as with managed memory, say nothing of where its memory is."""
        return f"({self('workload_pool_reserved_bytes')} <= {self('workload_gpu_memory_bytes')})"

    @property
    def live(self) -> str:
        return f"{self('workload_pool_used_bytes')} and {self._pools}"

    @property
    def cached(self) -> str:
        return f"{self._pools} - {self('workload_pool_used_bytes')}"

    @property
    def outside_pools(self) -> str:
        held = self("workload_gpu_memory_bytes")
        return f"({held} - {self._pools}) or {held}"

    @property
    def held_idle(self) -> str:
        return f"{self('workload_gpu_memory_idle_bytes')} > 0"

    @property
    def last_ooms(self) -> str:
        return self.owners.where('outcome!="caught"').latest("workload_last_oom_timestamp_seconds")

    @property
    def peak_share(self) -> str:
        usable = f"({self('gpu_memory_used_bytes')} + {self('gpu_memory_free_bytes')})"
        instances = f"{self.highest('mig_memory_used_bytes')} / {self('mig_memory_capacity_bytes')}"
        return f"({instances} or ignoring (mig_uuid) {self.highest('gpu_memory_peak_bytes')} / {usable})"
