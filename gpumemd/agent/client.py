"""A job's client. Its calls take no lock and do no I/O, so interrupts and signal handlers are safe."""

from collections.abc import Callable

from gpumemd.agent import failures
from gpumemd.agent.ending import ProcessEnd
from gpumemd.agent.failures import Failure
from gpumemd.agent.inventory import Read
from gpumemd.agent.pools import PoolReading, checked_size, checked_uuid, clean_name
from gpumemd.agent.reporter import Reporter


class Client:
    """Made by `gpumemd.register`. In a forked child it does nothing."""

    def __init__(self, name: str | None = None, allow_trim: bool = False) -> None:
        self._reporter = Reporter(clean_name(name) if name else None, allow_trim)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._reporter.closed

    def configure(self, name: str | None, allow_trim: bool | None, announce: bool) -> None:
        if name:
            self._reporter.name = clean_name(name)
        if allow_trim is not None:
            self._reporter.allow_trim = bool(allow_trim)
        if announce:
            self._reporter.announced = True
        self._reporter.wake()

    def add_pool(
        self,
        name: str,
        read: Read,
        *,
        gpu: object = None,
        within: str | None = None,
        trim: Callable[[int], object] | None = None,
    ) -> None:
        """Report a pool. `read()` returns (reserved_bytes, used_bytes), and is called from another thread.

        `gpu` is the GPU's UUID, or None for host memory. `within` names the pool that this one is allocated
        from, such as "pytorch". `trim(keep_bytes)` gives cached memory back. The same name and GPU replace.
        """
        if not name or not callable(read):
            raise ValueError("a pool needs a name, and a function that returns (reserved_bytes, used_bytes)")
        parent = clean_name(within) if within else None
        self._reporter.inventory.add(
            PoolReading(clean_name(name), checked_uuid(gpu), 0, 0, within=parent, trim=trim), read
        )
        self._reporter.wake()

    def remove_pool(self, name: str) -> None:
        """Stop reporting the added pools of this name."""
        self._reporter.inventory.remove(clean_name(name))
        self._reporter.wake()

    def report_oom(self, requested_bytes: int | None = None, *, gpu: object = None) -> None:
        """Report a failed allocation. It is on its way when this returns, so the process may end at once."""
        failure = Failure()
        try:
            failure.gpu = checked_uuid(gpu)
        except Exception as error:
            self._reporter.complain("report_oom leaves out gpu", error)
        try:
            failure.requested_bytes = None if requested_bytes is None else checked_size(requested_bytes)
        except Exception as error:
            self._reporter.complain("report_oom leaves out requested_bytes", error)
        self.report_failure(failure)

    def report_failure(self, failure: Failure, error: BaseException | None = None) -> None:
        """Every failure passes here, in the thread that failed. `error` is set if it ends the job."""
        if self.closed:
            return
        try:
            if failure.explanation is None:
                self._reporter.explainer.explain(failure, error)
        finally:  # Even after Ctrl-C.
            self._reporter.add_failure(failure)

    def record_lines(self) -> None:
        """Record PyTorch's allocations from now on, for `gpumemd run --lines`."""
        self._reporter.record_lines()

    def report_ending(self, end: ProcessEnd) -> None:
        """Say how the process ends, and send the failure that it ends of."""
        if self.closed:
            return
        error, failure = failures.fatal_failure(end.error) or (None, None)
        self._reporter.ending = end.as_json(is_oom=failure is not None)
        if failure and (earlier := failures.same_as(failure, list(self._reporter.recent_failures))):
            self.report_failure(earlier.again_as(failure), error)
        elif failure:
            self.report_failure(failure, error)
        elif end.is_abrupt:
            self._reporter.report_last()
        else:  # Other threads may go on, but exit handlers may take a pool away before the last report.
            self._reporter.report_now()

    def close(self) -> None:
        """Send a last report and leave the daemon."""
        self._reporter.close()

    def disown(self) -> None:
        """Drop the connections without a word, as a forked child must."""
        self._reporter.disown()
