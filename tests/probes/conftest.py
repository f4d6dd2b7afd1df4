import pytest

from layertap.probes import profile
from tests.probes.planted import plant

DEPTHS = {0: "noise", 1: "aligned", 2: "rotated", 3: "noise"}


@pytest.fixture(scope="session")
def profiled(tmp_path_factory):
    """A store with a plain signal at layer 1 and a rotated one at layer 2, and its full profile. Do not append."""
    store = plant(tmp_path_factory.mktemp("profiled") / "planted.zarr", DEPTHS, images=300, noise=0.7)
    return store, profile(store, holdout=80)
