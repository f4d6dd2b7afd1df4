"""A head: embed the query, embed the gallery, take inner products. Needs only NumPy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...store import manifest
from ...store.errors import InputError, NotReadyError
from ...store.reader import Collection
from ...store.recipe import Recipe
from ...store.shards import States
from ..formats import FORMAT_VERSION, arrays_of, damaged, pack, record_of

Rows = NDArray[np.int64]
Inputs = list[tuple[int, str]]
"""(layer, pooling) of each state that is joined, in this order, into a tower's input."""
Product = Callable[[States, States], States]

SIDES = ("images", "texts")
POOLINGS = manifest.POOLINGS["texts"]
MAX_DIMS = 1024
HUB_NEIGHBOURS = 10
CHUNK_VALUES = 2**24
_ARRAYS = ("mean", "weight", "bias", "rivals")


def chunks(rows: Rows, width: int) -> Iterator[Rows]:
    """Runs of rows of at most 64 MB."""
    size = max(1, CHUNK_VALUES // width)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def read_joined(collection: Collection, inputs: Inputs, rows: Rows) -> States:
    parts = [collection.read(layer, pooling, rows=rows) for layer, pooling in inputs]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def done_at(collection: Collection, layers: Sequence[int]) -> NDArray[np.bool_]:
    """(row,): whether the row has states at every one of `layers`."""
    return np.all([collection.done(layer) for layer in layers], axis=0)


def _product(left: States, right: States) -> States:
    """For one row, BLAS's threads would cost a busy service more than they save."""
    return np.vecdot(left, right)[None] if len(left) == 1 else left @ right.T


@dataclass(frozen=True)
class Tower:
    """One side's map: unit((states - mean) @ weight.T + bias)."""

    inputs: Inputs
    mean: States
    weight: States | None = None
    bias: States | None = None
    rivals: States | None = None
    """(row, dim): embedded training queries of the other side, for the hub term."""

    @property
    def layers(self) -> list[int]:
        return sorted({layer for layer, _ in self.inputs})

    @property
    def dims(self) -> int:
        return len(self.mean if self.weight is None else self.weight)

    def embed(self, states: States, product: Product = _product) -> States:
        """(row, len(inputs) * width) to unit vectors, or to zero for a row that equals the mean."""
        states = np.asarray(states, np.float32)
        if states.ndim != 2 or states.shape[1] != len(self.mean):
            raise InputError(
                f"This head takes rows of {len(self.mean)} values, not an array of {states.shape}: the states at "
                f"{', '.join(f'layer {layer} ({pooling})' for layer, pooling in self.inputs)}. For another layer's "
                "states, name that layer."
            )
        with np.errstate(all="ignore"):
            vectors = states - self.mean
            if self.weight is not None:
                vectors = product(vectors, self.weight)
            if self.bias is not None:
                vectors += self.bias
            norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        if not np.isfinite(norms).all():
            raise InputError("The states hold values that are NaN, infinite or too large to compare.")
        vectors /= np.maximum(norms, 1e-12)[:, None]
        return vectors

    def hubness(self, vectors: States, product: Product = _product) -> States:
        """(row,): each vector's mean score with its nearest rivals."""
        assert self.rivals is not None
        nearest = min(HUB_NEIGHBOURS, len(self.rivals))
        means = np.empty(len(vectors), np.float32)
        for part in chunks(np.arange(len(vectors)), len(self.rivals)):
            means[part] = np.partition(product(vectors[part], self.rivals), -nearest)[:, -nearest:].mean(axis=1)
        return means


@dataclass(frozen=True, kw_only=True)
class HeadInfo:
    name: str
    """Such as `cca-L20-mean`. A later profile takes the name over."""
    id: str
    """The name, `@` and a digest. An id always means the same vectors, so it can key a cache or an index."""
    probe: str
    recipe: Recipe
    inputs: dict[str, Inputs]
    dims: int = 0
    """Of an embedded vector, the hub term included."""
    layer: int | None = None
    pooling: str | None = None
    hub: float = 0.0
    """The weight of the hub term. With 0, vectors have no extra dimension."""
    settings: dict[str, Any] = field(default_factory=dict)
    split: str | None = None
    """Names the record of its training, validation and test rows."""
    store_version: str = ""
    validation_mrr: float | None = None
    void: bool = False
    default: bool = False
    out_of_date: bool = False
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Head:
    """Scores are `embed_queries(...) @ embed_gallery(...).T`. Both take what `read` returns."""

    info: HeadInfo
    towers: dict[str, Tower]

    @property
    def layers(self) -> list[int]:
        return sorted({layer for inputs in self.info.inputs.values() for layer, _ in inputs})

    def tower(self, side: str) -> Tower:
        if side not in self.towers:
            raise InputError(f"The head {self.info.name} embeds {' and '.join(self.towers)}, not {side!r}.")
        return self.towers[side]

    def ready(self, collection: Collection) -> NDArray[np.bool_]:
        """(row,): whether the row has all the states that this head needs."""
        return done_at(collection, self.tower(collection.name).layers)

    def read(self, collection: Collection, rows: Rows) -> States:
        """(row, len(inputs) * width): the rows' states, joined."""
        return read_joined(collection, self.tower(collection.name).inputs, rows)

    def embed_queries(self, side: str, states: States, gallery: str) -> States:
        """(row, dims). The hub term counts only between images and texts."""
        vectors = self.tower(side).embed(states)
        return self._extend(vectors, np.full(len(vectors), side != gallery)) if self.info.hub else vectors

    def embed_gallery(self, side: str, states: States) -> States:
        """(row, dims), the same for queries from either side."""
        tower = self.tower(side)
        vectors = tower.embed(states)
        return self._extend(vectors, -self.info.hub * tower.hubness(vectors)) if self.info.hub else vectors

    @staticmethod
    def _extend(vectors: States, last: NDArray[Any]) -> States:
        return np.concatenate([vectors, last[:, None]], axis=1, dtype=np.float32)

    def to_bytes(self) -> bytes:
        arrays = {
            f"{side}.{name}": values
            for side, tower in self.towers.items()
            for name in _ARRAYS
            if (values := getattr(tower, name)) is not None
        }
        return pack(arrays, self.info)

    @classmethod
    def from_bytes(cls, data: bytes, what: str) -> Head:
        arrays, info = arrays_of(data, what), record_of(data, HeadInfo, what)
        try:
            towers = {
                side: Tower(inputs, arrays[f"{side}.mean"], *(arrays.get(f"{side}.{name}") for name in _ARRAYS[1:]))
                for side, inputs in info.inputs.items()
            }
        except KeyError as error:
            raise damaged(what, error) from None
        return cls(info, towers)

    def described(self, **changes: Any) -> Head:
        return Head(replace(self.info, **changes), self.towers)


def head_name(probe: str, layer: int, pooling: str) -> str:
    return f"{probe}-L{layer}-{pooling}"


def layer_inputs(layer: int, pooling: str) -> dict[str, Inputs]:
    """`pooling` is the texts'; images have only a mean."""
    return {"images": [(layer, "mean")], "texts": [(layer, pooling)]}


def mean_of(parts: Iterator[States]) -> States:
    total, count = np.zeros(()), 0
    for part in parts:
        total, count = total + part.sum(axis=0, dtype=np.float64), count + len(part)
    if not count:
        raise NotReadyError("No row has states at this layer yet.")
    return (total / count).astype(np.float32)
