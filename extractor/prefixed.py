"""A frozen model behind a soft prefix: the loss of given tokens, many samples at once, and re-encoding."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from ..store.errors import ModelError
from .backbone import Backbone
from .onednn import fast_linears
from .transcripts import cache_of

Tokens = Sequence[int]
GREEDY = -1.0
"""In place of a uniform draw: take the likeliest token."""
_CACHE_BYTES = 2**32
_SAMPLED_ROWS = 256
_ENCODED_TOKENS = 4096


class _Reached(Exception):
    """Ends a forward pass at the layer that is wanted."""


class Prefixed:
    """A prefix is (row, slot, dim) input embeddings, in place of BOS. The caller holds the backbone's lock."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.device, tokenizer = backbone, backbone.device, backbone.tokenizer
        if tokenizer.eos_token_id is None:
            raise ModelError(f"The tokenizer of {backbone.recipe.model} has no token that ends a text.")
        self.end: int = tokenizer.eos_token_id
        self._bos: int = self.end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._pad: int = getattr(backbone.architecture.text, "pad_token_id", None) or 0
        configured = backbone.model.generation_config.eos_token_id
        self._stops = np.append([] if configured is None else configured, self.end)
        self._embedding = backbone.model.get_input_embeddings()

    @property
    def start(self) -> Tensor:
        """(dim,) float32: the embedding module's output for BOS, which in a Gemma is not a row of its weights."""
        return self._embedding(torch.tensor([self._bos], device=self.device))[0].float()

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Without BOS, cut as the store's texts are."""
        return [[item.ids[at] for at in item.pooled] for item in self.backbone.frontend.texts(texts)]

    def texts(self, tokens: Sequence[Tokens]) -> list[str]:
        return [self.backbone.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in tokens]

    def losses(self, prefix: Tensor, contexts: Sequence[Tokens], targets: Sequence[Tokens]) -> Tensor:
        """(row,): each target's summed cross-entropy in nats, after its prefix and context. Differentiable."""
        fed = [[*context, *target][:-1] for context, target in zip(contexts, targets)]
        ends = [prefix.shape[1] + len(tokens) for tokens in fed]
        with fast_linears(self.backbone.model):
            # Padding on the right needs no mask: nothing sees what follows it.
            hidden = self.backbone.decoder(**self._inputs(prefix, fed, "right"), use_cache=False).last_hidden_state
            scored = torch.cat([row[end - len(target) : end] for row, end, target in zip(hidden, ends, targets)])
            logits = self.backbone.logits(scored)
        gold = torch.tensor([token for target in targets for token in target], device=logits.device)
        each = cross_entropy(logits, gold, reduction="none").split([len(target) for target in targets])
        return torch.stack([part.sum() for part in each])

    @torch.no_grad()
    def sample(self, prefix: Tensor, contexts: Sequence[Tokens], draws: NDArray[np.float32]) -> list[list[int]]:
        """Each row's samples in turn, at temperature 1, without their end token.

        `draws` is (row, sample, step): a number from [0, 1) for each token, or `GREEDY`. They alone decide the
        samples, so what shares its batch changes a sample only through rounding.
        """
        (rows, count, steps), recipe = draws.shape, self.backbone.recipe
        owners, flat = np.repeat(np.arange(rows), count), draws.reshape(-1, steps)
        longest = prefix.shape[1] + max(map(len, contexts)) + steps
        fitting = _CACHE_BYTES // (2 * recipe.depth * recipe.width * self.backbone.dtype.itemsize * longest)
        samples: list[list[int]] = []
        with fast_linears(self.backbone.model):
            for part in np.array_split(np.arange(len(flat)), -(-len(flat) // min(max(fitting, 1), _SAMPLED_ROWS))):
                own = slice(first := int(owners[part[0]]), int(owners[part[-1]]) + 1)
                samples += self._sample(prefix[own], contexts[own], owners[part] - first, flat[part])
        return samples

    @torch.no_grad()
    def encode(self, texts: Sequence[str], layer: int, pooling: str) -> NDArray[np.float32]:
        """(row, dim): the states that a store would hold. Equal texts run once, and blocks past `layer` not at all."""
        items = dict(zip(unique := list(dict.fromkeys(texts)), self.backbone.frontend.texts(unique)))
        states, seen = {}, []

        def stop(hidden: Tensor) -> None:
            seen.append(hidden)
            raise _Reached

        for batch in _like_lengths({text: len(item.ids) for text, item in items.items()}):
            ids = pad_sequence([torch.tensor(items[text].ids) for text in batch], True, self._pad)
            with fast_linears(self.backbone.model), self.backbone.editing(layer, stop), suppress(_Reached):
                self.backbone.decoder(input_ids=ids.to(self.device), use_cache=False)
            for text, hidden in zip(batch, seen.pop()):
                pooled = list(items[text].pooled)
                states[text] = hidden[pooled if pooling == "mean" else pooled[-1:]].float().mean(0)
        return torch.stack([states[text] for text in texts]).cpu().numpy()

    def _inputs(self, prefix: Tensor, tokens: Sequence[Tokens], side: str) -> dict[str, Tensor]:
        """Each row's prefix and then its tokens, padded on that side."""
        slots, decoder = prefix.shape[1], self.backbone.decoder
        rows = [torch.tensor([*[self._pad] * slots, *ids], device=self.device) for ids in tokens]
        parts = [
            torch.cat([soft.to(self.backbone.dtype), self._embedding(ids[slots:])]) for soft, ids in zip(prefix, rows)
        ]
        inputs = {"inputs_embeds": pad_sequence(parts, True, padding_side=side)}
        if getattr(decoder, "hidden_size_per_layer_input", 0):
            # A small Gemma 4 also looks each token up for every block. It looks up an image's slots as padding.
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(pad_sequence(rows, True, self._pad, side), None)
        return inputs

    def _sample(self, prefix: Tensor, contexts: Sequence[Tokens], owners: NDArray, draws: NDArray) -> list[list[int]]:
        """A prefix runs once for all of its samples, and a sample that has ended leaves the batch."""
        lengths = torch.tensor([prefix.shape[1] + len(context) for context in contexts], device=self.device)
        mask = (torch.arange(int(lengths.max()), 0, -1, device=self.device) <= lengths[:, None]).long()
        inputs: dict[str, Any] = self._inputs(prefix, contexts, "left")
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        samples: list[list[int]] = [[] for _ in draws]
        alive, rows = np.arange(len(draws)), torch.from_numpy(owners).to(self.device)
        for step in range(draws.shape[1]):
            output = self.backbone.decoder(**inputs, attention_mask=mask, position_ids=positions, use_cache=True)
            logits = self.backbone.logits(output.last_hidden_state[:, -1])
            tokens = _draw(logits if step else logits[rows.to(logits.device)], draws[alive, step])
            going = np.flatnonzero(~np.isin(tokens, self._stops))
            for sample, token in zip(alive[going], tokens[going].tolist()):
                samples[sample].append(token)
            if not len(alive := alive[going]):
                break
            if not (inputs := cache_of(output)):
                raise ModelError(f"A {self.backbone.architecture.name} model gives no cache to sample with.")
            if not step or len(going) < len(tokens):
                kept = torch.from_numpy(going if step else owners[going]).to(self.device)
                next(iter(inputs.values())).reorder_cache(kept)
                mask, positions = mask[kept], positions[kept]
            inputs["input_ids"] = torch.from_numpy(tokens[going, None]).to(self.device)
            mask, positions = torch.cat([mask, mask[:, -1:]], 1), positions[:, -1:] + 1
        return samples


def _draw(logits: Tensor, draws: NDArray[np.float32]) -> NDArray[np.int64]:
    """Inverts each row's cumulative distribution, which is also several times faster than `multinomial`."""
    uniform, below = torch.from_numpy(draws).to(logits.device), logits.softmax(1).cumsum(1)
    if not below[:, -1].isfinite().all():
        raise ModelError("The model's logits came out as NaN or infinity: the vector or the prefix is far too large.")
    tokens = torch.searchsorted(below, uniform[:, None] * below[:, -1:], right=True)[:, 0].clamp(max=below.shape[1] - 1)
    tokens[uniform == GREEDY] = logits[uniform == GREEDY].argmax(1)
    return tokens.cpu().numpy()


def _like_lengths(lengths: dict[str, int]) -> Iterator[list[str]]:
    """Longest first. A new batch starts where that saves more padding than a forward pass costs."""
    batch: list[str] = []
    ordered = sorted(lengths, key=lambda text: -lengths[text])
    for done, text in enumerate(ordered):
        longest = lengths[batch[0] if batch else text]
        if batch and (
            len(batch) * longest >= _ENCODED_TOKENS or (longest - lengths[text]) * (len(ordered) - done) > 96
        ):
            yield batch
            batch = []
        batch.append(text)
    yield batch
