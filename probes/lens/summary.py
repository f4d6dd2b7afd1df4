"""The word-span trials in sum: tables, and findings in plain words."""

from collections.abc import Iterable
from statistics import mean, median

from ..reports.report import Row
from .limits import HELD_RANK
from .residence import MEANING

METHOD = [
    "The user lists k things and asks the model to hold them, then asks for one by a property. Both replies are "
    "generated greedily. The finished conversation then goes through the model once, and all is read from that pass.",
    "The logit lens passes a state through the model's final norm and head; a Jacobian lens first multiplies it by "
    "the layer's matrix. A rank is 1 + the number of greater logits, in float32. A word takes the best rank of its "
    "single-token forms: as written, lower, capitalised and upper, with and without a leading space.",
    "The tail runs from after the last list item through the token that closes the first user turn. A word is held "
    f"if it reaches rank {HELD_RANK} anywhere in the tail, at any layer. co_presence is the most list words at that "
    "rank in one (position, layer) cell; co_presence_any_layer lets each word take its best layer at one position.",
    "The best of hundreds of cells flatters any word, so the pool's words outside the list are scored in the same "
    "way. Those that count as held are false positives. A list of the whole pool leaves no controls.",
    "A reply is correct if it contains the asked word. others_named counts the other list words in it: a reply that "
    "repeats the whole list is correct without choosing.",
]
_MEASURES = ("held", "co_presence", "co_presence_any_layer", "false_positives")


def _median(rows: Iterable[Row]) -> float | None:
    ranks = [row["rank"] for row in rows]
    return float(median(ranks)) if ranks else None


def _places(ranks: list[Row]) -> tuple[list[Row], list[Row], list[Row]]:
    """The ranked words that came first in their list, that came later, and that were not in it."""
    ranked = [row for row in ranks if row["rank"] is not None]
    first, later = ([r for r in ranked if r["listed"] and (r["list_position"] == 1) == side] for side in (True, False))
    return first, later, [row for row in ranked if not row["listed"]]


def _by_word(ranks: list[Row]) -> list[Row]:
    places = dict(zip(("rank_when_first", "rank_when_later", "rank_when_absent"), _places(ranks)))
    return [
        {"word": word} | {name: _median(row for row in rows if row["word"] == word) for name, rows in places.items()}
        for word in dict.fromkeys(row["word"] for row in ranks)
    ]


def tables(trials: list[Row], ranks: list[Row]) -> dict[str, list[Row]]:
    first, later, absent = _places(ranks)
    positions = []
    for place in sorted({row["list_position"] for row in first + later}):
        rows = [row for row in first + later if row["list_position"] == place]
        # Words differ more than places do, so a place's control is its own words, where they were not listed.
        unlisted = (other for row in rows for other in absent if other["word"] == row["word"])
        positions.append(
            {"list_position": place, "trials": len(rows), "held": sum(row["held"] for row in rows)}
            | {"median_rank": _median(rows), "same_words_when_absent": _median(unlisted)}
        )
    lengths = [
        {"k": k, "measure": measure, "words": float(mean(trial[measure] for trial in trials if trial["k"] == k))}
        for k in dict.fromkeys(trial["k"] for trial in trials)
        for measure in _MEASURES
    ]
    return {"list positions": positions, "words": _by_word(ranks), "list lengths": lengths}


def _held(rows: list[Row]) -> str:
    return f"{sum(row['held'] for row in rows)} of {len(rows)} (median rank {_median(rows):,.0f})"


def findings(model: str, lens: str, trials: list[Row], ranks: list[Row]) -> list[str]:
    first, later, absent = _places(ranks)
    found = []
    if first or later:
        control = f"of words outside the list, {_held(absent)}" if absent else "no word was left to be a control"
        found.append(f"{model}, {lens} lens. Of list words, {_held(first + later)} are held; {control}.")
        if not any(row["held"] for row in first + later):
            found.append(f"No list word reaches rank {HELD_RANK} in the tail: this lens shows nothing held there.")
        elif absent and mean(r["held"] for r in first + later) <= mean(r["held"] for r in absent):
            found.append("List words are held no more often than controls, so being held is no evidence here.")
        most, loose = (max(trial[name] for trial in trials) for name in ("co_presence", "co_presence_any_layer"))
        found.append(f"The most list words in one cell is {most}; at one position over all layers, {loose}.")
    if first and later:
        found.append(f"First-item effect: {_held(first)} first words are held, against {_held(later)} later ones.")
        words = [row for row in _by_word(ranks) if row["rank_when_first"] and row["rank_when_later"]]
        better = sum(row["rank_when_first"] < row["rank_when_later"] for row in words)
        found.append(
            (f"{better} of {len(words)} words rank better when first than when later. " if words else "")
            + "The trials share their words and openings, so they are not independent: this describes these lists, "
            "and is no test of significance."
        )
    right = [trial for trial in trials if trial["correct"]]
    alone = sum(not trial["others_named"] for trial in right)
    found.append(f"{len(right)} of {len(trials)} replies contain the asked word; {alone} name no other list word.")
    return [*found, MEANING]
