"""Lists of layers as users type them."""

import re
from collections.abc import Iterable, Sequence

from .errors import InputError

MAX_LAYER = 9999


def parse_layers(layers: str | Iterable[int], depth: int | None = None) -> list[int]:
    """Sorted and distinct, from numbers or text such as "0,4-8,60". Given the `depth`, also from "all"."""
    numbers: list[int] = []
    for part in layers.split(",") if isinstance(layers, str) else map(str, layers):
        whole = part.strip() == "all" and depth is not None
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", f"0-{depth}" if whole else part.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= (MAX_LAYER if depth is None else depth):
            allowed = "a layer or a range such as 4-8"
            allowed = allowed if depth is None else f"a layer from 0 to {depth}, a range such as 4-8, or all"
            raise InputError(f"--layers: {part!r} is not {allowed}.")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    if not numbers:
        raise InputError("--layers names no layer.")
    return sorted(set(numbers))


def spans(layers: Sequence[int]) -> str:
    """[0, 1, 2, 5] as "0-2,5"."""
    starts = [n for n in layers if n - 1 not in layers]
    ends = [n for n in layers if n + 1 not in layers]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends))
