"""The command, as users run it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from layertap.services.cli.output import Bars
from layertap.store import info, open_store, verify
from layertap.store.errors import NotFoundError
from tests import reference, samples
from tests.conftest import wait_until
from tests.store.test_contract import arrays, damage

COMMAND = Path(sys.executable).with_name("layertap")


def layertap(*arguments, **options):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def done(url):
    with suppress(NotFoundError):
        return info(url).collections["texts"].ok
    return 0


def test_import_info_and_verify_print_one_json_object_and_exit_by_result(tmp_path):
    np.savez(tmp_path / "states.npz", **arrays(range(5)))
    store = tmp_path / "s.zarr"
    assert "Layers 1,3" in layertap("import", tmp_path / "states.npz", "--store", f"file://{store}").stdout
    assert json.loads(layertap("info", store, "--json").stdout)["collections"]["texts"]["ok"] == 5
    damage(str(store), "texts/mean/c/1/0/0", "missing")
    result = layertap("verify", store)
    assert (result.returncode, "missing: texts/mean/c/1/0/0" in result.stdout) == (1, True)
    result = layertap("info", tmp_path / "none", "--json")
    assert (result.returncode, json.loads(result.stdout)["kind"]) == (1, "NotFoundError")
    assert "Traceback" not in result.stderr


def test_progress_follows_a_total_that_grows_as_shards_are_read(capsys):
    with Bars() as progress:
        for images, texts, total in [(0, 0, 10), (10, 0, 10), (10, 5, 30), (20, 5, 30), (30, 30, 30)]:
            progress("images", images, total)
            progress("texts", texts, total)
    shown = capsys.readouterr().err
    assert [count for count in ("10/10", "5/30", "20/30", "30/30") if count not in shown] == []


def test_help_imports_nothing_heavy():
    code = "import sys, layertap.services.cli; sys.exit(bool({'numpy', 'torch', 'ray', 'zarr'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_ctrl_c_and_kill_9_both_resume_to_a_clean_runs_store(tiny, tmp_path, bucket):
    texts, model = samples.sentences(100), tiny("gemma4")
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    (home := tmp_path / "home").mkdir()
    arguments = ["extract", tmp_path / "texts.txt", "--model", model, "--store", bucket, "--shard-rows", "2", "--json"]
    for stages, interrupt in [("2", signal.SIGINT), ("2", signal.SIGKILL)]:
        before = done(bucket)
        job = subprocess.Popen(
            [COMMAND, *arguments, "--stages", stages],
            stderr=os.open(tmp_path / "errors", os.O_WRONLY | os.O_CREAT),
            start_new_session=True,
            env=os.environ | {"HOME": str(home)},
        )
        wait_until(lambda before=before, job=job: job.poll() is not None or done(bucket) > before, 150, pause=0.5)
        children = psutil.Process(job.pid).children(recursive=True)
        (os.killpg if interrupt == signal.SIGINT else os.kill)(job.pid, interrupt)  # a terminal signals the whole group
        job.wait(60)
        errors = (tmp_path / "errors").read_text()
        if interrupt == signal.SIGINT:
            assert (job.returncode, "Stopped" in errors, "Traceback" in errors) == (130, True, False)
            assert "rows/s" in errors
        # Ray's two agents take a minute to notice that their cluster has gone; all else must end at once.
        for child in psutil.wait_procs(children, timeout=5)[1]:
            with suppress(psutil.NoSuchProcess):
                assert child.status() == "zombie" or "Agent" in child.cmdline()[0], child.cmdline()
                child.kill()
        assert before < done(bucket) < 100
    assert not [path for path in home.rglob("*") if "ray" in path.name]
    before = done(bucket)
    assert json.loads(layertap(*arguments).stdout)["computed"] == {"texts": 100 - before}
    stored = open_store(bucket)["texts"]
    assert list(stored.ids) == [f"texts.txt:{line}" for line in range(1, 101)]
    found = np.stack([stored.read(layer) for layer in range(7)])
    assert reference.worst_error(found, reference.text_states(model, texts)["mean"]) < 1e-4
    assert verify(bucket).ok


def test_the_demo_extracts_through_two_stages_and_ends_with_a_report(tiny, tmp_path):
    result = layertap("demo", "--model", tiny("gemma4"), cwd=tmp_path)
    assert "48 images and 144 texts" in result.stdout, result.stderr
    assert "2 stages" in result.stdout
    assert Path(result.stdout.split("Report: ")[1].splitlines()[0]).is_file()
    assert {"colour", "shape"} <= set(open_store(tmp_path / "layertap-demo/scenes.zarr")["images"].columns)
