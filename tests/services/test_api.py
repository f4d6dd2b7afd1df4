"""Browsing, lookups, search and encoding, over HTTP."""

import base64
import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow
import pytest
import xarray
from PIL import Image

from layertap import probes
from layertap.store import import_states, open_store
from layertap.store.errors import NotFoundError
from tests import reference, samples
from tests.conftest import wait_until
from tests.services.conftest import planted, serving
from tests.store.test_contract import damage

BASE, PHOTOS = "/v1/stores/planted", "/v1/stores/photos"
STATES = planted(range(200))


def ids(reply):
    return [result["id"] for result in reply.raise_for_status().json()["results"]]


def test_stores_rows_heads_reports_and_thumbnails_can_be_browsed(client):
    assert [store["name"] for store in client.get("/v1/stores").json()["stores"]] == ["photos", "planted"]
    about = client.get(BASE).json()
    assert (about["layers"], about["collections"]["images"]["failed"], about["recipe"]["width"]) == ([1, 2], 1, 16)
    page = client.get(f"{BASE}/images/rows", params={"where": ["kind=odd", "size>=5"], "offset": 1, "limit": 2}).json()
    assert (page["total"], [(row["id"], row["status"]) for row in page["rows"]]) == (
        98,
        [("i7", "failed"), ("i9", "ok")],
    )
    assert "fused" in [head["name"] for head in client.get(f"{BASE}/heads").json()["heads"]]
    name = client.get(f"{BASE}/reports").json()["reports"][-1]["name"]
    assert client.get(f"{BASE}/reports/{name}").json()["kind"] == "profile"
    assert "held out" in client.get(f"{BASE}/reports/profile/html").text
    assert Image.open(io.BytesIO(client.get(f"{PHOTOS}/images/thumbnail?id=1.png").content)).size == (50, 50)
    assert 'route="/v1/stores/{store}",status="200"' in client.get("/metrics").text


def test_features_come_as_json_npy_or_arrow_and_equal_the_store(client):
    url, expected = f"{BASE}/texts/features", STATES["texts/last"][:, [150, 3, 150]]
    query = {"id": ["t150", "t3", "t150"], "pooling": "last"}
    one = client.get(url, params=query | {"layer": 2}).json()
    assert (one["ids"], one["layer"]) == (query["id"], 2)
    assert np.array_equal(np.float32(one["vectors"]), expected[1])
    assert np.array_equal(
        np.load(io.BytesIO(client.get(url, params=query, headers={"Accept": "application/x-npy"}).content)), expected
    )
    body = {"ids": query["id"], "pooling": "last", "layer": [2, 1]}
    reply = client.post(
        url, json=body, headers={"Accept": "application/json;q=0.5, application/vnd.apache.arrow.stream"}
    )
    table = pyarrow.ipc.open_stream(reply.content).read_all().to_pydict()
    assert (table["id"], table["layer"]) == (query["id"] * 2, [2, 2, 2, 1, 1, 1])
    assert np.array_equal(np.float32(table["vector"]), expected[::-1].reshape(6, 16))
    assert client.get(url, params=query, headers={"Accept": "text/csv"}).status_code == 406


def test_features_through_a_head_equal_the_python_heads(client, stores):
    head = probes.load_head(stores / "planted.zarr", "fused")
    expected = head.embed_gallery("images", head.read(open_store(stores / "planted.zarr")["images"], np.array([4])))
    assert np.allclose(client.get(f"{BASE}/images/features?id=i4&head=fused").json()["vectors"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        (f"{BASE}/images/features?id=i1&id=nobody&layer=1", 404, "'nobody'"),
        (f"{BASE}/images/features?id=i7&layer=1", 409, "'i7' in images failed"),
        (f"{BASE}/images/features?id=i7&head=default", 409, "failed"),
        (f"{BASE}/images/features?id=i1&layer=0", 404, "Layer 0 is not extracted"),
        (f"{BASE}/images/rows?where=colour=red", 422, "no column 'colour'"),
        (f"{BASE}/words/rows", 404, "no 'words'"),
        ("/v1/stores/nowhere", 404, "'nowhere'"),
    ],
)
def test_what_cannot_be_served_says_why(client, path, status, words):
    reply = client.get(path)
    assert (reply.status_code, words in reply.json()["detail"]) == (status, True)


