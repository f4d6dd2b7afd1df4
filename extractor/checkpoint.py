"""Find a model's files, and derive the recipe that pins them."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm import tqdm
from transformers import AutoConfig

from ..store.errors import InputError, LayertapError, ModelError
from ..store.recipe import RANDOM_WEIGHTS, Recipe, fingerprint
from .architecture import Architecture
from .frontend import image_settings, render_chat

DTYPES = ("float32", "bfloat16", "fp8")
PROMPT = "Describe this image."
DEFAULT_TOKENS = 512
MAX_TOKENS = 8192

_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt")


class _LateBar(tqdm):
    """Shown only if something is really being downloaded."""

    def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})

    def refresh(self, *arguments: Any, **options: Any) -> None:
        if self.n:
            super().refresh(*arguments, **options)


@contextmanager
def reading(model: str) -> Iterator[None]:
    """Whatever the hub or transformers raises about a model's files, as one kind of error."""
    try:
        yield
    except LayertapError:
        raise
    except Exception as error:
        hint = " Check its name, and HF_TOKEN if it is gated." * (
            isinstance(error, OSError) and not Path(model).exists()
        )
        raise ModelError(f"Cannot load the model {model}.{hint} {error}") from error


def read_architecture(model: str, revision: str | None = None) -> Architecture:
    """From a hub name, a folder or a config file. No weights are fetched."""
    _require_path(model)
    with reading(model):
        return Architecture(AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False))


def locate(model: str, revision: str | None) -> Path:
    """The folder with the model's files, downloaded if need be."""
    _require_path(model)
    if Path(model).is_file():
        raise ModelError(f"{model} is a file: give the model's folder. A config alone serves only --dry-run.")
    if Path(model).is_dir():
        return Path(model)
    with reading(model):
        files: dict[str, Any] = {"allow_patterns": _FILES, "ignore_patterns": "*/*"}
        return Path(huggingface_hub.snapshot_download(model, revision=revision, tqdm_class=_LateBar, **files))


def _require_path(model: str) -> None:
    if model.startswith(("/", ".")) and not Path(model).exists():
        raise ModelError(f"The model folder {model} does not exist on this machine.")


def _sha256(path: Path) -> str:
    target = path.resolve()
    if "blobs" in target.parts and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # the hub's cache names large files by their SHA-256
    with open(target, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_fingerprint(folder: Path) -> str:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise ModelError(f"{folder} has no model*.safetensors. Pickled weights are not loaded: convert them first.")
    with ThreadPoolExecutor(8) as pool:
        return fingerprint(list(pool.map(_sha256, files)))


def _settings(path: Path) -> dict[str, Any]:
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    return {name: value for name, value in settings.items() if name not in ("transformers_version", "_name_or_path")}


def require_dtype(dtype: str) -> str:
    if dtype not in DTYPES:
        reason = " Large models' states overflow float16." if dtype in ("float16", "fp16") else ""
        raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.{reason}")
    return dtype


def model_recipe(
    model: str,
    *,
    revision: str | None = None,
    dtype: str = "float32",
    prompt: str | None = None,
    max_tokens: int | None = None,
    image: Mapping[str, Any] | None = None,
    random_weights: bool = False,
) -> Recipe:
    """The recipe of a hub model or a folder. `image` overrides settings of its image processor."""
    require_dtype(dtype)
    folder = locate(model, revision)
    architecture = read_architecture(str(folder))
    ceiling = min(architecture.positions or MAX_TOKENS, MAX_TOKENS)
    if max_tokens is not None and not 2 <= max_tokens <= ceiling:
        raise InputError(f"--max-tokens must be from 2 to {ceiling} for this model.")
    if not architecture.reads_images and (prompt is not None or image):
        raise InputError(f"--prompt and --image-option apply to images, which {model} does not read.")
    if dtype == "fp8" and not architecture.fast:
        raise InputError(f"--dtype fp8 needs the fast path, which does not cover {architecture.name} models.")
    chats = architecture.reads_images and architecture.reads_texts
    prompt = PROMPT if chats and prompt is None else prompt
    local = Path(model).is_dir()
    with reading(model):
        tokenizer = {name: _sha256(folder / name) for name in _TOKENIZER_FILES if (folder / name).exists()}
        return Recipe(
            model=str(folder.absolute()) if local else model,
            depth=architecture.depth,
            width=architecture.width,
            revision=None if local else folder.name,
            weights=RANDOM_WEIGHTS if random_weights else weights_fingerprint(folder),
            config=fingerprint(_settings(folder / "config.json")),
            tokenizer=fingerprint([tokenizer, _settings(folder / "tokenizer_config.json").get("bos_token")]),
            prompt=prompt,
            chat=render_chat(folder, architecture, prompt or "") if chats else None,
            image=image_settings(folder, image or {}) if architecture.reads_images else {},
            max_tokens=max_tokens or min(DEFAULT_TOKENS, ceiling),
            dtype=dtype,
        )


def inherit(
    stored: Recipe,
    model: str | None = None,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    prompt: str | None = None,
    max_tokens: int | None = None,
    image: Mapping[str, Any] | None = None,
    random_weights: bool | None = None,
) -> Recipe:
    """The recipe that these options give, taking from `stored` whatever they leave out. It must equal `stored`."""
    if stored.weights is None:
        raise ModelError("This store's states were imported without --model, so no model can add to or query them.")
    model = model or stored.model
    reads_images = read_architecture(model, revision).reads_images if model != stored.model else bool(stored.image)
    recipe = model_recipe(
        model,
        revision=revision or (stored.revision if model == stored.model else None),
        dtype=dtype or stored.dtype,
        prompt=stored.prompt if prompt is None and reads_images else prompt,
        max_tokens=max_tokens or stored.max_tokens,
        image=(stored.image.get("overrides", {}) if reads_images else {}) | dict(image or {}),
        random_weights=stored.weights == RANDOM_WEIGHTS if random_weights is None else random_weights,
    )
    stored.require(recipe)
    return recipe
