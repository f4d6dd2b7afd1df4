"""Stores and a model whose answers are known."""

import csv

import numpy as np
import torch

from layertap.extractor import extract
from layertap.store import open_store
from tests import samples, tiny_models
from tests.probes.planted import save

WIDTH = 12
ENDINGS = {"red": (1, 1), "blue": (1, -1), "green": (-1, 1), "dog": (-1, -1)}
"""The sign of each last word's ignored and used dimension."""


def noise(rng, layers, rows, width=WIDTH):
    return rng.normal(size=(layers, rows, width))


def store_of(url, states, on="images", layers=None, recipe=None, **columns):
    """Layers count from 0, rows' ids are r0, r1, …, and each dimension gets its own scale and offset."""
    width, rows = states.shape[2], states.shape[1]
    states = (states * np.geomspace(0.1, 30, width) + np.linspace(-50, 50, width)).astype(np.float32)
    arrays = {"id": [f"r{row}" for row in range(rows)], "mean": states} | columns
    arrays |= {"last": states[::-1]} if on == "texts" else {}
    keyed = {f"{on}/{name}": np.asarray(values) for name, values in arrays.items()}
    return save(keyed | {"layer": np.array(layers or range(len(states)))}, url, recipe=recipe)


def verdicts(report):
    return {row["layer"]: row["verdict"] for row in report.rows}


def wired_store(folder, rows=200):
    """A Llama's texts. Its last word sets dimension 0, which nothing reads, and 1, which chooses " is" or " sits"."""
    torch.manual_seed(0)
    model, tokenizer = tiny_models.decoder("llama", num_hidden_layers=3, tie_word_embeddings=False)

    def token(word):
        (only,) = tokenizer(f" {word}", add_special_tokens=False)["input_ids"]
        return only

    with torch.no_grad():
        embeddings, head = model.get_input_embeddings().weight, model.lm_head.weight
        for word, signs in ENDINGS.items():
            embeddings[token(word)] = embeddings[token("red")]
            embeddings[token(word), :2] = 0.3 * torch.tensor(signs)
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight[0] = 0
            if "o_proj" in name or "down_proj" in name:
                weight.mul_(0.3)[:2] = 0
        head[token("is"), 1], head[token("sits"), 1] = 1, -1
    for part in (model, tokenizer):
        part.save_pretrained(folder / "wired")
    with open(folder / "wired.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["text", "ignored", "used"]]
            + [
                [f"{text} {ending}", *(("down", "up")[sign > 0] for sign in ENDINGS[ending])]
                for text, ending in zip(samples.sentences(rows, longest=6), list(ENDINGS) * rows)
            ]
        )
    extract(folder / "wired.csv", folder / "wired.zarr", model=str(folder / "wired"))
    return open_store(folder / "wired.zarr")
