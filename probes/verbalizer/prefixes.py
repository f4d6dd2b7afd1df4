"""Soft prefixes as files: ours in safetensors, and published torch checkpoints. Only the latter need torch."""

import io
import os
import re
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ...store.artefacts import Artefacts
from ...store.errors import InputError, MismatchError, NotFoundError
from ...store.reader import Store
from ...store.recipe import Recipe, content_hash
from ...store.shards import States
from ..arguments import StoreLike, Url, artefacts_of, as_store
from ..formats import FORMAT_VERSION, arrays_of, pack, record_of
from .corpus import Corpus, Hashes

KIND = "prefixes"
SUFFIX = ".safetensors"
SEPARATOR = "\n→ "
MAX_FILE_BYTES = 2**31
_SAME_MODEL = ("weights", "config", "tokenizer")


@dataclass(frozen=True, kw_only=True)
class PrefixInfo:
    name: str
    """Such as `plain-L47-last-3fa9c1d2`: the variant, the layer, the pooling and a digest of all that made it."""
    recipe: Recipe
    layer: int
    pooling: str
    separator: str | None = None
    """What follows the draft. None for a prefix that takes no draft."""
    published: bool = False
    """Trained elsewhere, at least in part, so some of the texts that it has seen are not known."""
    settings: dict[str, Any] = field(default_factory=dict)
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="microseconds"))
    format_version: int = FORMAT_VERSION

    @property
    def drafts(self) -> bool:
        return self.separator is not None


@dataclass(frozen=True)
class Prefix:
    """A vector v becomes the input embeddings `projection @ v` and then `embeddings`."""

    info: PrefixInfo
    projection: States
    embeddings: States
    seen: Hashes
    """Of the texts that it was trained on."""

    def save(self, artefacts: Artefacts) -> str:
        arrays: dict[str, Any] = {"projection": self.projection, "embeddings": self.embeddings, "seen": self.seen}
        return artefacts.save(KIND, self.info.name + SUFFIX, pack(arrays, self.info))


def prefix_name(drafts: bool, layer: int, pooling: str, digest: str) -> str:
    return f"{'draft' if drafts else 'plain'}-L{layer}-{pooling}-{digest[:8]}"


def list_prefixes(store: StoreLike, *, out: Url | None = None) -> list[PrefixInfo]:
    """The saved prefixes of the store's model, newest first. `out` is where they are, if not in the store."""
    store = as_store(store)
    return [info for info in _listed(artefacts_of(store, out)) if not _differences(info.recipe, store.recipe)]


def saved_prefix(
    store: Store, artefacts: Artefacts, name: str | None, layer: int | None = None, pooling: str | None = None
) -> Prefix:
    """By its name; or the newest `plain` one, `draft` one or (for None) of either. A name is never taken for a path."""
    named = [info for info in _listed(artefacts) if name in (None, info.name, info.name.partition("-")[0])]
    fitting = [info for info in named if layer in (None, info.layer) and pooling in (None, info.pooling)]
    if not named:
        raise NotFoundError(
            f"There is no {f'prefix {name!r}' if name else 'soft prefix'} in {artefacts.objects.url}: "
            "`layertap verbalizer train` makes one, and `layertap verbalizer list` lists them."
        )
    info = min(fitting or named, key=lambda info: bool(_differences(info.recipe, store.recipe)))
    file = info.name + SUFFIX
    return _checked(_ours(artefacts.load(KIND, file), artefacts.url(KIND, file)), store, layer, pooling)


def load_prefix(
    store: Store, reference: Prefix | Url | None, layer: int | None, pooling: str | None, out: Url | None
) -> Prefix:
    """A name as for `saved_prefix`, `STORE:NAME`, `STORE:` for its newest, or a file: ours or a published one."""
    if isinstance(reference, Prefix):
        return _checked(reference, store, layer, pooling)
    name = None if reference is None else os.fspath(reference)
    if name is not None and name.lower().endswith((SUFFIX, ".pt", ".pth", ".bin")):
        return _checked(_from_file(Path(name), store, layer), store, layer, pooling)
    if name is not None and ":" in name:
        out, _, name = name.rpartition(":")
    return saved_prefix(store, artefacts_of(store, out), name or None, layer, pooling)


def import_prefix(store: StoreLike, prefix: Url, *, layer: int | None = None, out: Url | None = None) -> PrefixInfo:
    """Copy a file's or another store's prefix into this store, where the service can name it."""
    store = as_store(store)
    loaded = load_prefix(store, prefix, layer, None, out)
    loaded.save(artefacts_of(store, out))
    return loaded.info


