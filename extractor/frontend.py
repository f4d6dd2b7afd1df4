"""Texts and pictures to tokens and pixels, as the recipe says."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer, ImageProcessingMixin, ProcessorMixin

from ..store.errors import InputError, ModelError
from ..store.recipe import Recipe
from .architecture import Architecture
from .building import not_building
from .packing import Item

# transformers' default. Its Pillow backend rounds differently, which moves SmolVLM's states by up to 0.4%.
_BACKEND = "torchvision"
_TILING = ("do_image_splitting", "do_pan_and_scan")
# No tokenizer's tokens average this many characters, so cutting a huge text here changes none that are kept.
_CHARACTERS_PER_TOKEN = 256


@cache
def _tokenizer(folder: Path, stamp: int) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_tokenizer(folder: Path) -> Any:
    return _tokenizer(folder, max(path.stat().st_mtime_ns for path in folder.iterdir()))


def _placeholder(tokenizer: Any, architecture: Architecture) -> str:
    """What stands for the image in a chat, until a processor expands it."""
    config = architecture.config
    token = config.boi_token_id if architecture.name == "gemma3" else architecture.image_token
    return tokenizer.convert_ids_to_tokens(token)


def chat_template(folder: Path) -> str | None:
    template = ProcessorMixin.get_processor_dict(folder)[0].get("chat_template") or load_tokenizer(folder).chat_template
    return template["default"] if isinstance(template, dict) else template


def render_chat(folder: Path, architecture: Architecture, prompt: str) -> str:
    """One user turn, the image and then the prompt. A base model without a template gets just those two."""
    tokenizer = load_tokenizer(folder)
    if not (template := chat_template(folder)):
        return _placeholder(tokenizer, architecture) + prompt
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    return tokenizer.apply_chat_template([turn], chat_template=template, tokenize=False, add_generation_prompt=True)


def image_settings(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The image processor's saved settings with ours on top: one view, and the same resizing on every machine."""
    saved = ImageProcessingMixin.get_image_processor_dict(folder)[0]
    valid = AutoImageProcessor.from_pretrained(folder, backend=_BACKEND).valid_kwargs.__annotations__
    if unknown := overrides.keys() - valid.keys():
        raise InputError(f"The image processor has no setting {min(unknown)!r}; it has {', '.join(sorted(valid))}.")
    changes = {name: False for name in _TILING if name in valid} | dict(overrides)
    settings = {name: value for name, value in saved.items() if not name.endswith(("_type", "_class"))} | changes
    return json.loads(json.dumps(settings | {"backend": _BACKEND, "overrides": changes}))


