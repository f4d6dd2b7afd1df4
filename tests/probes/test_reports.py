import json
import re
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import pandas
import pytest

from layertap.probes import compare, list_reports, load_report, profile, report_page
from layertap.store import LayertapError, Recipe
from tests.probes.planted import WIDTH, arrays, plant, row, save

QUICK = {"probes": ["cca"], "poolings": ["mean"]}


def test_a_report_is_flat_json_and_a_page_that_loads_nothing(profiled):
    store, report = profiled
    assert load_report(store, report.name) == report
    frame = pandas.DataFrame(json.loads(Path(report.json).read_text())["rows"])
    assert len(frame) == 4 * 3 * 2 + 1
    assert not frame.map(lambda cell: isinstance(cell, list | dict)).any(axis=None)
    page = Path(report.html).read_text()
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(links) == len(report.charts)
    for link in links:
        labels = set(ElementTree.fromstring(b64decode(link.removeprefix("data:image/svg+xml;base64,"))).itertext())
        assert {"cosine", "infonce", "cca", "fused", "layer"} <= labels
    assert store.version in page
    assert "Layer 0 is the embeddings" in page


def test_a_report_is_out_of_date_after_an_append(tmp_path):
    url = plant(tmp_path / "s.zarr", {0: "aligned"}).url
    name = profile(url, probes=["cosine"]).name
    assert [(info.name, info.out_of_date) for info in list_reports(url)] == [(name, False)]
    assert "Out of date" not in report_page(url, name)
    plant(url, {0: "aligned"}, images=1, seed=1, prefix="new")
    assert list_reports(url)[0].out_of_date
    assert load_report(url, "profile").out_of_date
    assert "Out of date" in report_page(url, name)
    with pytest.raises(LayertapError, match="no 'scaling' report"):
        load_report(url, "scaling")


def test_compare_says_what_holds_where_with_depth_as_a_fraction(tmp_path):
    hostile = "<script>alert(1)<script> $x^$"
    deep = save(arrays({2: "rotated", 8: "noise"}), tmp_path / "a.zarr", recipe=Recipe(hostile, 8, WIDTH))
    shallow = save(arrays({1: "noise", 2: "aligned"}), tmp_path / "b.zarr", recipe=Recipe("org/small", 2, WIDTH))
    profile(deep, **QUICK)
    with pytest.raises(LayertapError, match="b has no reports"):
        compare([deep, shallow])
    with pytest.raises(LayertapError, match="two different"):
        compare([deep, deep.url])
    profile(shallow, probes=["cosine"], poolings=["mean"], holdout=50)
    plant_more = arrays({1: "noise", 2: "aligned"}, images=1, seed=1, prefix="new")
    report = compare([deep, save(plant_more, shallow.url, recipe=shallow.recipe)])
    verdicts = {entry["claim"]: (entry[hostile], entry["small"]) for entry in report.tables["verdicts"]}
    assert verdicts["cosine (mean) finds a signal"] == ("no", "yes")
    assert verdicts["cca (mean) beats cosine"] == ("yes", "not tested")
    assert row(report.tables["preferences"], probe="cca")["depth"] == 0.25
    assert row(report.tables["preferences"], backbone="small")["depth"] == 1
    assert any("galleries differ" in finding for finding in report.findings)
    assert any("of small is out of date" in finding for finding in report.findings)
    page = Path(report.html).read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
