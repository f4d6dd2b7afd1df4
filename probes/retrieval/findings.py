"""The control gate, and what a profile's numbers say in words."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

from ..reports.report import Row
from .fitting import Outcome
from .statistics import Estimate, above_chance, gap, recall


@dataclass(frozen=True)
class Preference:
    """One probe on one pooling: its best layer on validation rows, and how that stands up."""

    outcomes: list[Outcome]
    best: Outcome
    reference: Outcome
    """The cosine probe at its own best layer on validation rows."""

    @property
    def label(self) -> str:
        head = self.best.head
        return f"{head.probe} ({head.pooling})" if head.pooling else head.probe

    @property
    def fault(self) -> str | None:
        """Why the probe is void. Only validation rows decide, so held-out rows cannot move the default head."""
        ours, theirs = self.best.validation, self.reference.validation
        if self.best.head.probe == "cosine":
            return None
        if ours.mrr <= theirs.mrr:
            return (
                f"it does not beat cosine at the reference layer, {self.reference.head.layer} "
                f"(validation MRR {ours.mrr:.3f} against {theirs.mrr:.3f})"
            )
        return None if above_chance(ours.ranks, len(self.outcomes)) else "it is at chance on validation rows"

    @property
    def signal(self) -> bool:
        return above_chance(self.best.test[""].ranks)

    @property
    def standing(self) -> bool:
        return self.signal and not self.fault

    def at(self, layer: int | None) -> Outcome:
        return next(outcome for outcome in self.outcomes if outcome.head.layer == layer)

    def lead_over(self, other: Outcome) -> Estimate:
        return gap(self.best.test[""].ranks, other.test[""].ranks)

    def rivals(self) -> list[int | None]:
        """The other layers that the held-out rows do not show to be worse."""
        return [o.head.layer for o in self.outcomes if o is not self.best and self.lead_over(o).low <= 0]

    def row(self) -> Row:
        head = self.best.head
        return (
            {"probe": head.probe, "pooling": head.pooling, "layer": head.layer}
            | recall(self.best.test[""].ranks).columns("r1")
            | {"signal": self.signal, "void": bool(self.fault), "reference_layer": self.reference.head.layer}
            | self.lead_over(self.reference).columns("gain")
            | {"layers_within_noise": " ".join(map(str, self.rivals()))}
        )

    def sentence(self) -> str:
        score = f"R@1 {recall(self.best.test[''].ranks)}"
        if self.fault:
            return f"{self.label} is void: {self.fault}. Its rows stay as a null result ({score})."
        if not self.signal:
            return f"{self.label} finds nothing: its best on validation rows is at chance on held-out rows ({score})."
        if self.best.head.layer is None:
            layers = sorted({layer for layer, _ in self.best.head.inputs["texts"]})
            words = f"{self.label} joins {_layers(layers)}: {score}."
        else:
            words = f"{self.label} prefers layer {self.best.head.layer}: {score}."
            words += noise_sentence(self.rivals()) if len(self.outcomes) > 1 else ""
        if self.best is not self.reference and (gain := self.lead_over(self.reference)).low <= 0:
            words += f" Held-out rows do not confirm its lead over cosine: {gain:+}."
        return words


def noise_sentence(rivals: list) -> str:
    return f" Within noise of it, or above: {_layers(rivals)}." if rivals else " Every other layer is clearly worse."


def _layers(layers: list) -> str:
    runs: list[list[int]] = []
    for layer in layers:
        if runs and layer == runs[-1][-1] + 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"layer{'s' if len(layers) > 1 else ''} {text}"


def best_on_validation(outcomes: list[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: outcome.validation.mrr)


def preferences(outcomes: list[Outcome]) -> list[Preference]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.head.probe, outcome.head.pooling].append(outcome)
    cosine = [outcome for outcome in outcomes if outcome.head.probe == "cosine"]
    return [
        Preference(group, best_on_validation(group), best_on_validation(groups.get(("cosine", pooling), cosine)))
        for (_, pooling), group in groups.items()
    ]


def disagreements(preferred: list[Preference]) -> list[Row]:
    """For two probes on one pooling, or one probe on two: what each loses at the other's layer, on held-out rows."""
    rows = []
    for first, second in combinations([p for p in preferred if p.standing and len(p.outcomes) > 1], 2):
        a, b = first.best.head, second.best.head
        if a.probe == b.probe or a.pooling == b.pooling:
            leads = first.lead_over(first.at(b.layer)), second.lead_over(second.at(a.layer))
            verdict = "disagree" if all(lead.low > 0 for lead in leads) else "within noise"
            rows.append(
                {"first": first.label, "first_layer": a.layer, "second": second.label, "second_layer": b.layer}
                | {"verdict": "agree" if a.layer == b.layer else verdict}
                | leads[0].columns("first_lead")
                | leads[1].columns("second_lead")
            )
    return rows


def disagreement_sentences(rows: list[Row]) -> list[str]:
    sentences = [
        f"{row['first']} and {row['second']} disagree by more than noise: the first leads by {row['first_lead']:.3f} "
        f"at layer {row['first_layer']}, the second by {row['second_lead']:.3f} at layer {row['second_layer']}."
        for row in rows
        if row["verdict"] == "disagree"
    ]
    if noisy := sum(row["verdict"] == "within noise" for row in rows):
        sentences.append(
            f"In {noisy} of {len(rows)} comparisons the probes prefer different layers, but within noise: "
            "one of the two does about as well at the other's layer."
        )
    return sentences or (["The probes that find a signal agree on the layer."] if rows else [])


def claim(text: str, test: Estimate | bool, note: str = "") -> Row:
    """A finding in the form that `compare` gathers. An estimate supports it by being above zero."""
    if isinstance(test, bool):
        return {"claim": text, "holds": "yes" if test else "no", "evidence": note}
    holds = "within noise" if not test.nonzero else "yes" if test.value > 0 else "no"
    return {"claim": text, "holds": holds, "evidence": f"{test:+} {note}".strip()}


def profile_claims(preferred: list[Preference], compared: list[Row]) -> list[Row]:
    claims = []
    for p in preferred:
        head, deepest = p.best.head, p.outcomes[-1]
        if head.probe == "cosine":
            claims.append(claim(f"{p.label} finds a signal", p.signal, f"layer {head.layer}"))
        else:
            lead = False if p.fault else p.lead_over(p.reference)
            claims.append(claim(f"{p.label} beats cosine", lead, "void" if p.fault else ""))
        if p.standing and len(p.outcomes) > 1:
            lead = p.best is not deepest and p.lead_over(deepest)
            claims.append(claim(f"{p.label} does better before the deepest layer", lead, f"layer {head.layer}"))
    for first, second in combinations([p for p in preferred if p.standing], 2):
        if first.best.head.probe == second.best.head.probe:
            claims.append(claim(f"{first.label} beats {second.label}", first.lead_over(second.best)))
    single = [p.best for p in preferred if p.best.head.layer is not None]
    for p in preferred:
        if p.best.head.layer is None:
            claims.append(claim("fused beats the best single layer", p.lead_over(best_on_validation(single))))
    for row in compared:
        holds = {"disagree": "yes", "agree": "no"}.get(row["verdict"], row["verdict"])
        text, layers = f"{row['first']} and {row['second']} prefer different layers", "layers {} and {}"
        claims.append(
            {"claim": text, "holds": holds, "evidence": layers.format(row["first_layer"], row["second_layer"])}
        )
    return claims
