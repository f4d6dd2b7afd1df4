"""The two loops that layertap is measured against. Both return (layer, row, dim) means, and texts' last states too."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

TURN = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]


class Loops:
    def __init__(self, model, processor, max_tokens=512):
        self.model, self.processor, self.max_tokens = model, processor, max_tokens
        self.tokenizer = getattr(processor, "tokenizer", processor)

    def _tokens(self, texts):
        rows = self.tokenizer(texts, add_special_tokens=False).input_ids
        return [[self.tokenizer.bos_token_id, *ids][: self.max_tokens] for ids in rows]

    def _padded(self, rows):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        return ids.to(self.model.device), mask.to(self.model.device)

    def _image_inputs(self, paths):
        chat = self.processor.apply_chat_template(TURN, tokenize=False, add_generation_prompt=True)
        options = {"do_image_splitting": False} if hasattr(self.processor.image_processor, "do_image_splitting") else {}
        pictures = [[Image.open(path).convert("RGB")] for path in paths]
        return self.processor(
            text=[chat] * len(paths),
            images=pictures,
            padding=True,
            add_special_tokens=False,
            return_tensors="pt",
            **options,
        )

    @staticmethod
    def _mean(states, mask):
        weights = (mask / mask.sum(1, keepdim=True))[:, None]
        return torch.stack([(weights @ state.float())[:, 0] for state in states])

    def _text_states(self, states, mask):
        rows, ends = torch.arange(len(mask), device=mask.device), mask.sum(1) - 1
        words = mask & (torch.arange(mask.shape[1], device=mask.device) > 0)
        return self._mean(states, words), torch.stack([state[rows, ends] for state in states]).float()

    @torch.inference_mode()
    def published_texts(self, texts):
        """Sixteen at a time, in the input's order, through the whole model."""
        parts = []
        for start in range(0, len(texts), 16):
            ids, mask = self._padded(self._tokens(texts[start : start + 16]))
            states = self.model(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
            parts.append([pooled.cpu() for pooled in self._text_states(states, mask)])
        return [mean.numpy() for mean, _ in parts], np.arange(len(texts))

    @torch.inference_mode()
    def published_images(self, paths):
        """One at a time, through the whole model."""
        parts = []
        for path in paths:
            inputs = self._image_inputs([path]).to(self.model.device)
            states = self.model(**inputs, output_hidden_states=True).hidden_states
            parts.append(self._mean(states, inputs["input_ids"] == self.model.config.image_token_id).cpu().numpy())
        return parts, np.arange(len(paths))

    @torch.inference_mode()
    def plain_texts(self, texts, size):
        """Sorted by length, batched, no LM head, no cache, no mask (padding is on the right), copies not waited for."""
        rows = self._tokens(texts)
        order, parts = np.argsort([len(row) for row in rows], kind="stable"), []
        for start in range(0, len(rows), size):
            ids, mask = self._padded([rows[index] for index in order[start : start + size]])
            states = self.model.base_model(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states
            parts.append([pooled.to("cpu", non_blocking=True) for pooled in self._text_states(states, mask)])
        synchronize()
        return [mean.numpy() for mean, _ in parts], order

    @torch.inference_mode()
    def plain_images(self, paths, size):
        """Sorted by shape, batched, decoded on threads, no LM head, no cache, no tokens after the last slot."""
        order, parts = np.argsort([np.divide(*Image.open(path).size) for path in paths], kind="stable"), []
        groups = [[paths[index] for index in order[start : start + size]] for start in range(0, len(paths), size)]
        self.tokenizer.padding_side = "right"
        with ThreadPoolExecutor(4) as pool:
            for inputs in (pool.map if self.model.device.type == "cuda" else map)(self._image_inputs, groups):
                slots = inputs["input_ids"] == self.model.config.image_token_id
                end = int(slots.any(0).nonzero().max()) + 1
                inputs = {
                    name: (value[:, :end] if value.shape == slots.shape else value).to(self.model.device)
                    for name, value in inputs.items()
                }
                states = self.model.base_model(**inputs, use_cache=False, output_hidden_states=True).hidden_states
                parts.append(self._mean(states, slots[:, :end].to(self.model.device)).to("cpu", non_blocking=True))
        synchronize()
        return [part.numpy() for part in parts], order


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
