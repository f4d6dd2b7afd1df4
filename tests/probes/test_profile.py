from pathlib import Path

import numpy as np
import pytest

from layertap.probes import list_heads, load_head, profile
from layertap.store import LayertapError, Recipe
from tests.probes.planted import WIDTH, arrays, diagonal_ranks, plant, row, save, unit

QUICK = {"probes": ["cca"], "poolings": ["mean"]}


def test_a_signal_is_found_at_its_layer_and_a_rotated_one_only_by_fitted_probes(profiled):
    _, report = profiled
    for result in report.rows:
        visible = result["layer"] in (1, None) or (result["layer"] == 2 and result["probe"] != "cosine")
        assert result["r1_low"] > 0.2 if visible else result["r1"] < 0.08, result
        assert result["shuffled_r1"] < 0.08
    assert row(report.tables["preferences"], probe="cosine", pooling="mean")["layer"] == 1
    assert report.default_head == "fused"


def test_cosine_equals_a_plain_computation_in_every_protocol(profiled):
    store, report = profiled
    test = np.random.default_rng(0).permutation(300)[:80]
    images, texts = store["images"].read(1)[test], store["texts"].read(1, "last").reshape(300, 2, -1)[test]
    scores = np.einsum("id,jcd->ijc", unit(images - images.mean(0)), unit(texts - texts[:, 0].mean(0)))
    own = scores[np.arange(80), np.arange(80)]
    expected = {
        "": diagonal_ranks(scores[..., 0]),
        "t2i_": diagonal_ranks(scores[..., 0].T),
        "five_": (scores >= own.max(1)[:, None, None]).sum((1, 2)),
        "five_t2i_": (scores >= own).sum(0),
    }
    result = row(report.rows, layer=1, probe="cosine", pooling="last")
    for prefix, ranks in expected.items():
        assert [result[f"{prefix}r{k}"] for k in (1, 5, 10)] == pytest.approx([np.mean(ranks <= k) for k in (1, 5, 10)])
        assert result[f"{prefix}median"] == np.median(ranks)
    assert (result["chance_r1"], result["chance_median"]) == (1 / 80, 40.5)


def test_noise_is_found_nowhere_and_no_fitted_head_becomes_the_default(tmp_path):
    store = plant(tmp_path / "s.zarr", dict.fromkeys(range(60), "noise"), images=120, captions=1)
    report = profile(store, probes=["fused"], poolings=["mean"])
    assert not any(preference["signal"] for preference in report.tables["preferences"])
    assert all(result["void"] == (result["probe"] != "cosine") for result in report.rows)
    assert report.default_head.startswith("cosine")
    assert not any("prefers" in finding for finding in report.findings)


def test_a_fitted_probe_that_loses_to_cosine_is_void_but_kept(tmp_path):
    store = plant(tmp_path / "s.zarr", {0: "aligned"}, images=150, width=200, noise=1.5)
    report = profile(store, poolings=["mean"], holdout=60, validation=50)
    assert {result["probe"] for result in report.rows if result["void"]} == {"infonce", "cca", "fused"}
    assert any("cca (mean) is void: it does not beat cosine" in finding for finding in report.findings)
    assert load_head(store).info.name == "cosine-L0-mean"
    assert load_head(store, "cca").info.void


def test_probes_that_prefer_different_layers_are_said_to_disagree(tmp_path):
    states = arrays({0: "aligned", 1: "noise"}, images=400, noise=1.0)
    clear = arrays({0: "noise", 1: "rotated"}, images=400, noise=0.3)
    for name in ("images/mean", "texts/mean"):
        states[name][1] = clear[name][1]
    report = profile(save(states, tmp_path / "s.zarr"), **QUICK)
    assert row(report.tables["disagreements"], first_layer=0, second_layer=1)["verdict"] == "disagree"
    assert any("disagree by more than noise" in finding for finding in report.findings)


def test_equally_good_layers_are_said_to_be_within_noise(tmp_path):
    states = arrays({0: "aligned", 1: "aligned", 2: "noise"})
    for name in ("images/mean", "texts/mean"):
        states[name][1] = states[name][0]
    report = profile(save(states, tmp_path / "s.zarr"), probes=["cosine"], poolings=["mean"])
    assert row(report.tables["preferences"], layer=0)["layers_within_noise"] == "1"


def test_held_out_rows_move_no_weight_and_no_choice(tmp_path):
    layers, test = {0: "rotated", 1: "rotated", 2: "aligned"}, np.random.default_rng(0).permutation(160)[:40]
    states, other = arrays(layers, captions=1), arrays(dict.fromkeys(layers, "noise"), captions=1, seed=9)
    changed = {name: values.copy() for name, values in states.items()}
    for name in ("images/mean", "texts/mean", "texts/last"):
        changed[name][:, test] = other[name][:, test]
    stores = save(states, tmp_path / "a.zarr"), save(changed, tmp_path / "b.zarr")
    first, second = (profile(store, poolings=["last"]) for store in stores)
    assert row(first.rows, probe="fused")["r1"] > 0.8 > 0.2 > row(second.rows, probe="fused")["r1"]
    assert first.default_head == second.default_head
    for name in ("validation_mrr", "void"):
        assert [result[name] for result in first.rows] == [result[name] for result in second.rows]
    for name in ("fused", "cca", "infonce"):
        ours, theirs = (load_head(store, name).towers["texts"] for store in stores)
        assert ours.inputs == theirs.inputs
        np.testing.assert_allclose(ours.weight, theirs.weight, atol=1e-6)


