"""At which layer the model's own next token comes to the top."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ...extractor.transcripts import Transcript
from ..reports.report import Row
from .cells import Viewer
from .results import Spell


def answer_positions(transcript: Transcript) -> list[int]:
    """The token just before each assistant turn's content, which predicts its first token; or a text's last."""
    starts = [start for start, turn in zip(transcript.starts, transcript.turns) if turn.role == "assistant"]
    return [max(0, transcript.position_at(start) - 1) for start in starts] or [len(transcript.tokens) - 1]


def emergence(
    viewer: Viewer, states: Mapping[int, Tensor], layers: Sequence[int], positions: Sequence[int], spell: Spell
) -> tuple[list[Row], list[Row]]:
    """A row for each position, and a row for each position and layer. `states` must include the last layer.

    `first_layer` is the first at rank 1, and `settled_layer` the first from which it stays there.
    """
    answers, rows = [], []
    for position, token in zip(positions, viewer.view(states, [viewer.depth], positions).top_ids[0, :, 0].tolist()):
        ranks = viewer.view(states, layers, [position], forms={"": [token]}).words[""][:, 0].tolist()
        first = next((layer for layer, rank in zip(layers, ranks) if rank == 1), None)
        settled = next((layer for at, layer in enumerate(layers) if max(ranks[at:]) == 1), None)
        about = {"position": position, "token_id": token, "token": spell(token)}
        answers.append(about | {"first_layer": first, "settled_layer": settled})
        rows += [about | {"layer": layer, "rank": rank} for layer, rank in zip(layers, ranks)]
    return answers, rows
