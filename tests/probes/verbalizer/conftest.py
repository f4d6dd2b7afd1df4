from functools import cache

import pytest

from layertap.extractor import Backbone, extract
from layertap.probes.verbalizer import train
from layertap.store import open_store
from tests import samples


@pytest.fixture(scope="session")
def backbones(tiny):
    return cache(lambda name: Backbone.named(tiny(name), dtype="float32"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory, tiny):
    """40 photos with 3 captions each, by a tiny Gemma 4. Save nothing into it."""
    folder = tmp_path_factory.mktemp("verbalized")
    table = samples.pairs_file(folder, range(40), captions=3)
    extract(table, folder / "photos.zarr", model=tiny("gemma4"), layers=[3, 5])
    return open_store(folder / "photos.zarr")


@pytest.fixture(scope="session")
def backbone(backbones):
    return backbones("gemma4")


@pytest.fixture(scope="session")
def trained(photos, backbone, tmp_path_factory):
    """The options that use a briefly trained prefix, and its training report."""
    options = {"out": tmp_path_factory.mktemp("prefixes"), "backbone": backbone, "max_tokens": 12}
    return options, train(photos, epochs=1, batch=16, lr=0.01, **options)
