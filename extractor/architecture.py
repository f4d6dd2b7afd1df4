"""What layertap knows about a model from its config alone."""

from dataclasses import dataclass
from typing import Any

from ..store.errors import ModelError

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Family:
    """Where a fast-path model keeps its parts, as attributes of transformers' base model."""

    decoder: str = ""
    vision: tuple[str, ...] = ()
    """The tower, then its projection."""
    image_attention: tuple[str, ...] = ()
    """The kinds of block on which an image's tokens see each other in both directions."""
    type_ids: str | None = None
    """The argument that tells transformers where the image is."""


_SMOLVLM = Family("text_model", ("vision_model", "connector"))
FAMILIES = {
    "gemma4": Family("language_model", ("vision_tower", "embed_vision"), (SLIDING,), "mm_token_type_ids"),
    "gemma3": Family("language_model", ("vision_tower", "multi_modal_projector"), (SLIDING, FULL), "token_type_ids"),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
}
DECODERS = {"gemma4_text", "gemma3_text", "gemma", "llama", "mistral", "qwen2", "qwen3", "smollm3"}


class Architecture:
    def __init__(self, config: Any) -> None:
        self.config = config
        self.name: str = config.model_type
        self.text = text = config.get_text_config()
        try:
            self.depth: int = text.num_hidden_layers
            self.width: int = text.hidden_size
        except AttributeError:
            raise ModelError(f"A {self.name} model has no single stack of blocks to read states from.") from None
        self.bidirectional = getattr(text, "use_bidirectional_attention", None)
        known = self.name in FAMILIES or self.name in DECODERS
        causal = self.bidirectional not in (True, "all") and getattr(text, "is_causal", True)
        self.fast = bool(known and text.model_type in DECODERS and causal)
        self.fast &= not getattr(text, "attn_logit_softcapping", None)
        self.family = FAMILIES.get(self.name, Family())
        self.image_token: int = -1 if (token := getattr(config, "image_token_id", None)) is None else token
        self.reads_texts = hasattr(text, "vocab_size")
        self.reads_images = (
            getattr(config, "vision_config", None) is not None and self.image_token >= 0
        ) or not self.reads_texts
        self.window: int | None = getattr(text, "sliding_window", None)
        self.kinds: list[str] = getattr(text, "layer_types", None) or [SLIDING if self.window else FULL] * self.depth
        self.gemma4 = text.model_type == "gemma4_text"

    @property
    def image_attention(self) -> tuple[str, ...]:
        return () if self.gemma4 and self.bidirectional != "vision" else self.family.image_attention

    @property
    def positions(self) -> int | None:
        """The longest text whose states do not depend on its batch: some rotary schemes rescale past a length."""
        rope = getattr(self.text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        limit = getattr(self.text, "max_position_embeddings", None)
        return limit - 2 if limit and "roberta" in self.name else limit  # RoBERTa's positions start at 2
