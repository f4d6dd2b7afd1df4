"""`lens fit`: the mean Jacobian over a corpus. The lens file is its own checkpoint."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from ...extractor import checkpoint
from ...extractor.cluster import cluster_given
from ...extractor.inputs import Options, read_input
from ...extractor.plan import Hardware
from ...store.errors import InputError, MismatchError
from ...store.recipe import Recipe
from ..arguments import Progress, StoreLike, Url, as_store, choose, within
from ..workers import Steps
from .corpus import choose_prompts
from .files import Lens, LensFile, Source
from .fitters import Fitter, Results, in_process, on_ray
from .limits import USABLE_PROMPTS

MAX_TOKENS = 1024
_SAVING_SHARE = 0.05


@dataclass(frozen=True)
class Fit:
    out: str
    model: str
    prompts: int
    """In the file now, of the `wanted` that the corpus and the limit give; `resumed` were there already."""
    wanted: int
    resumed: int
    too_short: int
    seconds: float
    rows: list[dict[str, float]]
    """For each layer, the matrix's root-mean-square `gain` and its mean `diagonal`. The identity has 1 and 1."""
    findings: list[str]


def fit(
    corpus: Url | Sequence[str],
    out: Url,
    *,
    model: str | None = None,
    store: StoreLike | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    layers: Sequence[int] | None = None,
    prompts: int = USABLE_PROMPTS,
    max_tokens: int = 128,
    skip: int = 16,
    join: bool = False,
    seed: int = 0,
    minutes: float | None = None,
    workers: int | None = None,
    worker_gpus: int = 1,
    reader: Options | None = None,
    progress: Progress | None = None,
) -> Fit:
    """Fit a Jacobian lens for `model` to the file `out`, or for `store`'s model to the lens named `out` in it.

    `corpus` is a list of texts, or any input that `extract` reads. Prompts already in `out` are not run again.
    With `minutes`, the fit ends with the first prompt that finishes after that time.
    """
    started = time.monotonic()
    within("--prompts", prompts, 1, 10**6)
    within("--skip", skip, 0, within("--max-tokens", max_tokens, 2, MAX_TOKENS) - 2)
    within("--worker-gpus", worker_gpus, 1, 64)
    within("--workers", 1 if workers is None else workers, 1, 4096)
    if minutes is not None and not minutes > 0:
        raise InputError("--minutes must be above 0.")
    file = LensFile.at(out) if store is None else LensFile.named(store, os.fspath(out))
    texts, lens = _texts(corpus, reader), file.find()
    if os.path.isdir(file.url):
        raise InputError(f"{file.url} is a folder: --out names the lens's file.")
    file.objects.require_writable(file.key)
    recipe = _recipe(model, store, revision, dtype, max_tokens)
    fitter = Fitter(recipe, choose("layer to fit", layers, range(recipe.depth)), skip)
    chosen = choose_prompts(texts, recipe, count=prompts, skip=skip, join=join, seed=seed)
    done = _resumable(lens, fitter, set(chosen.tokens), file) if lens else set()
    steps = Steps(progress, len(chosen.tokens))
    steps.advance(len(done))
    if left := [prompt for prompt in chosen.tokens.items() if prompt[0] not in done]:
        spread = cluster_given() or (workers or 1) > 1
        with closing(on_ray(fitter, left, workers, worker_gpus) if spread else in_process(fitter, left)) as results:
            lens = _accumulate(lens, results, fitter, file, steps, started + 60 * (minutes or math.inf))
    assert lens is not None
    count, wanted, seconds = lens.source.prompts, len(chosen.tokens), time.monotonic() - started
    findings = _findings(count, wanted, chosen.too_short)
    return Fit(file.url, recipe.model, count, wanted, len(done), chosen.too_short, seconds, _rows(lens), findings)


def _texts(corpus: Url | Sequence[str], reader: Options | None) -> Sequence[str]:
    if isinstance(corpus, str | os.PathLike):
        return read_input(corpus, replace(reader or Options(), only="texts")).texts.contents
    return corpus


def _recipe(model: str | None, store: StoreLike | None, revision: str | None, dtype: str | None, tokens: int) -> Recipe:
    if (model is None) == (store is None) or (store is not None and revision):
        raise InputError("Give either --model, or --store to use that store's model and revision.")
    if store is not None:
        stored = checkpoint.inherit(as_store(store).recipe)
        model, revision, dtype = stored.model, stored.revision, dtype or stored.dtype
    dtype = dtype or Hardware.here().default_dtype
    return checkpoint.model_recipe(model or "", revision=revision, dtype=dtype, max_tokens=tokens)


def _resumable(lens: Lens, fitter: Fitter, wanted: set[str], file: LensFile) -> set[str]:
    """The prompts that an earlier run finished."""
    source, recipe = lens.source, fitter.recipe
    if source.recipe is None:
        raise MismatchError(f"{file.url} is a published lens, which cannot be continued: choose another --out.")
    lens.require(recipe)
    settings = {
        "--dtype": (source.recipe.dtype, recipe.dtype),
        "--max-tokens": (source.recipe.max_tokens, recipe.max_tokens),
        "--skip": (source.skip, fitter.skip),
        "--layers": (list(lens.matrices), fitter.layers),
    }
    for name, (before, now) in settings.items():
        if before != now:
            raise MismatchError(f"{file.url} was fitted with {name} {before}, not {now}: use that, or another --out.")
    if foreign := set(source.hashes) - wanted:
        raise MismatchError(
            f"{file.url} holds {len(foreign)} prompts that this run would not use. Give the same corpus, --seed and "
            "--join, and no fewer --prompts; or choose another --out."
        )
    return set(source.hashes)


def _accumulate(
    lens: Lens | None, results: Results, fitter: Fitter, file: LensFile, steps: Steps, deadline: float
) -> Lens | None:
    """Saves as often as keeps saving to a small share of the time, and on any way out."""
    saved, due = lens, 0.0
    try:
        for digest, matrices in results:
            source = Source(1, fitter.recipe, fitter.skip, [digest])
            one = Lens({layer: torch.tensor(matrix) for layer, matrix in zip(fitter.layers, matrices)}, source)
            lens = lens.merged(one) if lens else one
            if (now := time.monotonic()) >= due:
                file.save(lens)
                saved, due = lens, now + (time.monotonic() - now) / _SAVING_SHARE
            steps.advance()
            if now >= deadline:
                break
    finally:
        if lens and lens is not saved:
            file.save(lens)
    return lens


def _rows(lens: Lens) -> list[dict[str, float]]:
    return [
        {"layer": layer, "gain": float(matrix.norm()) / len(matrix) ** 0.5, "diagonal": float(matrix.diag().mean())}
        for layer, matrix in lens.matrices.items()
    ]


def _findings(count: int, wanted: int, too_short: int) -> list[str]:
    findings = [f"The lens is the mean over {count:,} of {wanted:,} prompts."]
    if count < wanted:
        findings.append("Time ran out. Run the same command again to continue.")
    if too_short:
        findings.append(f"{too_short:,} texts were too short to be prompts; --join runs neighbouring ones together.")
    if count < USABLE_PROMPTS:
        findings.append(f"With fewer than about {USABLE_PROMPTS} prompts a lens is noisy, most of all at early layers.")
    return findings
