"""Stores written by released versions. Their files are never rewritten."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray

from layertap import probes
from layertap.store import import_states, open_store, verify

FOLDER = Path(__file__).parent


@pytest.fixture
def copy(tmp_path):
    """A tiny Gemma 4's states of 25 drawn photos, of which the last is broken, and their captions; and a profile."""
    shutil.unpack_archive(FOLDER / "version-1.tar.gz", tmp_path, filter="data")
    return tmp_path / "store.zarr", np.load(tmp_path / "expected.npz")


def test_version_1_opens_whole(copy):
    url, expected = copy
    store = open_store(url)
    assert verify(url).ok
    assert store["images"].column("status").tolist() == ["ok"] * 24 + ["failed"]
    assert store["images"].thumbnail("3.png").startswith(b"\xff\xd8")
    assert store["texts"].column("label").tolist() == expected["labels"].tolist()
    for name, pooling in (("images", "mean"), ("texts", "mean"), ("texts", "last")):
        found = store[name].read_layers(store.layers, pooling, rows=store[name].done())
        np.testing.assert_allclose(found, expected[f"{name}/{pooling}"], rtol=1e-3, atol=1e-4)
        stock = xarray.open_zarr(url, group=name)[pooling].values[store.layers][:, store[name].done()]
        assert np.array_equal(stock, found)


def test_version_1_keeps_its_heads_and_reports_and_takes_new_rows(copy):
    url, _ = copy
    assert len(probes.search(url, id="3.png", head="cca-L6-mean", k=5).results) == 5
    assert {row["probe"] for row in probes.load_report(url, "profile").rows} == {"cosine", "cca"}
    new = {"layer": np.array([1, 6]), "images/id": np.array(["new"]), "images/mean": np.ones((2, 1, 32))}
    assert import_states(new, url, recipe=open_store(url).recipe).collections["images"].ok == 25
    assert verify(url).ok
