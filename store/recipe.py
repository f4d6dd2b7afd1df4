"""All that determines a vector."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from .errors import MismatchError

# These only say where to find the model; the fingerprints say which model it is.
_ADDRESS = ("model", "revision")
RANDOM_WEIGHTS = "random"


@dataclass(frozen=True)
class Recipe:
    """Layers run from 0 (the embeddings) to `depth` (the last block's output, after the final norm)."""

    model: str
    depth: int
    width: int
    revision: str | None = None
    weights: str | None = None
    """Fingerprint of the weight files, or "random". None for imported states whose model is not known."""
    config: str | None = None
    tokenizer: str | None = None
    prompt: str | None = None
    chat: str | None = None
    """The image's turn as the chat template rendered it."""
    image: dict[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    dtype: str = "float32"

    def _identity(self) -> dict[str, Any]:
        fields = asdict(self)
        if self.weights is not None:
            fields = {name: value for name, value in fields.items() if name not in _ADDRESS}
        return fields

    @property
    def digest(self) -> str:
        """Equal for two recipes exactly when `require` accepts one for the other."""
        return fingerprint(self._identity())

    def require(self, other: Recipe, origin: str | None = None) -> None:
        """Raise `MismatchError`, naming each difference, unless `other`, kept in `origin`, gives the same vectors."""
        if self.digest == other.digest:
            return
        ours, theirs = (_flatten(asdict(recipe)) for recipe in (self, other))
        where = f"in {origin}" if origin else "here"
        differences = [
            f"{name} is {ours.get(name)!r} in the store but {theirs.get(name)!r} {where}"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]
        raise MismatchError(
            "The recipe differs from the store's:\n  " + "\n  ".join(differences)
            + ("\nExtract both with the same settings." if origin else "\nUse the store's settings, or another store.")
        )  # fmt: skip


def _flatten(fields: dict[str, Any]) -> dict[str, Any]:
    return {f"image.{name}": value for name, value in fields.pop("image").items()} | fields


def content_hash(content: bytes) -> str:
    """The first 128 bits of the SHA-256, in hex."""
    return hashlib.sha256(content).hexdigest()[:32]


def fingerprint(value: object) -> str:
    """The content hash of a JSON value."""
    return content_hash(json.dumps(value, sort_keys=True).encode())
