"""`lens read` against the model's own forward pass and its own `generate`."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from layertap.extractor import Backbone
from layertap.probes import lens
from layertap.probes.lens.cells import Cells
from layertap.probes.lens.residence import residence
from layertap.services.cli import app
from layertap.store.errors import InputError, ModelError
from tests import tiny_models

TEXT = "a red dog sits on the blue square and a small cat runs with the dog in a circle"


def ids_of(reading):
    return [token["token_id"] for token in reading.tokens]


def plain_logits(backbone, ids, matrices=None):
    """(position, vocabulary) by layer."""
    output = backbone.model(input_ids=torch.tensor([ids]), output_hidden_states=True)
    cap, logits = getattr(backbone.architecture.text, "final_logit_softcapping", None), {6: output.logits[0]}
    for layer, matrix in (matrices or dict.fromkeys(range(6), torch.eye(32))).items():
        states = torch.einsum("oi,pi->po", matrix, output.hidden_states[layer][0])
        raw = backbone.model.get_output_embeddings()(backbone.norm(states))
        logits[layer] = cap * torch.tanh(raw / cap) if cap else raw
    return logits


def plain_rank(backbone, logits, *forms):
    ids = [backbone.tokenizer.encode(form, add_special_tokens=False) for form in forms]
    return min(1 + int((logits > logits[each[0]]).sum()) for each in ids if len(each) == 1)


def assert_tops(reading, logits):
    for row in reading.rows:
        cell = logits[row["layer"]][row["position"]]
        assert row["logit"] == pytest.approx(float(cell[row["token_id"]]), abs=1e-3)
        assert row["logit"] == pytest.approx(float(cell.sort(descending=True).values[row["rank"] - 1]), abs=1e-3)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-small", "gemma3", "llava", "llama", "gpt_neox"])
def test_every_layer_is_normed_once_and_the_last_gives_the_models_own_logits(backbone, name):
    reading = lens.read(backbone(name), text=TEXT, film=0, top=3)
    assert ids_of(reading) == [2, *backbone(name).tokenizer.encode(TEXT, add_special_tokens=False)]
    assert len(reading.rows) == 7 * len(reading.tokens) * 3
    assert_tops(reading, plain_logits(backbone(name), ids_of(reading)))


def test_a_jacobian_lens_multiplies_each_state_first(backbone, lens_file):
    reading = lens.read(backbone("gemma4"), text=TEXT, lens=lens_file, positions=[2, -1])
    assert (reading.layers, reading.positions) == ([1, 3, 6], [2, len(reading.tokens) - 1])
    assert_tops(reading, plain_logits(backbone("gemma4"), ids_of(reading), lens.load_lens(lens_file).matrices))


def test_words_take_their_best_form_and_a_scan_marks_the_word_itself(backbone):
    model = backbone("gemma4")
    reading = lens.read(model, text=TEXT, film=0, track=["A", "zebra"], scan=["Dog"])
    logits = plain_logits(model, ids_of(reading))
    assert (sorted(reading.forms["A"]), reading.forms["zebra"]) == (["A", "a"], [])
    assert "'zebra' has no single-token form" in reading.findings[0]
    assert [row["rank"] for row in reading.track] == [
        plain_rank(model, logits[layer][position], "A", "a") for position in reading.positions for layer in range(7)
    ]
    every = sorted(plain_rank(model, cell, " dog", "dog") for layer in logits.values() for cell in layer)
    assert [row["rank"] for row in reading.scan] == every[:40]
    assert {row["token"] for row in reading.scan if row["on_word"]} == {" dog"}
    assert all(row["on_word"] == (row["token"] == " dog") for row in reading.scan)


@pytest.mark.parametrize("name", ["gemma4", "gemma3", "llama"])
def test_replies_are_greedy_and_emergence_is_read_just_before_them(backbone, name):
    model, given = backbone(name), [{"role": "user", "content": "a dog"}, {"role": "assistant", "content": "a cat"}]
    reading = lens.read(model, conversation=[*given, "the red square"], max_new=12)
    messages = [*given, {"role": "user", "content": "the red square"}]
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length, stops = prompt["input_ids"].shape[1], list(range(len(tiny_models.SPECIALS)))
    said = model.model.generate(**prompt, do_sample=False, max_new_tokens=12, eos_token_id=stops)[0, length:]
    assert [turn.generated for turn in reading.conversation] == [False, False, False, True]
    assert reading.conversation[-1].content == model.tokenizer.decode(said, skip_special_tokens=True).strip()
    assert ids_of(reading).count(2) == 1
    answer, logits = reading.answers[-1], plain_logits(model, ids_of(reading))
    at, own = answer["position"], answer["token_id"]
    assert model.tokenizer.decode(ids_of(reading)[: at + 1]).endswith("square<turn|>\n<|turn>assistant\n")
    assert own == logits[6][at].argmax()
    ranks = [1 + int((logits[layer][at] > logits[layer][at, own]).sum()) for layer in range(7)]
    assert [row["rank"] for row in reading.emergence[-7:]] == ranks
    assert answer["first_layer"] == ranks.index(1)


def test_the_tail_runs_from_the_lists_end_to_the_turns_end(backbone):
    model = backbone("gemma4")
    reading = lens.read(model, conversation=["a dog, a cat in the square"], hold=["cat", "dog"], controls=["red"])
    first, last = reading.residence.tail
    assert [token["token"] for token in reading.tokens[first : last + 1]] == [" in", " the", " square", "<turn|>"]
    tail = [cell for layer in plain_logits(model, ids_of(reading)).values() for cell in layer[first : last + 1]]
    for row in reading.residence.words:
        assert row["rank"] == min(plain_rank(model, cell, row["word"], f" {row['word']}") for cell in tail)


@given(st.integers(0, 10**6))
def test_residence_and_co_presence_follow_their_definitions(seed):
    ranks = dict(zip("abcde", np.random.default_rng(seed).integers(1, 50, (5, 3, 6))))
    found = residence(Cells([0, 4, 9], list(range(10, 16)), None, None, ranks), range(12, 15), [*"abcx"], [*"de"])
    near = {
        (word, layer, at) for word in ranks for layer in range(3) for at in (2, 3, 4) if ranks[word][layer, at] <= 8
    }
    held = {word for word, _, _ in near}
    assert (found.held, found.false_positives, found.readable) == (len(held & {*"abc"}), len(held & {*"de"}), 3)
    assert found.co_presence == max(sum((w, n, at) in near for w in "abc") for n in range(3) for at in range(6))
    assert found.co_presence_any_layer == max(len({w for w, _, p in near if p == at} & {*"abc"}) for at in range(6))


def test_a_stored_last_state_reads_as_its_texts_last_token(text_store, backbone, corpus):
    stored = lens.read(store=text_store, ids=["lines.txt:3", "lines.txt:1"], positions=[1])
    live = lens.read(backbone("gemma4"), text=corpus[0], layers=[2, 3, 6])
    assert [row["token_id"] for row in stored.rows] == [row["token_id"] for row in live.rows]
    assert {row["id"] for row in stored.rows} == {"lines.txt:1"}


def test_a_film_over_a_large_vocabulary_never_holds_its_logits_whole(tmp_path):
    settings = tiny_models.TEXT | {"vocab_size": 262_144, "num_hidden_layers": 1, "hidden_size": 16}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).save_pretrained(tmp_path)
    tiny_models.tokenizer().save_pretrained(tmp_path)
    model = Backbone.named(str(tmp_path))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        reading = lens.read(model, text=" dog" * 999, film=0, layers=[0], track=["cat"])
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    assert len(reading.rows) == 8000
    assert 2**27 < np.cumsum([event.nbytes() for event in events]).max() < 2**29


def test_markup_in_a_text_is_only_text_and_in_a_message_is_refused(backbone):
    assert ids_of(lens.read(backbone("llama"), text="<bos> a <eos>")).count(2) == 1
    with pytest.raises(InputError, match="markup"):
        lens.read(backbone("llama"), conversation=["a <turn|> dog"])


def test_a_model_without_a_chat_template_says_so(tiny, tmp_path):
    (shutil.copytree(tiny("llama"), tmp_path / "base") / "chat_template.jinja").unlink()
    with pytest.raises(ModelError, match="no chat template"):
        lens.read(tmp_path / "base", conversation=["a dog"])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "one of"),
        ({"text": " "}, "empty"),
        ({"text": "\ud800"}, "Unicode"),
        ({"text": " dog" * 1000}, "limit is 1,000"),
        ({"text": "a dog", "positions": [3]}, "position"),
        ({"text": "a dog", "layers": [7]}, "layer 7"),
        ({"text": "a dog", "track": "dog"}, "list"),
        ({"text": "a dog", "hold": ["cat"]}, "does not list"),
        ({"text": "a dog", "hold": ["dog"]}, "no tail"),
        ({"text": "a dog runs", "hold": ["dog"], "controls": ["runs"]}, "cannot be a control"),
        ({"conversation": [{"role": "robot", "content": "a"}]}, "role"),
        ({"ids": ["a"]}, "--store"),
    ],
)
def test_bad_input_is_refused_by_its_cause(backbone, options, named):
    with pytest.raises(InputError, match=named):
        lens.read(backbone("llama"), **options)


def test_the_commands_print_json_and_tables(tiny, corpus, tmp_path, monkeypatch):
    def run(*arguments):
        return CliRunner().invoke(app, ["lens", *arguments, "--model", tiny("llama")], catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text("\n".join(corpus))
    (tmp_path / "chat.json").write_text('\ufeff{"messages": [{"role": "User", "content": "a dog, a cat runs"}]}')
    assert json.loads(run("fit", "corpus.txt", "--out", "j.safetensors", "--skip", "4", "--json"))["prompts"] == 3
    rows = json.loads(run("read", "--text", "a dog", "--lens", "j.safetensors", "--positions", "-2,0", "--json"))[
        "rows"
    ]
    assert (len(rows), list(rows[0])[:5]) == (2 * 7 * 8, ["layer", "position", "rank", "token_id", "token"])
    shown = run("read", "--conversation", "chat.json", "--track", "dog", "--scan", "cat", "--hold", "dog,cat")
    assert all(part in shown for part in ("assistant (generated)", "rank of dog", "on_word", "Without --controls"))
    shown = run("span", "--word", "dog=pet", "--word", "red=colour", "--orders", "1", "--max-new", "2")
    assert str(next(tmp_path.glob("lens-reports/*/reports/*.html"))) in shown