def test_search_by_id_or_vector_in_either_direction_with_filters(client, stores):
    def search(**body):
        return client.post(f"{BASE}/search", json=body)

    assert (ids(search(id="t5", k=1)), ids(search(id="i5", k=1))) == (["i5"], ["t5"])
    assert ids(search(id="t5", head="fused")) == [
        r["id"] for r in probes.search(stores / "planted.zarr", id="t5", head="fused").results
    ]
    images, texts = np.delete(STATES["images/mean"][1], 7, axis=0), STATES["texts/mean"][1]
    images = images - images.mean(0)
    scores = images @ (texts[5] - texts.mean(0)) / np.linalg.norm(images, axis=1)
    order = np.delete(np.arange(200), 7)[np.argsort(-scores)]
    asked = {"vector": texts[5].tolist(), "from": "texts", "layer": 2, "k": 20}
    assert ids(search(**asked)) == [f"i{row}" for row in order[:20]]
    filtered = search(**asked, where={"kind": "even", "size": {"min": 100}})
    assert ids(filtered) == [f"i{row}" for row in order if row >= 100 and row % 2 == 0][:20]
    assert search(id="i7").status_code == 409
    assert "Content-Type" in client.post(f"{BASE}/search", data={"id": "t5"}).json()["detail"]
    marked = '{"id": "t5", "k": 1}'.encode("utf-8-sig")
    assert ids(client.post(f"{BASE}/search", content=marked, headers={"Content-Type": "application/json"})) == ["i5"]
    assert search(vector=[1, 2], **{"from": "texts"}, layer=2).status_code == 422


