"""Edits in the real forward pass."""

import numpy as np
import pytest
import torch
import transformers

from layertap.extractor import Backbone, extract
from layertap.probes import Probe, intervene, load_probe, probe, report_page
from layertap.probes.classifiers.effects import Effects
from layertap.probes.classifiers.scores import Evidence
from layertap.store import open_store
from layertap.store.errors import InputError, MismatchError, ModelError, NotFoundError
from tests import samples
from tests.probes.classifiers.cases import noise, store_of, wired_store
from tests.probes.planted import row

TOKENS = ["is", "sits"]
UNUSED = "no more than random directions"


@pytest.fixture(scope="module")
def wired(tmp_path_factory):
    store = wired_store(tmp_path_factory.mktemp("wired"))
    reports = [probe(store, label, pooling="last", probes=["linear"]) for label in ("ignored", "used")]
    assert {found["score"] for report in reports for found in report.rows[:3]} == {1}
    return store, Backbone.of(store.recipe)


@pytest.mark.parametrize("options", [{}, {"method": "project"}, {"method": "push", "toward": "up"}])
def test_of_two_readable_directions_only_the_one_that_the_model_reads_is_used(wired, options):
    store, backbone = wired
    ignored, used = (
        intervene(store, label, layers=[2], tokens=TOKENS, backbone=backbone, **options)
        for label in ("ignored", "used")
    )
    assert (ignored.rows[0]["verdict"], used.rows[0]["verdict"]) == (UNUSED, "used")
    assert (used.rows[0]["probe_score"], used.rows[0]["rank"], used.rows[0]["p"]) == (1, 1, 0.05)
    assert used.rows[0]["probe_score_after"] < 0.9
    up, down = (row(used.tables["classes"], **{"class": name}) for name in ("up", "down"))
    assert down["after"] > down["logit_difference"] + 1
    assert (up["after"] > up["logit_difference"]) == ("toward" in options)
    assert "Layer 2: used" in report_page(store, used.name)


def test_the_figures_equal_a_hook_on_plain_transformers(wired):
    store, backbone = wired
    found = intervene(store, "used", layers=[1], method="project", tokens=TOKENS, prompt="on the", draws=1).rows[0]
    saved, model = (
        load_probe(store, "used", layer=1),
        transformers.AutoModelForCausalLM.from_pretrained(store.recipe.model),
    )
    tokenizer, weight = backbone.tokenizer, torch.tensor(saved.maps[0][0])
    scale = torch.tensor(store["texts"].read(1, "last", rows=saved.run.rows[: saved.run.fitted]).std(0))
    unit, divergences, changes = torch.nn.functional.normalize((weight[1] - weight[0]) * scale, dim=0), [], []
    first, second = (tokenizer(f" {word}")["input_ids"][1] for word in TOKENS)

    def erase(module, arguments, output):
        output[0, -3] -= (output[0, -3] - torch.tensor(saved.mean)) / scale @ unit * unit * scale

    for text in store["texts"].column("text")[saved.run.rows[saved.run.fitted + saved.run.validated :]]:
        ids = tokenizer(f"{text} on the", return_tensors="pt")["input_ids"]
        with torch.no_grad():
            before = model(ids).logits[0, -1].double().log_softmax(0)
            with model.model.layers[0].register_forward_hook(erase):
                after = model(ids).logits[0, -1].double().log_softmax(0)
        divergences.append(float(before.exp() @ (before - after)))
        changes.append(float((after - before)[first] - (after - before)[second]))
    assert found["kl"] == pytest.approx(np.mean(divergences), rel=1e-2)
    assert found["logit_shift"] == pytest.approx(np.abs(changes).mean(), rel=1e-2)


def test_use_is_not_claimed_on_too_few_draws_or_for_a_probe_that_reads_nothing(wired):
    store, backbone = wired
    few = intervene(store, "used", layers="all", tokens=TOKENS, draws=3, backbone=backbone)
    assert [(found["layer"], found["verdict"]) for found in few.rows] == [(layer, "undecided") for layer in range(4)]
    coins = dict(zip(store["texts"].ids, np.random.default_rng(0).integers(2, size=200).tolist()))
    probe(store, "coin", labels=coins, probes=["linear"])
    assert intervene(store, backbone=backbone).rows[0]["verdict"] != "used"


