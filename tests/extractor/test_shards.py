"""WebDataset and Parquet shards, whose images are read in place."""

import io
import json
import tarfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from layertap.extractor import extract, intake, plan_extraction
from layertap.store import open_store
from layertap.store.errors import InputError, MismatchError
from tests import reference, samples


def image(seed):
    return samples.encoded(samples.picture(seed))


def caption(seed):
    return samples.sentences(1, seed)[0]


def tar(seeds, keys=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for seed, key in zip(seeds, keys or seeds):
            files = {
                "png": image(seed),
                "txt": caption(seed).encode(),
                "json": json.dumps({"label": seed % 3}).encode(),
            }
            for suffix, data in files.items():
                entry = tarfile.TarInfo(f"./{key:03}.{suffix}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def parquet(seeds):
    rows = [{"image": {"bytes": image(s), "path": f"{s:03}"}, "caption": caption(s), "label": s % 3} for s in seeds]
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def write_shards(folder, kind, count=4, size=3):
    for index in range(count):
        with fsspec.open(f"{folder}/{index:02}.{kind.__name__}", "wb") as file:
            file.write(kind(range(index * size, (index + 1) * size)))


def assert_holds(url, model, seeds):
    store = open_store(url)
    images, texts = store["images"], store["texts"]
    assert images.ids.tolist() == texts.column("image_id").tolist() == [f"{seed:03}" for seed in seeds]
    assert images.column("label").tolist() == [seed % 3 for seed in seeds]
    assert texts.column("text").tolist() == [caption(seed) for seed in seeds]
    expected = reference.image_states(model, [samples.picture(seed) for seed in seeds])["mean"]
    assert reference.worst_error(np.stack([images.read(layer) for layer in store.layers]), expected) < 1e-4
    assert texts.done().all()


@pytest.mark.parametrize(("kind", "pattern"), [(tar, "*.tar"), (tar, "{00..03}.tar"), (parquet, "")])
def test_shards_on_s3_give_each_image_its_own_states(tiny, bucket, kind, pattern):
    write_shards(f"{bucket}/in", kind)
    assert plan_extraction(f"{bucket}/in/{pattern}", model=tiny("gemma3")).inputs == {"images": 12, "texts": 12}
    extract(f"{bucket}/in/{pattern}", f"{bucket}/store", model=tiny("gemma3"), shard_rows=4)
    assert_holds(f"{bucket}/store", tiny("gemma3"), range(12))


def test_many_shards_are_read_by_other_processes_and_keep_their_order(tiny, tmp_path):
    write_shards(tmp_path / "in", tar, count=18, size=1)
    extract(tmp_path / "in", tmp_path / "store", model=tiny("gemma3"))
    assert_holds(tmp_path / "store", tiny("gemma3"), range(18))
    (tmp_path / "in/18.tar").write_bytes(tar([18])[:700])
    with pytest.raises(InputError, match=r"18\.tar"):
        extract(tmp_path / "in", tmp_path / "store")


def test_a_rerun_reads_only_the_shards_that_are_new_or_changed(tiny, tmp_path, monkeypatch):
    write_shards(tmp_path / "in", tar)
    assert extract(tmp_path / "in", tmp_path / "store", model=tiny("gemma3"), limit=4).computed["images"] == 4
    assert extract(tmp_path / "in", tmp_path / "store").computed["images"] == 8
    (tmp_path / "in/02.tar").write_bytes(tar([8, 7, 6]))
    (tmp_path / "in/04.tar").write_bytes(tar([12]))
    read, original = [], intake.read_input
    monkeypatch.setattr(
        intake, "read_input", lambda url, *rest, **more: read.append(Path(url).name) or original(url, *rest, **more)
    )
    assert extract(tmp_path / "in", tmp_path / "store").computed == {"images": 1, "texts": 1}
    assert sorted(read) == ["02.tar", "04.tar"]
    assert_holds(tmp_path / "store", tiny("gemma3"), range(13))
    (tmp_path / "in/04.tar").write_bytes(tar([13], keys=[12]))
    with pytest.raises(MismatchError, match="'012' is already in images"):
        extract(tmp_path / "in", tmp_path / "store")


def test_a_key_that_two_shards_use_is_refused_until_told_apart(tiny, tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.tar").write_bytes(tar([index], keys=[0]))
    options = {"model": tiny("gemma3"), "only": "images"}
    with pytest.raises(MismatchError, match=r"'000'.*\{file\}"):
        extract(tmp_path / "*.tar", tmp_path / "one", **options)
    extract(tmp_path / "*.tar", tmp_path / "two", id_prefix="{file}/", **options)
    assert open_store(tmp_path / "two")["images"].ids.tolist() == ["0.tar/000", "1.tar/000"]


@pytest.mark.parametrize("cut", [700, 2048 + len(image(0)) // 512 * 512])
def test_a_shard_that_is_cut_short_is_named(tiny, tmp_path, cut):
    (tmp_path / "a.tar").write_bytes(tar([0, 1])[:cut])
    with pytest.raises(InputError, match=r"a\.tar"):
        extract(tmp_path / "a.tar", tmp_path / "store", model=tiny("gemma3"))


def test_a_shard_rewritten_after_it_was_indexed_never_gives_another_image(tiny, tmp_path):
    write_shards(tmp_path / "in", tar, count=1)
    extract(tmp_path / "in", tmp_path / "store", model=tiny("gemma3"), layers=[1])
    (tmp_path / "in/00.tar").write_bytes(tar([2, 1, 0]))
    (tmp_path / "more.txt").write_text("a dog")
    result = extract(tmp_path / "more.txt", tmp_path / "store", layers=[2])
    assert [failure["error"].split(".tar ")[1] for failure in result.failures] == [
        "has changed since it was indexed"
    ] * 3


def test_empty_parts_are_passed_over_and_held_back_images_get_their_new_layers(tiny, tmp_path):
    write_shards(tmp_path / "in", tar, count=1)
    extract(tmp_path / "in", tmp_path / "store", model=tiny("gemma3"), layers=[1])
    for index, texts in enumerate([[], ["a dog"], [], ["a cat"]]):
        pq.write_table(pa.table({"text": pa.array(texts, pa.string())}), tmp_path / f"{index}.parquet")
    assert extract(tmp_path / "*.parquet", tmp_path / "store", layers=[2]).computed == {"images": 3, "texts": 5}


def test_a_row_for_each_caption_gives_its_embedded_image_once(tmp_path):
    pq.write_table(pa.table({"image_id": [7, 7], "image": [image(0)] * 2, "caption": ["a", "b"]}), tmp_path / "a.pq")
    dataset = intake.read_input(tmp_path / "a.pq")
    assert (dataset.images.ids, dataset.texts.owners) == (["7"], ["7", "7"])