def test_constant_states_tie_and_score_nothing(tmp_path):
    states = arrays({0: "aligned"}, images=60)
    states["texts/last"][:] = 0.1
    for result in profile(save(states, tmp_path / "s.zarr"), poolings=["last"]).rows:
        assert (result["r1"], result["median"], result["ties"]) == (0, 15, 15)


def test_an_identical_caption_ties_even_when_its_states_were_rounded_differently(tmp_path):
    states = arrays({0: "aligned"}, images=60, captions=1, noise=0.01)
    a, b = np.random.default_rng(0).permutation(60)[:2]
    texts = [f"caption {a if n == b else n}" for n in range(60)]
    states["texts/mean"][0, b] = states["texts/mean"][0, a] + 0.01
    store = save(
        states | {"texts/text": np.array(texts)}, tmp_path / "s.zarr", recipe=Recipe("m", 1, WIDTH, weights="w")
    )
    report = profile(store, probes=["cosine"], poolings=["mean"])
    assert (report.rows[0]["ties"], report.rows[0]["r1"]) == (2, 13 / 15)
    assert any("repeat another's: 1" in finding for finding in report.findings)


def test_failed_unpaired_and_duplicate_rows_are_counted(tmp_path):
    states = arrays({0: "aligned"}, images=60)
    states["images/mean"][:, 0] = np.nan
    states["images/mean"][:, 1] = states["images/mean"][:, 2]
    states["texts/mean"][:, 10:12] = states["texts/last"][:, 10:12] = np.nan
    states["texts/image_id"][20] = ""
    report = profile(save(states, tmp_path / "s.zarr"), probes=["cosine"])
    expected = {"failed_images": 1, "duplicate_images": 1, "failed_texts": 2, "uncaptioned_images": 1}
    assert report.counts.items() >= (expected | {"unpaired_texts": 5}).items()
    assert report.counts["train_images"] + report.counts["holdout_images"] == 57
    assert any("failed images: 1" in finding for finding in report.findings)


def test_pairs_follow_ids_and_not_positions(tmp_path):
    states = arrays({0: "rotated"}, captions=1)
    order = np.random.default_rng(1).permutation(160)
    shuffled = {k: (v[:, order] if v.ndim == 3 else v[order]) if "texts" in k else v for k, v in states.items()}
    first, second = (profile(save(s, tmp_path / f"{n}.zarr"), **QUICK) for n, s in enumerate((states, shuffled)))
    assert [result["r1"] for result in first.rows] == [result["r1"] for result in second.rows]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": 290}, "Too few pairs"),
        ({"holdout": 2}, "holdout must be from 8"),
        ({"layers": [7]}, "no layer 7"),
        ({"layers": []}, "No layer"),
        ({"probes": ["ridge"]}, "no probe 'ridge'"),
        ({"poolings": ["max"]}, "no pooling 'max'"),
        ({"captions": "some"}, "all, first"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options_are_named(profiled, options, message):
    with pytest.raises(LayertapError, match=message):
        profile(profiled[0], **options)


def test_a_store_without_pairs_says_so(tmp_path):
    states = arrays({0: "aligned"})
    with pytest.raises(LayertapError, match="has no texts"):
        profile(save({k: v for k, v in states.items() if "texts" not in k}, tmp_path / "a.zarr"))
    del states["texts/image_id"]
    with pytest.raises(LayertapError, match="no usable image-caption pairs"):
        profile(save(states, tmp_path / "b.zarr"))


def test_an_interrupted_run_resumes_and_an_append_starts_afresh(tmp_path):
    layers = dict.fromkeys(range(3), "rotated")
    store = plant(tmp_path / "s.zarr", layers)

    def interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    def written():
        return {path: path.stat().st_mtime_ns for path in Path(store.url).glob("_layertap/heads/*.safetensors")}

    with pytest.raises(KeyboardInterrupt):
        profile(store, **QUICK, progress=interrupt)
    finished = written()
    assert (len(finished), list_heads(store)) == (2, [])
    resumed = profile(store, **QUICK)
    assert written().items() > finished.items()
    assert resumed.rows == profile(store, **QUICK, out=tmp_path / "clean").rows
    next(iter(finished)).unlink()
    assert profile(store, **QUICK).rows == resumed.rows
    assert len(written()) == 3
    after = profile(plant(store.url, layers, seed=1, prefix="new"), **QUICK)
    assert (len(written()), after.counts["holdout_images"]) == (6, 80)


def test_out_leaves_the_store_untouched(tmp_path):
    store = plant(tmp_path / "s.zarr", {0: "rotated"})
    before = sorted(Path(store.url).rglob("*"))
    profile(store, **QUICK, out=tmp_path / "out")
    assert sorted(Path(store.url).rglob("*")) == before
    assert load_head(store, out=tmp_path / "out").info.name == "cca-L0-mean"


def test_a_later_narrower_profile_keeps_the_better_default(tmp_path):
    store = plant(tmp_path / "s.zarr", {0: "rotated", 1: "noise"})
    profile(store, **QUICK)
    assert profile(store, layers=[1], probes=["cosine"]).default_head == "cca-L0-mean"