class Frontend:
    """Safe to call from several threads."""

    def __init__(self, folder: Path, architecture: Architecture, recipe: Recipe) -> None:
        self.folder, self.architecture, self.recipe = folder, architecture, recipe
        self._lock = threading.Lock()
        if architecture.reads_texts:
            self.tokenizer = load_tokenizer(folder)
        if architecture.reads_images:
            self._overrides = recipe.image["overrides"]
            self.image_processor = AutoImageProcessor.from_pretrained(folder, backend=_BACKEND, **self._overrides)
            self._one_view = architecture.fast and not any(recipe.image.get(name) for name in _TILING)
            self._opening = self._image_opening() if self._one_view else []

    def texts(self, texts: Sequence[str]) -> list[Item]:
        """Exactly one BOS and no EOS; an encoder such as BERT keeps its [CLS] and [SEP]. The text is only text."""
        return [item for item, _ in self._tokenise(texts, offsets=False)]

    def words(self, texts: Sequence[str], spans: Sequence[tuple[int, int]]) -> list[Item]:
        """For each word, its text's item, pooling the tokens that overlap its (start, end) characters.

        A word that the token limit cuts, even in part, pools none.
        """
        distinct = list(dict.fromkeys(texts))
        encoded, items = dict(zip(distinct, self._tokenise(distinct, offsets=True))), []
        for text, (start, end) in zip(texts, spans):
            item, offsets = encoded[text]
            own = np.flatnonzero((offsets[:, 0] < end) & (offsets[:, 1] > start)).tolist()
            whole = not own or own[-1] < len(item.pooled)
            items.append(replace(item, pooled=[item.pooled[index] for index in own] if whole else []))
        return items

    def _tokenise(self, texts: Sequence[str], *, offsets: bool) -> list[tuple[Item, Any]]:
        tokenizer, limit = self.tokenizer, self.recipe.max_tokens or 0
        if tokenizer.cls_token_id is not None and tokenizer.sep_token_id is not None:
            before, after = [tokenizer.cls_token_id], [tokenizer.sep_token_id]
        else:
            before, after = self._with_bos([]), []
        room = limit - len(before) - len(after)
        cut = [text[: limit * _CHARACTERS_PER_TOKEN] for text in texts]
        with self._lock:
            encoded = tokenizer(
                cut, add_special_tokens=False, split_special_tokens=True, verbose=False, return_offsets_mapping=offsets
            )
        items = [
            Item(
                (*before, *ids[:room], *after),
                range(len(before), len(before) + len(ids[:room])),
                truncated=len(ids) > room or len(short) < len(text),
            )
            for ids, short, text in zip(encoded["input_ids"], cut, texts)
        ]
        spans = [np.reshape(pairs, (-1, 2)) for pairs in encoded["offset_mapping"]] if offsets else [None] * len(items)
        return list(zip(items, spans))

    def image(self, picture: Image.Image) -> Item:
        """On the fast path the tokens end at the image's last slot: nothing after it can change its states."""
        if not self._one_view:
            return self._processed(picture)
        if self.architecture.gemma4:
            # Bytes travel, a quarter of the floats' size, and the stage rescales them. Padding is dropped.
            raw = self.image_processor.do_rescale and not self.image_processor.do_normalize
            arrays = self.pixels(picture, **({"do_rescale": False} if raw else {}))
            patches = int((arrays["image_position_ids"][0, :, 0] >= 0).sum())
            slots = patches // self.architecture.config.vision_config.pooling_kernel_size**2
            arrays = {name: array[:, :patches] for name, array in arrays.items()}
        else:
            arrays, slots = {"pixel_values": self.pixels(picture)["pixel_values"]}, self._slots
        start = len(self._opening)
        return Item((*self._opening, *[self.architecture.image_token] * slots), range(start, start + slots), arrays)

    def pixels(self, picture: Image.Image, **settings: Any) -> dict[str, Any]:
        """The image processor's own output, as the model's plain forward takes it."""
        with not_building:
            output = self.image_processor(picture, return_tensors="pt", **settings)
        return {n: output[n].numpy() for n in output if n.startswith("pixel_") or n == "image_position_ids"}

    def _with_bos(self, ids: list[int]) -> list[int]:
        bos = self.tokenizer.bos_token_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    @cached_property
    def _slots(self) -> int:
        config = self.architecture.config
        if self.architecture.name == "gemma3":
            return config.mm_tokens_per_image
        edge = self.image_processor.max_image_size["longest_edge"]
        return (edge // config.vision_config.patch_size // config.scale_factor) ** 2

    def _image_opening(self) -> list[int]:
        """The tokens before the first slot. A whole processor would make them anew for each image."""
        architecture = self.architecture
        placeholder = _placeholder(self.tokenizer, architecture)
        before, found, _ = (self.recipe.chat or "").partition(placeholder)
        if not found:
            raise ModelError(f"The model's chat template leaves no {placeholder} for the image.")
        if architecture.gemma4:
            marker = self.tokenizer.convert_ids_to_tokens(architecture.config.boi_token_id)
        else:
            marker = f"\n\n{placeholder}" if architecture.name == "gemma3" else "<fake_token_around_image><global-img>"
        return self._with_bos(self.tokenizer(before + marker, add_special_tokens=False)["input_ids"])

    @cached_property
    def _processor(self) -> Any:
        processor = AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)
        processor.image_processor = self.image_processor
        return processor

    def _processed(self, picture: Image.Image) -> Item:
        """Through the model's whole processor: tiled images, and models off the fast path."""
        if not self.architecture.reads_texts:
            return Item((), range(0), self.pixels(picture))
        chat, bos = self.recipe.chat or "", self.tokenizer.bos_token or ""
        with self._lock, not_building:
            output = self._processor(
                text=[bos + chat.removeprefix(bos)],
                images=[[picture]],
                add_special_tokens=False,
                return_tensors="pt",
                **self._overrides,
            )
        output = {name: np.asarray(value) for name, value in output.items()}
        ids = output.pop("input_ids")[0]
        slots = np.flatnonzero(ids == self.architecture.image_token).tolist()
        if self.architecture.fast:
            ids, output = ids[: slots[-1] + 1], {name: output[name] for name in output if name.startswith("pixel_")}
        return Item(tuple(ids.tolist()), slots, dict(output))
