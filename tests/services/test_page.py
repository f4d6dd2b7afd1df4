"""The web page, in Chromium."""

import base64
import json
import os
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import samples
from tests.conftest import program
from tests.services.conftest import HOSTILE

expect.set_options(timeout=60_000)
DROP = """([data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "mine.png"));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer: files }));
}"""


@pytest.fixture
def page(model_client):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-quic"])
        page, faults = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
        page.on("pageerror", lambda error: faults.append(error))
        own = (str(model_client.base_url), "blob:", "data:")
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.goto(f"{model_client.base_url}/#photos")
        page.fill("#token", "write")
        page.keyboard.press("Enter")
        expect(page.locator(".hit")).to_have_count(12)
        yield page
        assert (faults, page.title().startswith("layertap")) == ([], True)
        browser.close()


def shown(page, head):
    expect(page.locator("#search-note")).to_contain_text(head)
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")
    return page.locator(".hit").evaluate_all("hits => hits.map((hit) => hit.title)")


def copied(page, name):
    page.click(f"[data-copy={name}]")
    expect(page.locator(f"[data-copy={name}]")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def run_curl(line, folder):
    output = subprocess.check_output(["sh", "-c", line], env=os.environ | {"LAYERTAP_TOKEN": "read"}, cwd=folder)
    return [result["id"] for result in json.loads(output)["results"]]


def test_typing_dropping_and_sliding_change_the_neighbours_and_the_copied_lines_work(page, tmp_path, monkeypatch):
    program("curl")
    page.select_option("#head", "cosine")
    page.locator("#layer").fill("2")
    page.fill("#text", HOSTILE)
    page.keyboard.press("Enter")
    deep = shown(page, "cosine-L6")
    expect(page.locator(".hit img").first).not_to_have_js_property("naturalWidth", 0)
    page.locator("#layer").fill("0")
    assert shown(page, "cosine-L1") != deep
    page.select_option("#gallery", "texts")
    found = shown(page, "texts, by")
    expect(page.locator(".hit").first).to_contain_text(HOSTILE)
    assert run_curl(copied(page, "curl"), tmp_path) == found
    monkeypatch.setenv("LAYERTAP_TOKEN", "read")
    exec(copied(page, "xarray"), scope := {})
    assert scope["states"].values.shape == (121, 32)

    page.select_option("#gallery", "images")
    (tmp_path / "PHOTO").write_bytes(photo := samples.encoded(samples.picture(21)))
    page.evaluate(DROP, [base64.b64encode(photo).decode()])
    expect(page.locator(".hit").first).to_have_attribute("title", "21.png")
    assert run_curl(copied(page, "curl"), tmp_path) == shown(page, "images, by")


def test_a_profile_started_from_the_page_is_drawn_and_its_report_opens(page):
    page.click("#start-profile")
    expect(page.locator("#chart polyline")).to_have_count(3)
    page.click("text=profile report")
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("held out")
    page.keyboard.press("Escape")
    page.select_option("#store", "planted")
    expect(page.locator("#chart polyline")).to_have_count(2)
    page.click("text=API")
    expect(page.locator("#routes")).to_contain_text("POST /v1/stores/{store}/search")
