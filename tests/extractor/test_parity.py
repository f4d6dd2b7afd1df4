"""Each vector equals plain transformers on that row alone."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from layertap.extractor import Encoder, checkpoint, model_recipe
from layertap.extractor.encoder import Gather
from layertap.extractor.engine import Inputs, Setup
from layertap.extractor.loading import Span
from layertap.extractor.plain import PlainStage
from layertap.extractor.replica import LocalReplica
from layertap.extractor.stage import Stage
from layertap.extractor.worker import Task
from tests import reference, samples, tiny_models
from tests.reference import worst_error

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT_MODELS = [name for name in tiny_models.BUILDERS if name != "vit"]
# Lengths around the window of 8, shared prefixes, a text that is another's prefix, twins, and rows past 128 tokens.
TEXTS = [
    *(" ".join(["a"] * (tokens - 1)) for tokens in (2, 7, 8, 9, 30, 40)),
    *["a red dog sits", "a red dog", "a red dog sits", "a red cat runs on the blue square", "naïve café ☕"],
    *samples.sentences(5, longest=40),
    " ".join(samples.sentences(25)),
]
PICTURES = [samples.picture(seed) for seed in range(5)]
FILES = [samples.encoded(picture) for picture in PICTURES]


def assert_equal(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for pooling in expected:
        assert worst_error(found[pooling], expected[pooling]) < tolerance


def through_stages(recipe, cuts, group, contents, **changes):
    edges = [0, *cuts, recipe.depth]
    setups = [Setup(recipe, Span(a, b), frozenset([group]), "cpu", 2, 256) for a, b in pairwise(edges)]
    replica = LocalReplica([replace(setup, **changes) for setup in setups])
    errors = replica.start()
    task = Task(Inputs(group, dict(enumerate(contents))), frozenset(range(recipe.depth + 1)), Gather())
    by_layer = replica.submit(task).result().by_layer
    states = np.stack([by_layer[layer] for layer in range(recipe.depth + 1)], axis=1)
    return dict(zip(("mean", "last"), states)), errors


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_texts_equal_their_solo_runs(tiny, name):
    assert checkpoint.read_architecture(tiny(name)).fast == (name not in ("llava", "granite", "gpt_neox"))
    assert_equal(Encoder(model_recipe(tiny(name))).texts(TEXTS), reference.text_states(tiny(name), TEXTS))


@pytest.mark.parametrize("name", ["gemma4", "gemma4-small", "gemma3", "llava", "vit"])
def test_images_equal_their_solo_runs(tiny, name):
    assert_equal(Encoder(model_recipe(tiny(name))).images(FILES), reference.image_states(tiny(name), PICTURES))


@pytest.mark.parametrize("name", ["gemma4", "gemma4-small", "gemma3"])
@pytest.mark.parametrize("cuts", [[1], [2], [3], [4], [5], [1, 2, 3, 4, 5]])
def test_every_cut_equals_the_uncut_model(tiny, name, cuts):
    recipe = model_recipe(tiny(name))
    assert_equal(through_stages(recipe, cuts, "texts", TEXTS[:9])[0], reference.text_states(tiny(name), TEXTS[:9]))
    assert_equal(through_stages(recipe, cuts, "images", FILES[:2])[0], reference.image_states(tiny(name), PICTURES[:2]))


@pytest.mark.parametrize(
    "name", [SMOLVLM, "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-bert/bert-base-uncased"]
)
def test_real_models_equal_their_solo_runs(name):
    encoder, texts = Encoder(model_recipe(name)), TEXTS[4:11]
    assert_equal(encoder.texts(texts), reference.text_states(name, texts), 1e-3)
    if name == SMOLVLM:
        assert_equal(encoder.images(FILES[:2]), reference.image_states(name, PICTURES[:2]), 1e-3)
    reference.model.cache_clear()


def test_image_settings_are_followed(tiny):
    wide = [samples.picture(3).resize((900, 300))]
    for name, settings in [("gemma4", {"max_soft_tokens": 140}), ("gemma3", {"do_pan_and_scan": True})]:
        found = Encoder(model_recipe(tiny(name), image=settings)).images([samples.encoded(wide[0])])
        assert_equal(found, reference.image_states(tiny(name), wide, **settings))
        assert worst_error(found["mean"], reference.image_states(tiny(name), wide)["mean"]) > 1e-3


def test_changing_one_packed_text_does_not_move_another(tiny):
    encoder = Encoder(model_recipe(tiny("gemma4")))
    before, after = (encoder.texts([other, "the cat sits"])["mean"] for other in ("a red dog", "a blue man"))
    assert np.array_equal(before[:, 1], after[:, 1])
    assert not np.allclose(before[:, 0], after[:, 0])


@pytest.mark.parametrize("name", ["gemma4", "llama"])
def test_long_rows_attended_in_bands_equal_their_solo_runs(tiny, name, monkeypatch):
    monkeypatch.setattr("layertap.extractor.attention.BAND", 24)
    assert_equal(Encoder(model_recipe(tiny(name))).texts(TEXTS), reference.text_states(tiny(name), TEXTS))


def test_a_token_limit_cuts_texts_but_never_an_image(tiny):
    name = tiny("gemma4")
    encoder = Encoder(model_recipe(name, max_tokens=8))
    assert_equal(encoder.texts(TEXTS), reference.text_states(name, TEXTS, max_tokens=8))
    assert_equal(encoder.images(FILES[:1]), reference.image_states(name, PICTURES[:1]))


@pytest.mark.parametrize("name", ["gemma4", "gemma4-small"])
@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.05), ("fp8", 0.4)])
def test_reduced_precision_stays_near_float32_and_reports_its_error(tiny, name, dtype, bound):
    recipe = model_recipe(tiny(name), dtype=dtype)
    for group, contents, expected in [
        ("texts", TEXTS, reference.text_states(tiny(name), TEXTS)),
        ("images", FILES, reference.image_states(tiny(name), PICTURES)),
    ]:
        found, errors = through_stages(recipe, [3], group, contents)
        assert 1e-4 < worst_error(found["mean"][:2], expected["mean"][:2]) < bound
        assert torch.get_default_dtype() == torch.float32  # two stages have just loaded side by side
        assert {error.layer for error in errors} >= set(range(1, 7))
        assert all(error.plain_error > 0 and 0 < error.error < bound for error in errors)


@pytest.mark.slow
def test_compiled_blocks_serve_every_shape_without_recompiling(tiny):
    import torch._dynamo.utils

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    name = tiny("gemma4")
    recipe = model_recipe(name)
    assert_equal(through_stages(recipe, [], "texts", TEXTS, compiled=True)[0], reference.text_states(name, TEXTS))
    assert_equal(through_stages(recipe, [], "images", FILES, compiled=True)[0], reference.image_states(name, PICTURES))
    assert 3 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 5


@pytest.mark.parametrize("name", ["gemma4-small", "llava"])
def test_a_batch_that_runs_out_of_memory_is_split_on_any_stage(tiny, name, monkeypatch):
    def scarce(run):
        def limited(stage, batch, *arguments, **options):
            rows = 2 if isinstance(stage, Stage) and not stage.span.start else 1
            if len(batch.tokens) > rows and len(batch.paths) != 4:  # the self-check's batch has four texts
                torch.empty(2**60, dtype=torch.uint8)
            return run(stage, batch, *arguments, **options)

        return limited

    for kind in (Stage, PlainStage):
        monkeypatch.setattr(kind, "run", scarce(kind.run))
    recipe, cuts = model_recipe(tiny(name)), [4] if name != "llava" else []
    found, _ = through_stages(recipe, cuts, "texts", TEXTS, batch_tokens=4096)
    assert_equal(found, reference.text_states(tiny(name), TEXTS))
    found, _ = through_stages(recipe, cuts, "images", FILES, batch_tokens=4096)
    assert_equal(found, reference.image_states(tiny(name), PICTURES))


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_either_matrix_library_gives_the_same_states(tiny, monkeypatch, capability):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    encoder = Encoder(model_recipe(folder := tiny("gemma4")))
    assert_equal(encoder.texts(TEXTS[:9]), reference.text_states(folder, TEXTS[:9]))
    assert_equal(encoder.images(FILES[:2]), reference.image_states(folder, PICTURES[:2]))
