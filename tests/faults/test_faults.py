"""A short campaign of faults, and a cluster that changes under a job."""

import time

import pytest

from layertap.extractor import extract
from layertap.extractor.actors import RayReplica
from layertap.store import verify
from tests import samples
from tests.faults.campaign import IN_PROCESS, Campaign
from tests.faults.nodes import Nodes
from tests.faults.proxy import PHASES


def test_no_fault_loses_or_changes_a_row(minio, tiny, tmp_path, monkeypatch):
    faults = [(kind, PHASES[(index + 1) % 3]) for index, kind in enumerate(IN_PROCESS) if kind != "slow"]
    records = list(Campaign(minio, tiny("gemma3"), tmp_path, monkeypatch, seed=0).run(faults))
    assert [(record["fault"], record["phase"]) for record in records] == faults


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    nodes = Nodes(tmp_path, monkeypatch)
    monkeypatch.setenv("RAY_ADDRESS", nodes.start())
    yield nodes
    nodes.stop()


def test_a_node_that_joins_gets_work_and_one_that_dies_loses_none(nodes, tiny, tmp_path, monkeypatch):
    (source := tmp_path / "texts.txt").write_text("\n".join(samples.sentences(400)))
    busy, submit, first, killed = set(), RayReplica.submit, list(nodes.cluster.worker_nodes), []
    monkeypatch.setattr(RayReplica, "submit", lambda self, task: busy.add(self) or submit(self, task))

    def meddle(group, done, total):
        if not done:
            nodes.add()
        elif len(busy) < 2:
            time.sleep(0.5)
        elif not killed:
            killed.append(nodes.kill(first))

    options = {"model": tiny("llama"), "layers": [1], "shard_rows": 2, "progress": meddle}
    result = extract(source, tmp_path / "store", **options)
    assert (result.replicas, result.restarts, result.collections["texts"].ok) == (2, 1, 400)
    assert verify(tmp_path / "store").ok
