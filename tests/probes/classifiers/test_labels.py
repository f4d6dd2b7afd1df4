"""Labels as users bring them, and saved probes."""

import json
import os
from dataclasses import replace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from layertap.probes import list_probes, load_probe, predict, probe, report_page
from layertap.probes.classifiers import fitting, sweep
from layertap.store.errors import InputError, MismatchError, NotFoundError
from tests.probes.classifiers.cases import noise, store_of

ROWS = 150
KINDS = np.array(["cat", "dog", "<b>é"])[np.arange(ROWS) % 3]
SIZES = np.arange(ROWS) % 3 + np.arange(ROWS) / 1000
LINEAR = {"probes": ["linear"]}


def states(seed):
    planted = noise(np.random.default_rng(seed), 2, ROWS)
    planted[1, :, 0] += 8 * (np.arange(ROWS) % 3)
    return planted


@pytest.fixture
def store(tmp_path):
    feats = [f"Case=Nom|Kind={kind}" for kind in KINDS]
    return store_of(tmp_path / "s.zarr", states(0), kind=KINDS, size=SIZES, feats=feats, few=np.arange(ROWS) % 4)


def numbers(report):
    return [(row["layer"], row["score"], row["validation_loss"]) for row in report.rows]


def test_a_file_in_any_order_or_dress_equals_the_stored_column(store, tmp_path):
    records = [
        {"id": f"r{at}", "kind": KINDS[at], "size": SIZES[at]} for at in np.random.default_rng(0).permutation(ROWS)
    ]
    lines = ["{id},{kind},{size}".format(**record) for record in records]
    files = {
        "plain.csv": "\n".join(["id,kind,size", *lines]),
        "excel.csv": "\ufeffMy labels\r\n\r\nID;Kind;Size\r\n;;\r\n" + "\r\n".join(lines).translate({44: ";", 46: ","}),
        "tabs.txt": "\n".join(["image,kind,size", *lines, lines[0]]).replace(",", "\t"),
        "lines.jsonl": "\n".join(map(json.dumps, records)),
        "list.json": json.dumps(records),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, newline="")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "table.parquet")
    for label in ("kind", "size"):
        expected = numbers(probe(store, label, **LINEAR))
        assert expected[1][1] > 0.9
        for labels in [*(tmp_path / name for name in [*files, "table.parquet"]), {r["id"]: r[label] for r in records}]:
            assert numbers(probe(store, label, labels=labels, **LINEAR)) == expected
    assert numbers(probe(store, "feats.kind", **LINEAR)) == numbers(probe(store, "KIND", **LINEAR))


def test_every_row_left_out_is_counted_by_its_cause(tmp_path):
    planted = states(0)
    planted[:, 9] = np.nan
    labels = {f"r{at}": kind for at, kind in enumerate(KINDS)} | {"r1": " ", "r2": None, "r3": "emu", "r4": "emu"}
    del labels["r0"]
    store = store_of(tmp_path / "s", planted)
    report = probe(store, "<i>pet", labels=labels | {"stranger": "cat"}, **LINEAR)
    causes = {"unmatched_ids": 1, "not_in_labels": 1, "empty_labels": 2, "without_states": 1, "in_rare_classes": 2}
    assert causes.items() <= report.counts.items()
    assert sum(report.counts[part] for part in ("train", "validation", "held_out")) == ROWS - 6
    assert all(word in " ".join(report.findings) for word in ("'stranger'", "'emu'"))
    assert report.rows[1]["score"] > 0.95
    assert not any(tag in report_page(store, report.name) for tag in ("<i>", "<b>"))
    with_gaps = {f"r{at}": "NA" if at < 5 else str(size) for at, size in enumerate(SIZES)}
    report = probe(store, "size", labels=with_gaps, limit=100, **LINEAR)
    assert (report.settings["task"], report.counts["empty_labels"], report.counts["past_limit"]) == ("numbers", 5, 44)


