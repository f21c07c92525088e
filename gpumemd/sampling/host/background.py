import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Lookup(Generic[T]):
    """A read that may never return, done in a thread of its own. `value` is None until it has."""

    def __init__(self, read: Callable[[], T | None], wait_seconds: float = 0.05) -> None:
        self.value: T | None = None
        self._thread = threading.Thread(target=lambda: setattr(self, "value", read()), daemon=True)
        self._thread.start()
        self._thread.join(wait_seconds)

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()
