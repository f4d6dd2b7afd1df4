"""An evaluation's scores as rows and as sentences."""

from numpy.typing import NDArray

from ..reports.report import Chart, Row
from ..retrieval.statistics import estimate
from .decoding import REPLAY_WARNING

Scores = dict[tuple[str, int | None], NDArray]
"""(query,) by method and K."""
REPLAY, NEAREST, RANDOM, CAPTION = "replay", "nearest", "random", "own caption"
GREEDY, GENERATED, SEEDED = "greedy", "generated", "seeded"
SHUFFLED, RANDOM_TEXTS = "shuffled vector", "random texts"
CHARTS = [Chart("The best of K, beside its controls and the anchors (dashed)", "k", "score", ["method"], log="x")]
METHOD = [
    "A score is (1 + cos(h - m, v - m)) / 2, where v is the query's state, h a text's state and m the pool's mean: "
    "1 is the same direction and 0.5 is unrelated. A photo's state is first centred on the images' mean, scaled to a "
    "typical text's distance from m, and added to m.",
    "Each query is the first text of its group (the captions of an image, the translations of a sentence), or that "
    "text's photo. The prefix was trained on no text of these groups, and the pool holds none of them, nor a copy.",
    "Anchors: replay is the query's own text, encoded anew, against its stored state; nearest is the best text in the "
    "pool; random is the mean over the pool.",
    "Generated: K samples at temperature 1, each encoded with BOS and without the prefix; the best one counts. An "
    "empty sample scores 0.5. Seeded: the pool's nearest texts compete with the samples. Shuffled vector: the samples "
    "made for another query's vector, after this query's draft if the prefix takes one. "
    "Random texts: K texts of the pool. Each point is the exact mean over all subsets of that "
    "size. Intervals are 95% bootstrap intervals over the queries, and differences are paired.",
    "A high score says that a sentence has a state like the query's. It does not say that the sentence is true of a "
    "photo, or that the model uses what the sentence names.",
]


def rows(scores: Scores) -> list[Row]:
    anchors = {name: float(scores[name, None].mean(dtype=float)) for name in (REPLAY, NEAREST, RANDOM)}
    return [{"method": name, "k": k} | estimate(each).columns("score") | anchors for (name, k), each in scores.items()]


def about(scores: Scores, k: int, on: str, pool: int) -> list[str]:
    mean = {name: float(each.mean()) for (name, size), each in scores.items() if size in (None, k)}
    said = [
        f"Anchors over {len(scores[REPLAY, None])} {on}: replay {mean[REPLAY]:.3f}, the nearest of {pool:,} texts "
        f"{mean[NEAREST]:.3f}, a random text {mean[RANDOM]:.3f}. The best of {k} random texts scores "
        f"{mean[RANDOM_TEXTS]:.3f}."
    ]
    if mean[REPLAY] < REPLAY_WARNING:
        said.append("Replay is well below 1: the model here does not reproduce the store's states.")
    if CAPTION in mean:
        said.append(f"A photo's own caption scores {mean[CAPTION]:.3f} with it, so no sentence will come near replay.")
    if GENERATED not in mean:
        return said
    rivals = {
        "the samples for a shuffled vector": scores[SHUFFLED, k],
        "random texts": scores[RANDOM_TEXTS, k],
        "retrieval": scores[NEAREST, None],
    }
    return [
        *said,
        f"The best of {k} samples scores {mean[GENERATED]:.3f}, and greedy decoding {mean[GREEDY]:.3f}. It is "
        + "; ".join(_compared(scores[GENERATED, k], each, name) for name, each in rivals.items())
        + ".",
        f"Seeded with the nearest texts it scores {mean[SEEDED]:.3f}: a sample beat them for "
        f"{int((scores[GENERATED, k] > scores[NEAREST, None]).sum())} queries.",
    ]


def agreement(with_caption: dict[str, NDArray]) -> str:
    """A sentence is chosen for its score with the photo, so that score cannot show that it describes the photo."""
    parts = [f"the nearest text is {_compared(with_caption[NEAREST], with_caption[RANDOM], 'a random one')}"]
    if GENERATED in with_caption:
        compared = _compared(with_caption[GENERATED], with_caption[SHUFFLED], "the best one for a shuffled vector")
        parts.append(f"the best sample is {compared}")
    return f"Scored against the photo's own caption, which played no part in the choice, {'; '.join(parts)}."


def _compared(ours: NDArray, theirs: NDArray, name: str) -> str:
    gap = estimate(ours - theirs)
    relation = "within noise of" if not gap.nonzero else "above" if gap.value > 0 else "below"
    return f"{relation} {name} ({theirs.mean():.3f}; difference {gap:+})"
