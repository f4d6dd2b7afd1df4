"""Jacobian lenses: the fit against torch's own Jacobian, resuming, merging, and their files."""

import os
import shutil

import pytest
import torch

from layertap.extractor import Backbone
from layertap.extractor.jacobians import Jacobians
from layertap.probes import lens
from layertap.store.errors import InputError, MismatchError, NotFoundError
from tests import tiny_models


def plain_jacobian(backbone, ids, layer, skip):
    """By the definition, through the unchanged model."""
    ids = torch.tensor([ids])

    def last(states):
        seen = []
        with (
            backbone.blocks[layer].register_forward_pre_hook(lambda _, given: (states, *given[1:])),
            backbone.norm.register_forward_pre_hook(lambda _, given: seen.append(given[0])),
        ):
            backbone.model(input_ids=ids, use_cache=False)
        return seen[0][0, skip:-1].sum(0)

    states = backbone.model(input_ids=ids, output_hidden_states=True).hidden_states[layer]
    return torch.autograd.functional.jacobian(last, states)[:, 0, skip:-1].mean(1)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def same(one, other):
    one, other = lens.load_lens(one), lens.load_lens(other)
    assert sorted(one.source.hashes) == sorted(other.source.hashes)
    return max(error(matrix, other.matrices[layer]) for layer, matrix in one.matrices.items()) < 1e-5


@pytest.mark.parametrize(
    ("name", "skip"), [("gemma4", 16), ("gemma4-small", 3), ("gemma3", 9), ("llama", 0), ("gpt_neox", 16)]
)
def test_a_prompts_jacobian_equals_torchs(tiny, backbone, name, skip):
    ids = torch.randint(20, 300, (100,), generator=torch.Generator().manual_seed(0)).tolist()
    found = Jacobians(Backbone.named(tiny(name)), [0, 4])(ids, skip)
    for matrix, layer in zip(found, [0, 4]):
        assert error(matrix, plain_jacobian(backbone(name), ids, layer, skip)) < 1e-3


def test_a_bfloat16_fit_is_near_the_float32_one(tiny, backbone):
    ids = list(range(20, 50))
    (found,) = Jacobians(Backbone.named(tiny("llama"), dtype="bfloat16"), [3])(ids, 4)
    assert error(found, plain_jacobian(backbone("llama"), ids, 3, 4)) < 0.05


def test_a_lens_is_the_plain_mean_over_prompts_of_any_length(lens_file, corpus, backbone):
    model, fitted = backbone("gemma4"), lens.load_lens(lens_file)
    each = [plain_jacobian(model, [2, *model.tokenizer.encode(text)], 3, 4) for text in corpus[:3]]
    assert (list(fitted.matrices), fitted.source.prompts) == ([1, 3], 3)
    assert error(fitted.matrices[3], torch.stack(each).mean(0)) < 1e-4


def test_an_interrupted_or_timed_fit_resumes_to_the_same_lens(tiny, corpus, lens_file, tmp_path):
    def interrupt(done, _):
        if done == 2:
            raise KeyboardInterrupt

    out, options = tmp_path / "lens", {"model": tiny("gemma4"), "layers": [1, 3], "skip": 4}
    assert lens.fit(corpus, out, minutes=1e-9, **options).prompts == 1
    with pytest.raises(KeyboardInterrupt):
        lens.fit(corpus, out, progress=interrupt, **options)
    result = lens.fit(corpus * 2, out, **options)
    assert (result.resumed, result.prompts, result.too_short) == (2, 3, 2)
    assert same(out, lens_file)
    assert os.listdir(tmp_path) == ["lens"]


