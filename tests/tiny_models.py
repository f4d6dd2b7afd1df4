"""Tiny checkpoints of real architectures, with random weights, a real tokenizer and real image settings."""

import json

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPECIALS = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<|turn>",
    "<turn|>",
    "<|image>",
    "<|image|>",
    "<image|>",
    "<|a>",
    "<|a|>",
    "<a|>",
]
BOI, SLOT, EOI = 5, 6, 7
VOCABULARY = 400
CORPUS = "a red blue green circle square dog cat man woman on in the of and with is sits runs small large user model"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m['role'] }}\n{% if m['content'] is string %}{{ m['content'] }}"
    "{% else %}{% for c in m['content'] %}{{ 'PLACEHOLDER' if c['type'] == 'image' else c['text'] }}{% endfor %}"
    "{% endif %}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
    "initializer_range": 0.1,
}
WINDOWED = TEXT | {"sliding_window": 8, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = VISION | {"image_size": 64, "patch_size": 8}


def tokenizer(adds_bos=False, placeholder="<|image|>", padding_side="right"):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([CORPUS], trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        padding_side=padding_side,
        chat_template=TEMPLATE.replace("PLACEHOLDER", placeholder),
        extra_special_tokens={"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
        | {"boa_token": "<|a>", "audio_token": "<|a|>", "eoa_token": "<a|>"},
    )


def gemma4(**text):
    vision = VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256, "standardize": True}
    config = tf.Gemma4Config(
        text_config=WINDOWED | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY} | text,
        vision_config=vision | {"initializer_range": 0.1},
        audio_config=None,
        boi_token_id=BOI,
        image_token_id=SLOT,
        eoi_token_id=EOI,
    )
    return tf.Gemma4ForConditionalGeneration(config), gemma4_processor(tokenizer(), 70)


def gemma4_processor(words, max_soft_tokens):
    pixels = tf.Gemma4ImageProcessor(max_soft_tokens=max_soft_tokens)
    return tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(), pixels, words, tf.Gemma4VideoProcessor(), words.chat_template
    )


def gemma3():
    config = tf.Gemma3Config(
        text_config=WINDOWED,
        vision_config=SIGLIP,
        mm_tokens_per_image=16,
        boi_token_index=BOI,
        image_token_index=SLOT,
        eoi_token_index=EOI,
    )
    pixels = tf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    words = tokenizer(adds_bos=True, placeholder="<|image>", padding_side="left")
    return tf.Gemma3ForConditionalGeneration(config), tf.Gemma3Processor(pixels, words, words.chat_template, 16)


def llava():
    config = tf.LlavaConfig(
        text_config=tf.LlamaConfig(**TEXT), vision_config=tf.CLIPVisionConfig(**SIGLIP), image_token_index=SLOT
    )
    pixels = tf.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size={"height": 64, "width": 64})
    words = tokenizer(adds_bos=True)
    processor = tf.LlavaProcessor(
        pixels, words, 8, "default", words.chat_template, image_token="<|image|>", num_additional_image_tokens=1
    )
    return tf.LlavaForConditionalGeneration(config), processor


def decoder(name, **settings):
    config = tf.AutoConfig.for_model(name, **TEXT | settings)
    return tf.AutoModelForCausalLM.from_config(config), tokenizer(adds_bos=True, padding_side="left")


BUILDERS = {
    "gemma4": lambda: gemma4(
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        use_bidirectional_attention="vision",
        final_logit_softcapping=30.0,
    ),
    "gemma4-small": lambda: gemma4(hidden_size_per_layer_input=16, num_kv_shared_layers=3, use_double_wide_mlp=True),
    "gemma3": gemma3,
    "llava": llava,
    "vit": lambda: (
        tf.ViTModel(tf.ViTConfig(**SIGLIP)),
        tf.ViTImageProcessor(size={"height": 64, "width": 64}),
    ),
    "llama": lambda: decoder("llama"),
    "mistral": lambda: decoder("mistral", sliding_window=8),
    "qwen2": lambda: decoder("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=3),
    "qwen3": lambda: decoder("qwen3"),
    "smollm3": lambda: decoder("smollm3"),
    "gemma": lambda: decoder("gemma"),
    "gemma3_text": lambda: decoder("gemma3_text", **WINDOWED),
    "granite": lambda: decoder("granite", logits_scaling=8.0),
    "gpt_neox": lambda: decoder("gpt_neox", head_dim=8),
}


def build(name, folder, seed=0):
    """Norm weights, biases and layer scalars start as ones or zeros, which would hide mistakes: perturb them."""
    torch.manual_seed(seed)
    model, *others = BUILDERS[name]()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.ndim == 1 or "mm_input_projection" in key or "position_embedding_table" in key:
                tensor.add_(0.2 * torch.randn_like(tensor))
    for part in (model, *others):
        part.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
