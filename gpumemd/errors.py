"""Errors that are expected, and so are shown as one line."""


class GpumemdError(Exception):
    """Something that the user can put right."""


class Refusal(GpumemdError):
    """A request that the daemon turns down. `status` is the HTTP status that fits."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
