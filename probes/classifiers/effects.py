"""What an edit did to the model's output beside the random ones, and whether that shows use."""

from dataclasses import dataclass

import numpy as np

from ..reports.report import Chart, Row
from .scores import Evidence, Values

USED, LIKE_RANDOM, UNDECIDED = "used", "no more than random directions", "undecided"
DRAWS = 19
"""The fewest random edits with which beating them all has a chance of 5%."""
NEGLIGIBLE = {"kl": 1e-5, "logit_shift": 1e-3}
COLUMNS = ["layer", "verdict", "kl", "random_kl", "random_kl_max", "logit_shift", "random_logit_shift"]
COLUMNS += ["random_logit_shift_max", "logit_change", "flipped", "probe_score", "probe_score_after", "rank", "size"]
CHARTS = [
    Chart(title, "layer", name, [], levels=[f"random_{name}", f"random_{name}_max"])
    for title, name in (
        ("KL divergence of the next token, in nats, with 95% intervals", "kl"),
        ("Mean absolute change of the logit difference, with 95% intervals", "logit_shift"),
    )
]
METHODS = {
    "leace": "LEACE (Belrose et al. 2023) is fitted on the probe's training rows, and leaves their states uncorrelated "
    "with the label. Random directions are drawn with the states' own covariance, as a shuffled label's would be.",
    "project": "The standardised states are moved to the training mean along the linear probe's weights. Random "
    "directions are drawn uniformly in the same space.",
    "push": "A fixed step along the linear probe's weights is added to the standardised states, in standard "
    "deviations of the training rows along them. Random directions are drawn uniformly in the same space.",
}
METHOD = [
    "The rows are the probe's held-out ones. The edit is made in the model's own forward pass, to each token that the "
    "row's stored state pools. A random edit has the same rank, and moves each token exactly as far.",
    "KL is from the unedited next-token distribution to the edited one. The logit difference is the first token's "
    "logit less the second's; its shift is the mean absolute change, and flipped is how often its sign changed. "
    "Size is how far the pooled state moved. The probe's score is taken again from the edited pass.",
    f"The verdict is on the logit shift if tokens were named, and else on KL. Used: the edit beats each of {DRAWS} or "
    "more random ones, p is at most 0.05 with all edited layers counted, its paired lead over their mean is beyond "
    "noise, and the probe beat its baseline and any named confound. Anything less "
    "is no proof that the property is unused: the model may read it elsewhere, or rebuild it later.",
]


@dataclass(frozen=True)
class Effects:
    """One layer's (arm, row) measures. The arms are: unedited, the probe's edit, then the random ones."""

    kl: Values
    difference: Values | None
    evidence: Evidence

    @property
    def judged(self) -> tuple[str, Values]:
        if self.difference is None:
            return "kl", self.kl
        return "logit_shift", np.abs(self.difference - self.difference[0])

    @property
    def standing(self) -> Values:
        """(edit,): each one's mean effect, in standard deviations of all of this layer's, so that layers compare."""
        means = self.judged[1][1:].mean(1, dtype=np.float64)
        return (means - means.mean()) / (means.std() or 1)

    def row(self, informative: bool, tried: list[Effects]) -> Row:
        """`tried` is every edited layer. Each draw competes with its best showing at any (Westfall and Young 1993)."""
        row, (judged, values) = self._beside_random("kl", self.kl), self.judged
        if (difference := self.difference) is not None:
            change = difference - difference[0]
            row |= self._beside_random(judged, values) | self.evidence.mean(change[1]).columns("logit_change")
            flipped = (difference > 0) != (difference[0] > 0)
            row |= {"random_logit_change": float(change[2:].mean()), "flipped": float(flipped[1].mean())}
            row |= {"random_flipped": float(flipped[2:].mean()), "logit_difference": float(difference[0].mean())}
            row["logit_difference_after"] = float(difference[1].mean())
        rivals = int((values[2:].mean(1) >= values[1].mean()).sum())
        anywhere = int((np.max([layer.standing[1:] for layer in tried], axis=0) >= self.standing[0]).sum())
        row["p"] = (1 + anywhere) / (len(values) - 1)
        if rivals or row[judged] < NEGLIGIBLE[judged]:
            reason = "a random edit moves the output as far" if rivals else "the output barely moves"
            return row | {"verdict": LIKE_RANDOM, "reason": reason}
        doubts = {
            "the probe fails its baseline or its confound, so the direction may not be the label's": not informative,
            f"fewer than {DRAWS} random edits cannot show use": len(values) - 2 < DRAWS,
            f"among {len(tried)} layers, random edits can stand out as far": row["p"] > 1 / (1 + DRAWS),
            "the lead over random edits is within noise": not self.evidence.beats(values[1], values[2:].mean(0)),
        }
        if doubt := next((reason for reason, holds in doubts.items() if holds), None):
            return row | {"verdict": UNDECIDED, "reason": doubt}
        return row | {"verdict": USED, "reason": "the edit moves the output further than every random one"}

    def _beside_random(self, name: str, values: Values) -> Row:
        random, own = values[2:].mean(1), self.evidence.mean(values[1]).columns(name)
        own[f"{name}_low"] = max(0.0, own[f"{name}_low"])
        return own | {f"random_{name}": float(random.mean()), f"random_{name}_max": float(random.max())}

    def among(self, rows: np.ndarray) -> Row:
        """Means over some rows. An erasure moves the classes towards each other, which cancels in the mean of all."""
        row: Row = {"rows": int(rows.sum()), "kl": float(self.kl[1, rows].mean())}
        if (difference := self.difference) is not None:
            arms = {"logit_difference": difference[:1], "after": difference[1:2], "after_random": difference[2:]}
            row |= {name: float(values[:, rows].mean()) for name, values in arms.items()}
        return row


def sentence(row: Row) -> str:
    said = f"KL {row['kl']:.3g} against {row['random_kl']:.3g} for random edits (at most {row['random_kl_max']:.3g})"
    if "logit_shift" in row:
        said += (
            f"; the logit difference moves by {row['logit_shift']:.3g} against {row['random_logit_shift']:.3g} "
            f"(at most {row['random_logit_shift_max']:.3g}), and changes sign in {row['flipped']:.0%} of rows"
        )
    return f"Layer {row['layer']}: {row['verdict']} ({row['reason']}). {said}."
