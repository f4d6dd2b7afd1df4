import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

from layertap.extractor import extract
from layertap.probes.verbalizer import evaluate, import_prefix, list_prefixes, train, verbalize
from layertap.probes.verbalizer.corpus import Corpus, Pool, hashes
from layertap.probes.verbalizer.fitting import Schedule
from layertap.probes.verbalizer.prefixes import load_prefix
from layertap.store import open_store
from layertap.store.errors import InputError, MismatchError, NotFoundError
from tests.tiny_models import CORPUS


class Stop(Exception):
    pass


def stop_at(step):
    def progress(done, total):
        if done == step:
            raise Stop

    return progress


def nats(report):
    return {row["input"]: row for row in report.tables.get("cross-entropy") or report.rows}


@pytest.fixture(scope="module")
def triples(tmp_path_factory, tiny):
    """Three-word texts by a tiny Llama: few enough tokens for a prefix to learn them in a moment."""
    folder, words = tmp_path_factory.mktemp("triples"), CORPUS.split()[1:7]
    (folder / "texts.txt").write_text("\n".join(map(" ".join, itertools.product(words, repeat=3))))
    extract(folder / "texts.txt", folder / "triples.zarr", model=tiny("llama"), layers=[1])
    return open_store(folder / "triples.zarr")


def test_a_prefix_learns_to_read_its_vector_and_the_model_stays_frozen(triples, backbones):
    backbone = backbones("llama")
    before = [tensor.clone() for tensor in backbone.model.parameters()]
    report = train(triples, pooling="mean", epochs=12, batch=32, lr=0.02, backbone=backbone)
    assert nats(report)["shuffled less own"]["nats_low"] > 0
    assert "The prefix reads the vector" in report.findings[-1]
    assert nats(report)["own vector"]["nats"] < nats(report)["no prefix"]["nats"]
    assert all(torch.equal(old, new) and new.grad is None for old, new in zip(before, backbone.model.parameters()))
    assert nats(evaluate(triples, k=1, max_tokens=4, backbone=backbone))["shuffled less own"]["nats_low"] > 0


def test_a_stopped_run_resumes_to_the_same_weights_and_a_finished_one_is_not_run_again(photos, trained, tmp_path):
    options, report = trained
    again = options | {"out": tmp_path, "epochs": 1, "batch": 16, "lr": 0.01}
    with pytest.raises(Stop):
        train(photos, **again, progress=stop_at(3))
    assert list_prefixes(photos, out=tmp_path) == []
    resumed = train(photos, **again, progress=stop_at(1))
    assert (resumed.counts["resumed_at_step"], resumed.rows, resumed.tables) == (3, report.rows, report.tables)
    first, second = (load_prefix(photos, None, None, None, out) for out in (options["out"], tmp_path))
    assert np.array_equal(first.projection, second.projection)
    assert np.array_equal(first.embeddings, second.embeddings)
    assert train(photos, **again, progress=stop_at(1)).name == resumed.name
    assert not list(tmp_path.glob("*/fits/*.safetensors"))


def test_a_prefix_starts_as_the_identity_and_the_scaled_embedding_of_bos(photos, backbone, tmp_path):
    report = train(photos, limit=8, epochs=1, batch=8, lr=1e-9, out=tmp_path, backbone=backbone)
    prefix = load_prefix(photos, report.settings["prefix"], None, None, tmp_path)
    bos = backbone.model.get_input_embeddings().weight[2].numpy() * 32**0.5
    np.testing.assert_allclose(prefix.projection, np.eye(32), atol=1e-6)
    np.testing.assert_allclose(prefix.embeddings, np.tile(bos, (16, 1)), atol=1e-5)
    assert "no sign" in report.findings[-1]


def test_the_rate_warms_up_for_100_steps_and_then_follows_a_cosine():
    schedule = Schedule(rows=2200, epochs=2, batch=4, lr=3e-4, seed=0)
    assert [schedule.rate(step) for step in (0, 99, 600, 1100)] == pytest.approx([3e-6, 3e-4, 1.5e-4, 0])
    assert np.bincount(np.concatenate(list(schedule.batches()))).tolist() == [2] * 2200


