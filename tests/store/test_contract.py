"""What every kind of storage promises."""

import contextlib
import functools
import http.server
import json
import threading

import fsspec
import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st

from layertap.store import Artefacts, import_states, info, open_store, verify
from layertap.store.errors import (
    DamagedError,
    InputError,
    MismatchError,
    NotFoundError,
    NotReadyError,
    StorageError,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LAYERS = [1, 3]


def arrays(rows, **columns):
    """Each row's states depend only on its number."""
    states = np.stack([np.random.default_rng(row).normal(size=(2, 2, 24)) for row in rows], axis=2).astype(np.float32)
    given = {"layer": np.array(LAYERS), "texts/id": np.array([f"t{row}" for row in rows])}
    given |= {"texts/mean": states[0], "texts/last": states[1]}
    return given | {f"texts/{name}": np.array(values) for name, values in columns.items()}


def damage(url, key, how):
    fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
    if how == "missing":
        return fs.rm(f"{root}/{key}")
    data = bytearray(fs.cat_file(f"{root}/{key}"))
    data[min(40, len(data) // 2)] ^= 1
    fs.pipe_file(f"{root}/{key}", bytes(data))


def test_reads_by_layer_rows_and_ids_return_exactly_what_was_stored(place):
    given = arrays(range(150))
    given["texts/mean"][0, 5, 0] = 1e5  # past float16's range
    import_states(given, place, shard_rows=64)
    texts = open_store(place)["texts"]
    assert np.array_equal(texts.read(1), given["texts/mean"][0])
    assert np.array_equal(texts.read(3, "last", ids=["t140", "t5", "t140"]), given["texts/last"][1, [140, 5, 140]])
    assert np.array_equal(texts.read(3, rows=slice(60, 130)), given["texts/mean"][1, 60:130])
    assert np.array_equal(texts._pick(1, "mean", np.array([149, 5])), given["texts/mean"][0, [149, 5]])
    assert texts.read(1, rows=[]).shape == (0, 24)
    for arguments, message in [
        ({"layer": 2}, "Layer 2 is not extracted"),
        ({"layer": 1, "ids": ["nobody"]}, "'nobody'"),
        ({"layer": 1, "rows": [150]}, "0 to 149"),
        ({"layer": 1, "pooling": "max"}, "'max'"),
    ]:
        with pytest.raises(NotFoundError, match=message):
            texts.read(**arguments)


def test_stock_xarray_and_zarr_open_it(place):
    given = arrays(range(20), **{"a/b c": list(range(20)), "mean ": ["x"] * 20, "row": ["007"] * 20})
    given["texts/mean"][:, 4] = given["texts/last"][:, 4] = np.nan
    import_states(given, place, shard_rows=8)
    data = xarray.open_zarr(place, group="texts")
    assert data["mean"].dims == ("layer", "row", "dim")
    assert set(data.data_vars) == {"mean", "last"}
    assert np.array_equal(data["last"].sel(layer=3, id="t17"), given["texts/last"][1, 17])
    assert np.isnan(data["mean"].sel(layer=2)).all()
    assert list(data.rows_done) == [0, 19, 0, 19]
    assert data.status[4] == "failed"
    assert data.where((data.status == "ok").compute(), drop=True).sizes["row"] == 19
    assert (list(data["a_b_c"]), data["input_row"][0]) == (list(range(20)), "007")
    attributes = zarr.open_group(place, mode="r").attrs
    assert (attributes["format_version"], attributes["recipe"]["width"]) == (1, 24)
    with pytest.raises(NotReadyError, match="'t4' in texts failed"):
        open_store(place)["texts"].read(1)


def test_an_append_into_a_half_full_shard_keeps_both_and_reaches_a_reader(place):
    import_states(arrays(range(5), label=[1] * 5), place, shard_rows=8)
    before = open_store(place)
    assert before.refresh() is before
    import_states(arrays(range(3, 12), label=["1", "1", *"abcdefg"], extra=[0.5] * 9), place)
    after = before.refresh()
    assert after.version != before.version
    assert np.array_equal(after["texts"].read(3), arrays(range(12))["texts/mean"][1])
    assert np.array_equal(before["texts"].read(3), arrays(range(5))["texts/mean"][1])
    assert list(after["texts"].column("label")) == [*"11111abcdefg"]
    assert np.isnan(after["texts"].column("extra")[:3]).all()
    assert xarray.open_zarr(place, group="texts").sizes["row"] == 12


@pytest.mark.parametrize("how", ["missing", "damaged"])
def test_a_lost_or_flipped_shard_is_named_by_verify_and_by_every_read(place, how):
    import_states(arrays(range(128)), place, shard_rows=64)
    damage(place, key := "texts/last/c/3/1/0", how)
    texts = open_store(place)["texts"]
    for rows in (None, [64]):
        with pytest.raises(DamagedError, match=f"{key} is {how}"):
            texts.read(3, "last", rows=rows)
    assert verify(place).rows == [{"object": key, "problem": how}]
    import_states(arrays(range(128)), place)
    assert verify(place).ok
    assert np.array_equal(open_store(place)["texts"].read(3, "last"), arrays(range(128))["texts/last"][1])


@pytest.mark.parametrize("how", ["missing", "damaged"])
@pytest.mark.parametrize(
    "key",
    [
        "texts/id/c/0",
        "texts/label/c/0",
        "texts/status/c/0",
        "texts/rows_done/c/0",
        "texts/mean/zarr.json",
        "zarr.json",
        "_layertap/manifest.json.gz",
    ],
)
def test_columns_and_metadata_are_verified_and_repaired_too(tmp_path, key, how):
    url = str(tmp_path / "store")
    import_states(arrays(range(6), label=range(6)), url)
    import_states(arrays(range(6, 9)), url)
    damage(url, key, how)
    assert verify(url).rows == [{"object": key, "problem": how}]
    import_states(arrays(range(6, 9)), url)
    assert verify(url).ok
    data = xarray.open_zarr(url, group="texts")
    assert list(data.id) == [f"t{row}" for row in range(9)]
    assert np.array_equal(data.label, [0, 1, 2, 3, 4, 5, np.nan, np.nan, np.nan], equal_nan=True)


def test_an_http_server_without_ranges_serves_it_read_only(tmp_path):
    import_states(given := arrays(range(200)), tmp_path / "s.zarr", shard_rows=64)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}/s.zarr"
        assert np.array_equal(open_store(url)["texts"].read(3, ids=["t130"]), given["texts/mean"][1, [130]])
        assert np.array_equal(open_store(url)["texts"].read(1), given["texts/mean"][0])
        assert verify(url).ok
        with pytest.raises(StorageError, match="read-only"):
            import_states(given, url)


def test_a_known_id_with_other_states_is_refused_and_nothing_changes(place):
    import_states(arrays(range(4)), place)
    version, other = info(place).version, arrays(range(2, 7))
    other["texts/last"][1, 1, 0] += 1
    with pytest.raises(MismatchError, match="'t3' is already in texts, with other states at layer 3"):
        import_states(other, place)
    assert (info(place).version, info(place).collections["texts"].rows) == (version, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer": np.array([1, 1])}, "each once"),
        ({"texts/id": np.array(["a", "a", "b"])}, "'a' 2 times"),
        ({"texts/mean": np.ones((3, 2, 24))}, r"\(layer, row, dim\)"),
        ({"texts/mean": np.full((2, 3, 24), np.inf)}, "'t0' in texts has NaN or infinite"),
        ({"texts/label": np.ones(2)}, "one value per row"),
        ({"states": np.ones(2)}, "Unknown key 'states'"),
        ({"texts/label": np.array([{}, {}, {}])}, "not a readable .npz"),
    ],
)
def test_a_malformed_import_names_its_fault_and_leaves_no_store(tmp_path, change, message):
    np.savez(tmp_path / "states.npz", **arrays(range(3)) | change)
    with pytest.raises(InputError, match=message):
        import_states(tmp_path / "states.npz", tmp_path / "store")
    with pytest.raises(NotFoundError):
        open_store(tmp_path / "store")


def test_a_folder_with_other_files_is_not_taken_over(tmp_path):
    (tmp_path / "zarr.json").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        import_states(arrays(range(3)), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["zarr.json"]


def test_a_newer_format_is_refused(tmp_path):
    import gzip

    import_states(arrays(range(3)), tmp_path)
    (tmp_path / "_layertap/manifest.json.gz").write_bytes(gzip.compress(json.dumps({"format_version": 2}).encode()))
    with pytest.raises(InputError, match="upgrade layertap"):
        open_store(tmp_path)


def test_artefacts_are_saved_listed_and_confined(place):
    shelf = Artefacts(place)
    shelf.save("heads", "a.json", b"1")
    assert (shelf.names("heads"), shelf.load("heads", "a.json"), shelf.names("reports")) == (["a.json"], b"1", [])
    with pytest.raises(StorageError):
        shelf.save("heads", "a.json", b"2", new=True)
    with pytest.raises(InputError):
        shelf.load("heads", "../lease.json")


@given(
    st.lists(st.lists(st.integers(0, 25), min_size=1, max_size=9, unique=True), min_size=1, max_size=3),
    st.integers(1, 9),
)
def test_any_sequence_of_appends_holds_each_id_once_in_first_seen_order(tmp_path_factory, appends, shard_rows):
    url = tmp_path_factory.mktemp("appends")
    for rows in appends:
        import_states(arrays(rows), url, shard_rows=shard_rows)
    expected = arrays(list(dict.fromkeys(row for rows in appends for row in rows)))
    texts = open_store(url)["texts"]
    assert list(texts.ids) == list(expected["texts/id"])
    assert np.array_equal(texts.read(1, "last"), expected["texts/last"][0])
