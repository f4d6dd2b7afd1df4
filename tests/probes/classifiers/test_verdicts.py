"""Planted cases get the right verdict."""

from dataclasses import replace

import numpy as np
import pytest

from layertap.probes import load_probe, probe, report_page
from layertap.store import Recipe
from layertap.store.errors import InputError, MismatchError
from tests.probes.classifiers.cases import WIDTH, noise, store_of, verdicts
from tests.probes.planted import row

LINEAR, ENTANGLED, CONTROLLED = "linearly present", "present but entangled", "no better than its controls"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def url(tmp_path):
    return tmp_path / "planted.zarr"


def test_a_linear_label_an_xor_and_noise_are_told_apart(url, rng):
    states, (first, second) = noise(rng, 4, 600), rng.choice([-1, 1], (2, 600))
    states[1, :, 3] += 3 * first * second
    states[2, :, 2] += 3 * first
    states[2, :, 7] += 3 * second
    states[3, :, 3] += 9 * first * second
    report = probe(store := store_of(url, states, kind=np.where(first == second, "same", "other")), "kind")
    assert verdicts(report) == {0: "undecided", 1: LINEAR, 2: ENTANGLED, 3: LINEAR}
    near, tangled, far = (row(report.rows, layer=layer, probe="linear") for layer in (1, 2, 3))
    assert tangled["gap_low"] > 0.2 > abs(near["gap"])
    assert min(near["score"], far["score"]) > 0.98
    assert far["margin_p10"] > near["margin_p10"] > 0
    assert all(abs(found["shuffled"] - 0.5) < 0.15 and abs(found["baseline"] - 0.5) < 0.06 for found in report.rows)
    page = report_page(store, "probe")
    assert ENTANGLED in page
    assert not {"absent", "used"} & set(" ".join(report.findings).lower().replace(".", " ").split())


def test_numbers_get_the_same_verdicts_with_r2_mse_and_correlation(url, rng):
    states, (first, second) = noise(rng, 3, 600), rng.normal(size=(2, 600))
    states[1, :, 0] += 4 * first * second
    states[2, :, 4], states[2, :, 5] = first, second
    report = probe(store_of(url, states, year=2000 + 10 * first * second), "year")
    assert verdicts(report) == {0: "undecided", 1: LINEAR, 2: ENTANGLED}
    found = row(report.rows, layer=1, probe="linear")
    assert found["score_low"] < found["r2"] == pytest.approx(found["score"]) == pytest.approx(16 / 17, abs=0.04)
    assert -0.05 < found["baseline"] <= 0
    assert (found["mse"], found["correlation"]) == (pytest.approx(100 / 17, rel=0.4), pytest.approx(0.97, abs=0.02))


def test_95_percent_of_one_class_is_no_finding_unless_the_rest_are_found(url, rng):
    states, rare = noise(rng, 3, 2000), np.arange(2000) % 20 == 0
    states[2, :, 1] += 6 * rare
    report = probe(store_of(url, states, rare=rare), "rare")
    assert verdicts(report) == {0: "undecided", 1: "undecided", 2: LINEAR}
    blind = row(report.rows, layer=1, probe="linear")
    assert (blind["score"], blind["baseline"], blind["balanced_accuracy"]) == (0.95, 0.95, 0.5)


@pytest.mark.parametrize("confound", ["topic", "size"])
def test_a_label_carried_only_by_a_confound_is_found_out(url, rng, confound):
    states, size = noise(rng, 3, 1000), rng.normal(size=1000)
    carrier = {"topic": np.sign(size), "size": size}[confound]
    label = carrier + rng.normal(size=1000) > 0
    states[1:, :, 0] += 10 * carrier
    states[2, :, 1] += 5 * label
    store = store_of(url, states, label=label, size=size, topic=np.where(size > 0, "sport", "food"))
    assert verdicts(probe(store, "label"))[1] == LINEAR
    report = probe(store, "label", confound=confound)
    assert verdicts(report) == {0: "undecided", 1: CONTROLLED, 2: LINEAR}
    carried = row(report.rows, layer=1, probe="linear")
    assert carried["confound_alone"] == pytest.approx(carried["score"], abs=0.04)
    assert abs(carried["within_strata"]) < 0.04
    assert sum(stratum["rows"] for stratum in report.tables["strata"]) == report.counts["held_out"]


