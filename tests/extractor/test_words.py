"""CoNLL-U words, and the random-weights control."""

import numpy as np
import pytest
import torch

from layertap.extractor import extract
from layertap.extractor.inputs import read_input
from layertap.store import open_store
from layertap.store.errors import InputError, MismatchError
from tests import reference, samples


def line(index, form, upos="_", misc="_"):
    return "\t".join([index, form, "_", upos, "_", "_", "0" if upos != "_" else "_", "_", "_", misc])


CONLLU = "\n".join(
    [
        "# sent_id = a",
        "# text = The dog can't  run.",
        line("1", "The", "DET"),
        line("2", "dog", "NOUN"),
        line("3-4", "can't"),
        line("3", "ca", "AUX"),
        line("4", "n't", "PART"),
        line("4.1", "elided"),
        line("5", "run", "VERB", "SpaceAfter=No"),
        line("6", ".", "PUNCT"),
        "",
        line("1-2", "du"),
        line("1", "de", "ADP"),
        line("2", "le", "DET"),
        line("3", "café", "NOUN", "SpaceAfter=No"),
        line("4", "☕", "SYM"),
    ]
)
SURFACES = ["The", "dog", "ca", "n't", "run", ".", "du", "du", "café", "☕"]


@pytest.fixture
def treebank(tmp_path):
    (tmp_path / "bank.conllu").write_text(CONLLU)
    return tmp_path / "bank.conllu"


def states(store, group="words"):
    return np.stack([store[group].read(layer) for layer in store.layers])


@pytest.mark.parametrize("saved", [CONLLU, "\ufeff\n" + CONLLU.replace("\n", "\r\n") + "\r\n\r\n\r\n"])
def test_each_word_is_placed_in_its_sentence(treebank, saved):
    treebank.write_bytes(saved.encode())
    dataset = read_input(treebank)
    words = dataset.words
    assert dataset.texts.contents == ["The dog can't  run.", "du café☕"]
    assert [text[a:b] for text, a, b in zip(words.contents, words.columns["start"], words.columns["end"])] == SURFACES
    assert words.columns["word"][6:8] == ["de", "le"]
    assert (words.ids[3], words.owners[3], words.columns["upos"][3]) == ("a:4", "a", "PART")


def test_a_malformed_line_is_named(treebank):
    treebank.write_text(CONLLU.replace("2\tdog\t", "2 dog "))
    with pytest.raises(InputError, match=r"bank\.conllu, line 4"):
        read_input(treebank)


@pytest.mark.parametrize("name", ["gemma4", "gpt_neox"])
def test_a_word_is_the_mean_of_its_tokens_in_its_sentence(tiny, treebank, tmp_path, name):
    extract(treebank, tmp_path / "store", model=tiny(name), shard_rows=4)
    store, expected = open_store(tmp_path / "store"), []
    for text, start, end in zip(*map(store["words"].column, ("text", "start", "end"))):
        encoded = reference.tokenizer(tiny(name))(text, add_special_tokens=False)
        characters = [set(range(*encoded.token_to_chars(at))) for at in range(len(encoded.input_ids))]
        own = [at for at, covered in enumerate(characters, 1) if covered & set(range(start, end))]
        expected.append(reference.hidden(tiny(name), input_ids=torch.tensor([[2, *encoded.input_ids]]))[:, own].mean(1))
    assert reference.worst_error(states(store), np.stack(expected, 1)) < 1e-4
    assert extract(treebank, tmp_path / "store").computed == {}


def test_a_word_past_the_token_limit_fails_instead_of_being_cut(tiny, treebank, tmp_path):
    result = extract(treebank, tmp_path / "store", model=tiny("llama"), max_tokens=6, only="words")
    assert {"collection": "words", "id": "a:6", "error": "the word lies past --max-tokens"} in result.failures
    assert open_store(tmp_path / "store")["words"].column("status")[0] == "ok"


@pytest.mark.parametrize("name", ["gemma4-small", "gpt_neox"])
def test_random_weights_are_the_same_however_much_is_loaded_and_never_pass_for_trained(tiny, tmp_path, name):
    (source := tmp_path / "texts.txt").write_text("\n".join(samples.sentences(4)))
    extract(source, tmp_path / "trained", model=tiny(name), layers=[2])
    extract(source, tmp_path / "shallow", model=tiny(name), layers=[2], random_weights=True)
    extract(source, tmp_path / "deep", model=tiny(name), random_weights=True)
    trained, shallow, deep = (open_store(tmp_path / n)["texts"].read(2) for n in ("trained", "shallow", "deep"))
    assert reference.worst_error(shallow, deep) < 1e-5
    assert reference.worst_error(shallow, trained) > 0.5
    assert extract(source, tmp_path / "shallow", layers=[3]).recipe.weights == "random"
    with pytest.raises(MismatchError, match="weights is 'random' in the store"):
        extract(source, tmp_path / "deep", model=tiny(name))
