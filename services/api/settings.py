"""The service's options and its stated limits."""

import os
from dataclasses import dataclass, field

MAX_BODY_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000
MAX_IDS = 10_000
MAX_VALUES = 2**24
"""Numbers in one reply: 64 MiB as float32."""
MAX_PAGE = 1000
MAX_ENCODE = 256
MAX_TEXT_CHARACTERS = 100_000
MAX_WAITING_INPUTS = 2048
MAX_MODELS = 4
MAX_WAITING_FOR_BACKBONE = 6
MAX_QUEUED_JOBS = 16
MAX_FILTERS = 16


@dataclass(frozen=True)
class Settings:
    load_model: bool = False
    model_layers: int | None = None
    """The deepest layer that the loaded model can give; by default the store's deepest."""
    stages: int | None = None
    lookup_cache_gb: float = 0.5
    search_cache_gb: float = 6.0
    job_workers: int = 1
    log_requests: bool = True
    token: str | None = field(default_factory=lambda: os.environ.get("LAYERTAP_TOKEN", "").strip() or None, repr=False)
    read_token: str | None = field(
        default_factory=lambda: os.environ.get("LAYERTAP_READ_TOKEN", "").strip() or None, repr=False
    )
