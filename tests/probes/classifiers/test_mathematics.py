"""The fits and the statistics, against scikit-learn, autograd and simulation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from layertap.probes.algebra import array, tensor
from layertap.probes.classifiers import edits, linear, mlp, scores, splits
from layertap.probes.classifiers.confounds import Confound
from layertap.probes.classifiers.examples import Examples
from layertap.probes.classifiers.fitting import _margins

seeds = st.integers(0, 10**6)


def correlated(seed, rows, width, classes):
    rng = np.random.default_rng(seed)
    labels, mixing = np.arange(rows) % classes, rng.normal(size=(width, width)) / np.arange(1, width + 1)[:, None]
    states = (rng.normal(size=(rows, width)) + 0.5 * rng.normal(size=(classes, width))[labels]) @ mixing + 7
    states[:, 0] = 3.3
    return states.astype(np.float32), labels


@pytest.mark.parametrize(("rows", "width"), [(400, 20), (40, 60)])
def test_every_strength_reaches_scikit_learns_optimum(rows, width):
    states, labels = correlated(0, rows, width, 4)
    scaled, features = StandardScaler().fit_transform(states.astype(float)), linear.Features(tensor(states), rows)
    for fit in linear.logistic_path(features, tensor(labels), 4, lambda fit: False):
        theirs = LogisticRegression(alpha=fit.l2 * rows, tol=1e-8, max_iter=5000).fit(scaled, labels)
        best = metrics.log_loss(labels, theirs.predict_proba(scaled)) + fit.l2 / 2 * (theirs.coef_**2).sum()
        ours = linear.loss(fit.outputs(features.states), tensor(labels)) + fit.l2 / 2 * fit.maps[0][0].square().sum()
        assert float(ours) == pytest.approx(best, rel=0.005)
    numbers = labels - labels.mean()
    for fit in linear.ridge_path(features, tensor(numbers).float()):
        theirs = Ridge(fit.l2 * rows).fit(scaled, numbers).predict(scaled)
        assert np.allclose(array(fit.outputs(features.states))[:, 0], theirs, atol=0.02)


@pytest.mark.parametrize("targets", [torch.arange(9) % 3, torch.linspace(-1, 1, 9)])
def test_the_mlps_gradient_is_autograds(targets):
    torch.manual_seed(0)
    outputs, states = 1 if targets.is_floating_point() else 3, torch.randn(9, 5)
    weights = [torch.randn(shape, requires_grad=True) for shape in [(4, 5), (4,), (outputs, 4), (outputs,)]]
    said = (states @ weights[0].T + weights[1]).relu() @ weights[2].T + weights[3]
    loss = (
        torch.nn.functional.cross_entropy(said, targets) if outputs > 1 else (said[:, 0] - targets).square().mean() / 2
    )
    theirs = torch.cat([part.ravel() for part in torch.autograd.grad(loss, weights)])
    assert torch.allclose(mlp._gradient([weight.detach() for weight in weights], states, targets), theirs, atol=1e-5)


def test_the_margin_is_the_distance_to_the_nearest_boundary():
    weight, points = torch.tensor([[2.0, 0], [-2, 0], [0, 0]]), torch.tensor([[3.0, 9], [3, 9]])
    logits = points @ weight.T + torch.tensor([0, 0, 2.0])  # the third class holds -1 < x < 1
    assert _margins(weight, logits, torch.tensor([0, 2])).tolist() == [2, -2]


@given(seeds)
def test_scores_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth, said = np.arange(50) % 4 * 2, rng.integers(4, size=50) * 2
    assert scores.measures(said, truth)["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(truth, said)
    )
    truth, said = rng.normal(size=(2, 50))
    assert scores.credits(said, truth).mean() == pytest.approx(metrics.r2_score(truth, said))
    assert scores.measures(said, truth)["mse"] == pytest.approx(metrics.mean_squared_error(truth, said))


def test_intervals_cover_95_percent_when_a_groups_rows_are_alike():
    rng, evidence, accuracy, r2 = np.random.default_rng(0), scores.Evidence(np.arange(600) // 10), [], []
    for _ in range(400):
        found = evidence.share((rng.random(600) < np.repeat(rng.beta(1.6, 0.4, 60), 10)).astype(float))
        accuracy.append(found.low <= 0.8 <= found.high)
        signal, error = np.repeat(rng.normal(size=(2, 60)), 10, axis=1) + rng.normal(size=(2, 600))
        found = evidence.mean(scores.credits(signal, signal + error))
        r2.append(found.low <= 0.5 <= found.high)
    assert (np.mean(accuracy), np.mean(r2)) == pytest.approx((0.95, 0.95), abs=0.03)
    assert evidence.share(np.ones(600)).low < 0.95


@pytest.mark.parametrize("kind", [int, float])
def test_the_gain_within_strata_is_the_score_less_that_of_shuffling_inside_them(kind):
    rng, strata = np.random.default_rng(0), np.arange(90) // 30 * 2
    truth = (rng.integers(3, size=90) + strata).astype(kind)
    said = np.where(rng.random(90) < 0.6, truth, 2)
    shuffled = [scores.credits(rng.permuted(said.reshape(3, 30), axis=1).ravel(), truth).mean() for _ in range(1000)]
    gain = Confound("", strata, [], said).within(said, truth).mean()
    assert gain == pytest.approx(scores.credits(said, truth).mean() - np.mean(shuffled), abs=0.01)


@given(seeds, st.booleans())
def test_a_draw_takes_whole_groups_and_its_share_of_each_class(seed, classes):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(100), 3))
    targets = np.searchsorted([5, 30], groups, "right")
    drawn = splits.draw(groups * 7, targets if classes else groups.astype(float), classes, 0.2, rng)
    assert not set(groups[drawn]) & set(groups[~drawn])
    assert drawn.sum() == 60
    assert not classes or np.bincount(targets[drawn]).tolist() == [3, 15, 42]


@given(seeds, st.sampled_from([(200, 10), (30, 50)]))
def test_leace_leaves_equal_class_means_and_random_edits_move_states_as_far(seed, shape):
    states, labels = correlated(seed, *shape, 3)
    examples = Examples("texts", labels, labels, list("abc"), labels, len(labels), 0)
    features, raw = linear.Features(tensor(states.copy()), len(labels)), tensor(states)
    edit = edits.leace(features, examples)
    erased = array(raw + edit(raw))
    assert np.allclose([erased[labels == label].mean(0) for label in range(3)], states.mean(0), atol=2e-3)
    for correlation in (True, False):
        change = edits.random_like(edit, features, correlation, torch.Generator().manual_seed(seed))(raw)
        assert torch.allclose(change.norm(dim=1), edit(raw).norm(dim=1), rtol=1e-3)
        assert torch.linalg.matrix_rank(change, rtol=1e-4) == len(edit.write) == 2
