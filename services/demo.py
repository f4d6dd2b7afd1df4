"""The main job from start to end, on scenes drawn here."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..extractor.dispatch import Progress
from ..extractor.job import Extraction, extract
from ..probes import Report, profile
from .scenes import draw_scenes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCENES = 48


@dataclass(frozen=True)
class Demo:
    extraction: Extraction
    profile: Report


def demo(
    folder: str | os.PathLike[str] = "layertap-demo", *, model: str = MODEL, progress: Progress | None = None
) -> Demo:
    """Draw captioned scenes, extract all layers through two Ray stages, and profile a spread of them."""
    store = Path(folder, "scenes.zarr")
    table = draw_scenes(Path(folder), SCENES)
    extraction = extract(table, store, model=model, stages=2, replicas=1, progress=progress)
    layers = sorted({round(step * extraction.recipe.depth / 7) for step in range(8)})
    return Demo(extraction, profile(store, layers=layers, progress=progress and partial(progress, "profile")))
