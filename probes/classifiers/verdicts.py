"""Each probe beside its controls, and the verdict on each layer."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..reports.report import Row
from ..retrieval.heads import Rows
from .confounds import Confound
from .fitting import Outcome, Plan
from .scores import Evidence, Values, baseline, credits, lookup, measures

LINEAR, ENTANGLED, CONTROLLED = "linearly present", "present but entangled", "no better than its controls"
MEMORISED, UNDECIDED = "memorised", "undecided"
MEMORISED_SHARE = 0.75
"""Of the way from the baseline to a perfect score, on training rows."""
LINEAR_SHARE = 2 / 3
"""Of the MLP's lead over the baseline, which a linear probe must reach for the property to count as linear."""
_NAMES = {"linear": "the linear probe", "mlp": "the MLP"}


@dataclass(frozen=True)
class Standing:
    """One probe at one layer."""

    row: Row
    credits: Values
    informative: bool
    """Whether it beats the baseline and shuffled labels."""
    lexical: bool
    """Whether it does no more than remember word types."""
    unbeaten: list[str]
    """The other controls that it does not beat."""

    @property
    def passes(self) -> bool:
        return self.informative and not self.lexical and not self.unbeaten


@dataclass(frozen=True)
class Judge:
    plan: Plan
    evidence: Evidence
    outcomes: list[Outcome]
    random_weights: list[Outcome]
    confound: Confound | None
    types: Rows | None
    """For words, each row's word type."""

    @cached_property
    def truth(self) -> np.ndarray:
        return self.plan.examples.targets[self.plan.examples.test]

    @cached_property
    def baseline(self) -> Values:
        return credits(baseline(self.plan.examples), self.truth)

    @cached_property
    def word_lookup(self) -> Values | None:
        return None if self.types is None else credits(lookup(self.plan.examples, self.types), self.truth)

    @property
    def _confound_name(self) -> str:
        return f"the confound {self.confound and self.confound.name!r}"

    def rows(self) -> list[Row]:
        rows = []
        for layer in dict.fromkeys(outcome.layer for outcome in self.outcomes):
            standings = {o.probe: self._standing(o) for o in self.outcomes if o.layer == layer}
            shared: Row = dict(zip(("verdict", "reason"), self._verdict(standings)))
            if "mlp" in standings:
                shared |= self.evidence.mean(standings["mlp"].credits - standings["linear"].credits).columns("gap")
            rows += [standing.row | shared for standing in standings.values()]
        return rows

    def _standing(self, outcome: Outcome) -> Standing:
        examples, beats = self.plan.examples, self.evidence.beats
        ours = credits(outcome.predicted, self.truth)
        tasks = {
            name: credits(outcome.controls[name], task.targets[task.test]) for name, task in self.plan.controls.items()
        }
        score = (self.evidence.share if examples.classes else self.evidence.mean)(ours)
        row: Row = {"layer": outcome.layer, "probe": outcome.probe} | score.columns("score")
        row |= {"train_score": outcome.train_score, "train_gap": outcome.train_score - score.value}
        row |= measures(np.array(outcome.predicted), self.truth) | {"baseline": float(self.baseline.mean())}
        row |= {name: float(values.mean()) for name, values in tasks.items()}
        if not examples.classes:
            row["baseline_mse"] = float(((self.truth - baseline(examples)) ** 2).mean())
        lexical = False
        if self.word_lookup is not None:
            row |= self.evidence.mean(ours - tasks["control_task"]).columns("selectivity")
            row["word_lookup"] = float(self.word_lookup.mean())
            lexical = not beats(ours, tasks["control_task"]) and not beats(ours, self.word_lookup)
        unbeaten = self._against_others(outcome, ours, row)
        informative = beats(ours, self.baseline) and beats(ours, tasks["shuffled"])
        own = ("margin", "margin_p10", "l2", "validation_score", "validation_loss")
        row |= {name: getattr(outcome, name) for name in own}
        row["informative"] = informative and not (self.confound and self._confound_name in unbeaten)
        row["name"] = self.plan.name(outcome.probe, outcome.layer)
        return Standing(row, ours, informative, lexical, unbeaten)

    def _against_others(self, outcome: Outcome, ours: Values, row: Row) -> list[str]:
        """Add layer 0, random weights and the confound to the row. Returns those that the probe does not beat."""
        unbeaten = []
        rivals = (
            ("layer0", "layer 0", self.outcomes, 0),
            ("random_weights", "random weights", self.random_weights, outcome.layer),
        )
        for column, name, outcomes, layer in rivals:
            for rival in [o for o in outcomes if (o.layer, o.probe) == (layer, outcome.probe)]:
                row[column] = float((theirs := credits(rival.predicted, self.truth)).mean())
                if rival is not outcome and not self.evidence.beats(ours, theirs):
                    unbeaten.append(name)
        if confound := self.confound:
            within, alone = (
                confound.within(predicted, self.truth) for predicted in (outcome.predicted, confound.alone)
            )
            row["confound_alone"] = float(credits(confound.alone, self.truth).mean())
            row |= self.evidence.mean(within).columns("within_strata")
            if not (self.evidence.beats(within, alone) and self.evidence.beats(within, 0 * within)):
                unbeaten.append(self._confound_name)
        return unbeaten

    def _verdict(self, standings: dict[str, Standing]) -> tuple[str, str]:
        linear, mlp, floor = standings["linear"], standings.get("mlp"), self.baseline.mean()
        if mlp and mlp.passes and self.evidence.beats(mlp.credits, linear.credits):
            if not linear.passes:
                return ENTANGLED, "the MLP passes its controls, and the linear probe does not"
            if linear.credits.mean() - floor < LINEAR_SHARE * (mlp.credits.mean() - floor):
                return ENTANGLED, "both probes pass their controls, but the MLP reads far more"
        if linear.passes:
            return LINEAR, "the linear probe passes its controls"
        if mlp and mlp.passes:
            return UNDECIDED, "only the MLP passes its controls, and it does not clearly beat the linear probe"
        for probe, standing in standings.items():
            if standing.informative and standing.lexical:
                return MEMORISED, f"{_NAMES[probe]} does no better than it does on random labels of the word types"
            if standing.informative:
                return CONTROLLED, f"{_NAMES[probe]} beats the baseline, but not {' or '.join(standing.unbeaten)}"
        for probe, standing in standings.items():
            if (lead := standing.row["train_score"] - floor) >= MEMORISED_SHARE * (1 - floor) > 0:
                if standing.row["score"] - floor > lead / 2:
                    return UNDECIDED, f"{_NAMES[probe]} leads the baseline on new rows, but they are too few to be sure"
                return MEMORISED, f"{_NAMES[probe]} fits its training rows, and does not beat the baseline on new ones"
        return UNDECIDED, "no probe beats the baseline and shuffled labels; other probes or more rows might"
