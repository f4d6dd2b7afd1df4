"""The verbalizer through the command line, the service and the page."""

import base64
import json
import shutil
from dataclasses import asdict

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from layertap.probes.verbalizer import verbalize
from layertap.services.cli import app
from tests import samples
from tests.conftest import program
from tests.services.conftest import HOSTILE

BASE = "/v1/stores/photos"
QUICK = {"epochs": 1, "batch": 8, "limit": 24, "max_tokens": 8}
PHOTO = samples.encoded(samples.picture(5))


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture(scope="module")
def replies(model_client):
    """Of a training that pauses after each of its three steps."""
    return [model_client.post(f"{BASE}/verbalizer/train", json=QUICK | {"seconds": 0}) for _ in range(3)]


def test_the_commands_train_list_evaluate_and_verbalize(stores, tmp_path):
    store, out = shutil.copytree(stores / "photos.zarr", tmp_path / "photos.zarr"), ("--out", tmp_path / "out")
    name = command("verbalizer", "train", store, "--limit", 8, "--dtype", "bfloat16", "--json", *out)["rows"][0][
        "prefix"
    ]
    assert name in command("verbalizer", "list", store, *out)
    assert command("verbalizer", "import", store, f"{out[1]}:{name}", "--json")["name"] == name
    assert "shuffled vector" in command("verbalizer", "eval", store, "-k", 2, "--max-tokens", 4, "--queries", 4)
    (tmp_path / "photo.png").write_bytes(PHOTO)
    shown = command("verbalize", store, "--image", tmp_path / "photo.png", "--prefix", name, "-k", 2, "--max-tokens", 4)
    assert all(words in shown for words in ("replay 1.000", "2 for a shuffled vector", "2 random texts", "sampled"))
    assert command("verbalize", store, "--id", "5.png", "--json") == asdict(verbalize(store, id="5.png"))


def test_without_the_model_the_service_retrieves_for_stored_rows_and_says_what_else_needs(client, stores):
    reply = client.post("/v1/stores/planted/verbalize", json={"id": "i3", "layer": 2})
    assert reply.json()["rows"] == list(map(pytest.approx, verbalize(stores / "planted.zarr", id="i3", layer=2).rows))
    assert reply.json()["rows"][0]["text"] == "text 3"
    for route, body in [("verbalize", {"text": "a"}), ("verbalizer/train", {}), ("verbalizer/eval", {})]:
        reply = client.post(f"{BASE}/{route}", json=body)
        assert (reply.status_code, "--load-model" in reply.text) == (409, True)


def test_training_over_http_pauses_and_resumes_and_its_prefix_generates(model_client, replies, stores):
    assert [(reply.status_code, reply.json().get("done")) for reply in replies] == [(202, 1), (202, 2), (200, None)]
    name = replies[-1].json()["settings"]["prefix"]
    assert name in [info["name"] for info in model_client.get(f"{BASE}/verbalizer/prefixes").json()["prefixes"]]
    options = {"prefix": name, "k": 3, "max_tokens": 6}
    body = options | {"image": base64.b64encode(PHOTO).decode(), "centre": "photos"}
    served = model_client.post(f"{BASE}/verbalize", json=body, headers={"Authorization": "Bearer read"}).json()
    direct = verbalize(stores / "photos.zarr", id="5.png", **options)
    assert [row["text"] for row in served["rows"]] == [row["text"] for row in direct.rows]
    assert served["controls"] == pytest.approx(direct.controls, abs=1e-4)
    report = model_client.post(f"{BASE}/verbalizer/eval", json=options | {"queries": 4}).json()
    assert model_client.get(f"{BASE}/reports/verbalizer").json() == report


def test_a_request_names_only_what_is_served_and_stays_within_limits(model_client, replies, stores):
    file = next(stores.glob("photos.zarr/*/prefixes/*.safetensors"))
    for body, status in [
        ({"id": "5.png", "prefix": str(file)}, 422),
        ({"id": "5.png", "prefix": "best_av.pt"}, 422),
        ({"id": "5.png", "prefix": "photos:plain"}, 422),
        ({"id": "5.png", "prefix": "none"}, 404),
        ({"id": "5.png", "centre": str(stores / "photos.zarr")}, 404),
        ({"id": "5.png", "centre": "planted"}, 409),
        ({"image": str(stores / "notes.txt")}, 422),
        ({"vector": str(stores / "notes.txt")}, 422),
        ({"vector": []}, 422),
        ({"vector": [1e300] * 32}, 422),
        ({"text": "a\ud800"}, 422),
        ({"id": "5.png", "k": 257}, 422),
        ({"id": "5.png", "out": str(stores)}, 422),
    ]:
        headers = {"Content-Type": "application/json"}
        assert (
            model_client.post(f"{BASE}/verbalize", content=json.dumps(body), headers=headers).status_code == status
        ), body
    assert model_client.post(f"{BASE}/verbalizer/train", json={"start": str(file)}).status_code == 422
    assert model_client.post(f"{BASE}/verbalizer/eval", json={"queries": 1000, "k": 256}).status_code == 413
    assert model_client.post(f"{BASE}/verbalizer/train", json={"batch": 64}).status_code == 413
    for route in ("train", "eval"):
        reply = model_client.post(f"{BASE}/verbalizer/{route}", json={}, headers={"Authorization": "Bearer read"})
        assert reply.status_code == 403


def test_the_page_retrieves_trains_and_generates_and_shows_texts_as_text(model_client):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-quic"])
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(f"{model_client.base_url}/#photos")
        page.fill("#token", "write")
        page.keyboard.press("Enter")
        page.click("[data-view=verbalizer]")
        result = page.locator("#verbalizer-result")
        page.fill("#verbalizer-text", HOSTILE)
        page.keyboard.press("Enter")
        expect(page.locator("#verbalizer-sentences li").first).to_contain_text(HOSTILE)
        expect(result).to_contain_text("replay 1.000")
        page.click("text=A stored photo")
        expect(result).to_contain_text("centred on the images of photos")
        page.fill("#verbalizer-limit", "8")
        page.click("text=Train a prefix")
        expect(page.locator("#verbalizer-outcome")).to_contain_text("Saved the prefix")
        page.fill("#verbalizer-k", "2")
        page.select_option("#verbalizer-mode", "generate")
        expect(result).to_contain_text("Best of 2 for a shuffled vector")
        page.click("text=Open the report")
        expect(page.frame_locator("#viewer iframe").locator("body")).to_contain_text("validation texts")
        assert (faults, page.title().startswith("layertap")) == ([], True)
        browser.close()
