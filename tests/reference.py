"""Plain transformers on one row alone, with eager attention: what every stored vector must equal."""

from functools import cache

import numpy as np
import torch
import transformers as tf
from PIL import Image

PROMPT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]


@cache
def model(name):
    config = tf.AutoConfig.from_pretrained(name)
    auto = tf.AutoModelForImageTextToText if getattr(config, "vision_config", None) else tf.AutoModel
    return auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


@cache
def tokenizer(name):
    return tf.AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def hidden(name, **inputs):
    return torch.stack(model(name)(**inputs, output_hidden_states=True).hidden_states)[:, 0].numpy()


def text_states(name, texts, max_tokens=512):
    words = tokenizer(name)
    end = [] if words.sep_token_id is None else [words.sep_token_id]
    start = words.cls_token_id if end else words.bos_token_id
    rows = []
    for text in texts:
        ids = [start, *words(text, add_special_tokens=False)["input_ids"]][: max_tokens - len(end)]
        rows.append(hidden(name, input_ids=torch.tensor([ids + end]))[:, 1 : len(ids)])
    return {"mean": np.stack([row.mean(1) for row in rows], 1), "last": np.stack([row[:, -1] for row in rows], 1)}


def image_inputs(name, picture, **settings):
    config = model(name).config
    processor = tf.AutoProcessor.from_pretrained(name)
    if config.model_type == "vit":
        return dict(processor(picture, return_tensors="pt"))
    if config.model_type == "idefics3":
        settings = {"do_image_splitting": False} | settings
    chat = processor.apply_chat_template(PROMPT, tokenize=False, add_generation_prompt=True)
    return dict(processor(text=[chat], images=[[picture]], add_special_tokens=False, return_tensors="pt", **settings))


def image_states(name, pictures, **settings):
    rows = []
    for picture in pictures:
        picture = picture if isinstance(picture, Image.Image) else Image.open(picture).convert("RGB")
        inputs = image_inputs(name, picture, **settings)
        states = hidden(name, **inputs)
        if "input_ids" in inputs:
            states = states[:, (inputs["input_ids"][0] == model(name).config.image_token_id).numpy()]
        rows.append(states.mean(1))
    return {"mean": np.stack(rows, 1)}


def worst_error(found, expected):
    assert found.shape == expected.shape
    return float((np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max())
