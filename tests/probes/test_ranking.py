import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from layertap.probes.algebra import tensor
from layertap.probes.retrieval import ranking, statistics
from layertap.store import LayertapError


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(2, 30), st.integers(1, 200))
def test_blocked_ranks_equal_a_full_sort_with_ties_against_the_query(seed, queries, items, block):
    rng = np.random.default_rng(seed)
    left, right = (rng.integers(-2, 3, (n, 3)).astype(np.float32) for n in (queries, items))
    keys, penalty = rng.integers(0, items // 2 + 1, items), rng.integers(0, 2, items).astype(np.float32)
    wanted = rng.choice(keys, queries)
    expected, ties = [], 0
    for scores, key in zip(left @ right.T - penalty, wanted):
        order = sorted(range(items), key=lambda item: (-scores[item], keys[item] == key))
        place = next(place for place, item in enumerate(order) if keys[item] == key)
        expected.append(place + 1)
        ties += place > 0 and scores[order[place - 1]] == scores[order[place]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "BLOCK_SCORES", block)
        assert ranking.rank(tensor(left), tensor(right), wanted, keys, tensor(penalty)) == ranking.Ranks(expected, ties)


def test_values_that_are_not_finite_are_refused():
    vectors, keys = torch.eye(4), np.arange(4)
    vectors[2, 0] = torch.nan
    with pytest.raises(LayertapError, match="NaN"):
        ranking.rank(vectors, torch.eye(4), keys, keys)


@given(st.integers(2, 200))
def test_a_derangement_moves_everything(size):
    moved = ranking.derangement(size)
    assert sorted(moved) == list(range(size))
    assert (moved != np.arange(size)).all()


def test_intervals_agree_with_scipys_bootstrap():
    ranks = np.random.default_rng(0).geometric(0.05, 400)
    for ours, values, function, slack in (
        (statistics.estimate(statistics.hits(ranks, 10)), (ranks <= 10) * 1.0, np.mean, 0.008),
        (statistics.median(ranks.tolist()), ranks, np.median, 1),
    ):
        theirs = scipy.stats.bootstrap((values,), function, method="percentile", rng=0).confidence_interval
        assert (ours.value, ours.low, ours.high) == pytest.approx((function(values), *theirs), abs=slack)


def test_a_paired_gap_shows_what_two_separate_intervals_hide():
    worse = [1] * 200 + [2] * 200
    better = [1] * 212 + [2] * 188
    assert statistics.estimate(statistics.hits(better)).low < statistics.estimate(statistics.hits(worse)).high
    assert statistics.gap(better, worse).low > 0


def test_repeating_each_query_does_not_narrow_an_interval():
    values = np.random.default_rng(0).integers(0, 2, 100)
    assert statistics.estimate(values.repeat(5), np.arange(100).repeat(5)) == statistics.estimate(values)


def test_random_ranks_rarely_pass_for_a_signal():
    draws = np.random.default_rng(0).integers(1, 51, (3000, 50))
    assert sum(statistics.above_chance(ranks.tolist()) for ranks in draws) <= 15
    assert statistics.above_chance(((draws[0] + 1) // 2).tolist())


@pytest.mark.parametrize("rank", [1, 2])
def test_all_hits_or_none_still_have_an_interval(rank):
    ours = statistics.recall([rank] * 24)
    assert (ours.low, ours.high) == pytest.approx(scipy.stats.binomtest(24 * (rank == 1), 24).proportion_ci())
