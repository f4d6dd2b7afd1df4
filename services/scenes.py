"""Captioned pictures of coloured shapes, for the demo."""

import csv
import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {
    "red": "#d62828",
    "green": "#2a9d3f",
    "blue": "#1d5fd6",
    "yellow": "#f7d117",
    "purple": "#8431b8",
    "orange": "#f77f00",
    "pink": "#ff8fc7",
    "brown": "#7a4a21",
}
SHAPES = {"circle": (60, 0), "square": (4, 0), "triangle": (3, 0), "diamond": (4, 45)}
"""Sides, and rotation in degrees."""
BACKGROUNDS = ("white", "black", "grey")
CAPTIONS = (
    "A {colour} {shape} on a {background} background.",
    "The {shape} is {colour} and the background is {background}.",
    "A {background} picture with one {colour} {shape}.",
)
_EDGE = 256


def draw_scenes(folder: Path, count: int) -> Path:
    """Write up to 96 different scenes, the same on every run, and return the table that lists them."""
    rng = random.Random(0)
    scenes = list(itertools.product(COLOURS, SHAPES, BACKGROUNDS))
    rng.shuffle(scenes)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with open(folder / "scenes.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "caption", "colour", "shape", "background"])
        for colour, shape, background in scenes[:count]:
            picture, radius = Image.new("RGB", (_EDGE, _EDGE), background), rng.randint(60, 90)
            circle = (rng.randint(radius, _EDGE - radius), rng.randint(radius, _EDGE - radius), radius)
            ImageDraw.Draw(picture).regular_polygon(circle, *SHAPES[shape], fill=COLOURS[colour])
            name = f"{colour}-{shape}-on-{background}.png"
            picture.save(folder / "images" / name)
            for caption in CAPTIONS:
                text = caption.format(colour=colour, shape=shape, background=background)
                table.writerow([name, text.replace("A orange", "An orange"), colour, shape, background])
    return folder / "scenes.csv"
