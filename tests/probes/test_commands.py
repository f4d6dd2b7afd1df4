"""From photos and captions to a report and a search, with a tiny real Gemma 4, as a user would."""

import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from layertap.extractor import extract
from layertap.services.cli import app
from layertap.store import LayertapError


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def as_json(*arguments):
    return json.loads(run(*arguments, "--json"))


@pytest.fixture(scope="module")
def photos(tiny, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for n in range(40):
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((48, 48)).save(folder / f"{n}.png")
    (folder / "pairs.csv").write_text("image,caption\n" + "".join(f"{n}.png,a photo of {n} dogs\n" for n in range(40)))
    extract(folder / "pairs.csv", store=folder / "s.zarr", model=tiny("gemma4"), images=folder, layers=[1, 3])
    return folder, folder / "s.zarr", as_json("profile", folder / "s.zarr")


@pytest.mark.parametrize("head", ["fused", "cca-L3-last", "cosine"])
def test_a_new_text_or_photo_finds_what_its_stored_copy_finds(photos, head):
    folder, store, _ = photos
    caption = next(
        r for r in as_json("search", store, "--id", "7.png", "-k", 40)["results"] if r["image_id"] == "7.png"
    )
    for new, stored in ((("--text", caption["text"]), caption["id"]), (("--image", folder / "7.png"), "7.png")):
        ours, theirs = (
            as_json("search", store, *query, "--head", head)["results"] for query in (new, ("--id", stored))
        )
        assert [result["score"] for result in ours] == pytest.approx([result["score"] for result in theirs], abs=2e-3)
        assert ours[0]["id"] == theirs[0]["id"]


def test_every_command_prints_a_table_or_one_json_object(photos, profiled, tmp_path):
    _, store, report = photos
    assert {row["probe"] for row in report["rows"]} == {"cosine", "infonce", "cca", "fused"}
    assert as_json("profile", store, "--head", "fused")["counts"]["excluded_images"] == 30
    sizes = as_json("scaling", store, "--seeds", 1, "--probes", "cca", "--sizes", "16,30")["rows"]
    assert {row["n"] for row in sizes} == {16, 30}
    assert "participation ratio" in run("capacity", store, "--layers", "1")
    assert "finds a signal" in run("compare", store, profiled[0].url)
    kinds = [row["kind"] for row in as_json("reports", store)["rows"]]
    assert kinds == ["compare", "capacity", "scaling", "evaluation", "profile"]
    assert report["findings"][0] in run("reports", store, "profile", "--html", tmp_path / "page.html")
    assert "<h1>layertap profile" in (tmp_path / "page.html").read_text()
    assert [row["name"] for row in as_json("heads", store)["rows"] if row["default"]] == [report["default_head"]]


def test_extracted_benchmarks_go_straight_into_their_commands(photos, tiny, tmp_path):
    folder, store, _ = photos
    (tmp_path / "sugar").mkdir()
    entries = {
        n: {"filename": f"{n}.png", "caption": f"{n} red dogs", "negative_caption": f"red {n} dogs"}
        for n in range(35, 42)
    }
    (tmp_path / "sugar/swap_att.json").write_text(json.dumps(entries))
    assert as_json("sugarcrepe", "--audit", tmp_path / "sugar")["rows"][0]["identical"] == 7
    extract(tmp_path / "sugar", store=tmp_path / "sugar.zarr", model=tiny("gemma4"), images=folder, layers=[3])
    counts = as_json("sugarcrepe", tmp_path / "sugar.zarr", "--train", store, "--probes", "cca")["counts"]
    assert (counts["triples"], counts["incomplete_triples"], counts["train_excluded_images"]) == (5, 2, 5)
    (tmp_path / "both.csv").write_text("en,de\n" + "".join(f"{n} dogs,{n} dogs\n" for n in range(12)))
    run(
        "extract",
        tmp_path / "both.csv",
        "--languages",
        "en,de",
        "--store",
        tmp_path / "both.zarr",
        "--model",
        tiny("gemma4"),
    )
    last = as_json("crosslingual", tmp_path / "both.zarr", "--layers", 3, "--poolings", "mean")["rows"]
    assert [(row["language"], row["r1"]) for row in last] == [("de", 1)]


@pytest.mark.parametrize(
    "arguments", [("profile", "--layers", "1,x"), ("profile", "--head", "fused", "--layers", "1"), ("search",)]
)
def test_options_that_cannot_be_used_are_refused(profiled, arguments):
    with pytest.raises(LayertapError):
        run(arguments[0], profiled[0].url, *arguments[1:])
