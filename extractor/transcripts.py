"""A text, or a conversation that the model completes, as tokens that know their place in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jinja2
import torch
from tokenizers import Tokenizer
from transformers import Cache

from ..store.errors import InputError, ModelError
from .backbone import Backbone
from .frontend import _CHARACTERS_PER_TOKEN, chat_template

_MARK = "\ue000layertap\ue000"


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    generated: bool = False


@dataclass(frozen=True)
class Transcript:
    text: str
    tokens: list[int]
    spans: list[tuple[int, int]]
    """Each token's characters in `text`."""
    turns: list[Turn] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """Where each turn's content starts in `text`."""

    def position_at(self, character: int) -> int:
        """Of the token that holds this character, or else of the next."""
        return next((at for at, (_, end) in enumerate(self.spans) if end > character), len(self.tokens))

    def position_after(self, character: int) -> int:
        """Of the first token that holds nothing before this character."""
        return next((at for at, (start, end) in enumerate(self.spans) if character <= start < end), len(self.tokens))


@lru_cache(8)
def _core(tokenizer: Any, literal: bool) -> Tokenizer:
    """A copy, because transformers switches the shared one between these two modes while other threads use it."""
    core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    core.no_padding()
    core.no_truncation()
    core.encode_special_tokens = literal
    return core


class Transcriber:
    """Every transcript has exactly one BOS, if the model has one, and at most `max_tokens` tokens."""

    def __init__(self, backbone: Backbone, max_tokens: int) -> None:
        self.backbone, self.tokenizer = backbone, backbone.tokenizer
        self.max_tokens = min(max_tokens, backbone.architecture.positions or max_tokens)
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ModelError(f"The tokenizer of {backbone.recipe.model} cannot say where in a text its tokens are.")
        self._literal, self._marked = _core(self.tokenizer, True), _core(self.tokenizer, False)
        added = self._marked.get_added_tokens_decoder()
        self.special: dict[int, str] = {id_: token.content for id_, token in added.items() if token.special}
        self._anchor = self._literal.encode("a", add_special_tokens=False).ids

    def spell(self, token: int) -> str:
        """With its leading space, which some decoders drop at the start of a text."""
        return self._literal.decode([*self._anchor, token], skip_special_tokens=False)[1:]

    def forms(self, word: str) -> list[int]:
        """The single tokens among the word as written, lower, capitalised and upper, with and without a space."""
        cases = (word, word.lower(), word.capitalize(), word.upper())
        encoded = (self._literal.encode(s + case, add_special_tokens=False).ids for case in cases for s in (" ", ""))
        return list(dict.fromkeys(ids[0] for ids in encoded if len(ids) == 1 and ids[0] not in self.special))

    def text(self, text: str) -> Transcript:
        """No template, and the text is only text."""
        return Transcript(text, *self._encode(self._literal, text))

    def converse(self, messages: Sequence[Turn], max_new: int) -> Transcript:
        """The finished conversation: each user turn that no assistant turn follows gets a greedy reply."""
        if not (template := chat_template(self.backbone.frontend.folder)):
            raise ModelError(f"{self.backbone.recipe.model} has no chat template: use an instruction-tuned model.")
        for message in messages:
            if found := next((name for name in self.special.values() if name in message.content), None):
                raise InputError(f"A message holds {found}, which the model would take as markup, not as text.")
        self._encode(self._literal, "\n".join(message.content for message in messages))  # refuse before generating
        turns: list[Turn] = []
        for message, following in zip(messages, [*(message.role for message in messages[1:]), None]):
            turns.append(Turn(message.role, message.content.strip()))
            if message.role == "user" and following != "assistant":
                prompt, _ = self._encode(self._marked, self._render(template, turns, prompting=True))
                turns.append(Turn("assistant", self._reply(prompt, max_new), generated=True))
        text, starts = self._render(template, turns), []
        for number, turn in enumerate(turns):
            marked = self._render(template, [*turns[:number], Turn(turn.role, _MARK), *turns[number + 1 :]])
            starts.append(start := marked.find(_MARK))
            if start < 0 or not text.startswith(turn.content, start):
                raise InputError(f"The model's chat template drops or rewrites turn {number + 1} ({turn.role}).")
        return Transcript(text, *self._encode(self._marked, text), turns, starts)

    def _render(self, template: str, turns: Sequence[Turn], *, prompting: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": turn.role, "content": self._content(turn.content)} for turn in turns],
                chat_template=template,
                tokenize=False,
                add_generation_prompt=prompting,
                enable_thinking=False,
            )
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self.backbone.architecture.reads_images else text

    def _encode(self, core: Tokenizer, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = core.encode(text[: self.max_tokens * _CHARACTERS_PER_TOKEN], add_special_tokens=False)
        tokens, spans, bos = encoding.ids, encoding.offsets, self.tokenizer.bos_token_id
        if bos is not None and tokens[:1] != [bos]:
            tokens, spans = [bos, *tokens], [(0, 0), *spans]
        if len(tokens) > self.max_tokens or len(text) > self.max_tokens * _CHARACTERS_PER_TOKEN:
            raise InputError(f"That is {len(tokens):,} tokens or more, and the limit is {self.max_tokens:,}.")
        return tokens, spans

    @torch.no_grad()
    def _reply(self, prompt: list[int], max_new: int) -> str:
        """Plain greedy decoding, whatever penalties the model's generation config has. Any special token ends it."""
        backbone, reply, fresh, cache = self.backbone, list[int](), prompt, dict[str, Cache]()
        ends = backbone.model.generation_config.eos_token_id
        stops = {*self.special, *(ends if isinstance(ends, list) else [ends])}
        for _ in range(min(max_new, self.max_tokens - len(prompt))):
            output = backbone.decoder(input_ids=torch.tensor([fresh], device=backbone.device), use_cache=True, **cache)
            if (token := int(backbone.logits(output.last_hidden_state[0, -1]).argmax())) in stops:
                break
            reply.append(token)
            fresh, cache = [token], cache_of(output)
        return self._literal.decode(reply).strip()


def cache_of(output: Any) -> dict[str, Cache]:
    """A forward pass's cache as an argument for the next. Its name differs between models and versions."""
    return {name: value for name, value in output.items() if isinstance(value, Cache)}
