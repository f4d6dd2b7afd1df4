"""Real parts for tests: tiny real models, MinIO and Ray, all on loopback."""

import os
import shutil
import socket
import subprocess
import time
import uuid
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off"}
os.environ |= {"MINIO_BROWSER": "off"}
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}  # spinning threads would starve other tests
os.environ.pop("RAY_ADDRESS", None)
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]


def program(name):
    """A user without the program skips the test; CI must have installed it."""
    path = shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=90, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def shared():
    if not (ROOT.parent / "shared/data").is_dir():
        pytest.skip("the public data sets are not beside the checkout, in ../shared/data")
    return ROOT.parent / "shared"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests import tiny_models

    return cache(lambda name: str(tiny_models.build(name, tmp_path_factory.mktemp(name))))


class Minio:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex,
        }
        (folder / "tests").mkdir()

    def start(self):
        keys = {"MINIO_ROOT_USER": "tests", "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"]}
        command = [program("minio"), "server", self.folder, "--address", f"127.0.0.1:{self.port}", "--quiet"]
        command += ["--certs-dir", self.folder.parent / "certs"]
        self.process = subprocess.Popen(command, env=os.environ | keys, stdout=subprocess.DEVNULL)
        wait_until(self.ready)

    def ready(self):
        import urllib.request

        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{self.port}/minio/health/cluster").status == 200
        except OSError:
            return False

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server
    server.stop()


@pytest.fixture
def bucket(minio):
    return f"s3://tests/{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    """A new store's URL, on each kind of storage."""
    return f"{tmp_path if request.param == 'folder' else request.getfixturevalue('bucket')}/store.zarr"


@pytest.fixture(scope="module")
def ray_cluster():
    """The address of a loopback Ray that this process is attached to."""
    import ray

    from layertap.extractor.cluster import ray_session

    with ray_session():
        yield ray.get_runtime_context().gcs_address
