"""Saved heads: by name, in search, on other stores, and never on rows that they trained on."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from layertap.probes import evaluate, list_heads, load_head, profile, resolve_head, search
from layertap.store import LayertapError, Recipe
from tests.probes.conftest import DEPTHS
from tests.probes.planted import WIDTH, arrays, plant, row, save, unit


@pytest.mark.parametrize(
    ("name", "choice", "expected"),
    [
        (None, {}, "fused"),
        (None, {"layer": 2}, "cosine-L2-"),
        ("cosine", {"pooling": "last"}, "cosine-L1-last"),
        ("cca", {"layer": 3, "pooling": "mean"}, "cca-L3-mean"),
        ("infonce-L0-last", {}, "infonce-L0-last"),
    ],
)
def test_a_head_is_found_by_name_probe_or_default(profiled, name, choice, expected):
    head = load_head(profiled[0], name, **choice)
    assert head.info.name.startswith(expected)
    assert load_head(profiled[0], head.info.id).info == head.info


@pytest.mark.parametrize(
    ("name", "choice"),
    [("ridge", {}), ("fused", {"layer": 1}), ("cca-L1-mean", {"layer": 2}), ("cosine", {"layer": 9}), ("../x", {})],
)
def test_an_unknown_head_is_refused(profiled, name, choice):
    with pytest.raises(LayertapError):
        load_head(profiled[0], name, **choice)


def test_resolving_never_takes_a_name_for_a_place(profiled):
    with pytest.raises(LayertapError, match="has no head"):
        resolve_head(profiled[0], f"{profiled[0].url}:fused")


@pytest.mark.parametrize("name", ["fused", "cca-L2-last", "infonce-L2-mean"])
def test_a_loaded_head_scores_as_it_did_in_the_profile(profiled, name):
    store, report = profiled
    again = evaluate(store, name)
    measures = ("r1", "r10", "median", "t2i_r1", "five_r1", "five_t2i_r1")
    assert [again.rows[0][measure] for measure in measures] == [row(report.rows, head=name)[m] for m in measures]
    assert again.counts["excluded_images"] == 220


def test_trained_photos_are_excluded_after_an_append_and_under_other_ids(tmp_path):
    layers = {0: "rotated"}
    store = plant(tmp_path / "a.zarr", layers)
    profile(store, probes=["cca"])
    plant(store.url, layers, images=30, seed=1, prefix="new")
    assert row(list(map(vars, list_heads(store.url))), name="cca-L0-mean")["out_of_date"]
    counts = evaluate(store.url).counts
    assert (counts["excluded_images"], counts["holdout_images"]) == (120, 70)
    copy = plant(tmp_path / "b.zarr", layers, prefix="renamed")
    report = evaluate(copy, f"{store.url}:cca")
    assert (report.counts["excluded_images"], report.counts["holdout_images"]) == (120, 40)
    assert report.rows[0]["r1"] > 0.6


def test_imported_photos_are_also_known_by_name(profiled, tmp_path):
    """Another runtime gives a photo other states, and so another hash."""
    same_names = plant(tmp_path / "s.zarr", DEPTHS, images=300, seed=5)
    assert evaluate(same_names, f"{profiled[0].url}:fused").counts["excluded_images"] == 220


def test_a_head_is_refused_on_another_recipe_or_without_its_layers(profiled, tmp_path):
    reference = f"{profiled[0].url}:fused"
    other = save(arrays(DEPTHS), tmp_path / "a.zarr", recipe=Recipe("imported", 3, WIDTH, dtype="bfloat16"))
    with pytest.raises(LayertapError, match="dtype"):
        load_head(other, reference)
    with pytest.raises(LayertapError, match=r"needs layers \[2\]"):
        load_head(plant(tmp_path / "b.zarr", {1: "noise", 3: "noise"}), reference)


def test_a_damaged_or_newer_file_is_named(tmp_path):
    store = plant(tmp_path / "s.zarr", {0: "rotated"})
    profile(store, probes=["cca"], poolings=["mean"])
    folder = Path(store.url, "_layertap/heads")
    (file,) = folder.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(LayertapError, match="damaged"):
        load_head(store)
    (folder / "index.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(LayertapError, match="upgrade"):
        list_heads(store)


def test_cosine_search_centres_each_side_on_its_collection(profiled):
    store = profiled[0]
    images, texts = (
        unit(states - states.mean(0)) for states in (store["images"].read(1), store["texts"].read(1, "last"))
    )
    for id_, gallery, scores in (("photo7", "texts", texts @ images[7]), ("text3", "images", images @ texts[3])):
        found = search(store, id=id_, layer=1, pooling="last", k=5)
        best = np.argsort(-scores)[:5]
        assert [result["id"] for result in found.results] == store[gallery].ids[best].tolist()
        assert [result["score"] for result in found.results] == pytest.approx(scores[best], abs=1e-5)


def test_the_default_head_finds_a_captions_photo_and_a_row_is_not_its_own_neighbour(profiled):
    found = search(profiled[0], id="text14", k=1)
    assert (found.head, found.results[0]["id"]) == ("fused", "photo7")
    assert search(profiled[0], id="text14", gallery="texts", k=1).results[0]["id"] == "text15"


def test_search_needs_no_profile_and_counts_failed_rows(tmp_path):
    states = arrays({0: "noise", 4: "aligned"}, images=20, captions=1, noise=0.1)
    states["images/mean"][:, 3] = np.nan
    states["texts/id"][0] = "photo0"
    store = save(states, tmp_path / "s.zarr")
    found = search(store, id="text5", k=100)
    assert (found.head, found.results[0]["id"], len(found.results), found.skipped) == (
        "cosine-L4-mean",
        "photo5",
        19,
        1,
    )
    for query, message in (
        ({"id": "photo3"}, "failed"),
        ({"id": "nobody"}, "'nobody'"),
        ({"id": "photo0"}, "Both"),
        ({"id": "photo1", "k": 0}, "k must"),
        ({"id": "photo1", "text": "a dog"}, "exactly one"),
        ({"text": "a dog"}, "import"),
        ({"image": tmp_path / "absent.jpg"}, "Cannot read"),
    ):
        with pytest.raises(LayertapError, match=message):
            search(store, **query)


def test_heads_reports_and_search_need_only_numpy(profiled):
    script = """
import sys
from layertap import probes
url = sys.argv[1]
assert probes.list_heads(url) and probes.list_reports(url) and probes.report_page(url, "profile")
assert probes.search(url, id="text14").results and probes.search(url, id="text14", layer=1).results
print(sorted({"torch", "scipy", "matplotlib", "transformers", "ray"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script, profiled[0].url], text=True).strip() == "[]"
