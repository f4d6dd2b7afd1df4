"""Probes and interventions through the command line, HTTP and the page."""

import json
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from layertap import probes
from layertap.services.cli import app
from layertap.store import import_states
from tests.conftest import program, wait_until
from tests.probes.classifiers.cases import wired_store
from tests.services.conftest import COMMAND, HOSTILE, planted, serving

WIRED = "/v1/stores/wired"
INTERVENE = {"analysis": "intervene", "label": "used", "layers": [1], "tokens": ["is", "sits"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    store, folder = wired_store(tmp_path_factory.mktemp("wired")), tmp_path_factory.mktemp("served")
    probes.probe(store, "used", pooling="last", probes=["linear"])
    shutil.copytree(store.url, folder / "wired.zarr")
    import_states(planted(range(60)), folder / "planted.zarr")
    probes.probe(folder / "planted.zarr", "kind", probes=["linear"])
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    with serving(folder, "--load-model", "--no-log-requests") as client:
        yield client


def start(client, body):
    reply = client.post(f"{WIRED}/jobs", json=body)
    assert reply.status_code == 202, reply.text
    return reply.json()["id"]


def until(client, id_, *states):
    return wait_until(lambda: (job := client.get(f"{WIRED}/jobs/{id_}").json())["state"] in states and job, 300)


def report_of(client, body):
    job = until(client, start(client, body), "done", "failed")
    assert (job["error"], job["done"]) == (None, job["total"])
    return client.get(f"{WIRED}/reports/{job['report']}").json()


def test_the_commands_probe_list_predict_and_intervene(folder, tmp_path):
    def run(command, *options):
        result = CliRunner().invoke(app, [command, str(folder / "wired.zarr"), "--out", str(tmp_path), *options])
        assert result.exit_code == 0, result.exception
        return json.loads(result.stdout) if "--json" in options else result.stdout

    assert "linearly present" in run("probe", "--label", "used", "--pooling", "last", "--layers", "1")
    rows = run("probe", "--label", "used", "--pooling", "last", "--layers", "1", "--json")["rows"]
    assert [(row["layer"], row["probe"]) for row in rows] == [(0, "linear"), (0, "mlp"), (1, "linear"), (1, "mlp")]
    assert all(row["score"] > max(row["baseline"], row["shuffled"]) for row in rows)
    assert [found["name"] for found in run("probes", "--json")["rows"]] == [row["name"] for row in rows]
    predicted = run("predict", "--probe", "mlp", "--json")["rows"]
    assert [row["prediction"] for row in predicted] == ["up", "down"] * 100
    assert "--json prints all 200 rows" in run("predict")
    assert "Layer 1: used" in run("intervene", "--layer", "1", "--tokens", "is,sits")


def test_probing_loads_no_transformers_and_listing_no_torch(folder, tmp_path):
    code = f"""import sys; from layertap import probes; url = {str(folder / "planted.zarr")!r}
probes.predict(url); assert "torch" not in sys.modules
probes.probe(url, "x", labels={{f"i{{n}}": n % 2 for n in range(60)}}, probes=["linear"], out={str(tmp_path)!r})
assert "transformers" not in sys.modules"""
    subprocess.run([COMMAND.with_name("python"), "-P", "-c", code], check=True)


def test_jobs_give_what_the_functions_give(folder, loaded, tmp_path):
    labels = {f"wired.csv:{line}": line % 2 for line in range(2, 202)}
    options = {"label": "odd", "labels": labels, "pooling": "last", "layers": [1], "probes": ["linear"]}
    served = report_of(loaded, {"analysis": "probe"} | options)
    assert served["rows"] == probes.probe(folder / "wired.zarr", **options, out=tmp_path).rows
    assert loaded.get(f"{WIRED}/probes").json()["probes"][0]["label"] == "odd"
    predicted = loaded.post(f"{WIRED}/probes/predict", json={"ids": ["wired.csv:3"], "label": "odd"}).json()
    assert predicted["rows"][0]["prediction"] == "1"

    until(loaded, endless := start(loaded, INTERVENE | {"draws": 999, "layers": "all"}), "running")
    assert loaded.delete(f"{WIRED}/jobs/{endless}").json()["state"] == "cancelled"
    served = report_of(loaded, INTERVENE)["rows"][0]
    direct = probes.intervene(folder / "wired.zarr", "used", layers=[1], tokens=["is", "sits"]).rows[0]
    assert (served["verdict"], served["kl"]) == ("used", pytest.approx(direct["kl"], rel=1e-3))


def test_requests_cannot_reach_outside_the_stores(loaded, tmp_path):
    (path := tmp_path / "labels.csv").write_text("id,x\n" + "".join(f"wired.csv:{n},{n % 2}\n" for n in range(200)))
    job = until(loaded, start(loaded, {"analysis": "probe", "label": "x", "labels": str(path)}), "done", "failed")
    assert "needs a header" in job["error"]
    refusals = [
        (f"{WIRED}/jobs", {"analysis": "probe", "label": "used", "control": str(tmp_path)}, 404),
        (f"{WIRED}/jobs", {"analysis": "intervene", "label": "never probed"}, 404),
        ("/v1/stores/planted/jobs", {"analysis": "intervene"}, 422),
        (f"{WIRED}/probes/predict", {"ids": ["x"], "from": str(tmp_path)}, 404),
        (f"{WIRED}/probes/predict", {"ids": ["i1"], "from": "planted"}, 409),
    ]
    assert [loaded.post(path, json=body).status_code for path, body, _ in refusals] == [code for *_, code in refusals]


def test_only_a_replica_with_the_model_takes_an_intervention(folder, tmp_path):
    shutil.copytree(folder / "wired.zarr", url := tmp_path / "wired.zarr")
    with serving(url, "--no-log-requests") as plain:
        refused = plain.post(f"{WIRED}/jobs", json=INTERVENE)
        assert (refused.status_code, "--load-model" in refused.text) == (409, True)
        with serving(url, "--load-model", "--job-workers", "0", "--no-log-requests") as first:
            until(first, id_ := start(first, INTERVENE | {"draws": 999, "layers": "all"}), "running")
        until(plain, start(plain, {"analysis": "probe", "label": "used"}), "running", "done")
        assert plain.get(f"{WIRED}/jobs/{id_}").json()["state"] == "queued"


def test_the_page_probes_an_uploaded_file_and_intervenes(loaded, tmp_path):
    rows = "".join(f"wired.csv:{line};{'ab'[line % 2]}\n" for line in range(2, 202))
    (tmp_path / "mine.csv").write_text('id;"' + HOSTILE.replace('"', '""') + f'"\n{rows}')
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-quic"])
        page, faults = browser.new_page(), []
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(f"{loaded.base_url}/#wired")
        page.click("[data-view=classifiers]")
        view = page.locator("#classifiers")
        view.locator("[name=label]").fill(HOSTILE)
        view.locator("[name=labels]").set_input_files(tmp_path / "mine.csv")
        view.locator("[name=pooling]").select_option("last")
        view.get_by_role("button", name="Probe", exact=True).click()
        expect(view.locator("svg circle")).to_have_count(8, timeout=240_000)
        expect(view.locator(".verdict").first).to_have_text("linearly present")
        expect(view.locator("li").first).to_contain_text("<img src=x")
        view.locator("[name=tokens]").fill("is, sits")
        view.locator("[name=layer]").select_option("1")
        view.get_by_role("button", name="Intervene").click()
        expect(view.locator(".verdict")).to_have_text(["used"], timeout=240_000)
        view.get_by_role("button", name="Full report").click()
        expect(page.frame_locator("#viewer iframe").locator("h1")).to_have_text("layertap intervene")
        assert (faults, page.title()) == ([], "layertap")
        browser.close()
