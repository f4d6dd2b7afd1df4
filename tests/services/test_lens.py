"""The lens over HTTP, and its view in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from layertap.probes import lens
from tests.services.conftest import HOSTILE
from tests.services.test_page import page  # noqa: F401

BASE = "/v1/stores/photos"
SPAN = {"words": {"dog": "pet", "red": "colour", "square": "shape"}, "ks": [2], "orders": [0], "max_new": 2}


@pytest.fixture(scope="module")
def saved(stores):
    return lens.fit(["a red dog sits on the blue square and runs"], "mine", store=stores / "photos.zarr", skip=2).out


@pytest.mark.parametrize(
    "asked",
    [
        {"text": HOSTILE, "film": -3, "track": ["dog"], "lens": "mine"},
        {"conversation": ["a dog, a cat runs"], "hold": ["dog", "cat"], "max_new": 3},
        {"ids": ["3.png"], "scan": ["red"]},
    ],
)
def test_the_route_gives_what_python_does(model_client, stores, saved, asked):
    reply = model_client.post(f"{BASE}/lens/read", json=asked, headers={"Authorization": "Bearer read"}).json()
    expected = lens.read(store=stores / "photos.zarr", **asked)
    assert [row["token_id"] for row in reply["rows"]] == [row["token_id"] for row in expected.rows]
    assert (reply["track"], reply["scan"], reply["findings"]) == (expected.track, expected.scan, expected.findings)


def test_a_lens_is_named_only_among_the_stores_own(model_client, saved):
    assert model_client.get(f"{BASE}/lenses").json() == {"lenses": ["mine"]}
    for name, status in {saved: 422, "../lenses/mine": 422, "": 422, "mine.safetensors": 404, "x" * 200: 422}.items():
        for route, body in (("read", {"text": "a"}), ("span", SPAN)):
            assert model_client.post(f"{BASE}/lens/{route}", json=body | {"lens": name}).status_code == status


def test_bad_requests_are_refused_by_their_cause(model_client, client):
    for route, body, status in [
        ("read", {}, 422),
        ("read", {"text": "\ud800"}, 422),
        ("read", {"text": "a", "track": [" "]}, 422),
        ("read", {"text": "dog " * 2000}, 422),
        ("read", {"text": "a", "model": "other"}, 422),
        ("read", {"ids": ["absent"]}, 404),
        ("read", {"ids": ["3.png"], "pooling": "last"}, 404),
        ("span", {"words": {}}, 422),
        ("span", {"ks": [10**30]}, 422),
        ("span", {"out": "elsewhere"}, 422),
    ]:
        headers = {"Content-Type": "application/json"}
        assert (
            model_client.post(f"{BASE}/lens/{route}", content=json.dumps(body), headers=headers).status_code == status
        )
    assert model_client.post("/v1/stores/planted/lens/read", json={"text": "a"}).status_code == 409
    assert "--load-model" in client.post(f"{BASE}/lens/read", json={"text": "a"}).json()["detail"]


def test_a_span_report_is_saved_only_for_a_caller_who_may_write(model_client):
    reader = model_client.post(f"{BASE}/lens/span", json=SPAN, headers={"Authorization": "Bearer read"}).json()
    writer = model_client.post(f"{BASE}/lens/span", json=SPAN).json()
    assert (reader["name"], reader["rows"]) == ("", writer["rows"])
    assert "Heat maps" in model_client.get(f"{BASE}/reports/{writer['name']}/html").text


def test_the_page_films_a_text_and_its_heat_maps_hover(page, saved):  # noqa: F811
    page.click("[data-view=lens]")
    page.select_option("#lens-name", "mine")
    page.select_option("#lens-kind", "conversation")
    page.fill("#lens-input", HOSTILE)
    page.fill("#lens-track", "dog")
    page.click("#lens-read button")
    expect(page.locator(".lens-turn").first).to_have_text(f"user: {HOSTILE}")
    page.locator("#lens-read-results .lens-grid td").first.hover()
    expect(page.locator("#lens-read-results .lens-details")).to_contain_text("Layer 6 at “<bos>”")

    page.click("text=Your own words")
    page.fill("#span-words", "dog = pet\nred=colour")
    page.click("#lens-span button")
    page.locator(".lens-heat td").first.hover()
    expect(page.locator(".lens-heat .lens-details")).to_contain_text("| red ")
    page.click("text=Open the saved report")
    (cell := page.frame_locator("iframe").locator(".heat td").first).hover()
    assert "Layer 6, position" in cell.evaluate("cell => getComputedStyle(cell, '::after').content")