def test_few_rows_in_a_wide_space_are_memorised(url, rng):
    report = probe(store_of(url, noise(rng, 1, 100, 400), label=np.arange(100) % 2), "label")
    assert verdicts(report) == {0: "memorised"}


def test_a_perfect_score_on_too_few_held_out_rows_is_undecided(url, rng):
    label, states = np.arange(40) % 2, noise(rng, 1, 40)
    states += 8 * label[:, None]
    report = probe(store_of(url, states, label=label), "label")
    assert (report.rows[0]["score"], verdicts(report)) == (1, {0: "undecided"})


def test_what_the_embeddings_or_random_weights_also_show_is_no_finding(tmp_path, rng):
    label, recipe = np.arange(400) % 2, Recipe("model", 2, WIDTH, weights="abc")
    states, untrained = noise(rng, 3, 400), noise(rng, 3, 400)
    states[1:, :, 0] += 8 * label
    untrained[1, :, 0] += 8 * label
    store = store_of(tmp_path / "a", states, label=label, recipe=recipe)
    ids = [f"r{at}" for at in range(400)][::-1]
    control = store_of(tmp_path / "b", untrained[:, ::-1], id=ids, recipe=replace(recipe, weights="random"))
    report = probe(store, "label", control=control)
    assert verdicts(report) == {0: "undecided", 1: CONTROLLED, 2: LINEAR}
    assert "random weights" in row(report.rows, layer=1, probe="mlp")["reason"]
    with pytest.raises(InputError, match="--random-weights"):
        probe(store, "label", control=store)
    other = replace(recipe, weights="random", max_tokens=5)
    with pytest.raises(MismatchError, match="max_tokens"):
        probe(store, "label", control=store_of(tmp_path / "c", untrained, recipe=other))
    with pytest.raises(InputError, match="same rows"):
        probe(store, "label", control=store_of(tmp_path / "d", untrained[:, :300], recipe=control.recipe))

    states[0, :, 0] += 8 * label
    report = probe(store_of(tmp_path / "e", states, label=label), "label", layers=[2])
    assert verdicts(report) == {0: LINEAR, 2: CONTROLLED}


def test_words_get_a_control_task_that_exposes_a_lookup_of_word_types(url, rng):
    types, context = rng.integers(24, size=1500), rng.integers(3, size=1500)
    states = 0.3 * noise(rng, 2, 1500, 28)
    states[:, np.arange(1500), types] += 3
    states[1, :, 27] += 3 * context
    columns = {"word": [f"w{at}" for at in types], "text_id": [f"s{at // 10}" for at in range(1500)]}
    store = store_of(url, states, "words", lexical=types % 3, context=context, **columns)
    lexical, contextual = probe(store, "lexical"), probe(store, "context", probes=["linear"])
    assert verdicts(lexical) == {0: "memorised", 1: "memorised"}
    assert all(found["score"] > 0.98 and abs(found["selectivity"]) < 0.02 for found in lexical.rows)
    assert verdicts(contextual) == {0: "undecided", 1: LINEAR}
    run = load_probe(store).run
    sentences, start = np.array(run.rows) // 10, run.fitted + run.validated
    assert not set(sentences[:start]) & set(sentences[start:])


def test_the_best_of_60_layers_of_noise_scores_chance(url, rng):
    report = probe(store_of(url, noise(rng, 60, 400), label=np.arange(400) % 2), "label", probes=["linear"])
    assert set(verdicts(report).values()) == {"undecided"}
    chosen = row(report.rows, layer=report.settings["best_layer"])
    assert chosen["score_low"] < 0.5 < chosen["score_high"]


def test_held_out_rows_change_no_weight_and_no_choice(tmp_path, rng):
    states, label = noise(rng, 3, 300), np.arange(300) % 3
    states[1, :, 0] += 2 * label
    part, fitted = np.where(np.arange(300) < 220, "Train", "TEST"), []
    for name in "ab":
        store = store_of(tmp_path / name, states, label=label, part=part)
        report = probe(store, "label", split="part")
        probes = [load_probe(store, probe=kind) for kind in ("linear", "mlp")]
        arrays = [array for found in probes for pair in found.maps for array in (*pair, found.mean)]
        fitted.append(([found.info.layer for found in probes], [array.tolist() for array in arrays]))
        assert report.counts["held_out"] == 80
        label[220:] = rng.integers(3, size=80)
        states[:, 220:] = 100 * noise(rng, 3, 80)
        states[2, 220:, 0] = 1000 * label[220:]
    assert fitted[0] == fitted[1]
