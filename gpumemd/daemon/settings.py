from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `gpumemd serve` tells the daemon. Durations are seconds."""

    state_dir: Path
    interval: float
    watch_interval: float
    peak_window: float
    pss: bool
    enable_accounting: bool
    container_log_dir: str
    pod_name: str | None
    pod_namespace: str | None
    simulator: str | None
