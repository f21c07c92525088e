from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `gpumemd serve` tells the daemon. Durations are seconds."""

    node_name: str
    state_dir: Path
    interval: float
    watch_interval: float
    peak_window: float
    idle_after: float
    enable_accounting: bool
    job_mapping_dir: str | None
    most_clients: int
    simulated: bool
    sampler_environment: dict[str, str]
