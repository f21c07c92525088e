"""Hands the engine's records to the store, with a checkpoint of what is still running."""

import math
import time

from gpumemd.accounting.engine import Engine
from gpumemd.daemon.storage.database import encode_checkpoint
from gpumemd.daemon.storage.store import Store

_CHECKPOINT_SECONDS = 5.0


class Saver:
    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine, self._store = engine, store
        self._saved_at = -math.inf

    def save(self, final: bool = False) -> None:
        """A record and the checkpoint that no longer has its process are committed together.

        Otherwise a restart after SIGKILL would record that process a second time.
        """
        engine, now = self._engine, time.monotonic()
        records, checkpoint = engine.records, None
        is_busy = bool(engine.node.processes or engine.jobs.running)
        if records or final or (is_busy and now >= self._saved_at + _CHECKPOINT_SECONDS):
            checkpoint, self._saved_at = encode_checkpoint(engine.checkpoint()), now
        self._store.save(records.incidents, records.exits, records.jobs, checkpoint)
        engine.take_records()  # Only now, so that a failure above loses none.