def test_an_images_texts_and_copies_of_a_text_share_a_split(tmp_path):
    texts = [f"text {at}" if at % 30 else "the same" for at in range(ROWS)]
    owners, part = [f"i{at // 3}" for at in range(ROWS)], np.array(["train", "train", "test"] * 50)[::-1]
    columns = {"kind": np.arange(ROWS) // 3 % 2, "text": texts, "image_id": owners, "part": part}
    store = store_of(tmp_path / "s", states(0), "texts", **columns)
    for seed in range(4):
        assert probe(store, "kind", seed=seed, **LINEAR).counts["held_out_related_to_training"] == 0
        run = load_probe(store).run
        held = set(run.rows[run.fitted + run.validated :])
        assert len({at in held for at in range(0, ROWS, 30)}) == 1
        assert held == {at // 3 * 3 + step for at in held for step in range(3)}
    assert "Warning: 50 held-out rows share" in probe(store, "kind", split="part", **LINEAR).findings[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "colour"}, "no column 'colour'; it has .*kind"),
        ({"task": "numbers"}, "holds '<b>é'"),
        ({"label": "id"}, "too rare to split"),
        ({"label": "status"}, "2 to 1,000 classes"),
        ({"group": "few"}, "too rare to split, with under 5 groups"),
        ({"label": "size", "group": "few"}, "needs 20 groups of rows, and there are 4"),
        ({"split": "kind"}, "must hold `train` and `test`"),
        ({"holdout": 20}, "share from"),
        ({"pooling": "last"}, "no pooling 'last'"),
        ({"on": "words"}, "has no 'words'"),
        ({"labels": {"x": 1}}, r"No id .* such as \['r0', 'r1'\]"),
        ({"labels": {f"r{at}": at or "1O" for at in range(ROWS)}}, "holds '1O'"),
        ({"labels": "id,kind\nr1,a\nr1,b"}, "line 2: the id 'r1' has kind 'a' here, and 'b'"),
        ({"labels": "r1,a\nr2,b"}, "needs a header"),
        ({"labels": "name,kind\nr1,a"}, "--id-column"),
        ({"labels": "id,other\nr1,a"}, "no column 'kind'; it has id, other"),
    ],
)
def test_what_cannot_be_probed_is_refused_with_its_cause(store, tmp_path, options, message):
    if isinstance(options.get("labels"), str):
        (tmp_path / "labels.csv").write_text(options["labels"])
        options = {"labels": tmp_path / "labels.csv"}
    with pytest.raises((InputError, NotFoundError), match=message):
        probe(store, **{"label": "kind"} | options)
    assert not store.artefacts.names("reports")


def test_too_many_rows_are_refused_at_once(store, monkeypatch):
    monkeypatch.setattr(sweep, "MAX_VALUES", 1500)
    with pytest.raises(InputError, match="takes 100 rows, not 150: give --limit"):
        probe(store, "kind")


@pytest.mark.parametrize("label", ["kind", "size"])
def test_a_saved_probe_repeats_its_score_and_scores_another_store(store, tmp_path, label):
    report, truth = probe(store, label, out=tmp_path / "out"), {"kind": KINDS, "size": SIZES}[label]
    assert not list_probes(store)
    other = store_of(tmp_path / "other.zarr", states(1))
    for row in report.rows:
        found = predict(store, probe=row["name"], out=tmp_path / "out").rows
        said, new = np.array([r["prediction"] for r in found]), ~np.array([r["seen"] for r in found])
        if label == "kind":
            assert np.mean(said[new] == truth[new]) == pytest.approx(row["score"])
        else:
            assert np.mean((said[new] - truth[new]) ** 2) == pytest.approx(row["mse"], rel=1e-3)
    found = predict(other, label, ids=["r4", "r0"], source=store, out=tmp_path / "out")
    assert (found.probe.layer, [(r["id"], r["seen"]) for r in found.rows]) == (1, [("r4", False), ("r0", False)])
    assert [r["prediction"] for r in found.rows] == (
        ["dog", "cat"] if label == "kind" else pytest.approx([1, 0], abs=0.5)
    )
    foreign = store_of(tmp_path / "foreign.zarr", states(1), recipe=replace(store.recipe, dtype="bfloat16"))
    with pytest.raises(MismatchError, match="dtype"):
        predict(foreign, source=store, out=tmp_path / "out")


def test_an_interrupted_run_resumes_and_a_lost_probe_is_refitted(store, monkeypatch):
    def interrupt(done, total):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        probe(store, "kind", progress=interrupt, **LINEAR)
    fits, real = [], fitting.Features
    monkeypatch.setattr(fitting, "Features", lambda *given: fits.append(1) or real(*given))
    name = probe(store, "kind", **LINEAR).rows[1]["name"]
    assert len(fits) == 1
    with open(path := store.artefacts.url("probes", f"{name}.safetensors"), "r+b") as file:
        file.truncate(20)
    with pytest.raises(InputError, match="damaged"):
        predict(store)
    os.remove(path)
    probe(store, "kind", **LINEAR)
    assert (len(fits), len(predict(store).rows)) == (2, ROWS)


@pytest.mark.slow
def test_ray_workers_give_the_same_rows(store, tmp_path, request):
    """Last in this module, which stays attached to Ray."""
    here = numbers(probe(store, "kind", out=tmp_path / "here"))
    request.getfixturevalue("ray_cluster")
    assert np.allclose(numbers(probe(store, "kind")), here, atol=1e-3)


@pytest.mark.parametrize("group", [None, "topic"])
def test_translations_stay_on_one_side_even_where_the_group_is_empty(tmp_path, group):
    pairs = np.arange(ROWS) // 2
    columns = {"pair": pairs.astype(str), "language": np.tile(["en", "de"], ROWS // 2), "kind": KINDS}
    columns["topic"] = np.where(pairs < 20, (pairs // 2).astype(str), "")
    store = store_of(tmp_path / "s", states(0), on="texts", **columns)
    probe(store, "kind", group=group, **LINEAR)
    run = load_probe(store).run
    trained, held = np.split(pairs[run.rows], [run.fitted + run.validated])
    assert len(held) > 10
    assert not set(trained) & set(held)