def test_use_is_not_claimed_for_a_label_that_its_confound_explains(wired):
    store, backbone = wired
    probe(
        store,
        "copy",
        labels=dict(zip(store["texts"].ids, store["texts"].column("used"))),
        confound="used",
        pooling="last",
        probes=["linear"],
    )
    (found,) = intervene(store, "copy", layers=[2], tokens=TOKENS, backbone=backbone).rows
    assert (found["p"], found["verdict"]) == (0.05, "undecided")


def test_trying_many_layers_does_not_find_use_by_chance():
    rng, evidence, claims = np.random.default_rng(0), Evidence(np.arange(12), 20), 0
    for _ in range(60):
        tried = [
            Effects(np.repeat(1 + rng.random((21, 1)), 12, 1) + rng.random((21, 12)) / 100, None, evidence)
            for _ in range(20)
        ]
        claims += any(layer.row(True, tried)["verdict"] == "used" for layer in tried)
    assert claims <= 8  # judged one by one, some layer would pass in about 38 of them


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": ["is", "zebras"]}, "'zebras' is not one token"),
        ({"tokens": ["is"]}, "two different tokens"),
        ({"method": "push"}, "--toward"),
        ({"method": "push", "toward": "left"}, "choose from down, up"),
        ({"strength": 2}, "--method push"),
        ({"label": "text"}, "no probe 'linear' of 'text'. It has probes of"),
        ({"layers": [9]}, "no probed layer 9"),
        ({"prompt": "a " * 300}, "the limit is 256"),
    ],
)
def test_bad_options_are_named(wired, options, message):
    with pytest.raises((InputError, NotFoundError), match=message):
        intervene(wired[0], **{"label": "used", "backbone": wired[1]} | options)


def test_imported_states_have_no_model_to_run(tmp_path):
    store = store_of(tmp_path / "s", noise(np.random.default_rng(0), 1, 60), label=np.arange(60) % 2)
    probe(store, "label", probes=["linear"])
    with pytest.raises(ModelError, match="imported"):
        intervene(store)


def spy_on_states(monkeypatch):
    """Collects the pooled states that the saved probe is shown: unedited, then edited."""
    seen, real = [], Probe.outputs
    monkeypatch.setattr(Probe, "outputs", lambda self, states: seen.append(states) or real(self, states))
    return seen


def assert_edits_the_stored_states(store, seen, **options):
    for layer in store.layers:
        seen.clear()
        found = intervene(store, layers=[layer], method="project", draws=1, limit=10, **options).rows[0]
        saved = load_probe(store, layer=layer)
        before, after = seen
        distances = np.linalg.norm(before[:, None] - store[saved.run.on].read(layer), axis=2)
        assert distances.min(1).max() < 1e-3
        assert np.allclose(np.ptp(saved.outputs(after) - saved.maps[0][1], axis=1), 0, atol=1e-3)
        assert found["kl"] > 0 or layer == store.recipe.depth


def test_a_words_own_tokens_are_edited(tmp_path, tiny, monkeypatch):
    blocks = [
        "\n".join(
            f"{at}\t{word}s\t_\t{'AB'[len(word) % 2]}\t_\t_\t0\t_\t_\t_" for at, word in enumerate(text.split(), 1)
        )
        for text in samples.sentences(40)
    ]
    (tmp_path / "bank.conllu").write_text("\n\n".join(blocks))
    extract(tmp_path / "bank.conllu", tmp_path / "s.zarr", model=tiny("gemma4-small"), layers=[2, 6])
    store, seen = open_store(tmp_path / "s.zarr"), spy_on_states(monkeypatch)
    assert "selectivity" in probe(store, "upos", confound="length", probes=["linear"]).rows[0]
    for at in ("word", "end"):
        assert_edits_the_stored_states(store, seen, at=at)


def test_an_images_slots_are_edited_and_a_changed_file_is_refused(tmp_path, tiny, monkeypatch):
    table = samples.pairs_file(tmp_path, range(45), captions=1)
    extract(table, tmp_path / "s.zarr", model=tiny("gemma4"), layers=[1])
    store, seen = open_store(tmp_path / "s.zarr"), spy_on_states(monkeypatch)
    assert probe(store, "label", probes=["linear"]).settings["on"] == "images"
    assert_edits_the_stored_states(store, seen, prompt="a red circle")
    samples.picture(99).save(store["images"].column("source")[load_probe(store).run.rows[-1]])
    with pytest.raises(MismatchError, match="has changed"):
        intervene(store, draws=1)
