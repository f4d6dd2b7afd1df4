"""Filters, vector queries and the index, from Python and the command line."""

import json

import numpy as np
import pytest

from layertap.probes import build_index, profile, search
from layertap.probes.nearest import gallery
from layertap.store import LayertapError
from tests.probes.planted import arrays, plant, save
from tests.probes.test_commands import as_json, run


def ids(results):
    return [result["id"] for result in results]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    states = arrays({0: "aligned"}, images=40)
    states |= {"images/size": np.arange(40), "images/kind": np.array(["a=b", "c", "d", "e"] * 10)}
    return save(states, tmp_path_factory.mktemp("labelled") / "s.zarr")


def test_the_command_filters_by_values_and_ranges(labelled):
    everything = ids(search(labelled, id="text0", k=40).results)
    where = ["--where", "kind=a=b", "--where", "kind=d", "--where", "size>=10", "--where", "size<=20"]
    found = as_json("search", labelled.url, "--id", "text0", *where)
    assert ids(found["results"]) == [id_ for id_ in everything if int(id_[5:]) in range(10, 21, 2)]
    assert (found["searched"], as_json("search", labelled.url, "--id", "text0", "--where", "kind=z")["results"]) == (
        6,
        [],
    )
    for condition, words in (("colour=red", "no column 'colour'"), ("size>3", "a>=1"), ("size=big", "'big' is not")):
        with pytest.raises(LayertapError, match=words):
            run("search", labelled.url, "--id", "text0", "--where", condition)


def test_a_vector_in_any_usual_file_finds_what_its_row_finds(labelled, tmp_path):
    states = labelled["texts"].read(0, ids=["text9"])
    np.save(tmp_path / "v.npy", states)
    np.savetxt(tmp_path / "v.txt", states.T, newline="\r\n", encoding="utf-8-sig")
    (tmp_path / "v.json").write_text(json.dumps(states[0].tolist()))
    for file in tmp_path.iterdir():
        found = as_json("search", labelled.url, "--vector", file, "--from", "texts")
        assert found["results"] == search(labelled, id="text9").results
    for vector, words in ((["x"] * 16, "numbers"), (np.ones((2, 16)), "one vector"), ([1, 2], "16 values")):
        with pytest.raises(LayertapError, match=words):
            search(labelled, vector=vector, source="texts")


@pytest.mark.parametrize(("head", "width"), [("fused", 24), ("cosine", 530)])
def test_an_index_keeps_its_stated_recall_and_exact_scores(tmp_path, monkeypatch, head, width):
    """`fused` adds the hub dimension, and 530 dimensions share codes."""
    monkeypatch.setattr(gallery, "EXACT_ROWS", 1000)
    store = plant(tmp_path / "s.zarr", {0: "aligned"}, images=1200, captions=1, width=width)
    if head == "fused":
        profile(store, probes=["fused"], poolings=["mean"], holdout=50)
    assert min(build_index(store, head=head).recall.values()) >= 0.99
    hits = 0
    for row in range(10):
        quick, exact = (search(store, id=f"text{row}", head=head, exact=exact) for exact in (False, True))
        assert (quick.exact, exact.exact) == (False, True)
        scores = {result["id"]: result["score"] for result in exact.results}
        hits += sum(scores.get(result["id"]) == pytest.approx(result["score"], abs=1e-5) for result in quick.results)
    assert hits >= 98
    command = ("search", store.url, "--id", "text0", "--head", head)
    assert ("recall@10" in run(*command), "recall@10" in run(*command, "--exact")) == (True, False)
