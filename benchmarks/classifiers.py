"""The linear sweep against a loop over scikit-learn, and the sentences of the agreement experiment.

    python -m benchmarks.classifiers speed STORE [--label upos] [--on words] [--layers 0,15,30] [--threads 1]
    python -m benchmarks.classifiers agreement FILE.conllu [--sentences 800]

`speed` prints one JSON object. Both sides read the same states from the store, standardise them, fit every strength
of the same grid on the same rows, each from the last solution, choose by validation loss and score the held-out rows.
One thread is the default because layers are independent, so either side can use more cores by running more of them.
"""

import argparse
import json
import sys
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from layertap.probes.algebra import array, device, tensor
from layertap.probes.classifiers.examples import Selection, select
from layertap.probes.classifiers.labels import Cells
from layertap.probes.classifiers.linear import LOGISTIC_L2, Features, fit_linear
from layertap.store import open_store
from layertap.store.layers import parse_layers

NOUNS = "key door author pilot farmer teacher painting car book doctor student road table window letter officer"
LINKS = ["near", "behind", "beside", "next to", "in front of"]


def ours(states, examples):
    features = Features(tensor(states), examples.fitted)
    fit = fit_linear(features, examples)
    return array(fit.outputs(features.states[examples.test]).argmax(1)), fit.l2


def scikit_learn(states, examples, tolerance):
    """float32 throughout, with warm starts, and its default limit of 100 iterations, which ends most fits early."""
    states = StandardScaler(copy=False).fit(states[examples.fit]).transform(states)
    model, labels, trials = LogisticRegression(warm_start=True, tol=tolerance), examples.targets, []
    for l2 in LOGISTIC_L2:
        model.set_params(alpha=l2 * examples.fitted).fit(states[examples.fit], labels[examples.fit])
        chances = model.predict_proba(states[examples.validation])
        loss = log_loss(labels[examples.validation], chances, labels=model.classes_)
        trials.append((loss, model.predict(states[examples.test]), l2))
    return min(trials, key=lambda trial: trial[0])[1:]


SWEEPS = {
    "layertap": ours,
    "scikit_learn": partial(scikit_learn, tolerance=1e-4),
    "scikit_learn_loose": partial(scikit_learn, tolerance=1e-3),
}


def speed(arguments):
    warnings.simplefilter("ignore", ConvergenceWarning)
    threadpool_limits(arguments.threads)
    torch.set_num_threads(arguments.threads)
    store = open_store(arguments.store)
    collection, layers = store[arguments.on], parse_layers(arguments.layers or store.layers)
    asked = Selection(
        label=arguments.label, task="classes", group=None, split=None, holdout=0.2, limit=arguments.limit, seed=0
    )
    examples, _ = select(Cells(store, arguments.on), collection.done(), asked)
    rows = []
    for layer, (name, sweep) in product(layers, SWEEPS.items()):
        start = time.perf_counter()
        predicted, l2 = sweep(collection.read(layer, rows=examples.rows), examples)
        seconds, accuracy = time.perf_counter() - start, float(np.mean(predicted == examples.targets[examples.test]))
        rows.append({"layer": layer, "by": name, "seconds": seconds, "accuracy": accuracy, "l2": l2})
        print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    seconds, accuracy = (
        {name: np.array([row[column] for row in rows if row["by"] == name]) for name in SWEEPS}
        for column in ("seconds", "accuracy")
    )
    summary = {
        "model": store.recipe.model,
        "device": str(device()),
        "threads": arguments.threads,
        "examples": len(examples.rows),
        "seconds": {name: times.sum() for name, times in seconds.items()},
        "times_ours": {name: times.sum() / seconds["layertap"].sum() for name, times in seconds.items()},
        "largest_accuracy_difference": {name: np.abs(accuracy[name] - accuracy["layertap"]).max() for name in SWEEPS},
    }
    print(json.dumps(summary | {"rows": rows}))


def agreement(arguments):
    """Such as "The keys near the door". The subject has `feats.Subject`; the other noun has `feats.Other`."""
    numbers = [("Sing", ""), ("Plur", "s")]
    frames = [frame for frame in product(NOUNS.split(), numbers, LINKS, NOUNS.split(), numbers) if frame[0] != frame[3]]
    blocks = []
    for at in np.random.default_rng(0).permutation(len(frames))[: arguments.sentences]:
        subject, (number, ending), link, other, (other_number, other_ending) = frames[at]
        words = [
            ("The", "_"),
            (subject + ending, f"Subject={number}"),
            *((word, "_") for word in [*link.split(), "the"]),
        ]
        words.append((other + other_ending, f"Head={number}|Other={other_number}"))
        blocks.append(
            "".join(f"{n}\t{word}\t_\t_\t_\t{feats}\t_\t_\t_\t_\n" for n, (word, feats) in enumerate(words, 1))
        )
    Path(arguments.file).write_text("\n".join(blocks))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (timing := commands.add_parser("speed")).set_defaults(run=speed)
    timing.add_argument("store")
    timing.add_argument("--label", default="upos")
    timing.add_argument("--on", default="words")
    timing.add_argument("--layers")
    timing.add_argument("--limit", type=int)
    timing.add_argument("--threads", type=int, default=1)
    (writing := commands.add_parser("agreement")).set_defaults(run=agreement)
    writing.add_argument("file")
    writing.add_argument("--sentences", type=int, default=800)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
