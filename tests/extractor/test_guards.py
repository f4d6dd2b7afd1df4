"""Faults that must stop a job, and conventions that are easy to get wrong."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.modeling_utils import local_torch_dtype

from layertap.extractor import Encoder, checkpoint, extract, loading, model_recipe, pictures
from layertap.extractor.building import building
from layertap.extractor.engine import Engine, Setup
from layertap.extractor.loading import Span
from layertap.extractor.packing import image_batches
from layertap.extractor.replica import LocalReplica
from layertap.extractor.stage import Stage
from layertap.store import open_store
from layertap.store.errors import InputError, ModelError, NotFoundError
from tests import samples
from tests.tiny_models import SLOT


def engine(folder):
    return Engine(Setup(model_recipe(folder), Span(0, 6), frozenset(["images", "texts"]), "cpu", 2, 256))


@pytest.mark.parametrize("name", ["gemma4", "gemma3"], ids=["tokenizer adds none", "tokenizer adds one"])
def test_there_is_exactly_one_bos_and_texts_cannot_inject_special_tokens(tiny, name):
    frontend = engine(tiny(name)).frontend
    *texts, image = [*frontend.texts(["hello", "<bos>hello <|image|>"]), frontend.image(samples.picture(0))]
    assert all(item.ids[0] == 2 and item.ids.count(2) == 1 for item in (*texts, image))
    assert SLOT not in texts[1].ids
    assert image.ids[-1] == SLOT


@pytest.mark.parametrize(("name", "moves"), [("gemma4", True), ("gemma4-small", False)])
def test_the_first_image_token_sees_the_last_only_if_the_config_says_vision(tiny, name, moves):
    found = engine(tiny(name))
    stage, item = found.stage, found.frontend.image(samples.picture(0))
    flow = stage.enter(next(image_batches([(0, item)], 1)))
    changed = flow.hidden.clone()
    changed[0, item.pooled[-1]] += 1
    before, after = (
        stage.run_block(stage.decoder.layers[0], h, stage.arguments(0, flow)) for h in (flow.hidden, changed)
    )
    assert (not torch.equal(before[0, item.pooled[0]], after[0, item.pooled[0]])) == moves


@pytest.mark.parametrize("fault", ["renamed", "reshaped"])
def test_a_checkpoint_that_lacks_a_tensor_is_refused_and_leaves_no_store(tiny, tmp_path, fault):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    key = next(key for key in tensors if "layers.4.mlp.up_proj" in key)
    tensors[key + "x" * (fault == "renamed")] = tensors.pop(key)[:-1].contiguous()
    save_file(tensors, folder / "model.safetensors")
    (tmp_path / "texts.txt").write_text("a dog")
    with pytest.raises(ModelError, match=r"layers\.4\.mlp\.up_proj"):
        extract(tmp_path / "texts.txt", tmp_path / "store", model=str(folder))
    with pytest.raises(NotFoundError):
        open_store(tmp_path / "store")
    assert extract(tmp_path / "texts.txt", tmp_path / "store", model=str(folder), layers=[4]).computed == {"texts": 1}


def test_a_stage_holds_only_its_own_tensors(tiny):
    folder = checkpoint.locate(tiny("gemma4-small"), None)
    architecture = checkpoint.read_architecture(str(folder))
    model = loading.load(folder, architecture, Span(2, 4), True, checkpoint.model_recipe(str(folder)), "cpu")
    assert {name.rsplit(".", name.count(".") - 2)[0] for name in model.state_dict()} == {
        "language_model.layers.2",
        "language_model.layers.3",
    }


def test_the_self_check_stops_a_fast_path_that_leaks(tiny, monkeypatch):
    mask = Stage._mask
    monkeypatch.setattr(
        Stage, "_mask", lambda self, kind, sees, *rest: mask(self, kind, torch.ones_like(sees).tril(), *rest)
    )
    for dtype in ("float32", "bfloat16"):
        with pytest.raises(ModelError, match="self-check failed at layer 1 on texts"):
            Encoder(model_recipe(tiny("gemma4"), dtype=dtype))


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_link_that_delivers_zeros_or_nan_stops_the_job_with_nothing_committed(tiny, tmp_path, monkeypatch, value):
    def two_stages(self, setups, init=LocalReplica.__init__):
        init(self, [replace(setups[0], span=span) for span in (Span(0, 3), Span(3, 6))])

    def run(self, batch, layers, *, hand_on, run=Stage.run):
        pooled, onward = run(self, batch, layers, hand_on=hand_on)
        if onward:
            onward.carry["hidden"] = np.full_like(onward.carry["hidden"], np.float32(value).view(np.int32))
        return pooled, onward

    monkeypatch.setattr(LocalReplica, "__init__", two_stages)
    monkeypatch.setattr(Stage, "run", run)
    (tmp_path / "texts.txt").write_text("a dog\na cat")
    with pytest.raises(ModelError, match="Layer 3 came out as zeros, NaN"):
        extract(tmp_path / "texts.txt", tmp_path / "store", model=tiny("qwen2"))  # its biases would hide zeros
    assert not open_store(tmp_path / "store")["texts"].rows_done().any()


def test_pictures_decode_as_a_viewer_shows_them():
    upright = samples.picture(0)
    exif = Image.Exif()
    exif[0x0112] = 6
    grey = np.asarray(upright.convert("L"))
    hidden = Image.new("RGBA", upright.size, (9, 9, 9, 0))
    for data, expected, tolerance in [
        (samples.encoded(upright.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0), upright, 2),
        (samples.encoded(upright.convert("CMYK"), "JPEG", quality=98), upright, 2),
        (samples.encoded(Image.fromarray(grey.astype(np.uint16) * 257)), upright.convert("L").convert("RGB"), 0),
        (samples.encoded(hidden), Image.new("RGB", upright.size, "white"), 0),
        (samples.encoded(hidden, "GIF"), Image.new("RGB", upright.size, "white"), 0),
    ]:
        assert np.abs(np.asarray(pictures.decode(data), float) - np.asarray(expected)).mean() <= tolerance


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_past_the_pixel_limit_is_refused_from_its_header():
    with pytest.raises(InputError, match="more than 160,000,000 pixels"):
        pictures.decode(samples.encoded(Image.new("1", (13_000, 13_000))))


def test_the_engine_imports_without_ray_or_zarr_and_the_store_without_torch():
    for module, absent in [("extractor.encoder", "ray zarr msgspec"), ("store.importing", "torch transformers ray")]:
        code = f"import sys, layertap.{module}; sys.exit(str(set({absent.split()}) & set(sys.modules) or '') or 0)"
        subprocess.run([sys.executable, "-c", code], check=True)


def test_a_bfloat16_model_that_loads_meanwhile_changes_no_states(tiny):
    encoder, files = Encoder(model_recipe(tiny("gemma4"))), [samples.encoded(samples.picture(0))]
    expected = encoder.images(files)["mean"]
    with local_torch_dtype(torch.bfloat16):
        assert np.array_equal(encoder.images(files)["mean"], expected)
    with ThreadPoolExecutor(1) as pool, building():
        assert not wait([waiting := pool.submit(encoder.images, files)], timeout=0.2).done
    assert np.array_equal(waiting.result()["mean"], expected)
