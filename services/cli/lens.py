"""`layertap lens`: read states in words, fit a Jacobian lens, and run the word-span experiment."""

import sys
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...probes import lens as lenses
from ...probes.lens import limits
from ...store.errors import InputError
from .output import Bars, Json, StoreUrl, plain, show, table
from .retrieval import _layers, _names, describe_report

if TYPE_CHECKING:
    from ...probes.lens.fitting import Fit
    from ...probes.lens.results import Reading

app, commands = typer.Typer(), typer.Typer(no_args_is_help=True)
app.add_typer(commands, name="lens", help="Read states in words, through the logit lens or a Jacobian lens.")

Model = Annotated[str | None, typer.Option(metavar="NAME", help="A hub model or a folder.")]
Store = Annotated[str | None, typer.Option(metavar="URL", help="Use this store's model and its saved lenses.")]
Revision = Annotated[str | None, typer.Option(help="Of --model.")]
Dtype = Annotated[str | None, typer.Option(metavar="float32|bfloat16", help="By default bfloat16 only on a GPU.")]
Lens = Annotated[
    str | None,
    typer.Option(metavar="FILE|NAME", help="A Jacobian lens, or one of --store's. By default the logit lens."),
]
Layers = Annotated[str | None, typer.Option(metavar="4,12,20-24", help="By default all.")]
MaxNew = Annotated[int, typer.Option(help="The most tokens in a generated reply.")]


def _words(purpose: str) -> Any:
    return typer.Option(metavar="WORD,WORD", help=purpose)


def _numbers(option: str, listed: str | None) -> list[int] | None:
    try:
        return None if listed is None else [int(number) for number in listed.split(",")]
    except ValueError:
        raise InputError(f"{option}: {listed!r} is not a list of whole numbers, separated by commas.") from None


def _conversation(file: str | None, turns: list[str] | None) -> Any:
    if file is None:
        return turns or None
    from ...extractor.inputs.files import Place

    document = (place := Place(file)).parse_json(place.text("utf-8-sig"))
    messages = document.get("messages") if isinstance(document, dict) else document
    if not isinstance(messages, list):
        raise InputError(f'{place.name} must hold a list of {{"role", "content"}}, alone or under "messages".')
    return [*messages, *(turns or ())]


def _describe_reading(reading: Reading) -> None:
    for turn in reading.conversation:
        print(plain(f"{turn.role}{' (generated)' if turn.generated else ''}: {turn.content}"))
    cells: dict[int, dict[int, dict[str, Any]]] = defaultdict(dict)
    for row in reading.rows:
        cell = cells[row["position"]].setdefault(row["layer"], {"layer": row["layer"], "top tokens": ""})
        cell["top tokens"] += f"{row['token']!r} "
    for row in reading.track:
        cells[row["position"]][row["layer"]][f"rank of {row['word']}"] = row["rank"]
    for position, rows in cells.items():
        print(plain(f"\nPosition {position}, {reading.tokens[position]['token']!r}, through the {reading.lens} lens"))
        table(list(rows.values()))
    if reading.scan:
        table([row | {"token": repr(row["token"])} for row in reading.scan])
    if reading.residence:
        table(reading.residence.words)
    for finding in reading.findings:
        print(plain(f"- {finding}"))


@commands.command()
def read(
    model: Model = None,
    text: Annotated[str | None, typer.Option(help="A plain text, with no chat template.")] = None,
    user: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A user's turn, which the model answers. Repeat for more.")
    ] = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="FILE", help="JSON messages. Missing assistant turns are generated.")
    ] = None,
    store: Store = None,
    ids: Annotated[list[str] | None, typer.Option("--id", help="Read this row of --store. Repeat for more.")] = None,
    collection: Annotated[str | None, typer.Option(metavar="images|texts|words", help="Of --id.")] = None,
    pooling: Annotated[str | None, typer.Option(metavar="mean|last", help="Of --id; last for texts.")] = None,
    lens: Lens = None,
    layers: Layers = None,
    positions: Annotated[
        str | None, typer.Option(metavar="3,-1", help="By default the token before each answer, or a text's last.")
    ] = None,
    film: Annotated[int | None, typer.Option(metavar="START", help="Also every position from this one.")] = None,
    top: Annotated[int, typer.Option(help="Tokens to give for each layer and position.")] = limits.TOP,
    track: Annotated[str | None, _words("Give these words' ranks at those positions.")] = None,
    scan: Annotated[str | None, _words("Find these words' best cells anywhere.")] = None,
    hold: Annotated[str | None, _words("A list in the text or first turn: measure residence and co-presence.")] = None,
    controls: Annotated[str | None, _words("Words outside that list, to count false positives.")] = None,
    max_new: MaxNew = limits.NEW_TOKENS,
    max_tokens: Annotated[int, typer.Option(help="Refuse a longer input.")] = limits.TOKENS,
    revision: Revision = None,
    dtype: Dtype = None,
    as_json: Json = False,
) -> None:
    """Show each layer's top tokens for a text, a conversation or stored rows."""
    lists = {"track": track, "scan": scan, "hold": hold, "controls": controls}
    options: dict[str, Any] = {name: _names(words) or () for name, words in lists.items()}
    options |= {"text": text, "conversation": _conversation(conversation, user), "ids": ids or None}
    options |= {"layers": _layers(layers), "positions": _numbers("--positions", positions), "film": film, "top": top}
    options |= {"max_new": max_new, "max_tokens": max_tokens, "revision": revision, "dtype": dtype}
    reading = lenses.read(model, store=store, collection=collection, pooling=pooling, lens=lens, **options)
    show(reading, as_json, _describe_reading)