@pytest.mark.slow
def test_ray_workers_merge_to_the_same_lens(tiny, corpus, lens_file, tmp_path):
    workers = min(2, len(os.sched_getaffinity(0)))
    lens.fit(corpus, tmp_path / "lens", model=tiny("gemma4"), layers=[1, 3], skip=4, workers=workers)
    assert same(tmp_path / "lens", lens_file)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"skip": 5}, "--skip 4"), ({"layers": [1]}, "--layers"), ({"prompts": 2}, "would not use")],
)
def test_a_fit_with_other_settings_leaves_the_file_alone(tiny, corpus, lens_file, change, named):
    before = lens_file.read_bytes()
    with pytest.raises(MismatchError, match=named):
        lens.fit(corpus, lens_file, **{"model": tiny("gemma4"), "layers": [1, 3], "skip": 4} | change)
    assert lens_file.read_bytes() == before


def test_short_texts_are_refused_unless_joined_and_no_other_file_is_overwritten(tiny, tmp_path):
    (table := tmp_path / "short.csv").write_text("\ufeffID;Text\n" + "".join(f"{n};a red dog {n}\n" for n in range(9)))
    with pytest.raises(InputError, match="--join"):
        lens.fit(table, tmp_path / "lens", model=tiny("llama"))
    with pytest.raises(InputError, match="not a lens"):
        lens.fit(table, table, model=tiny("llama"), join=True)
    assert lens.fit(table, tmp_path / "lens", model=tiny("llama"), join=True).prompts == 1


def test_a_lens_is_refused_on_other_weights_but_follows_its_own(tiny, lens_file, tmp_path):
    with pytest.raises(MismatchError, match="was fitted on"):
        lens.read(tiny_models.build("gemma4", tmp_path / "other", seed=1), text="a dog", lens=lens_file)
    moved = shutil.copytree(tiny("gemma4"), tmp_path / "moved")
    assert lens.read(moved, text="a dog", lens=lens_file, dtype="bfloat16").layers == [1, 3, 6]


def test_a_published_lens_counts_blocks_so_its_layers_move_up_by_one(backbone, lens_file, tmp_path):
    ours = lens.load_lens(lens_file).matrices
    saved = {"J": {0: ours[1], 2: ours[3]}, "n_prompts": 1000, "source_layers": [0, 2], "d_model": 32}
    torch.save(saved, path := tmp_path / "published.pt")
    found, expected = (lens.read(backbone("gemma4"), text="a dog", lens=file) for file in (path, lens_file))
    assert found.rows == expected.rows
    assert "names no model" in found.findings[0]
    torch.save(saved | {"J": {0: torch.eye(16).half()}}, path)
    with pytest.raises(MismatchError, match="width 16"):
        lens.read(backbone("gemma4"), text="a dog", lens=path)


@pytest.mark.parametrize(
    "matrices", [{}, {0: torch.ones(2, 3)}, {0: "text"}, {0: torch.full((2, 2), torch.nan)}, {"a": torch.eye(2)}]
)
def test_a_malformed_lens_is_refused(tmp_path, matrices):
    torch.save({"J": matrices, "n_prompts": 1}, tmp_path / "bad.pt")
    with pytest.raises(InputError, match=r"bad\.pt"):
        lens.load_lens(tmp_path / "bad.pt")


def test_loading_a_lens_runs_no_pickled_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"J": {0: torch.eye(2)}, "n_prompts": 1, "extra": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match="not a lens"):
        lens.load_lens(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


def test_a_store_keeps_lenses_of_its_own_model_by_name(text_store, lens_file, corpus, tiny, tmp_path):
    store = shutil.copytree(text_store, tmp_path / "copy.zarr")
    lens.add_lens(lens_file, store, name="added")
    fitted = lens.fit(corpus, "fitted", store=store, layers=[1, 3], skip=4)
    assert lens.list_lenses(store) == ["added", "fitted"]
    assert same(fitted.out, lens_file)
    assert lens.read(store=store, ids=["lines.txt:1"], lens="added").layers == [3, 6]
    with pytest.raises(InputError, match="already has"):
        lens.add_lens(lens_file, store, name="fitted")
    with pytest.raises(NotFoundError, match="added, fitted"):
        lens.read(store=store, text="a", lens="absent")
    lens.fit(corpus, tmp_path / "other", model=tiny("llama"), skip=4, prompts=1)
    with pytest.raises(MismatchError):
        lens.add_lens(tmp_path / "other", store)
