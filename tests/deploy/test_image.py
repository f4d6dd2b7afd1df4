"""The image and the Compose file, as far as they can be tried without a container engine."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tomllib
import zipfile
from functools import partial

import httpx
import pytest
import yaml

from tests.conftest import ROOT, free_port, listening, program, wait_until
from tests.deploy.charts import CHART, RefusedError, dockerfile, one, render, run
from tests.deploy.pods import Host


def test_a_wheel_of_the_build_context_has_every_source_file(build_context, tmp_path):
    source = shutil.copytree(build_context, tmp_path / "source")
    wanted = {f"layertap/{path.relative_to(source)}" for path in source.glob("*/**/*") if path.is_file()}
    build = f"import setuptools.build_meta as backend; backend.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert len(wanted) > 100
    assert wanted - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_the_image_and_the_chart_agree():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    values, chart = (yaml.safe_load((CHART / name).read_text()) for name in ("values.yaml", "Chart.yaml"))
    assert [chart["appVersion"], values["image"]["cpuTag"], values["image"]["cudaTag"]] == [
        version + flavor for flavor in ("", "-cpu", "-cuda")
    ]
    assert ("ARG", f"RAY_VERSION={values['ray']['version']}") in dockerfile()
    user = one(render(), "Deployment")["spec"]["template"]["spec"]["securityContext"]["runAsUser"]
    assert dict(dockerfile())["USER"] == str(user) != "0"


def compose(**variables):
    flags = ["--file", ROOT / "deploy/compose.yaml", "--env-file", os.devnull, "--profile", "tools"]
    return json.loads(run("docker-compose", *flags, "config", "--format", "json", env=variables))["services"]


@pytest.mark.parametrize("given", ["LAYERTAP_TOKEN", "MINIO_ROOT_PASSWORD"])
def test_compose_has_no_default_password(given):
    with pytest.raises(RefusedError, match="set it to"):
        compose(**{given: "long enough"})


def test_composes_service_reaches_composes_bucket(programs, tmp_path):
    token, ports = secrets.token_hex(16), {9000: free_port(), 8000: free_port()}
    services = compose(LAYERTAP_TOKEN=token, MINIO_ROOT_PASSWORD=secrets.token_hex(16))
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", [])} == {"127.0.0.1"}
    volume = services["minio"]["volumes"][0]["target"]
    made = re.search(r"mkdir -p (\S+)", services["minio"]["build"]["dockerfile_inline"])[1]
    (tmp_path / "volume" / os.path.relpath(made, volume)).mkdir(parents=True)
    with Host(tmp_path, programs, [], {}, {}) as host:
        host.addresses |= {str(there): str(here) for there, here in ports.items()}
        host.addresses |= {"0.0.0.0": "127.0.0.1", "//minio": "//127.0.0.1", volume: str(tmp_path / "volume")}
        for name, executable, port in [("minio", program("minio"), 9000), ("service", None, 8000)]:
            env = [{"name": n, "value": v} for n, v in services[name]["environment"].items() if v is not None]
            pod = host.pod({"spec": {"containers": [{"env": env}]}})
            words = [pod.local(word) for word in services[name]["command"]]
            pod.start(*([executable, *words[1:]] if executable else ["layertap", *words]))
            pod.wait_until(partial(listening, ports[port]))
        client = httpx.Client(base_url=f"http://127.0.0.1:{ports[8000]}", timeout=60)
        wait_until(lambda: client.get("/readyz").status_code == 200)
        assert client.get("/v1/stores", headers={"Authorization": f"Bearer {token}"}).json()["stores"] == []
