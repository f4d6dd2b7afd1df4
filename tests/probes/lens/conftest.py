from functools import cache

import pytest

from layertap.extractor import Backbone, extract
from layertap.probes import lens


@pytest.fixture(scope="session")
def backbone(tiny):
    return cache(lambda name: Backbone.named(tiny(name)))


@pytest.fixture(scope="session")
def corpus():
    return [
        "a red dog sits on the blue square and a small cat runs",
        "the large man runs with a woman in a green circle of the dog",
        "a cat is small and the dog is large with a red square on the model",
        "a dog",
    ]


@pytest.fixture(scope="session")
def lens_file(tiny, corpus, tmp_path_factory):
    """Of the tiny Gemma 4, at layers 1 and 3."""
    path = tmp_path_factory.mktemp("lens") / "tiny.safetensors"
    lens.fit(corpus, path, model=tiny("gemma4"), layers=[1, 3], skip=4)
    return path


@pytest.fixture(scope="session")
def text_store(tiny, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lens-store")
    (folder / "lines.txt").write_text("\n".join(corpus))
    extract(folder / "lines.txt", folder / "lines.zarr", model=tiny("gemma4"), layers=[2, 3, 6])
    return folder / "lines.zarr"
