"""Rows of tokens for the engine: texts as prefix trees, images grouped by size."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

ROW_TOKENS = 128
MAX_IMAGES = 64
_LOOKAHEAD = 32
_ALIGNMENT = 8


@dataclass(frozen=True)
class Item:
    """One text or image: its tokens, which of them are pooled, and an image's pixels with a leading axis of one."""

    ids: tuple[int, ...]
    pooled: Sequence[int]
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    truncated: bool = False


Numbered = tuple[int, Item]


@dataclass
class Batch:
    """(row, token) arrays, in which each item is a path from a root. Padding sees only itself."""

    numbers: NDArray[np.int64]
    """The caller's number for each item."""
    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    sees: NDArray[np.bool_]
    """(row, token, token): whether the second is the first or one of its ancestors."""
    paths: list[NDArray[np.int64]]
    """Each item's tokens, as indices into the flattened rows."""
    bags: NDArray[np.int64]
    bag_starts: NDArray[np.int64]
    """The flat tokens to average, by pooling and then item."""
    pictures: list[dict[str, NDArray[Any]]]
    computed: int
    """Tokens that are not padding."""
    images: bool
    carry: dict[str, Any] = field(default_factory=dict)
    """What the previous stage handed on: arrays whose last axis but one is the flattened tokens."""

    def rows(self, start: int, stop: int) -> Batch:
        """Some of the rows, as a batch of their own."""
        size = self.tokens.shape[1]
        first, end = start * size, stop * size
        members = [at for at, path in enumerate(self.paths) if first <= (path[0] if len(path) else at * size) < end]
        every = np.split(self.bags, self.bag_starts[1:])
        bags = [every[offset + at] - first for offset in range(0, len(every), len(self.paths)) for at in members]
        paths = [self.paths[at] - first for at in members]
        return Batch(
            self.numbers[members],
            self.tokens[start:stop],
            self.positions[start:stop],
            self.sees[start:stop],
            paths=paths,
            bags=np.concatenate(bags),
            bag_starts=np.cumsum([0, *map(len, bags[:-1])]),
            pictures=[self.pictures[at] for at in members if self.pictures],
            computed=len(np.unique(np.concatenate(paths))),
            images=self.images,
            carry=tree_map_only(np.ndarray, lambda array: array[..., first:end, :], self.carry),
        )


class _Tree:
    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int], int] = {}
        self.members: list[tuple[int, Item, list[int]]] = []

    def size_with(self, item: Item) -> int:
        node: int | None = -1
        for depth, token in enumerate(item.ids):
            if (node := self.nodes.get((node, token))) is None:  # type: ignore[arg-type]
                return len(self.nodes) + len(item.ids) - depth
        return len(self.nodes)

    def add(self, number: int, item: Item) -> _Tree:
        node, nodes = -1, self.nodes
        self.members.append((number, item, [node := nodes.setdefault((node, t), len(nodes)) for t in item.ids]))
        return self


def _grow(items: Iterable[Numbered], size: int) -> Iterator[_Tree]:
    """Sorted neighbours share the most. When the next one does not fit, a later one may fill the gap."""
    queue = deque(sorted(items, key=lambda pair: pair[1].ids))
    while queue:
        tree = _Tree()
        while True:
            fitting = (at for at, (_, item) in enumerate(islice(queue, _LOOKAHEAD)) if tree.size_with(item) <= size)
            if (at := next(fitting, None)) is None:
                break
            tree.add(*queue[at])
            del queue[at]
        yield tree


def _apart(items: Iterable[Numbered]) -> Iterable[_Tree]:
    trees: dict[tuple[int, ...], _Tree] = defaultdict(_Tree)
    for number, item in items:
        trees[item.ids].add(number, item)
    return trees.values()


def _batch(trees: Sequence[_Tree], images: bool, last: bool = False) -> Batch:
    size = -(-max(1, *(len(tree.nodes) for tree in trees)) // _ALIGNMENT) * _ALIGNMENT
    tokens, positions = np.zeros((2, len(trees), size), np.int64)
    sees = np.tile(np.eye(size, dtype=bool), (len(trees), 1, 1))
    earlier = np.tri(size, dtype=bool)
    numbers, paths, means, pictures = [], [], [], []
    for row, tree in enumerate(trees):
        previous = None
        for number, item, nodes in tree.members:
            if nodes != previous:  # the words of a sentence have one path
                path, length, previous = np.array(nodes, np.int64), len(nodes), nodes
                tokens[row, path], positions[row, path] = item.ids, np.arange(length)
                square = np.ix_(path, path) if len(tree.members) > 1 else np.s_[:length, :length]
                sees[row][square] = earlier[:length, :length]
            numbers.append(number)
            paths.append(path + row * size)
            means.append(paths[-1][item.pooled])
            pictures += [item.arrays] if images else []
    bags = means + [mean[-1:] for mean in means if last]
    starts = np.cumsum([0, *map(len, bags[:-1])])
    computed = sum(len(tree.nodes) for tree in trees)
    return Batch(
        np.array(numbers), tokens, positions, sees, paths, np.concatenate(bags), starts, pictures, computed, images
    )


def _batches(trees: list[_Tree], budget: int, images: bool, last: bool = False) -> Iterator[Batch]:
    """Rows of like length together, in batches of even size."""
    trees.sort(key=lambda tree: -len(tree.nodes))
    start = 0
    while start < len(trees):
        left, length = len(trees) - start, max(1, len(trees[start].nodes))
        most = min(max(1, budget // length), MAX_IMAGES if images else left)
        count = -(-left // -(-left // most))
        yield _batch(trees[start : start + count], images, last)
        start += count


def text_batches(items: Iterable[Numbered], budget: int, *, share: bool = True, last: bool = True) -> Iterator[Batch]:
    """Batches of about `budget` tokens. Without `share`, only equal texts share a row. `last` adds that pooling."""

    def row_size(pair: Numbered) -> int:
        return max(ROW_TOKENS, 1 << (len(pair[1].ids) - 1).bit_length())

    for size, group in groupby(sorted(items, key=row_size), key=row_size):
        members = list(group)
        yield from _batches(list(_grow(members, size) if share else _apart(members)), budget, images=False, last=last)


def image_batches(items: Iterable[Numbered], budget: int) -> Iterator[Batch]:
    """Emit a batch as soon as enough images of one size have come; the rest share batches at the end."""
    waiting: dict[int, list[_Tree]] = {}
    for number, item in items:
        same = waiting.setdefault(len(item.ids), [])
        same.append(_Tree().add(number, item))
        if (len(same) + 1) * len(item.ids) > budget or len(same) == MAX_IMAGES:
            yield _batch(waiting.pop(len(item.ids)), images=True)
    yield from _batches([tree for same in waiting.values() for tree in same], budget, images=True)