def _describe_fit(result: Fit) -> None:
    table(result.rows)
    for finding in result.findings:
        print(plain(f"- {finding}"))
    print(plain(f"\nLens: {result.out}"))


@commands.command()
def fit(
    corpus: Annotated[str, typer.Argument(help="Texts: one a line, or any table that `extract` reads.")],
    out: Annotated[str, typer.Option(metavar="FILE|NAME", help="The lens's file; with --store, its name there.")],
    model: Model = None,
    store: Store = None,
    prompts: Annotated[int, typer.Option(help="How many to draw. Raise it to extend a lens.")] = limits.USABLE_PROMPTS,
    minutes: Annotated[float | None, typer.Option(help="Stop after the prompt that passes this time.")] = None,
    join: Annotated[bool, typer.Option("--join", help="Run short neighbouring texts together.")] = False,
    max_tokens: Annotated[int, typer.Option(help="Cut each prompt to this many.")] = 128,
    skip: Annotated[int, typer.Option(help="Leading positions to leave out.")] = 16,
    layers: Layers = None,
    seed: Annotated[int, typer.Option(help="Of the draw.")] = 0,
    workers: Annotated[int | None, typer.Option(help="Ray workers. By default 1, or all that a cluster holds.")] = None,
    worker_gpus: Annotated[int, typer.Option(help="GPUs that each Ray worker spreads the model over.")] = 1,
    text_column: Annotated[str | None, typer.Option(help="Of a table.")] = None,
    encoding: Annotated[str, typer.Option(help="Of the corpus.")] = "utf-8-sig",
    revision: Revision = None,
    dtype: Dtype = None,
    as_json: Json = False,
) -> None:
    """Fit a Jacobian lens on a corpus. Run it again to resume."""
    from ...extractor.inputs import Options

    options: dict[str, Any] = {"model": model, "store": store, "revision": revision, "dtype": dtype}
    options |= {"prompts": prompts, "minutes": minutes, "join": join, "max_tokens": max_tokens, "skip": skip}
    options |= {"layers": _layers(layers), "seed": seed, "workers": workers, "worker_gpus": worker_gpus}
    reader = Options(text_column=text_column, encoding=encoding)
    try:
        with Bars() as bars:
            result = lenses.fit(corpus, out, reader=reader, progress=partial(bars, "prompts"), **options)
    except KeyboardInterrupt:
        print("Stopped. Finished prompts are kept: run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    show(result, as_json, _describe_fit)


@commands.command()
def add(
    store: StoreUrl,
    file: Annotated[str, typer.Argument(help="From `lens fit`, or a published lens.")],
    name: Annotated[str, typer.Option(help="What --lens and the service call it.")] = "jacobian",
    as_json: Json = False,
) -> None:
    """Copy a lens file into a store of its model, for the service to use."""
    saved = {"name": name, "url": lenses.add_lens(file, store, name=name)}
    show(saved, as_json, lambda _: print(plain(f"Lens: {saved['url']}")))


def _pool(pairs: list[str]) -> dict[str, str]:
    pool = {word: meaning for word, _, meaning in (pair.partition("=") for pair in pairs) if meaning}
    if len(pool) < len(pairs):
        raise InputError('--word takes WORD=PROPERTY, such as --word "oak=tree", once for each word.')
    return pool


@commands.command()
def span(
    model: Model = None,
    store: Store = None,
    lens: Lens = None,
    layers: Layers = None,
    ks: Annotated[str | None, typer.Option("--ks", "-k", metavar="2,4", help="List lengths; 2 to 6.")] = None,
    orders: Annotated[str | None, typer.Option(metavar="0,1,2", help="By default all three.")] = None,
    word: Annotated[
        list[str] | None, typer.Option(metavar="WORD=PROPERTY", help="Your own pool. Repeat for each word.")
    ] = None,
    instruction: Annotated[str | None, typer.Option(help="The first turn, with {items} and perhaps {count}.")] = None,
    question: Annotated[str | None, typer.Option(help="The second turn, with {property}.")] = None,
    max_new: MaxNew = limits.NEW_TOKENS,
    out: Annotated[
        str | None, typer.Option(metavar="URL", help="A folder for the report; by default --store, or lens-reports.")
    ] = None,
    revision: Revision = None,
    dtype: Dtype = None,
    as_json: Json = False,
) -> None:
    """Give the model lists to hold, and see which words show in its states."""
    options: dict[str, Any] = {"store": store, "lens": lens, "revision": revision, "dtype": dtype, "max_new": max_new}
    options |= {"layers": _layers(layers), "ks": _numbers("--ks", ks), "orders": _numbers("--orders", orders)}
    options |= {"words": _pool(word) if word else None, "instruction": instruction, "question": question}
    out = out or (None if store else "lens-reports")
    with Bars() as bars:
        report = lenses.span(model, out=out, progress=partial(bars, "trials"), **options)
    show(report, as_json, describe_report)
