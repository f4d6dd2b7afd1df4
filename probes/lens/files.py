"""Jacobian lenses, in files and among a store's artefacts. Listing them needs no torch."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ...store.artefacts import Artefacts
from ...store.errors import InputError, MismatchError, NotFoundError
from ...store.objects import Folder, Objects, connect
from ...store.recipe import Recipe
from ..arguments import StoreLike, Url, as_store
from ..formats import FORMAT_VERSION, metadata, record_of

if TYPE_CHECKING:
    from torch import Tensor

KIND, SUFFIX = "lenses", ".safetensors"
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80\x02\x8a\x0a"


@dataclass(frozen=True)
class Source:
    """What a lens was fitted on. A published file tells only the number of prompts."""

    prompts: int
    recipe: Recipe | None = None
    skip: int | None = None
    hashes: list[str] = field(default_factory=list)
    """Of each prompt's tokens."""
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Lens:
    """`matrices[layer] @ state` estimates what that state adds to the last block's output, before the final norm."""

    matrices: dict[int, Tensor]
    """(dim out, dim in), by layertap's layer numbers."""
    source: Source
    name: str = ""

    def require(self, recipe: Recipe) -> None:
        """Raise `MismatchError` for another model's lens. Of a published file only the shape can be checked."""
        own = self.source.recipe
        if own and (own.weights, own.config) != (recipe.weights, recipe.config):
            other = "other weights or another config under that name" if own.model == recipe.model else recipe.model
            raise MismatchError(f"The lens {self.name} was fitted on {own.model}, but this is {other}.")
        width, deepest = len(next(iter(self.matrices.values()))), max(self.matrices)
        if width != recipe.width or deepest > recipe.depth:
            raise MismatchError(
                f"The lens {self.name} has width {width} and reaches layer {deepest}, "
                f"but {recipe.model} has width {recipe.width} and {recipe.depth} blocks."
            )

    def merged(self, other: Lens) -> Lens:
        """The mean over both fits' prompts."""
        prompts = self.source.prompts + other.source.prompts
        share = other.source.prompts / prompts
        matrices = {layer: matrix.lerp(other.matrices[layer], share) for layer, matrix in self.matrices.items()}
        source = replace(self.source, prompts=prompts, hashes=self.source.hashes + other.source.hashes)
        return Lens(matrices, source, self.name)

    def encoded(self) -> bytes:
        import safetensors.torch

        tensors = {f"J.{layer}": matrix.contiguous() for layer, matrix in self.matrices.items()}
        return safetensors.torch.save(tensors, metadata(self.source))


class _UsersFolder(Folder):
    def lock(self, name: str, *, wait: bool = True) -> int:
        """No write here is conditional, so no lock file need be left beside the lens."""
        return os.open(self.url, os.O_RDONLY)


@dataclass(frozen=True)
class LensFile:
    objects: Objects
    key: str

    @classmethod
    def at(cls, url: Url) -> LensFile:
        url = os.fspath(url)
        folder, _, name = (url if "://" in url else os.path.abspath(os.path.expanduser(url))).rpartition("/")
        objects = connect(folder or "/")
        return cls(_UsersFolder(objects.url) if isinstance(objects, Folder) else objects, name)

    @classmethod
    def named(cls, store: StoreLike, name: str) -> LensFile:
        Artefacts.key(KIND, name)
        return cls(as_store(store).objects, Artefacts.key(KIND, name + SUFFIX))

    @property
    def url(self) -> str:
        return f"{self.objects.url}/{self.key}"

    def find(self) -> Lens | None:
        data = self.objects.get(self.key)
        return None if data is None else _decoded(data, self.key.rpartition("/")[2].removesuffix(SUFFIX))

    def save(self, lens: Lens) -> None:
        self.objects.put(self.key, lens.encoded())


def load_lens(lens: Url, *, store: StoreLike | None = None) -> Lens:
    """A lens file, ours or a published one; with `store`, the lens saved there under that name."""
    file = LensFile.at(lens) if store is None else LensFile.named(store, os.fspath(lens))
    if (found := file.find()) is not None:
        return found
    if store is None:
        raise NotFoundError(f"There is no lens file at {file.url}.")
    raise NotFoundError(f"The store has no lens {lens!r}; it has {', '.join(list_lenses(store)) or 'none'}.")


def list_lenses(store: StoreLike) -> list[str]:
    """The names of the lenses saved in a store."""
    return [file.removesuffix(SUFFIX) for file in as_store(store).artefacts.names(KIND) if file.endswith(SUFFIX)]


def add_lens(file: Url, store: StoreLike, *, name: str = "jacobian") -> str:
    """Copy a lens into a store of its model, where the service finds it by name. Returns the copy's URL."""
    store, lens = as_store(store), load_lens(file)
    lens.require(store.recipe)
    if name in list_lenses(store):
        raise InputError(f"{store.name} already has a lens {name!r}: choose another --name.")
    (copy := LensFile.named(store, name)).save(lens)
    return copy.url


def _decoded(data: bytes, name: str) -> Lens:
    import torch

    try:
        matrices, source = _published(data) if data.startswith((_ZIP, _PICKLE)) else _own(data, name)
    except InputError:
        raise
    except Exception as error:  # torch and safetensors raise many kinds for a bad file
        raise InputError(
            f"{name} is not a lens: expected a file from `layertap lens fit`, or a torch file of plain tensors "
            f"with J and n_prompts ({type(error).__name__})."
        ) from error
    shapes = {
        tuple(m.shape) if isinstance(m, torch.Tensor) and m.is_floating_point() else () for m in matrices.values()
    }
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2 or shape[0] != shape[1] or min(matrices) < 0:
        raise InputError(f"{name} is not a lens: it must hold square matrices of one width, by layer.")
    if broken := [layer for layer, matrix in matrices.items() if not matrix.isfinite().all()]:
        raise InputError(f"The lens {name} has values that are not finite, at layer {broken[0]}.")
    return Lens(dict(sorted(matrices.items())), source, name)


def _own(data: bytes, name: str) -> tuple[dict[int, Any], Source]:
    import safetensors.torch

    tensors = safetensors.torch.load(data)
    source = record_of(data, Source, f"The lens {name}")
    return {int(key.removeprefix("J.")): matrix for key, matrix in tensors.items()}, source


def _published(data: bytes) -> tuple[dict[int, Any], Source]:
    """`weights_only` builds tensors and plain containers, and runs nothing. These files count blocks from 0."""
    import torch

    saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    return {int(block) + 1: matrix for block, matrix in saved["J"].items()}, Source(int(saved["n_prompts"]))
