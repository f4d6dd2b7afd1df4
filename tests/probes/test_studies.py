"""Scaling, capacity and cross-lingual retrieval."""

from itertools import combinations

import numpy as np
import pytest

from layertap.probes import capacity, crosslingual, load_head, scaling
from layertap.probes.retrieval import heads
from layertap.probes.retrieval.capacity import in_pool
from layertap.store import LayertapError
from tests.probes.planted import arrays, diagonal_ranks, row, save, unit


def test_scaling_grows_with_data_and_takes_gaps_on_shared_draws(profiled, tmp_path):
    options = {"layers": [2], "reference": 3, "poolings": ["mean"], "holdout": 80, "out": tmp_path}
    report = scaling(profiled[0], sizes=[16, 220], seeds=2, **options)
    for probe in ("cca", "infonce"):
        small, large, base = (row(report.rows, probe=probe, layer=at, n=n) for at, n in ((2, 16), (2, 220), (3, 220)))
        seeds = [run["r1"] for run in report.tables["runs"] if (run["probe"], run["layer"], run["n"]) == (probe, 2, 16)]
        assert (small["r1"], small["r1_sd"]) == pytest.approx((np.mean(seeds), np.std(seeds, ddof=1)))
        assert small["r1_high"] < large["r1_low"]
        assert large["r1"] == pytest.approx(row(profiled[1].rows, head=f"{probe}-L2-mean")["r1"], abs=0.08)
        assert (large["gap"], base["gap"]) == pytest.approx((large["r1"] - base["r1"], 0))
    assert {claim["holds"] for claim in report.tables["claims"]} == {"yes"}
    assert scaling(profiled[0], sizes=[16, 220], seeds=2, **options).rows == report.rows
    with pytest.raises(LayertapError, match="from 16 to 220"):
        scaling(profiled[0], sizes=[221], **options)


def test_pool_figures_equal_an_enumeration_of_every_pool():
    ranks, total, size = np.array([1, 2, 4, 7, 9]), 9, 7
    drawn = np.array(
        [1 + sum(o < rank for o in others) for rank in ranks for others in combinations(range(1, total), size - 1)]
    )
    result = in_pool(ranks, total, size)
    assert (result["r1"], result["r5"]) == pytest.approx((np.mean(drawn == 1), np.mean(drawn <= 5)))
    assert result["median"] == np.quantile(drawn, 0.5, method="inverted_cdf")
    assert result["relative_median"] == (result["median"] - 1) / (size - 1)


def test_capacity_streams_the_gallery_and_queries_only_unseen_photos(profiled, monkeypatch):
    store = profiled[0]
    monkeypatch.setattr(heads, "CHUNK_VALUES", 32 * 50)
    report = capacity(store, layers=[1])
    head, test = load_head(store), np.random.default_rng(0).permutation(300)[:80]
    gallery = head.embed_gallery("images", head.read(store["images"], np.arange(300)))
    scores = head.embed_queries("texts", head.read(store["texts"], 2 * test), "images") @ gallery.T
    ranks = (scores >= scores[np.arange(80), test][:, None]).sum(1)
    assert row(report.rows, pool=300)["r1"] == pytest.approx(np.mean(ranks == 1))
    assert (report.counts["queries"], report.counts["excluded_images"]) == (80, 220)
    shares = np.linalg.svd(gallery[:, :-1] - gallery[:, :-1].mean(0), compute_uv=False) ** 2
    shares /= shares.sum()
    assert report.rows[0]["participation_ratio"] == pytest.approx(1 / np.sum(shares**2), rel=1e-3)
    assert [entry["share"] for entry in report.tables["spectrum"]] == pytest.approx(shares, abs=1e-5)
    raw = unit(store["images"].read(1))
    between = (raw @ raw.T)[~np.eye(300, dtype=bool)].mean()
    assert row(report.tables["geometry"], states="images/mean")["anisotropy"] == pytest.approx(between, abs=1e-4)


def test_capacity_counts_the_dimensions_that_were_planted(tmp_path):
    states = arrays({0: "aligned"}, images=400)
    states["images/mean"][..., 4:] = 1
    report = capacity(save(states, tmp_path / "s.zarr"))
    for result in (report.rows[0], row(report.tables["geometry"], states="images/mean")):
        assert (result["participation_ratio"], result["dims_99"]) == (pytest.approx(4, abs=0.1), 4)


@pytest.fixture(scope="module")
def parallel(tmp_path_factory):
    """Finnish shares English's meaning at layer 1, Klingon nowhere; Manx has three sentences."""
    rng = np.random.default_rng(0)
    english = rng.normal(size=(3, 60, 16))
    sides = {"eng": english, "fin": rng.normal(size=english.shape) + 4, "tlh": rng.normal(size=english.shape)}
    sides["fin"][1] += english[1]
    sides["glv"] = english[:, :3]
    states = np.concatenate(list(sides.values()), axis=1)
    columns = {
        "layer": np.arange(3),
        "texts/id": np.arange(183).astype(str),
        "texts/language": np.array([name for name, side in sides.items() for _ in side[0]]),
        "texts/pair": np.array([f"p{n}" for side in sides.values() for n in range(len(side[0]))]),
    }
    url = tmp_path_factory.mktemp("parallel") / "s.zarr"
    return save(columns | {"texts/mean": states, "texts/last": states}, url), sides


def test_crosslingual_equals_a_plain_computation(parallel):
    store, sides = parallel
    report = crosslingual(store, poolings=["last"])
    english, finnish = (unit(sides[name][1] - sides[name][1].mean(0)) for name in ("eng", "fin"))
    result = row(report.rows, layer=1, language="fin")
    for prefix, scores in (("", english @ finnish.T), ("reverse_", finnish @ english.T)):
        assert result[f"{prefix}r1"] == pytest.approx(np.mean(diagonal_ranks(scores) == 1))
    assert all(other["r1"] < 0.1 for other in report.rows if other is not result)
    words = " ".join(report.findings)
    assert all(part in words for part in ("at layer 1", "optimistic", "At chance there: tlh", "under 8 pairs: glv"))


def test_crosslingual_chooses_the_layer_on_spare_pairs_and_names_what_is_missing(parallel, profiled):
    report = crosslingual(parallel[0], pairs=30, query_language="fin", languages=["eng"])
    assert "best on validation pairs, at layer 1" in report.findings[1]
    with pytest.raises(LayertapError, match="Too few pairs: fin has 60"):
        crosslingual(parallel[0], pairs=61, languages=["fin"])
    with pytest.raises(LayertapError, match="no parallel texts"):
        crosslingual(profiled[0])
