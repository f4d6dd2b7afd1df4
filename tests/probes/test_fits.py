"""Each fitted head against the textbook way of computing it."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.nn import functional

from layertap.probes import load_head, profile
from layertap.probes.retrieval import cca, fused, heads, infonce, sources
from layertap.probes.retrieval.kernel import KernelCca
from layertap.probes.retrieval.pairs import find_pairs
from layertap.store import open_store
from tests.probes.planted import arrays, plant, row, save, unit


def textbook_cca(images, texts, ridge, power, components=None):
    """One row per pair, in float64. Returns the function that scores new images against new texts."""
    sides = [side.astype(float) for side in (images, texts)]
    moments = [(side.mean(0), side.std(0)) for side in sides]
    x, y = ((side - mean) / std for side, (mean, std) in zip(sides, moments))
    wx, wy = (np.linalg.inv(scipy.linalg.sqrtm(z.T @ z / len(z) + ridge * np.eye(z.shape[1]))) for z in (x, y))
    u, s, vt = np.linalg.svd(wx @ x.T @ y @ wy / len(x), full_matrices=False)
    maps = [(side * s**power)[:, :components] for side in (wx @ u, wy @ vt.T)]

    def scores(*new):
        left, right = (unit((z - mean) / std @ weight) for z, (mean, std), weight in zip(new, moments, maps))
        return left @ right.T

    return scores


def fitted(tmp_path, train, **shape):
    states = arrays({0: "rotated"}, images=train + 20, **shape)
    store = save(states, tmp_path / "s.zarr")
    pairs = find_pairs(store, [0])[0]
    opened = sources.open_sources(store, heads.layer_inputs(0, "mean"), pairs)
    return opened, pairs.take(np.arange(train)[::-1]), states["images/mean"][0], states["texts/mean"][0]


def tower_scores(towers, images, texts):
    return towers["images"].embed(images) @ towers["texts"].embed(texts).T


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("train", "captions"), [(200, 1), (100, 3), (20, 1), (20, 3), (12, 2)])
def test_cca_equals_the_textbook_with_more_or_fewer_rows_than_dimensions(
    tmp_path, monkeypatch, train, captions, streamed
):
    if streamed:
        monkeypatch.setattr(sources, "HELD_BYTES", 0)
        monkeypatch.setattr(heads, "CHUNK_VALUES", 32 * 25)
    opened, pairs, images, texts = fitted(tmp_path, train, captions=captions, width=32)
    solver = cca.Cca.on(opened, pairs)
    for ridge, power in ((0.3, 0.5), (3.0, 2.0)):
        expected = textbook_cca(images[:train].repeat(captions, 0), texts[: train * captions], ridge, power)
        new = images[train:], texts[train * captions :]
        np.testing.assert_allclose(tower_scores(solver.towers(ridge, power), *new), expected(*new), atol=2e-3)


@pytest.mark.parametrize("constant", [False, True])
def test_the_kernel_solver_equals_the_textbook(tmp_path, monkeypatch, constant):
    monkeypatch.setattr(cca, "EXACT_RANK", 10)
    opened, pairs, images, texts = fitted(tmp_path, 20, captions=1, width=32)
    assert KernelCca.suits(opened, pairs)
    if constant:
        opened["images"]._held[:] = 1
    solver, new = KernelCca(opened, pairs), (images[20:], texts[20:])
    for ridge, power in ((0.3, 0.5), (10.0, 2.0)):
        expected = 0 if constant else textbook_cca(images[:20], texts[:20], ridge, power)(*new)
        np.testing.assert_allclose(tower_scores(solver.towers(ridge, power), *new), expected, atol=2e-3)
    validation = find_pairs(open_store(tmp_path / "s.zarr"), [0])[0].take(np.arange(20, 40))
    ours, theirs = solver.search(validation), cca.Cca.on(opened, pairs).search(validation)
    assert ours.validation.mrr == pytest.approx(theirs.validation.mrr, abs=1e-3)


def test_subspace_iteration_finds_the_leading_components(monkeypatch):
    for name, value in {"EXACT_RANK": 50, "MAX_DIMS": 20, "_OVERSAMPLING": 10}.items():
        monkeypatch.setattr(cca, name, value)
    left, right = (scipy.linalg.orth(np.random.default_rng(n).normal(size=(n, 150))) for n in (200, 150))
    values = 0.9 ** np.arange(150)
    u, s, v = (part.cpu().numpy() for part in cca._leading_svd(cca.tensor((left * values @ right.T).astype("f4"))))
    np.testing.assert_allclose(s, values[:20], rtol=1e-2)
    np.testing.assert_allclose(u.T * s @ v, left[:, :20] * values[:20] @ right[:, :20].T, atol=2e-3)


@pytest.mark.parametrize("train", [60, 68, 90])
def test_infonce_equals_autograd_on_the_published_recipe(tmp_path, monkeypatch, train):
    """With 68 pairs the last batch has 4 and is skipped."""
    monkeypatch.setattr(infonce, "BATCH", 64)
    opened, pairs, images, texts = fitted(tmp_path, train, captions=2)
    x, y = torch.tensor(images[pairs.images]), torch.tensor(texts[2 * pairs.images])
    torch.manual_seed(3)
    f, g = torch.nn.Linear(16, 1024), torch.nn.Linear(16, 1024)
    optimiser = torch.optim.Adam([*f.parameters(), *g.parameters()], lr=1e-3)

    def cosines(left, right):
        return functional.normalize(f(left - x.mean(0))) @ functional.normalize(g(right - y.mean(0))).T

    for _ in range(40):
        for batch in torch.randperm(train).split(64):
            if len(batch) >= 8:
                logits, labels = cosines(x[batch], y[batch]) / 0.05, torch.arange(len(batch))
                optimiser.zero_grad()
                ((functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)) / 2).backward()
                optimiser.step()
    expected = cosines(torch.tensor(images), torch.tensor(texts)).detach()
    np.testing.assert_allclose(tower_scores(infonce.fit_infonce(opened, pairs, 3), images, texts), expected, atol=1e-3)


def test_fused_is_one_cca_on_the_joined_layers_less_half_the_hub_score(profiled):
    store, report = profiled
    head = load_head(store, "fused")
    images, texts = (head.read(store[side], np.arange(len(store[side]))) for side in ("images", "texts"))
    order = np.random.default_rng(0).permutation(300)
    test, train = order[:80], order[80:]
    captions = texts.reshape(300, 2, -1)[train].reshape(440, -1)
    scores = textbook_cca(
        images[train].repeat(2, 0), captions, head.info.settings["ridge"], head.info.settings["power"]
    )
    hub = np.sort(scores(images[train], texts[2 * test]), axis=0)[-10:].mean(0)
    expected = scores(images[test], texts[2 * test]) - hub / 2
    ours = head.embed_queries("images", images[test], "texts") @ head.embed_gallery("texts", texts[2 * test]).T
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert row(report.rows, probe="fused")["r1"] == np.mean(expected.argmax(1) == np.arange(80))
    assert head.layers == [1, 2]


def test_narrowing_wide_layers_loses_nothing_when_they_have_few_directions(tmp_path, monkeypatch):
    states = arrays({0: "rotated", 1: "rotated"}, width=8)
    spread = np.random.default_rng(0).normal(size=(8, 40)).astype("f4")
    store = save({k: v @ spread if v.ndim == 3 else v for k, v in states.items()}, tmp_path / "s.zarr")
    scores = []
    for limit in (1000, 30):
        monkeypatch.setattr(fused, "MAX_JOINED", limit)
        profile(store, probes=["fused"], poolings=["mean"], out=tmp_path / str(limit))
        head = load_head(store, "fused", out=tmp_path / str(limit))
        scores.append(tower_scores(head.towers, *(head.read(store[s], np.arange(50)) for s in ("images", "texts"))))
    assert head.towers["images"].bias is not None
    np.testing.assert_allclose(*scores, atol=0.03)  # narrowing standardises without the validation rows


def test_no_saved_head_has_more_than_1024_dimensions_and_the_hub_term(tmp_path):
    store = plant(tmp_path / "s.zarr", {0: "rotated", 1: "rotated"}, images=1120, captions=1, width=560, noise=0.3)
    profile(store, probes=["fused"], poolings=["mean"], holdout=8, validation=50)
    head = load_head(store, "fused")
    assert (
        head.embed_gallery("texts", head.read(store["texts"], np.arange(3))).shape == (3, 1025) == (3, head.info.dims)
    )
