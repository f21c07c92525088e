from typing import NamedTuple


class Now(NamedTuple):
    """The time, as the engine is told it. It reckons in monotonic seconds and publishes Unix seconds."""

    monotonic: float
    unix: float

    def unix_at(self, monotonic: float) -> float:
        return round(self.unix - (self.monotonic - monotonic), 3)
