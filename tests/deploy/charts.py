"""Render the chart and read the Dockerfile, and find things in them."""

import json
import re
import shlex
import subprocess

import yaml

from tests.conftest import ROOT, program

CHART = ROOT / "helm"
EXAMPLES = sorted(path.name for path in CHART.glob("values-*.yaml"))
EVERYTHING = {
    "model": {"enabled": True},
    "ingress": {"enabled": True, "host": "a.example.com", "modelHost": "b.example.com", "tlsSecret": "tls"},
    "serviceMonitor": {"enabled": True},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::0:role/layertap"}},
    "image": {"pullSecrets": ["registry"]},
    "modelCache": {"claim": "layertap-models", "offline": True},
    "service": {"nodeSelector": {"pool": "small"}, "tolerations": [{"key": "pool", "operator": "Exists"}]},
    "env": {"HF_HUB_VERBOSITY": "info"},
}


class RefusedError(Exception):
    """With what the program said."""


def run(name, *arguments, given=None, env=None):
    done = subprocess.run([program(name), *arguments], input=given, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RefusedError(done.stderr)
    return done.stdout


def parse(text):
    return [found for found in yaml.load_all(text, yaml.CSafeLoader) if found]


def values_flags(example):
    """The example's values, then more from stdin."""
    return [*(["--values", CHART / example] if example else []), "--values", "-"]


def render(example=None, values=None, release="layertap"):
    return parse(run("helm", "template", release, CHART, *values_flags(example), given=json.dumps(values or {})))


def one(objects, kind, name=""):
    (found,) = [o for o in objects if o["kind"] == kind and name in ("", o["metadata"]["name"])]
    return found


def pod_templates(objects):
    """By component and container. An autoscaling head has the container that KubeRay would add."""
    templates = []
    for found in objects:
        spec = found.get("spec", {})
        if found["kind"] == "Deployment":
            templates.append(spec["template"])
        if found["kind"] == "RayJob":
            templates.append(spec["submitterPodTemplate"])
            spec = spec["rayClusterSpec"]
        if "headGroupSpec" in spec:
            head = spec["headGroupSpec"]["template"]
            if spec.get("enableInTreeAutoscaling"):
                own = {name: spec["autoscalerOptions"][name] for name in ("securityContext", "resources")}
                containers = [*head["spec"]["containers"], {"name": "autoscaler", "image": "layertap", **own}]
                head = head | {"spec": head["spec"] | {"containers": containers}}
            templates += [head, *(group["template"] for group in spec["workerGroupSpecs"])]
    return {(t["metadata"]["labels"]["app.kubernetes.io/component"], container(t)["name"]): t for t in templates}


def container(template):
    return template["spec"]["containers"][0]


def cli_parameters(words):
    """What the real command line makes of these words. Nothing is run."""
    import typer

    from layertap.services.cli import app

    return typer.main.get_command(app).commands[words[0]].make_context(words[0], list(words[1:])).params


def extract_parameters(objects):
    command = one(objects, "ConfigMap")["data"]["extract.sh"].partition("exec layertap ")[2]
    return cli_parameters(shlex.split(command.replace("\\\n", "")))


def dockerfile():
    """Its instructions, as (keyword, rest)."""
    text = re.sub(r"^#.*$|\\\n", "", (ROOT / "deploy/Dockerfile").read_text(), flags=re.MULTILINE)
    return [tuple(line.split(" ", 1)) for line in text.splitlines() if line]
