import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.deploy.charts import dockerfile


@pytest.fixture(scope="session")
def build_context(tmp_path_factory):
    """What .dockerignore lets through."""
    folder = tmp_path_factory.mktemp("context")
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="session")
def programs(tmp_path_factory, request):
    """The folder with `layertap`, `ray` and `python`.

    With LAYERTAP_TEST_IMAGE=1 it is a new environment, made by the CUDA image's COPY and pip steps (about 6 GB).
    """
    if not os.environ.get("LAYERTAP_TEST_IMAGE"):
        yield Path(sys.executable).parent
        return
    context, folder = request.getfixturevalue("build_context"), tmp_path_factory.mktemp("image")
    subprocess.run([sys.executable, "-m", "venv", folder / "usr"], check=True)
    (source := folder / "src").mkdir()
    steps = dockerfile()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for keyword, rest in steps[steps.index(("FROM", "${FLAVOR}")) :]:
        if keyword in ("ARG", "ENV"):
            env |= dict(pair.split("=", 1) for pair in rest.split())
        elif keyword == "COPY":
            subprocess.run(["cp", "-r", rest.split()[0], source], cwd=context, check=True)
        elif keyword == "RUN" and "pip install" in rest:
            here = {"PATH": f"{folder}/usr/bin{os.pathsep}{os.defpath}", "UV_PYTHON": f"{folder}/usr/bin/python"}
            subprocess.run(rest, shell=True, cwd=source, env=env | here, check=True)
    shutil.rmtree(source)
    yield folder / "usr/bin"
    shutil.rmtree(folder)
