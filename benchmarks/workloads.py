"""Seeded inputs that the code was not tuned on, and the plain programs that layertap is set beside."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
from PIL import Image

from layertap.store import import_states

_WORDS = (
    "the a of and in on with near two old red wet small dog horse child woman river street market train window "
    "runs waits carries looks jumps sells paints under behind yesterday quickly photograph committee 1987 naïve"
)
_PHOTO_SHAPES = [(4000, 3000), (3000, 4000), (3464, 3464), (6000, 2000)]


def texts(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(_WORDS.split(), length)) for length in lengths]


def text_file(path, lengths):
    path.write_text("\n".join(texts(lengths)))
    return str(path)


def photo_folder(folder, count):
    folder.mkdir()
    for index in range(count):
        cells = np.random.default_rng(index).integers(256, size=(300, 300, 3), dtype=np.uint8)
        Image.fromarray(cells).resize(_PHOTO_SHAPES[index % 4], Image.Resampling.BILINEAR).save(folder / f"{index}.jpg")
    return str(folder)


def pairs_store(url, count, layers, width, recipe=None):
    """Pairs that share 32 hidden factors, with a label of five classes that follows them."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((count, 32), np.float32)

    def states():
        mixed = factors @ rng.standard_normal((len(layers), 32, width), np.float32)
        return mixed + 8 * rng.standard_normal(mixed.shape, np.float32) + 3

    ids = np.array([f"i{row}" for row in range(count)])
    arrays = {"layer": np.array(layers), "images/id": ids, "images/mean": states(), "texts/image_id": ids}
    arrays |= {"texts/id": np.char.add("t", ids), "texts/text": np.array(texts([10] * count))}
    arrays |= {"texts/mean": (mean := states()), "texts/last": mean}
    import_states(arrays | {"texts/label": np.char.add("c", factors[:, :5].argmax(1).astype(str))}, url, recipe=recipe)
    return url


def plain_extract(source, url, model, max_tokens=512, block_rows=None):
    """The best plain loop, over the whole input, and then an .npy for each block, written on threads."""
    import transformers as tf

    from benchmarks.baselines import Loops

    network = tf.AutoModelForImageTextToText.from_pretrained(model, dtype="float32")
    loops = Loops(network, tf.AutoProcessor.from_pretrained(model), max_tokens)
    if Path(source).is_dir():
        parts, _ = loops.plain_images(sorted(Path(source).iterdir()), 1)
    else:
        parts, _ = loops.plain_texts(Path(source).read_text().splitlines(), 16 if max_tokens <= 512 else 1)
    states = np.concatenate(parts, axis=1)

    def write(start):
        np.save(buffer := io.BytesIO(), states[:, start : start + size])
        fs.pipe_file(f"{path}/{start}.npy", buffer.getvalue())

    (fs, path), size = fsspec.url_to_fs(url), block_rows or states.shape[1]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(0, states.shape[1], size)))


def _open(url, group):
    import xarray

    return xarray.open_zarr(url, group=group, chunks=None, zarr_format=3)


def stock_info(url):
    return [np.unique(_open(url, group)["status"].values, return_counts=True) for group in ("images", "texts")]


def stock_read_everything(url, layers):
    for group, array in (("images", "mean"), ("texts", "mean"), ("texts", "last")):
        assert np.isfinite(_open(url, group)[array].isel(layer=layers).values).all()


def stock_lookup(url, ids):
    images = _open(url, "images")
    return images["mean"].isel(row=np.flatnonzero(np.isin(images["id"].values, ids))).values


def stock_search(url, layer):
    query, gallery = (_open(url, group)["mean"][layer].values for group in ("images", "texts"))
    gallery = gallery - gallery.mean(0)
    return np.argsort(gallery @ (query[0] - query.mean(0)) / np.linalg.norm(gallery, axis=1))[-10:]


def plain_lens(model, text):
    import torch
    import transformers as tf

    network = tf.AutoModelForImageTextToText.from_pretrained(model, dtype="float32")
    with torch.no_grad():
        tokens = tf.AutoTokenizer.from_pretrained(model)(text, return_tensors="pt")
        states = network.model(**tokens, output_hidden_states=True).hidden_states
        last = torch.stack([state[0, -1] for state in states])
        return network.lm_head(network.model.text_model.norm(last)).topk(8).indices
