"""`extract` in one process: resuming, appending, refusing and repairing."""

import io
import shutil

import fsspec
import numpy as np
import pytest
import xarray
from PIL import Image

from layertap.extractor import Encoder, extract, plan_extraction
from layertap.store import info, open_store, verify
from layertap.store.errors import InputError, MismatchError, NotFoundError, PlanError
from tests import reference, samples, tiny_models
from tests.store.test_contract import damage


def assert_whole(url, model, folder):
    """Every row at every stored layer equals its solo run."""
    store = open_store(url)
    expected = {
        "images": reference.image_states(model, [folder / id_ for id_ in store["images"].ids]),
        "texts": reference.text_states(model, store["texts"].column("text")),
    }
    for name, by_pooling in expected.items():
        data = xarray.open_zarr(str(url), group=name)
        assert set(data.status.values) == {"ok"}
        for pooling, states in by_pooling.items():
            assert reference.worst_error(data[pooling].values[store.layers], states[store.layers]) < 1e-4
    assert verify(url).ok


@pytest.fixture
def job(tiny, tmp_path):
    table = samples.pairs_file(tmp_path / "data", range(5))

    def run(source=table, store=tmp_path / "store", **options):
        return extract(source, store, **{"model": tiny("gemma4"), "shard_rows": 4} | options)

    run.data, run.store, run.model = tmp_path / "data", tmp_path / "store", tiny("gemma4")
    return run


def test_appends_and_new_layers_compute_only_what_is_missing(job, place):
    assert job(store=place, layers="1,3").computed == {"images": 5, "texts": 10}
    first = open_store(place)
    kept = first["texts"].read(3)
    again = job(store=place, layers="1,3")
    assert (again.computed, again.version) == ({}, first.version)

    more = samples.pairs_file(job.data, range(4, 7), "more.csv")
    appended = extract(more, place)  # the model, recipe and layers are the store's
    assert (appended.computed, appended.layers) == ({"images": 2, "texts": 6}, [1, 3])
    assert extract(more, place, layers=[0, 6]).computed == {"images": 7, "texts": 16}
    assert open_store(place).layers == [0, 1, 3, 6]
    assert np.array_equal(open_store(place)["texts"].read(3, rows=slice(10)), kept)
    assert list(open_store(place)["images"].column("label")) == [0, 1, 2, 0, 1, 2, 0]
    assert_whole(place, job.model, job.data)
    assert info(place).libraries[0].keys() >= {"transformers", "torch"}


def test_bad_rows_are_listed_the_rest_stay_aligned_and_a_rerun_retries_just_those(job):
    good = {name: (job.data / name).read_bytes() for name in ("1.png", "2.png", "4.png")}
    (job.data / "1.png").write_bytes(samples.encoded(samples.picture(1), "JPEG")[:900])
    (job.data / "2.png").write_bytes(b"")
    (job.data / "4.png").unlink()
    with open(table := job.data / "pairs.csv", "a") as file:
        file.write("0.png,,0\n")
    result = job()
    errors = {failure["id"]: failure["error"] for failure in result.failures}
    assert list(errors) == [*good, "pairs.csv:12"]
    for error, words in zip(errors.values(), ["cannot be decoded", "is empty", "does not exist", "text is empty"]):
        assert words in error
    data = xarray.open_zarr(job.store, group="images")
    assert list(data.status.values) == ["ok", "failed", "failed", "ok", "failed"]
    assert np.isnan(data["mean"][:, [1, 2, 4]]).all()

    for name, content in good.items():
        (job.data / name).write_bytes(content)
    table.write_text(table.read_text().replace("0.png,,0", "0.png,a dog,0"))
    repaired = job()
    assert (repaired.computed, repaired.failures) == ({"images": 3, "texts": 1}, [])
    assert_whole(job.store, job.model, job.data)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"prompt": "What?"}, "prompt is 'Describe this image.' in the store but 'What\\?' here"),
        ({"dtype": "bfloat16"}, "dtype is 'float32'"),
        ({"max_tokens": 9}, "max_tokens is 512"),
        ({"image_options": {"max_soft_tokens": 140}}, "image.max_soft_tokens is 70"),
        ({"shard_rows": 8}, "--shard-rows 4"),
    ],
)
def test_another_recipe_is_refused_naming_what_differs(job, options, named):
    version = job().version
    with pytest.raises(MismatchError, match=named):
        job(**options)
    assert info(job.store).version == version


def test_other_weights_under_the_same_name_are_refused_but_a_moved_model_is_not(job, tmp_path):
    job()
    moved = shutil.copytree(job.model, tmp_path / "moved")
    assert job(model=str(moved)).recipe.model == str(moved)
    tiny_models.build("gemma4", moved, seed=1)
    with pytest.raises(MismatchError, match="weights is"):
        job(model=str(moved))
    with pytest.raises(MismatchError, match="weights is"):
        Encoder(info(job.store).recipe)


