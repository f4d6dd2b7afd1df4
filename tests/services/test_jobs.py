"""Jobs, and the index that the service builds with one."""

import time
from dataclasses import replace

import msgspec
import numpy as np
import psutil
import pytest

from layertap import probes
from layertap.services.jobs import Jobs
from layertap.store import Artefacts, import_states
from tests.conftest import wait_until
from tests.services.conftest import planted, serving

JOBS = "/v1/stores/planted/jobs"


@pytest.fixture
def url(tmp_path):
    import_states(planted(range(120)), tmp_path / "planted.zarr")
    return tmp_path / "planted.zarr"


def start(client, **body):
    reply = client.post(JOBS, json={"analysis": "profile", "probes": ["cca"]} | body)
    assert reply.status_code == 202, reply.text
    return reply.json()["id"]


def until(client, id_, *states):
    return wait_until(lambda: (job := client.get(f"{JOBS}/{id_}").json())["state"] in states and job)


def worker(client):
    return wait_until(lambda: psutil.Process(client.process.pid).children())[0]


def test_a_job_runs_fails_is_cancelled_or_dies_and_says_which(url):
    with serving(url) as client:
        job = until(client, start(client), "done", "failed")
        assert (job["state"], job["done"], job["total"]) == ("done", 2, 2)
        assert (
            client.get(f"/v1/stores/planted/reports/{job['report']}")
            .json()["default_head"]
            .endswith(("L2-mean", "L2-last"))
        )
        assert "no layer 9" in until(client, start(client, layers=[9]), "failed")["error"]

        wait_until(lambda: not psutil.Process(client.process.pid).children())
        until(client, id_ := start(client, analysis="scaling", seeds=100), "running")
        process = worker(client)
        assert client.delete(f"{JOBS}/{id_}").json()["state"] == "cancelled"
        wait_until(lambda: not process.is_running())

        until(client, id_ := start(client), "running")
        worker(client).kill()
        assert "worker died" in until(client, id_, "failed")["error"]
        assert [job["state"] for job in client.get(JOBS).json()["jobs"]] == ["failed", "cancelled", "failed", "done"]


def test_jobs_live_in_the_store_so_a_shutdown_hands_them_to_another_replica(url):
    with serving(url) as first:
        until(first, id_ := start(first), "running")
        process = worker(first)
    assert not process.is_running()
    with serving(url, "--job-workers", "0") as idle:
        assert idle.get(f"{JOBS}/{id_}").json()["state"] == "queued"
        others = [start(idle) for _ in range(15)]
        assert idle.post(JOBS, json={"analysis": "profile"}).status_code == 429
        for other in others:
            idle.delete(f"{JOBS}/{other}")
        with serving(url):
            assert until(idle, id_, "done", "failed")["state"] == "done"


def test_a_job_whose_whole_replica_died_says_so(url):
    jobs = Jobs(shelf := Artefacts(url))
    job = replace(jobs.add("profile", {}, 1), state="running", worker="gone", updated=time.time() - 31)
    shelf.save("jobs", f"{job.id}.json", msgspec.json.encode(job))
    assert "worker died" in jobs.get(job.id).error
    assert jobs.change_own(job.id, "gone", state="done").state == "failed"


def clustered(rows, seed):
    centres, rng = np.random.default_rng(0).normal(size=(100, 32)), np.random.default_rng(seed)
    states = (centres[rng.integers(100, size=len(rows))] + 0.5 * rng.normal(size=(len(rows), 32)) + seed).astype(
        np.float32
    )
    return {
        "layer": np.array([1]),
        "images/id": np.array([f"i{row}" for row in rows]),
        "images/mean": states[None],
        "images/n": np.array(rows),
    }


def test_a_large_gallery_gets_an_index_and_newer_rows_are_merged_in(tmp_path):
    import_states(first := clustered(range(21_000), 1), url := tmp_path / "planted.zarr", shard_rows=4096)
    with serving(url, "--no-log-requests") as client:

        def search(**body):
            return client.post("/v1/stores/planted/search", json=body).raise_for_status().json()

        assert search(id="i1")["exact"]
        wait_until(lambda: not search(id="i1")["exact"])
        import_states(later := clustered(range(21_000, 21_500), 2), url)
        states = np.concatenate([first["images/mean"][0], later["images/mean"][0]])
        states -= states.mean(0, dtype=np.float64)
        states /= np.linalg.norm(states, axis=1, keepdims=True)
        hits = 0
        for row in range(21_499, 0, -215):
            found, scores = search(id=f"i{row}"), states @ states[row]
            assert (found["exact"], found["unindexed"], found["recall"] >= 0.99) == (False, 500, True)
            rows = [int(result["id"][1:]) for result in found["results"]]
            assert np.allclose([result["score"] for result in found["results"]], scores[rows], atol=1e-5)
            hits += len(set(rows) & set(np.argsort(-scores)[1:11]))
        assert hits >= 985
        assert search(id="i1", where={"n": [5, 6]})["exact"]
        served, local = search(id="i1"), probes.search(url, id="i1")
        assert (local.exact, [r["id"] for r in local.results]) == (False, [r["id"] for r in served["results"]])
    assert probes.build_index(url).indexed == 21_500
    assert (probes.search(url, id="i1").unindexed, len(Artefacts(url).names("indexes"))) == (0, 2)
