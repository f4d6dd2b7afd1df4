"""Stages as actors on a real Ray."""

import os
import signal

import psutil
import pytest

from layertap.extractor import Encoder, extract, model_recipe
from tests import reference, samples
from tests.extractor.test_job import assert_whole
from tests.extractor.test_shards import assert_holds, tar, write_shards

pytestmark = pytest.mark.usefixtures("ray_cluster")


def actors():
    children = psutil.Process().children(recursive=True)
    return [
        child for child in children if child.status() != "zombie" and "ray::StageActor" in " ".join(child.cmdline())
    ]


@pytest.mark.slow
def test_a_dead_actor_costs_only_its_uncommitted_blocks(tiny, tmp_path, bucket):
    table, killed = samples.pairs_file(tmp_path, range(16)), []

    def kill_once(group, done, total):
        if done and not killed:
            killed.append(actors()[-1].pid)
            os.kill(killed[0], signal.SIGKILL)

    result = extract(table, bucket, model=tiny("gemma4-small"), stages=2, shard_rows=2, progress=kill_once)
    assert (result.stages, result.restarts, result.computed) == (2, 1, {"images": 16, "texts": 32})
    assert_whole(bucket, tiny("gemma4-small"), tmp_path)


def test_replicas_share_the_blocks(tiny, tmp_path):
    result = extract(
        samples.pairs_file(tmp_path, range(8)), tmp_path / "s", model=tiny("gemma4"), replicas=2, shard_rows=2
    )
    assert (result.stages, result.replicas) == (1, 2)
    assert_whole(tmp_path / "s", tiny("gemma4"), tmp_path)


@pytest.mark.slow
def test_replicas_that_the_cluster_has_no_room_for_are_not_waited_for(tiny, tmp_path, bucket):
    write_shards(f"{bucket}/in", tar)
    result = extract(f"{bucket}/in", f"{bucket}/store", model=tiny("gemma3"), replicas=100_000)
    assert result.replicas == 1
    assert_holds(f"{bucket}/store", tiny("gemma3"), range(12))


def test_the_encoder_runs_as_stages_too(tiny):
    encoder, texts = Encoder(model_recipe(tiny("gemma4")), stages=2), samples.sentences(3)
    expected = reference.text_states(tiny("gemma4"), texts)["last"]
    assert reference.worst_error(encoder.texts(texts)["last"], expected) < 1e-4
    assert reference.worst_error(encoder.texts(texts, [1])["last"], expected[[1]]) < 1e-4
    encoder.close()


def test_a_local_ray_listens_only_on_loopback():
    children = psutil.Process().children(recursive=True)
    sockets = [s for child in children if child.is_running() for s in child.net_connections() if s.status == "LISTEN"]
    assert sockets
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} <= {"127.0.0.1", "::1"}