def test_without_the_model_its_routes_say_how_to_load_it_and_nothing_heavy_is_imported(client, stores):
    for route, body in [("search", {"text": "a dog"}), ("encode", {"texts": ["a dog"]})]:
        assert "--load-model" in client.post(f"{PHOTOS}/{route}", json=body).json()["detail"]
    code = f"""
import sys
from fastapi.testclient import TestClient
from layertap.services.api import create_app
with TestClient(create_app({str(stores)!r}), base_url="http://localhost") as client:
    client.post("{BASE}/search", json={{"id": "t5"}}).raise_for_status()
    client.get("{BASE}/reports/profile").raise_for_status()
assert not {{"transformers", "torch", "ray", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_concurrent_encodes_are_batched_and_each_equals_its_solo_run(model_client, tiny):
    texts = [*samples.sentences(40, seed=3), " "]

    def encode(number):
        return model_client.post(
            f"{PHOTOS}/encode", json={"text": texts[number], "layer": number % 7, "pooling": "last"}
        )

    with ThreadPoolExecutor(20) as pool:
        *replies, blank = pool.map(encode, range(41))
    expected = reference.text_states(tiny("gemma4"), texts[:40])["last"]
    found = np.float32([reply.json()["vectors"][0] for reply in replies])
    assert reference.worst_error(found, expected[np.arange(40) % 7, np.arange(40)]) < 1e-4
    assert blank.status_code == 422
    metrics = dict(
        line.split() for line in model_client.get("/metrics").text.splitlines() if line.startswith("layertap_encode")
    )
    assert float(metrics["layertap_encode_batch_sum"]) > float(metrics["layertap_encode_batch_count"])


def test_a_turned_photo_and_a_new_text_find_their_stored_twins(model_client):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = base64.b64encode(samples.encoded(samples.picture(12).rotate(90, expand=True), exif=exif)).decode()
    for body, twin in [
        ({"image": turned, "in": "images"}, "12.png"),
        ({"text": samples.sentences(2, 9)[0], "in": "texts"}, "pairs.csv:20"),
    ]:
        best = model_client.post(f"{PHOTOS}/search", json=body | {"layer": 3}).json()["results"][0]
        assert (best["id"], best["score"]) == (twin, pytest.approx(1, abs=1e-4))


def test_stock_xarray_and_layertap_open_the_zarr_route(client, model_client):
    data = xarray.open_zarr(f"{client.base_url}{BASE}/zarr", group="texts")
    assert np.array_equal(data["last"].sel(layer=2, id="t150"), STATES["texts/last"][1, 150])
    options = {"headers": {"Authorization": "Bearer read"}}
    data = xarray.open_zarr(f"{model_client.base_url}{BASE}/zarr/", group="texts", storage_options=options)
    assert np.array_equal(data["mean"][1], STATES["texts/mean"][0])
    remote = open_store(f"{client.base_url}{BASE}/zarr")
    assert np.array_equal(remote["texts"]._pick(2, "mean", np.array([150])), STATES["texts/mean"][1, [150]])
    assert probes.search(remote, id="t5", k=1).results[0]["id"] == "i5"
    with pytest.raises(NotFoundError, match="lists no folders"):
        probes.list_reports(remote)


def test_ranges_and_etags(client, stores):
    url, data = f"{BASE}/zarr/texts/mean/c/1/0/0", (stores / "planted.zarr/texts/mean/c/1/0/0").read_bytes()
    tag = client.head(url).headers["etag"]
    assert int(client.head(url).headers["content-length"]) == len(data)
    for headers, status, content in [
        ({"Range": "bytes=5-9"}, 206, data[5:10]),
        ({"Range": "bytes=-7"}, 206, data[-7:]),
        ({"Range": "bytes=100-"}, 206, data[100:]),
        ({"Range": "bytes=5-9", "If-Range": '"old"'}, 200, data),
        ({"If-None-Match": tag}, 304, b""),
        ({"If-Match": '"old"'}, 412, None),
        ({"Range": f"bytes={len(data)}-"}, 416, None),
    ]:
        reply = client.get(url, headers=headers)
        assert (reply.status_code, content is None or reply.content == content) == (status, True)
    assert client.put(url, content=b"x").status_code == 405


def test_appends_and_new_heads_appear_without_a_restart_and_an_outage_is_a_503(bucket, minio):
    import_states(planted(range(100)), url := f"{bucket}/planted.zarr", shard_rows=64)
    with serving(url) as client:
        assert ids(client.post(f"{BASE}/search", json={"id": "t5", "layer": 2, "k": 1})) == ["i5"]
        import_states(planted(range(100, 200)), url)
        assert np.array_equal(
            np.float32(client.get(f"{BASE}/images/features?id=i150&layer=1").json()["vectors"]),
            STATES["images/mean"][0, [150]],
        )
        found = client.post(f"{BASE}/search", json={"id": "t150", "layer": 2}).json()["results"]
        expected = probes.search(url, id="t150", layer=2).results
        assert [(r["id"], pytest.approx(r["score"], abs=1e-5)) for r in found] == [
            (r["id"], r["score"]) for r in expected
        ]
        probes.profile(url, probes=["cca"])
        assert ids(client.post(f"{BASE}/search", json={"id": "t150", "head": "cca", "k": 1})) == ["i150"]

        damage(url, "texts/last/c/1/2/0", "missing")
        reply = client.get(f"{BASE}/texts/features?id=t130&layer=1&pooling=last")
        assert (reply.status_code, "texts/last/c/1/2/0 is missing" in reply.text) == (502, True)

        os.kill(minio.process.pid, signal.SIGSTOP)
        try:
            waiting = client.get(
                f"{BASE}/images/features?id=i3&layer=1", timeout=20
            )  # not cached: it meets the silence
            assert waiting.status_code == client.get(f"{BASE}/images/features?id=i150&layer=1").status_code == 503
            assert (client.get("/readyz").status_code, client.get("/healthz").status_code) == (503, 200)
        finally:
            os.kill(minio.process.pid, signal.SIGCONT)
        wait_until(lambda: client.get(BASE).status_code == client.get("/readyz").status_code == 200, 20)
