"""Gemma 4 31B's shape with random weights, for timing where its weights cannot be had.

The sizes are those of google/gemma-4-31B-it's config.json. Another model's tokenizer stands in for Gemma's.
"""

import torch
import transformers as tf

from layertap.extractor.architecture import Architecture
from layertap.extractor.checkpoint import PROMPT
from layertap.extractor.frontend import image_settings, render_chat
from layertap.store import Recipe

SPECIALS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
SPECIALS |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
TEMPLATE = "{{ bos_token }}<|turn>user\n<|image|>{{ messages[0]['content'][1]['text'] }}<turn|>\n<|turn>model\n"


def config(blocks=60, **token_ids):
    text = {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": blocks,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * (blocks // 6),
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 30.0,
        "vocab_size": 262144,
    }
    vision = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 72,
        "standardize": True,
    }
    return tf.Gemma4Config(text_config=text, vision_config=vision, audio_config=None, **token_ids)


def build(folder, tokenizer_name, blocks=60):
    """The model on the GPU, its processor, and a recipe that points at `folder` for all but the weights."""
    tokenizer = tf.AutoTokenizer.from_pretrained(tokenizer_name, extra_special_tokens=SPECIALS, chat_template=TEMPLATE)
    tokenizer.add_tokens(["<|turn>", "<turn|>"], special_tokens=True)
    parts = (tf.Gemma4AudioFeatureExtractor(), tf.Gemma4ImageProcessor(), tokenizer, tf.Gemma4VideoProcessor())
    processor = tf.Gemma4Processor(*parts, chat_template=TEMPLATE)
    shape = config(blocks, **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in SPECIALS if "eoa" not in name})
    for part in (shape, processor):
        part.save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = tf.AutoModelForImageTextToText.from_config(shape, dtype=torch.bfloat16).eval().requires_grad_(False)
    chat, image = render_chat(folder, Architecture(shape), PROMPT), image_settings(folder, {})
    recipe = Recipe(str(folder), blocks, 5376, prompt=PROMPT, chat=chat, image=image, max_tokens=64, dtype="bfloat16")
    return model, processor, recipe
