"""The service's guards, tried on a service of the test's own."""

import base64
import http.client
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from PIL import Image

from tests import samples
from tests.services.conftest import COMMAND, serving

BASE = "/v1/stores/planted"


def test_it_refuses_to_listen_beyond_loopback_without_a_token(stores):
    result = subprocess.run([COMMAND, "serve", stores, "--host", "0.0.0.0"], capture_output=True, text=True, timeout=60)
    assert (result.returncode, "LAYERTAP_TOKEN" in result.stderr) == (1, True)


def test_with_a_token_all_but_health_and_the_page_need_it(model_client):
    paths = model_client.get("/openapi.json").json()["paths"]
    with httpx.Client(base_url=model_client.base_url, trust_env=False) as stranger:
        for path, methods in (paths | {"/openapi.json": ["get"], "/static/../metrics": ["get"]}).items():
            for method in methods:
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    status = stranger.request(method, path.replace("{store}", "planted"), headers=headers).status_code
                    assert status == (200 if path in ("/healthz", "/readyz") else 401), path
        assert [stranger.get(path).status_code for path in ("/", "/static/main.js")] == [200, 200]


def test_the_read_token_reads_but_cannot_start_or_cancel_jobs(model_client):
    reader = {"Authorization": "Bearer read"}
    assert model_client.post(f"{BASE}/search", json={"id": "t1"}, headers=reader).status_code == 200
    assert model_client.post(f"{BASE}/jobs", json={"analysis": "profile"}, headers=reader).status_code == 403
    assert model_client.delete(f"{BASE}/jobs/any", headers=reader).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example"},
    ],
)
def test_without_a_token_another_sites_page_can_neither_read_nor_start(client, headers):
    assert client.get(BASE, headers=headers).status_code == 403
    assert client.post(f"{BASE}/jobs", json={"analysis": "profile"}, headers=headers).status_code == 403


@pytest.mark.parametrize(
    "path",
    [
        f"{BASE}/zarr/../notes.txt",
        f"{BASE}/zarr/images/../../notes.txt",
        f"{BASE}/zarr/images/%2e%2e/%2e%2e/notes.txt",
        f"{BASE}/zarr/_layertap/lease.json",
        f"{BASE}/zarr/images/id",
        "/v1/stores/%2e%2e/zarr/zarr.json",
        "/v1/stores/notes.txt",
        f"{BASE}/reports/..%2f..%2f..%2fnotes.txt",
        "/static/../api/guard.py",
    ],
)
def test_no_path_leaves_the_stores(client, path):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)  # httpx would tidy the path
    connection.request("GET", path)
    reply = connection.getresponse()
    assert (reply.status, b"private" in reply.read()) == (404, False)
    connection.close()


def test_a_request_cannot_name_a_url_or_a_path(model_client, stores):
    other = str(stores / "photos.zarr")
    for route, body in [
        ("photos/search", {"image": f"{model_client.base_url}/healthz"}),
        ("photos/search", {"image": str(stores / "notes.txt")}),
        ("planted/search", {"id": "t1", "head": f"{other}:fused"}),
        ("planted/jobs", {"analysis": "profile", "out": other}),
        ("planted/jobs", {"analysis": "sugarcrepe", "train": other}),
        ("planted/jobs", {"analysis": "compare", "stores": [other]}),
    ]:
        assert model_client.post(f"/v1/stores/{route}", json=body).status_code in (404, 422), body


def test_limits_are_refused_and_named(model_client):
    huge = base64.b64encode(samples.encoded(Image.new("1", (9000, 9000)))).decode()
    for route, body, status, words in [
        ("photos/search", {"image": huge}, 413, "64,000,000"),
        ("planted/search", {"id": "t1", "k": 1001}, 422, "1000"),
        ("planted/texts/features", {"ids": ["t1"] * 10_001}, 422, "10000"),
        ("planted/texts/features", {"ids": ["t1"] * 10_000, "layer": [1] * 200}, 413, "16,777,216"),
        ("photos/encode", {"texts": ["a"] * 257}, 422, "256"),
    ]:
        reply = model_client.post(f"/v1/stores/{route}", json=body)
        assert (reply.status_code, words in reply.json()["detail"]) == (status, True)
    for content in (b" " * (33 * 2**20), iter([b" " * 2**20] * 33)):  # declared, and chunked
        assert (
            model_client.post(
                f"{BASE}/search", content=content, headers={"Content-Type": "application/json"}
            ).status_code
            == 413
        )


def test_schemathesis_finds_no_server_error(stores, tmp_path):
    import shutil

    shutil.copytree(stores / "planted.zarr", tmp_path / "planted.zarr")
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.store" = "planted"\n')
    with serving(tmp_path / "planted.zarr", "--job-workers", "0", "--no-log-requests") as client:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{client.base_url}/openapi.json",
            "--seed",
            "1",
        ]
        command += ["--checks", "not_a_server_error,response_schema_conformance,status_code_conformance"]
        command += ["--max-examples", "10", "--phases", "examples,coverage,fuzzing"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
