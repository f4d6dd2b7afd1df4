import os

import pytest

from layertap.probes import load_head, profile
from layertap.probes.workers import Steps, run_tasks
from layertap.store import LayertapError
from tests.probes.planted import plant


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Made before this module attaches to Ray."""
    store = plant(tmp_path_factory.mktemp("local") / "s.zarr", {0: "noise", 1: "rotated"})
    return store, profile(store, poolings=["mean"])


def test_ray_workers_on_s3_give_the_in_process_result(local, bucket, request):
    request.getfixturevalue("ray_cluster")
    store = plant(f"{bucket}/s.zarr", {0: "noise", 1: "rotated"})
    report = profile(store, poolings=["mean"])
    for name in ("r1", "validation_mrr"):
        assert [row[name] for row in report.rows] == pytest.approx([row[name] for row in local[1].rows], abs=0.03)
    assert load_head(store).info.name == report.default_head == local[1].default_head


def test_workers_are_other_processes_without_the_backbone(local, ray_cluster):
    def task(store, plan, item):
        import sys

        import layertap.probes.retrieval.profile  # noqa: F401

        return os.getpid(), "transformers" in sys.modules, plan + item

    results = run_tasks(task, local[0], 10, [1, 2, 3], Steps(None, 3))
    assert [(pid != os.getpid(), heavy, value) for pid, heavy, value in results] == [
        (True, False, n) for n in (11, 12, 13)
    ]


def test_a_workers_error_reaches_the_user_plainly(local, ray_cluster):
    with pytest.raises(LayertapError, match=r"^Layer 9 is not extracted"):
        run_tasks(lambda store, _, layer: store["images"].read(layer), local[0], None, [9], Steps(None, 1))


def test_a_worker_that_dies_is_replaced(local, ray_cluster, tmp_path):
    def task(store, marker, item):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return item

    assert run_tasks(task, local[0], tmp_path / "died", [5], Steps(None, 1)) == [5]