def test_drafts_start_from_the_plain_prefix_and_are_never_of_the_texts_own_photo(photos, trained, tmp_path):
    options = trained[0] | {"out": tmp_path}
    with pytest.raises(NotFoundError, match="verbalizer train"):
        train(photos, drafts=True, **options)
    plain = import_prefix(photos, f"{trained[0]['out']}:plain", out=tmp_path)
    report = train(photos, drafts=True, epochs=1, batch=32, **options)
    assert (report.settings["start"], report.settings["lr"]) == (plain.name, 1e-4)
    assert nats(report)["shuffled vector and draft"]["nats"] != nats(report)["shuffled vector"]["nats"]
    said = verbalize(photos, text=(gold := photos["texts"].column("text")[0]), mode="generate", k=2, **options)
    assert said.prefix.startswith("draft-L5-last")
    assert said.samples["draft"] in set(photos["texts"].column("text")) - {gold}

    scored = evaluate(photos, queries=3, k=2, **options)
    assert {"generated", "shuffled vector"} <= {row["method"] for row in scored.rows}

    corpus = Corpus(photos, 5, None)
    drafts = Pool(corpus, corpus.rows, 1000, 0).drafts(corpus, corpus.rows, corpus.read(corpus.rows))
    owners = photos["texts"].column("image_id")
    for row, draft in enumerate(drafts):
        assert draft != corpus.texts[row]
        assert draft in corpus.texts[owners != owners[row]]


def test_no_query_of_an_evaluation_shares_a_photo_with_a_training_text(photos, trained):
    options, texts = trained[0], photos["texts"]
    seen = np.isin(hashes(texts.column("text")), load_prefix(photos, None, None, None, options["out"]).seen)
    asked = [row["id"] for row in evaluate(photos, k=1, **options).tables["examples"]]
    assert seen.sum() > 60
    assert len(asked) >= 8
    assert not set(texts.column("image_id")[texts.locate(asked)]) & set(texts.column("image_id")[seen])


def test_a_prefix_is_refused_on_another_model_and_at_another_layer(photos, triples, trained):
    out = trained[0]["out"]
    with pytest.raises(MismatchError, match=r"trained on .*gemma4.*llama"):
        verbalize(triples, text="a", prefix=next(out.glob("*/prefixes/*.safetensors")))
    with pytest.raises(MismatchError, match="only layer 5"):
        verbalize(photos, text="a", prefix=f"{out}:", layer=3)


def published(path, store, width=32, **options):
    weights = {"proj.weight": torch.randn(width, width), "prefix_embeds": torch.randn(16, width).bfloat16()}
    options = {"out": Path("artifacts/nla"), "backbone": store.recipe.model, "layer": 3} | options
    torch.save({"trainable": weights, "step": 7, "val": {"greedy_cen": 0.5}, "cfg": options}, path)
    return weights


def test_a_published_checkpoint_is_used_as_its_authors_meant(photos, backbone, tmp_path):
    weights = published(file := tmp_path / "best_av.pt", photos, separator=" on ")
    info = import_prefix(photos, file, out=tmp_path)
    assert (info.layer, info.separator, info.published) == (3, " on ", True)
    said = verbalize(photos, id=photos["texts"].ids[0], prefix=file, k=1, backbone=backbone, max_tokens=40)
    context, gold = (
        [token for text in texts for token in backbone.tokenizer(text, add_special_tokens=False)["input_ids"]]
        for texts in ([said.samples["draft"], " on "], [said.gold])
    )
    vector = torch.from_numpy(photos["texts"].read(3, "last", rows=[0]))
    words = backbone.model.get_input_embeddings()(torch.tensor(context + gold))
    inputs = torch.cat([vector @ weights["proj.weight"].T, weights["prefix_embeds"].float(), words])
    logits = backbone.logits(backbone.decoder(inputs_embeds=inputs[None]).last_hidden_state[0, -len(gold) - 1 : -1])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(gold)).item()
    assert said.controls["nats_own"] == pytest.approx(expected, rel=1e-4)


def test_a_checkpoint_with_code_or_for_another_model_is_refused(photos, tmp_path):
    class Code:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for options, error, message in [
        ({"hook": Code()}, InputError, "never run"),
        ({"backbone": "google/gemma-4-31B-it"}, MismatchError, "gemma-4-31B-it"),
        ({"width": 8}, MismatchError, "width 32"),
        ({"layer": 4}, NotFoundError, "layer 4"),
        ({"inject_norm": "embed"}, InputError, "another variant"),
    ]:
        published(tmp_path / "av.pt", photos, **options)
        with pytest.raises(error, match=message):
            import_prefix(photos, tmp_path / "av.pt", out=tmp_path)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "cut.safetensors").write_bytes(b"\x09\0\0")
    with pytest.raises(InputError, match="damaged"):
        import_prefix(photos, tmp_path / "cut.safetensors", out=tmp_path)
