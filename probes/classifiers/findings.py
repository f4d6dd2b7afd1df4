"""A probe run's report: its findings in words, its charts and its method."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from ..reports.report import Chart, Row
from . import linear, mlp, scores
from .examples import Examples
from .fitting import Plan

COLUMNS = ["layer", "probe", "score", "score_low", "score_high", "baseline", "shuffled", "verdict", "train_score"]
COLUMNS += ["balanced_accuracy", "mse", "correlation", "layer0", "selectivity", "random_weights", "confound_alone"]
COLUMNS += ["within_strata", "margin", "gap"]
_METHOD = [
    "The model is frozen. Rows of one group share a split. Standardisation and both probes are fitted on the training "
    "rows alone; validation rows choose the L2 strength, the MLP's stopping point and the best layer; held-out rows "
    "choose nothing.",
    f"The linear probe is multinomial logistic or ridge regression, with l2 from {linear.LOGISTIC_L2[0]:g} to "
    f"{linear.LOGISTIC_L2[-1]:g} ({linear.RIDGE_L2[0]:g} to {linear.RIDGE_L2[-1]:g} for ridge). The MLP has one layer "
    f"of {mlp.HIDDEN} ReLUs. The margin is the median held-out distance to the nearest decision boundary, in standard "
    f"deviations, negative on the wrong side, with l2 {linear.MARGIN_L2:g} at every layer. The gap is the MLP's score "
    "less the linear probe's.",
    "The baseline predicts the training rows' commonest class or their mean. Shuffled is the same probe fitted and "
    "scored on labels permuted within each split. Layer0 is the same probe on the embeddings.",
    "Intervals are 95%, with errors clustered by group. A probe beats a control if its paired lead on held-out rows "
    f"passes a one-sided t test at {scores.FALSE_ALARMS:.0%}, divided by the number of probes fitted.",
]
_WORDS = (
    "The control task gives each word type one random label; selectivity is the score less the control task's "
    "(Hewitt and Liang 2019). Word lookup predicts each word type's usual label among the training rows."
)
_CONFOUND = (
    "Within strata is the score less what it would be with the predictions shuffled among rows of the same stratum "
    "of the confound. It must beat zero, and the same figure of the probe on the confound alone."
)


def metric(examples: Examples) -> str:
    return "accuracy" if examples.classes else "R²"


def layer_list(layers: Sequence[int]) -> str:
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0])]
    listed = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"{'Layer' if len(layers) == 1 else 'Layers'} {listed}"


def best(rows: list[Row], probe: str) -> Row:
    return min((row for row in rows if row["probe"] == probe), key=lambda row: row["validation_loss"])


def findings(plan: Plan, rows: list[Row]) -> list[str]:
    examples, first = plan.examples, rows[0]
    kind = f"{len(examples.classes):,} classes" if examples.classes else "numbers"
    found = [
        f"{plan.label!r} on {examples.on} ({plan.pooling} pooling; {kind}): {examples.fitted:,} rows train, "
        f"{examples.validated:,} validate and {len(examples.rows[examples.test]):,} are held out. The score is "
        f"{metric(examples)}; the {'majority' if examples.classes else 'mean'} baseline has {first['baseline']:.3f}."
    ]
    layers = defaultdict(list)
    for row in rows:
        if row["probe"] == "linear":
            layers[row["verdict"], row["reason"]].append(row["layer"])
    found += [f"{layer_list(some)}: {verdict} ({reason})." for (verdict, reason), some in layers.items()]
    found += [_best_sentence(best(rows, probe)) for probe in plan.probes]
    if "confound_alone" in first:
        found.append(f"A probe on the confound alone scores {first['confound_alone']:.3f}.")
    if "layer0" not in first:
        found.append("The store lacks layer 0, so nothing here shows that a layer adds to the embeddings.")
    return [*found, "A probe shows what can be read. Only `layertap intervene` shows what the model acts on."]


def _best_sentence(row: Row) -> str:
    beside = {"train_score": "training rows", "shuffled": "shuffled labels", "layer0": "layer 0"}
    beside |= {"control_task": "control task", "word_lookup": "word lookup", "random_weights": "random weights"}
    return (
        f"On validation rows the best {'MLP' if row['probe'] == 'mlp' else 'linear probe'} is at layer "
        f"{row['layer']}. Held out, it scores {row['score']:.3f} [{row['score_low']:.3f}, {row['score_high']:.3f}]; "
        + ", ".join(f"{name} {row[column]:.3f}" for column, name in beside.items() if column in row)
        + "."
    )


def charts(examples: Examples) -> list[Chart]:
    """A chart whose column the rows lack is not drawn."""
    linear_only = {"probe": "linear"}
    levels = ["baseline", "shuffled", "layer0", "control_task", "random_weights", "confound_alone"]
    return [
        Chart(
            f"Held-out {metric(examples)} with 95% intervals, and the controls",
            "layer",
            "score",
            [],
            "probe",
            levels=levels,
        ),
        Chart("Training score less held-out score", "layer", "train_gap", ["probe"]),
        Chart("The MLP's lead over the linear probe", "layer", "gap", [], where=linear_only),
        Chart("Selectivity: the task less the control task", "layer", "selectivity", ["probe"]),
        Chart("What is read within the confound's strata", "layer", "within_strata", ["probe"]),
        Chart("The linear probe's margin: median, and tenth percentile", "layer", "margin", [], levels=["margin_p10"]),
    ]


def method(rows: list[Row]) -> list[str]:
    return _METHOD + [_WORDS] * ("selectivity" in rows[0]) + [_CONFOUND] * ("within_strata" in rows[0])
