"""One stage with what it needs to start and, if it is the first, to turn inputs into batches."""

import ctypes
import platform
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from ..store.errors import InputError, MismatchError, ModelError
from ..store.recipe import RANDOM_WEIGHTS, Recipe, content_hash
from . import archives, checkpoint, loading, packing, pictures, selfcheck, sources
from .frontend import Frontend
from .loading import Span
from .packing import Batch, Item
from .plain import PlainStage
from .stage import Stage

_FETCHERS = 16
_DECODERS = 12


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    span: Span
    groups: frozenset[str]
    device: str
    threads: int
    batch_tokens: int
    compiled: bool = False
    checked_on: str = field(default_factory=socket.gethostname)
    """The machine whose copy of the weights the recipe was taken from."""


@dataclass
class Notes:
    """What was learnt about the inputs, by their numbers."""

    errors: dict[int, str] = field(default_factory=dict)
    hashes: dict[int, str] = field(default_factory=dict)
    stamps: dict[int, str] = field(default_factory=dict)
    truncated: list[int] = field(default_factory=list)
    thumbnails: dict[int, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Inputs:
    """Texts, words as (sentence, start, end), or images as URLs or bytes, each under a number of the caller's."""

    group: str
    contents: dict[int, Any]
    hashes: dict[int, str] = field(default_factory=dict)
    """The content hashes that some images must still have."""
    thumbnails: bool = False


def ahead[T, R](function: Callable[[T], R], values: Iterable[T], threads: int, depth: int) -> Iterator[R]:
    """`map` on threads, in order, with at most `depth` results waiting."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for value in values:
            pending.append(pool.submit(function, value))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel when it is freed, and the next one pays its page faults again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


class Engine:
    def __init__(self, setup: Setup, model: Any = None) -> None:
        """Loads the stage's tensors, unless given a `model` that has them."""
        self.setup = setup
        recipe, span, device = setup.recipe, setup.span, torch.device(setup.device)
        torch.set_num_threads(setup.threads if device.type == "cpu" else 1)  # beside a GPU, each decoder is one thread
        _keep_freed_memory()
        torch.backends.cudnn.allow_tf32 = False  # a tower's first convolution would not be float32
        folder = checkpoint.locate(recipe.model, recipe.revision)
        elsewhere = socket.gethostname() != setup.checked_on and recipe.weights != RANDOM_WEIGHTS
        if elsewhere and checkpoint.weights_fingerprint(folder) != recipe.weights:
            raise MismatchError(f"The weights in {folder} on {socket.gethostname()} differ from the recipe's.")
        architecture = checkpoint.read_architecture(str(folder))
        if recipe.dtype == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
            raise ModelError(f"{torch.cuda.get_device_name(device)} has no FP8 units: use --dtype bfloat16.")
        model = model or loading.load(folder, architecture, span, "images" in setup.groups, recipe, setup.device)
        scale = recipe.image.get("rescale_factor", 1 / 255)
        self.stage = Stage(model, architecture, span, scale) if architecture.fast else PlainStage(model, architecture)
        if span.start == 0:
            with checkpoint.reading(recipe.model):
                self.frontend = Frontend(folder, architecture, recipe)

    def check(self, trials: list[selfcheck.Trial] | None) -> tuple[list[selfcheck.BlockError], list[selfcheck.Trial]]:
        """Run the self-check, which also accelerates the stage. The first stage makes the trials and hands them on."""
        if trials is None:
            with checkpoint.reading(self.setup.recipe.model):
                trials = selfcheck.trials(self.frontend, set(self.setup.groups))
        if isinstance(self.stage, PlainStage):
            return selfcheck.check_plain(self.stage, trials), []
        return selfcheck.check_fast(self.stage, trials, self.setup.recipe.dtype, self.setup.compiled)

    def batches(self, inputs: Inputs, notes: Notes) -> Iterator[Batch]:
        """Batches of the inputs that can be read. The others, and all else learnt, go into `notes`."""
        budget = self.setup.batch_tokens
        if inputs.group != "images":
            words = inputs.group == "words"
            items = (self._words if words else self._texts)(inputs.contents, notes)
            return packing.text_batches(items, budget, share=isinstance(self.stage, Stage), last=not words)
        runs = archives.runs(list(inputs.contents.values()))
        files = chain.from_iterable(ahead(sources.fetch, runs, _FETCHERS, _FETCHERS))

        def prepare(pair: tuple[int, sources.File]) -> Item | None:
            return self._image(*pair, inputs, notes)

        pairs, threads = zip(inputs.contents, files), min(self.setup.threads, _DECODERS)
        decoded = (
            map(prepare, pairs) if self.stage.device.type == "cpu" else ahead(prepare, pairs, threads, 2 * threads)
        )
        return packing.image_batches(((n, item) for n, item in zip(inputs.contents, decoded) if item), budget)

    def _words(self, words: dict[int, tuple[str, int, int]], notes: Notes) -> Iterator[tuple[int, Item]]:
        texts, spans = [word[0] for word in words.values()], [word[1:] for word in words.values()]
        for number, item in zip(words, self.frontend.words(texts, spans)):
            if item.pooled:
                yield number, item
            else:
                notes.errors[number] = "the word lies past --max-tokens" if item.truncated else "the word has no tokens"

    def _texts(self, texts: dict[int, str], notes: Notes) -> Iterator[tuple[int, Item]]:
        for number, item in zip(texts, self.frontend.texts(list(texts.values()))):
            if item.truncated:
                notes.truncated.append(number)
            if item.pooled:
                yield number, item
            else:
                notes.errors[number] = "the text has no tokens"

    def _image(self, number: int, file: sources.File, inputs: Inputs, notes: Notes) -> Item | None:
        content = inputs.contents[number]
        try:
            if isinstance(file, InputError):
                raise file
            data, stamp = file
            digest = content_hash(data)
            if inputs.hashes.get(number, digest) != digest:
                raise InputError(f"{content} has changed since its other layers were extracted")
            picture = pictures.decode(data)
            item = self.frontend.image(picture)
        except (
            InputError,
            ValueError,
            ZeroDivisionError,
        ) as error:  # processors refuse some shapes with the latter two
            notes.errors[number] = str(error)
            return None
        notes.hashes[number], notes.stamps[number] = digest, stamp
        if inputs.thumbnails:
            notes.thumbnails[number] = pictures.thumbnail(picture)
        return item
