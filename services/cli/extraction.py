"""The extract command."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ... import extractor
from ...store.errors import InputError
from ...store.layers import spans
from .output import Bars, Json, plain, show, table
from .stores import describe_rows

if TYPE_CHECKING:
    from ...extractor.job import DryRun, Extraction

app = typer.Typer()


@contextmanager
def resumable() -> Iterator[Bars]:
    try:
        print("Starting: the model is fetched if need be, loaded and checked.", file=sys.stderr)
        with Bars() as progress:
            yield progress
    except KeyboardInterrupt:
        print("Stopped. Finished blocks are kept: run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


def _layout(stages: int, replicas: int) -> str:
    return f"{replicas} replica{'s' * (replicas != 1)} of {stages} stage{'s' * (stages != 1)}"


def describe_extraction(result: Extraction) -> None:
    for note in result.notes:
        print(plain(note))
    if done := " and ".join(f"{count:,} {name}" for name, count in sorted(result.computed.items())):
        layout = _layout(result.stages, result.replicas)
        print(f"Extracted {done} in {result.seconds:.1f} s after start-up, on {layout}, into {result.store}")
    else:
        print(f"Nothing to compute for {result.store}")
    if result.self_check and result.recipe.dtype != "float32":
        worst = max(result.self_check, key=lambda block: block.error)
        print(
            f"{result.recipe.dtype} differs from float32 by up to {worst.error:.2%} in one block (layer {worst.layer}; "
            f"plain bfloat16: {worst.plain_error:.2%}). --json lists every layer."
        )
    describe_rows(result)
    if any(group.truncated for group in result.collections.values()):
        print(
            f"Truncated texts were cut to {result.recipe.max_tokens} tokens (--max-tokens); see the `truncated` column."
        )


def _describe_plan(plan: DryRun) -> None:
    for note in plan.notes:
        print(plain(note))
    print(f"{plan.model} in {plan.dtype} on {plan.hardware}: {_layout(plan.stages, plan.replicas)}")
    table(plan.rows)
    inputs = " and ".join(f"{count:,} {name}" for name, count in plan.inputs.items())
    print(f"{inputs} at layers {spans(plan.layers)}: a store of about {plan.store_bytes / 1e9:.3g} GB")


def _image_options(pairs: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs:
        name, found, value = pair.partition("=")
        options[name] = value
        if not found:
            raise InputError(f"--image-option takes NAME=VALUE, not {pair!r}.")
        with suppress(ValueError):
            options[name] = json.loads(value.replace("True", "true").replace("False", "false"))
    return options


@app.command()
def extract(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="A file, a folder, or shards as a*.tar; any URL.")],
    model: Annotated[str | None, typer.Option(help="A hub name or a folder. Default: the store's.")] = None,
    store: Annotated[str | None, typer.Option(help="A folder or an s3:// URL; created, resumed or added to.")] = None,
    images: Annotated[str | None, typer.Option(help="The folder that image names start from.")] = None,
    layers: Annotated[str | None, typer.Option(help="Such as 4,12,20 or 0-8 or all. 0 is the embeddings.")] = None,
    stages: Annotated[int | None, typer.Option(help="Pieces to cut the model into. Default: planned.")] = None,
    replicas: Annotated[int | None, typer.Option(help="Copies of the pipeline. Default: planned.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32 (CPU default), bfloat16 (GPU default) or fp8.")] = None,
    revision: Annotated[str | None, typer.Option(help="The model's branch, tag or commit.")] = None,
    prompt: Annotated[str | None, typer.Option(help="The text after each image.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Cut texts to this many tokens. Default: 512.")] = None,
    image_option: Annotated[list[str] | None, typer.Option(help="NAME=VALUE for the image processor.")] = None,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="An untrained copy, as a control.")] = False,
    shard_rows: Annotated[int | None, typer.Option(help="Rows per block of a new store. Default: planned.")] = None,
    limit: Annotated[int | None, typer.Option(help="Only the first N images with their captions, or N texts.")] = None,
    only: Annotated[str | None, typer.Option(help="images, texts or words.")] = None,
    format: Annotated[str | None, typer.Option(help="csv, json, jsonl, parquet, tar, conllu or lines.")] = None,
    id_column: Annotated[str | None, typer.Option(help="Default: id.")] = None,
    image_column: Annotated[str | None, typer.Option(help="Default: image, file_name or path.")] = None,
    text_column: Annotated[str | None, typer.Option(help="Default: text or caption.")] = None,
    languages: Annotated[str | None, typer.Option(help="Columns or files of translations, such as en,de.")] = None,
    id_prefix: Annotated[str, typer.Option(help="Put this before every id; {file} is its file's name.")] = "",
    encoding: Annotated[str, typer.Option(help="The input's text encoding.")] = "utf-8-sig",
    thumbnails: Annotated[bool, typer.Option(help="Keep a small JPEG of each image.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, from the config alone.")] = False,
    gpus: Annotated[int | None, typer.Option(help="With --dry-run: plan for this many GPUs...")] = None,
    gpu_memory: Annotated[float | None, typer.Option(help="...of this many GB each.")] = None,
    as_json: Json = False,
) -> None:
    """Write each layer's pooled states to a store, or resume."""
    own = ("source", "store", "image_option", "dry_run", "gpus", "gpu_memory", "as_json")
    options = {name: value for name, value in context.params.items() if name not in own}
    options["image_options"] = _image_options(image_option or [])
    options["languages"] = [language.strip() for language in languages.split(",")] if languages else []
    if dry_run:
        plan = extractor.plan_extraction(source, store, gpus=gpus, gpu_memory=gpu_memory, **options)
        return show(plan, as_json, _describe_plan)
    if store is None or gpus or gpu_memory:
        raise InputError("--gpus and --gpu-memory go with --dry-run." if store else "Name a store with --store.")
    with resumable() as progress:
        result = extractor.extract(source, store, progress=progress, **options)
    show(result, as_json, describe_extraction)
    raise typer.Exit(0 if all(group.failed < group.rows for group in result.collections.values()) else 1)
