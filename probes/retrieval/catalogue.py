"""Which heads a store has, and loading one by name."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from ...store.artefacts import Artefacts
from ...store.errors import ConflictError, InputError, NotFoundError
from ...store.reader import Store
from ...store.recipe import fingerprint
from ..arguments import StoreLike, Url, artefacts_of, as_store, choose
from ..formats import FORMAT_VERSION, decode
from .centres import Centres
from .heads import POOLINGS, Head, HeadInfo, Tower, head_name, layer_inputs

KIND = "heads"
INDEX = "index.json"
_LAYER_NAME = re.compile(r"(cosine|infonce|cca)(?:-L(\d{1,4})-(mean|last))?")


@dataclass
class Catalogue:
    heads: dict[str, HeadInfo] = field(default_factory=dict)
    default: str | None = None
    format_version: int = FORMAT_VERSION


def read_catalogue(artefacts: Artefacts) -> Catalogue:
    data = artefacts.find(KIND, INDEX)
    return Catalogue() if data is None else decode(data, Catalogue, artefacts.url(KIND, INDEX))


def file_of(head_id: str) -> str:
    return f"{head_id}.safetensors"


def save_head(artefacts: Artefacts, head: Head) -> None:
    artefacts.save(KIND, file_of(head.info.id), head.to_bytes())


def publish(artefacts: Artefacts, heads: list[HeadInfo]) -> str:
    """List one profile's heads, and return the new default: the best on that profile's validation rows."""
    while True:
        tag = artefacts.objects.tag(artefacts.key(KIND, INDEX))
        listed = read_catalogue(artefacts).heads | {head.name: head for head in heads}
        rivals = [head for head in listed.values() if head.split == heads[0].split and not head.void]
        best = max(rivals, key=lambda head: head.validation_mrr or 0)
        with suppress(ConflictError):
            data = msgspec.json.encode(Catalogue(listed, best.name))
            artefacts.objects.put(artefacts.key(KIND, INDEX), data, expect=tag)
            return best.name


def list_heads(store: StoreLike, *, out: Url | None = None) -> list[HeadInfo]:
    """The heads that profiles have scored, from one small read. `cosine` needs no listing to be used."""
    store = as_store(store)
    catalogue = read_catalogue(artefacts_of(store, out))
    return [
        cosine_info(store, head.layer, head.pooling, like=head, default=name == catalogue.default)
        if head.probe == "cosine" and head.layer is not None and head.pooling
        else replace(head, default=name == catalogue.default, out_of_date=head.store_version != store.version)
        for name, head in catalogue.heads.items()
    ]


def resolve_head(
    store: Store,
    name: str | None = None,
    *,
    layer: int | None = None,
    pooling: str | None = None,
    out: Url | None = None,
) -> HeadInfo:
    """Which of the store's own heads is meant, without loading it. A name is never taken for a path or a URL.

    `name` is a head's name or id; or a probe, for its best head on validation rows that fits `layer` and `pooling`;
    or None, for the default head. With None and a `layer` or `pooling`, the probe is `cosine`.
    """
    heads = list_heads(store, out=out)
    if name is None and layer is None and pooling is None:
        name = next((head.name for head in heads if head.default), None)
    name = name or "cosine"
    probe = None
    if match := _LAYER_NAME.fullmatch(name):
        probe = match[1]
        if match[2] and layer in (None, int(match[2])) and pooling in (None, match[3]):
            layer, pooling = int(match[2]), match[3]
        elif match[2]:
            raise InputError(f"The head {name} has its own layer and pooling; to choose them, ask for {probe}.")
    named = [head for head in heads if head.probe == probe or name in (head.name, head.id)]
    if fitting := [head for head in named if layer in (None, head.layer) and pooling in (None, head.pooling)]:
        current = next(head.split for head in heads if head.default)
        return max(fitting, key=lambda head: (head.split == current, not head.void, head.validation_mrr or 0))
    if probe == "cosine":
        return cosine_info(store, store.layers[-1] if layer is None else layer, pooling or "mean")
    if named:
        raise NotFoundError(f"{store.name} has no {name} head for that layer and pooling: see `layertap heads`.")
    raise NotFoundError(
        f"{store.name} has no head {name!r}: `layertap profile` fits heads, `layertap heads` lists them."
    )


def open_head(store: Store, info: HeadInfo, *, out: Url | None = None, centres: Centres | None = None) -> Head:
    """Load what `resolve_head` named. A cosine head reads its layer, less what `centres` has seen, for the means."""
    if info.probe != "cosine":
        return _saved(artefacts_of(store, out), store, info.id, info)
    towers = {}
    for side, inputs in info.inputs.items():
        ((layer, pooling),) = inputs
        if side in store and store[side].done(layer).any():
            towers[side] = Tower(inputs, (centres or Centres()).mean(store, side, layer, pooling))
    return Head(info, towers)


def split_reference(reference: str | None, out: Url | None) -> tuple[str | None, Url | None]:
    """`STORE:NAME` as the name and the place that holds the head. `STORE:` means that store's default."""
    if reference is None or ":" not in reference:
        return reference, out
    place, _, name = reference.rpartition(":")
    if not place or "/" in name:
        raise InputError(f"{reference!r} is not a head: write NAME, or STORE:NAME for another store's.")
    if not read_catalogue(Artefacts(place)).heads:
        raise NotFoundError(f"There are no heads at {place}: run `layertap profile` on it first.")
    return name or None, place


def load_head(
    store: StoreLike,
    head: str | None = None,
    *,
    layer: int | None = None,
    pooling: str | None = None,
    out: Url | None = None,
) -> Head:
    """A head for use on `store`: as for `resolve_head`, or `STORE:NAME` from another store of the same recipe."""
    store = as_store(store)
    name, out = split_reference(head, out)
    if name and "@" in name and all(name != listed.id for listed in list_heads(store, out=out)):
        return _saved(artefacts_of(store, out), store, name, None)
    return open_head(store, resolve_head(store, name, layer=layer, pooling=pooling, out=out), out=out)


def cosine_info(
    store: Store, layer: int, pooling: str, *, like: HeadInfo | None = None, default: bool = False
) -> HeadInfo:
    """Its id changes with the store's rows, as its means do."""
    if like is None:
        choose("layer", [layer], store.layers)
        choose("pooling", [pooling], POOLINGS)
    name = head_name("cosine", layer, pooling)
    return HeadInfo(
        name=name,
        id=f"{name}@{fingerprint(store.version)[:12]}",
        probe="cosine",
        recipe=store.recipe,
        inputs=layer_inputs(layer, pooling),
        dims=store.recipe.width,
        layer=layer,
        pooling=pooling,
        split=like.split if like else None,
        store_version=store.version,
        validation_mrr=like.validation_mrr if like else None,
        default=default,
    )


def _saved(artefacts: Artefacts, store: Store, id_: str, listed: HeadInfo | None) -> Head:
    file = file_of(id_)
    head = Head.from_bytes(artefacts.load(KIND, file), artefacts.url(KIND, file))
    store.recipe.require(head.info.recipe, f"the head {head.info.name}")
    if missing := [layer for layer in head.layers if layer not in store.layers]:
        raise NotFoundError(f"The head {head.info.name} needs layers {missing}, which {store.name} does not have.")
    return Head(listed, head.towers) if listed else head.described(out_of_date=head.info.store_version != store.version)