def _listed(artefacts: Artefacts) -> list[PrefixInfo]:
    files = [file for file in artefacts.names(KIND) if file.endswith(SUFFIX)]
    infos = []
    for file in files:
        key = artefacts.key(KIND, file)
        size = min(int.from_bytes(artefacts.objects.get(key, 0, 8) or b"", "little"), MAX_FILE_BYTES)
        info = record_of(artefacts.objects.get(key, 0, 8 + size) or b"", PrefixInfo, artefacts.url(KIND, file))
        infos.append(replace(info, name=file.removesuffix(SUFFIX)))
    return sorted(infos, key=lambda info: info.created, reverse=True)


def _differences(ours: Recipe, theirs: Recipe) -> list[str]:
    return [name for name in _SAME_MODEL if getattr(ours, name) != getattr(theirs, name)]


def _checked(prefix: Prefix, store: Store, layer: int | None, pooling: str | None) -> Prefix:
    info, width = prefix.info, store.recipe.width
    if differing := _differences(info.recipe, store.recipe):
        raise MismatchError(
            f"The prefix {info.name} was trained on {info.recipe.model}, but {store.name} holds states of "
            f"{store.recipe.model}, which differs in its {' and '.join(differing)}."
        )
    if prefix.projection.shape != (width, width) or prefix.embeddings.shape[1:] != (width,):
        raise MismatchError(f"The prefix has the shape {prefix.projection.shape}, but {store.name} has width {width}.")
    if layer not in (None, info.layer) or pooling not in (None, info.pooling):
        raise MismatchError(f"The prefix {info.name} reads only layer {info.layer} with the pooling {info.pooling}.")
    if info.layer not in store.layers:
        raise NotFoundError(f"The prefix {info.name} reads layer {info.layer}, which {store.name} does not have.")
    if not (np.isfinite(prefix.projection).all() and np.isfinite(prefix.embeddings).all()):
        raise InputError(f"The prefix {info.name} holds NaN or infinity.")
    return prefix


def _from_file(path: Path, store: Store, layer: int | None) -> Prefix:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 2**30} GiB, so it is not a soft prefix.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return _ours(data, str(path)) if path.suffix.lower() == SUFFIX else _published(data, str(path), store, layer)


def _ours(data: bytes, what: str) -> Prefix:
    info, arrays = record_of(data, PrefixInfo, what), arrays_of(data, what)
    if arrays.keys() != {"projection", "embeddings", "seen"}:
        raise InputError(f"{what} is not a soft prefix: it holds {', '.join(arrays)}.")
    return Prefix(info, **arrays)


def _published(data: bytes, what: str, store: Store, layer: int | None) -> Prefix:
    """Its `cfg` is its trainer's options. It names its model only by name, and numbers layers as we do."""
    import torch

    try:
        with torch.serialization.safe_globals(
            [(PurePosixPath, f"{m}.PosixPath") for m in ("pathlib", "pathlib._local")]
        ):
            saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        arrays = {name: tensor.detach().float().numpy() for name, tensor in saved["trainable"].items()}
        options = dict(saved.get("cfg", {}))
    except Exception:
        raise InputError(
            f"{what} is not a published prefix: a dict with `trainable`, and nothing but tensors, plain values and "
            "paths in it. Pickled code is never run."
        ) from None
    if arrays.keys() != {"proj.weight", "prefix_embeds"} or options.get("inject_norm", "none") != "none":
        raise InputError(
            f"{what} is another variant: only `proj.weight` and `prefix_embeds`, unnormalised, can be used."
        )
    model = str(options.get("backbone", store.recipe.model))
    if model != store.recipe.model and PurePosixPath(model).name not in re.split("/|--", store.recipe.model):
        raise MismatchError(f"{what} was trained on {model}, but {store.name} holds states of {store.recipe.model}.")
    layer = options["layer"] if isinstance(options.get("layer"), int) else Corpus(store, layer, None).layer
    separator = str(options["separator"]) if "separator" in options else None
    name = prefix_name(separator is not None, layer, "last", content_hash(data))
    info = PrefixInfo(name=name, recipe=store.recipe, layer=layer, pooling="last", separator=separator, published=True)
    return Prefix(info, arrays["proj.weight"], arrays["prefix_embeds"], np.empty(0, np.uint64))
