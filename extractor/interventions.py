"""The model's next token after a row, with that row's states changed at one layer of the real forward pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..store.errors import InputError, MismatchError
from ..store.reader import Store
from ..store.recipe import content_hash
from . import archives, pictures, sources
from .backbone import Backbone
from .frontend import render_chat
from .onednn import fast_linears
from .packing import Item
from .readout import Readout

BATCH_TOKENS = 1024
MAX_PROMPT_TOKENS = 256
Change = Callable[[Tensor], Tensor]
"""From (token, dim) float32 states, what to add to them."""


def stored_items(
    backbone: Backbone, store: Store, on: str, rows: Sequence[int], pooling: str, prompt: str | None, whole: bool
) -> Iterator[Item]:
    """Rows as the store's extraction saw them, followed by `prompt`. A word's ends with the word, unless `whole`."""
    collection, frontend = store[on], backbone.frontend
    spaced = prompt if not prompt or prompt[0].isspace() else f" {prompt}"
    with backbone.lock:
        after = backbone.tokenizer(spaced or "", add_special_tokens=False, split_special_tokens=True)["input_ids"]
    if len(after) > MAX_PROMPT_TOKENS:
        raise InputError(f"The prompt has {len(after):,} tokens; the limit is {MAX_PROMPT_TOKENS}.")
    if not {"images": {"source"}, "texts": {"text"}, "words": {"start", "end"}}[on] <= {*collection.columns}:
        raise InputError(f"The {on} of {store.name} were imported without their content, so the model cannot run them.")
    if on == "images":
        for source, known in zip(collection.column("source")[rows], collection.column("content_hash")[rows]):
            yield _image_item(backbone, source, known, prompt)
        return
    with backbone.lock:
        if on == "texts":
            items = frontend.texts(collection.column("text")[rows].tolist())
        else:
            texts = store["texts"].column("text")[store["texts"].locate(collection.column("text_id")[rows].tolist())]
            spans = zip(collection.column("start")[rows].tolist(), collection.column("end")[rows].tolist())
            items = frontend.words(texts.tolist(), list(spans))
    for item, id_ in zip(items, collection.ids[rows]):
        if not item.pooled:
            raise InputError(f"{id_!r} has no text for the model to run.")
        ids = item.ids if whole else item.ids[: item.pooled[-1] + 1]
        yield replace(item, ids=(*ids, *after), pooled=item.pooled[-1:] if pooling == "last" else item.pooled)


def _image_item(backbone: Backbone, source: str, known: str, prompt: str | None) -> Item:
    if not source:
        raise InputError("These images were imported without their files, so the model cannot run them.")
    ((file,),) = map(sources.fetch, archives.runs([source]))
    if isinstance(file, InputError):
        raise file
    if content_hash(data := file[0]) != known:
        raise MismatchError(f"{source} has changed since its states were extracted.")
    frontend = backbone.frontend
    with backbone.lock:
        chat = render_chat(frontend.folder, backbone.architecture, prompt) if prompt else backbone.recipe.chat or ""
        bos = backbone.tokenizer.bos_token or ""
        output = frontend._processor(
            text=[bos + chat.removeprefix(bos)],
            images=[[pictures.decode(data)]],
            add_special_tokens=False,
            return_tensors="pt",
            **backbone.recipe.image["overrides"],
        )
    arrays = {name: np.asarray(value) for name, value in output.items()}
    ids = arrays.pop("input_ids")[0]
    return Item(tuple(ids.tolist()), np.flatnonzero(ids == backbone.architecture.image_token).tolist(), arrays)


def single_token(backbone: Backbone, word: str, after: Item) -> int:
    """The word as it would follow `after`: with a space before it, if that is one token and none is there yet."""
    tokenizer = backbone.tokenizer
    with backbone.lock:
        forms = [word] if word[:1].isspace() else [f" {word}", word]
        for form in reversed(forms) if tokenizer.decode(after.ids[-1:])[-1:].isspace() else forms:
            if len(ids := tokenizer(form, add_special_tokens=False)["input_ids"]) == 1:
                return ids[0]
    raise InputError(f"{word!r} is not one token of this model: it is {tokenizer.tokenize(forms[0])}.")


def batches(items: Iterator[Item]) -> Iterator[list[Item]]:
    """In their order. An image goes alone."""
    batch: list[Item] = []
    for item in items:
        if batch and (item.arrays or (len(batch) + 1) * max(len(i.ids) for i in (*batch, item)) > BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(item)
    yield batch


class Passes:
    """Forward passes over one batch. What comes before the decoder, such as a vision tower, runs only once."""

    def __init__(self, backbone: Backbone, items: list[Item]) -> None:
        self.backbone = backbone
        ids = torch.zeros(len(items), max(len(item.ids) for item in items), dtype=torch.int64)
        self._own = torch.zeros(ids.shape, dtype=torch.bool)
        for row, item in enumerate(items):
            ids[row] = item.ids[item.pooled[0] - 1]  # a causal model never sees padding on the right
            ids[row, : len(item.ids)] = torch.tensor(item.ids)
            self._own[row, list(item.pooled)] = True
        self._ends = [len(item.ids) - 1 for item in items]
        inputs = {name: torch.from_numpy(array) for name, array in items[0].arrays.items()} | {"input_ids": ids}
        inputs = {
            name: value.to(backbone.device, backbone.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }
        self._call: tuple[Any, tuple[Any, ...], dict[str, Any]]
        self._call = backbone.model.base_model, (), inputs | {"use_cache": False}

    @torch.no_grad()
    def run(self, layer: int, change: Change | None) -> tuple[Tensor, Tensor]:
        """(row, vocabulary) logits of the next token, and the (row, dim) mean of the changed states. Both float32."""
        backbone, seen = self.backbone, {}

        def edit(states: Tensor) -> Tensor:
            own = self._own.to(states.device)
            if change is not None:
                states = states.index_put((own,), (states[own].float() + change(states[own].float())).to(states.dtype))
            seen["pooled"] = (states.float() * own[..., None]).sum(1) / own.sum(1, keepdim=True)
            return states

        def finish(states: Tensor) -> None:
            seen["ends"] = states[range(len(states)), self._ends]

        def remember(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            self._call = module, arguments, dict(keywords)

        with (
            backbone.lock,
            fast_linears(backbone.model),
            backbone.editing(layer, edit),
            backbone.editing(backbone.recipe.depth, finish),
            backbone.decoder.register_forward_pre_hook(remember, with_kwargs=True),
        ):
            module, arguments, keywords = self._call
            module(*arguments, **keywords)
            readout = Readout(backbone)
            return readout.logits(seen["ends"].to(readout.device, torch.float32)), seen["pooled"]
