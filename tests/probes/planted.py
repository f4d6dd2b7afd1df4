"""Stores whose answers are known."""

import numpy as np

from layertap.store import import_states, open_store

WIDTH = 16


def arrays(layers, *, images=160, captions=2, width=WIDTH, noise=0.6, seed=0, prefix="", world=0):
    """`layers` maps a layer to "aligned", "rotated" or "noise". Stores of one `world` share rotations and offsets."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(1000 + world)
    owners = np.repeat(np.arange(images), captions)
    sides = {"images/mean": [], "texts/mean": [], "texts/last": []}
    for kind in layers.values():
        meaning, rotation = rng.normal(size=(images, width)), np.linalg.qr(fixed.normal(size=(width, width)))[0]
        # Cosine sees a rotation's symmetric part, so this one has none.
        quarter_turn = rotation @ np.kron(np.eye(width // 2), [[0, 1], [-1, 0]]) @ rotation.T
        said = {"aligned": meaning, "rotated": meaning @ quarter_turn, "noise": 0 * meaning}[kind][owners]
        for name, states in zip(sides, (meaning, said, said)):
            sides[name].append(states + noise * rng.normal(size=states.shape) + 5 * fixed.normal(size=width))
    ids = np.array([f"{prefix}photo{n}" for n in range(images)])
    return {name: np.array(states, np.float32) for name, states in sides.items()} | {
        "layer": np.array(list(layers)),
        "images/id": ids,
        "texts/id": np.array([f"{prefix}text{n}" for n in range(len(owners))]),
        "texts/image_id": ids[owners],
    }


def save(states, url, **options):
    import_states(states, url, shard_rows=64, **options)
    return open_store(url)


def plant(url, layers, **options):
    return save(arrays(layers, **options), url)


def row(rows, **wanted):
    (found,) = [candidate for candidate in rows if wanted.items() <= candidate.items()]
    return found


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def diagonal_ranks(scores):
    return (scores >= np.diag(scores)[:, None]).sum(axis=1)