def test_a_known_id_with_other_content_is_refused_but_moved_files_are_not(job, tmp_path):
    job()
    moved = shutil.copytree(job.data, tmp_path / "moved")
    version = job(moved / "pairs.csv").version
    assert open_store(job.store)["images"].column("source")[0] == str(moved / "0.png")
    samples.picture(9).save(moved / "3.png")
    with pytest.raises(MismatchError, match=r"'3\.png' is already in images.*different bytes"):
        job(moved / "pairs.csv")
    (job.data / "pairs.csv").write_text("image,caption\n0.png,changed")
    with pytest.raises(MismatchError, match=r"'pairs.csv:2' is already in texts.*'changed'"):
        job(only="texts")
    assert info(job.store).version == version


def test_a_file_changed_since_cannot_mix_into_a_new_layer(job):
    job(layers=[1])
    samples.picture(9).save(job.data / "3.png")
    result = job(samples.pairs_file(job.data, [5], "more.csv"), layers=[2])
    assert [(failure["id"], "has changed" in failure["error"]) for failure in result.failures] == [("3.png", True)]
    assert list(open_store(job.store)["images"].done(2)) == [True, True, True, False, True, True]


def test_a_rerun_repairs_what_verify_named(job):
    job()
    pack = next((job.store / "_layertap/thumbnails").iterdir()).name
    for key, how in [
        ("texts/last/c/2/1/0", "damaged"),
        ("texts/text/c/0", "missing"),
        (f"_layertap/thumbnails/{pack}", "damaged"),
    ]:
        damage(str(job.store), key, how)
    assert len(verify(job.store).rows) == 3
    assert job().computed["texts"] == 4
    assert_whole(job.store, job.model, job.data)


def test_thumbnails_are_kept_unless_turned_off(job, tmp_path):
    job()
    thumbnail = Image.open(io.BytesIO(open_store(job.store)["images"].thumbnail("3.png")))
    assert np.abs(np.asarray(thumbnail, float) - np.asarray(samples.picture(3))).mean() < 8
    job(store=tmp_path / "bare", thumbnails=False)
    with pytest.raises(NotFoundError):
        open_store(tmp_path / "bare")["images"].thumbnail("3.png")


def test_truncated_texts_are_counted_and_marked(job):
    (job.data / "t.txt").write_text("a dog\n" + "a dog " * 20)
    assert job(job.data / "t.txt", max_tokens=8).collections["texts"].truncated == 1
    assert list(open_store(job.store)["texts"].column("truncated")) == [False, True]


def test_a_text_model_takes_the_texts_of_a_paired_input_and_says_so(job, tiny):
    result = job(model=tiny("llama"))
    assert (result.computed, "does not read images" in result.notes[0]) == ({"texts": 10}, True)


def test_inputs_and_images_can_be_on_s3(job, bucket):
    fsspec.filesystem("s3", skip_instance_cache=True).put(str(job.data), f"{bucket}/data", recursive=True)
    assert job(f"{bucket}/data/pairs.csv").computed == {"images": 5, "texts": 10}
    assert job(f"{bucket}/data/pairs.csv").computed == {}
    assert_whole(job.store, job.model, job.data)


def test_reduced_precision_states_keep_ten_mantissa_bits(job):
    job(dtype="bfloat16")
    store = open_store(job.store)
    stored = store["texts"].read(4)
    assert not (stored.view(np.uint32) & (2**13 - 1)).any()
    assert reference.worst_error(stored, Encoder(store.recipe).texts(store["texts"].column("text"))["mean"][4]) < 0.02


def test_a_malformed_input_fails_before_the_model_is_looked_at(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{')
    with pytest.raises(InputError, match="line 2"):
        extract(tmp_path / "a.jsonl", tmp_path / "store", model="/no/such/model")


@pytest.mark.parametrize(
    ("options", "message"), [({"layers": "7"}, "0 to 6"), ({"stages": 7}, "1 to 6"), ({"dtype": "float16"}, "overflow")]
)
def test_impossible_options_are_refused(job, options, message):
    with pytest.raises(InputError, match=message):
        job(**options)


def test_the_31b_model_is_planned_from_its_config_alone(job, tmp_path):
    from benchmarks.gemma4_shape import config

    config().save_pretrained(tmp_path / "31b")

    def plan(**options):
        return plan_extraction(job.data / "pairs.csv", model=str(tmp_path / "31b/config.json"), **options)

    small = plan(gpus=4, gpu_memory=24)
    assert (small.stages, small.replicas, small.dtype) == (4, 1, "bfloat16")
    assert [row["first_layer"] for row in small.rows] == [0, *(row["last_layer"] + 1 for row in small.rows[:-1])]
    assert sum(row["weights_gb"] for row in small.rows) == pytest.approx(62.5, abs=0.1)
    assert all(row["memory_gb"] < 24 and abs(row["work"] - 0.25) < 0.02 for row in small.rows)
    assert small.store_bytes == pytest.approx(25 * 61 * 5376 * 2, rel=0.01)
    assert [
        (p.stages, p.replicas) for p in (plan(gpus=8, gpu_memory=80), plan(gpus=4, gpu_memory=24, layers="4,12"))
    ] == [(1, 8), (1, 4)]
    with pytest.raises(PlanError, match="cannot hold the model"):
        plan(gpus=2, gpu_memory=24)
