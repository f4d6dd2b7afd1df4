"""Seeded inputs."""

import csv
import io

import numpy as np
from PIL import Image

from tests.tiny_models import CORPUS

SHAPES = [(64, 48), (50, 50), (48, 64), (120, 30), (64, 48)]


def picture(seed):
    cells = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(SHAPES[seed % len(SHAPES)])


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def sentences(count, seed=0, longest=12):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(CORPUS.split(), rng.integers(1, longest + 1))) for _ in range(count)]


def pairs_file(folder, seeds, name="pairs.csv", captions=2):
    """A table of PNGs, each with a label and a few captions."""
    folder.mkdir(exist_ok=True)
    with open(folder / name, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "caption", "label"])
        for seed in seeds:
            picture(seed).save(folder / f"{seed}.png")
            writer.writerows([f"{seed}.png", text, seed % 3] for text in sentences(captions, seed))
    return folder / name
