import math

import numpy as np
import pytest

from layertap.probes import audit_sugarcrepe, profile, sugarcrepe
from layertap.probes.retrieval import wording
from layertap.store import LayertapError
from tests.probes.planted import arrays, plant, row, save, unit

LAYERS = {0: "noise", 1: "aligned", 2: "rotated"}
PHOTOS = 120


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    """A triple a photo, whose negative describes the photo before. The last photo is missing."""
    states = arrays(LAYERS, images=PHOTOS, noise=1.0, prefix="val/")
    for name in ("texts/mean", "texts/last"):
        states[name][:, 1::2] = np.roll(states[name][:, 1::2], 1, axis=1)
    states["images/mean"][:, -1] = np.nan
    swap = np.arange(PHOTOS) < 30
    texts = [(f"Cat on mat {n}", f"mat on cat {n}." if swap[n] and n % 2 else f"dog on mat {n}") for n in range(PHOTOS)]
    states |= {
        "texts/text": np.ravel(texts),
        "texts/split": np.where(swap, "swap_obj", "replace_obj").repeat(2),
        "texts/pair": np.arange(PHOTOS).astype(str).repeat(2),
        "texts/role": np.array(["caption", "negative"] * PHOTOS),
    }
    return save(states, tmp_path_factory.mktemp("sugarcrepe") / "s.zarr"), states


def test_the_audit_reproduces_the_published_table(shared):
    table = {
        entry["split"]: (entry["n"], entry["identical"]) for entry in audit_sugarcrepe(shared / "data/sugarcrepe").rows
    }
    assert table == {
        "add_att": (692, 0),
        "add_obj": (2062, 0),
        "replace_att": (788, 0),
        "replace_obj": (1652, 0),
        "replace_rel": (1406, 0),
        "swap_att": (666, 408),
        "swap_obj": (245, 164),
    }


def test_bags_ignore_case_and_punctuation_but_not_counts_or_apostrophes():
    pairs = [("A dog, a cat.", "a cat a dog"), ("a a dog", "a dog dog"), ("the dog's", "the dogs"), ("2 men", "3 men")]
    assert wording.bag_identical(pairs).tolist() == [True, False, False, False]


def test_the_blind_arm_cannot_score_by_remembering_the_caption_itself():
    unique = [(f"w{n} x{n}", f"x{n} w{n}") for n in range(5)]
    assert not wording.blind_hits(unique * 2).any()
    assert wording.blind_hits([(f"a dog {n}", f"dog a {n}") for n in range(5)]).all()


def test_the_cosine_arm_equals_a_plain_computation(benchmark):
    store, states = benchmark
    report = sugarcrepe(store, poolings=["last"])
    images, texts = (
        unit(side - side.mean(0)) for side in (states["images/mean"][1, :-1], states["texts/last"][1, :-2])
    )
    hits = (images * texts[::2]).sum(1) > (images * texts[1::2]).sum(1)
    swap, replace, macro = (row(report.rows, layer=1, split=split) for split in ("swap_obj", "replace_obj", "macro"))
    assert (swap["accuracy"], replace["accuracy"]) == pytest.approx((hits[:30].mean(), hits[30:].mean()))
    assert macro["accuracy"] == pytest.approx((hits[:30].mean() + hits[30:].mean()) / 2)
    assert (swap["n_identical"], swap["accuracy_identical"]) == (15, pytest.approx(hits[1:30:2].mean()))
    assert (replace["n_identical"], replace["accuracy_identical"]) == (0, None)
    assert math.isclose(macro["mismatched"], 0.5, abs_tol=0.15)
    assert report.counts["incomplete_triples"] == 1


def test_a_tie_misses(benchmark, tmp_path):
    states = benchmark[1] | {"texts/last": benchmark[1]["texts/last"][:, ::2].repeat(2, axis=1)}
    macro = row(sugarcrepe(save(states, tmp_path / "s.zarr"), layers=[1]).rows, pooling="last", split="macro")
    assert (macro["accuracy"], macro["ties"]) == (0, PHOTOS - 1)


def test_fitted_arms_train_elsewhere_without_the_benchmarks_photos(benchmark, tmp_path):
    store, states = benchmark
    training = arrays(LAYERS, images=200, seed=1, prefix="train-")
    training["images/mean"][:, :5] = states["images/mean"][:, :5]
    training["images/file_name"] = np.array([f"photo{PHOTOS - 1}" if n == 9 else f"other{n}" for n in range(200)])
    trainer = save(training, tmp_path / "train.zarr")
    report = sugarcrepe(store, train=trainer, poolings=["mean"])
    assert (report.counts["train_excluded_images"], report.counts["train_images"]) == (6, 194)
    for result in report.tables["summary"]:
        visible = result["layer"] == 1 or (result["layer"] == 2 and result["probe"] != "cosine")
        assert result["macro"] > 0.8 if visible else result["macro"] < 0.68, result
    assert sugarcrepe(store, train=trainer, poolings=["mean"]).rows == report.rows


def test_a_saved_head_is_not_scored_on_photos_that_it_trained_on(benchmark, tmp_path):
    trainer = plant(tmp_path / "train.zarr", LAYERS, images=80, seed=1)
    profile(trainer, probes=["cca"], layers=[2], poolings=["mean"], holdout=20)
    report = sugarcrepe(benchmark[0], head=f"{trainer.url}:cca-L2-mean", layers=[2])
    assert (report.counts["excluded_triples"], report.counts["triples"]) == (60, 59)
    assert row(report.rows, probe="cca-L2-mean", split="macro")["accuracy"] > 0.75


def test_what_is_missing_is_named(benchmark, profiled, tmp_path):
    with pytest.raises(LayertapError, match="no SugarCrepe triples"):
        sugarcrepe(profiled[0])
    with pytest.raises(LayertapError, match="--train"):
        sugarcrepe(benchmark[0], probes=["cca"])
    with pytest.raises(LayertapError, match="excluded images: 119"):
        sugarcrepe(benchmark[0], train=benchmark[0])
    with pytest.raises(LayertapError, match="recipe differs"):
        sugarcrepe(benchmark[0], train=profiled[0])
