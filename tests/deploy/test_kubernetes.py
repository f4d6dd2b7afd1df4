"""Installs and upgrades on a real API server, which enforces the `restricted` standard. It runs no pods."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, suppress

import pytest

from tests.conftest import ROOT, free_port, program, wait_until
from tests.deploy.charts import (
    CHART,
    EVERYTHING,
    EXAMPLES,
    RefusedError,
    container,
    extract_parameters,
    one,
    parse,
    pod_templates,
    render,
    run,
    values_flags,
)

# It accepts any spec, so the ServiceMonitor's fields are not checked.
MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


class Cluster:
    def __init__(self, folder, stack):
        port, token, key = free_port(), secrets.token_hex(16), folder / "accounts.key"
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        run("openssl", "genrsa", "-out", key, "2048")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {"clusters": [{"name": "a", "cluster": server}], "users": [{"name": "a", "user": {"token": token}}]}
        config |= {"contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}], "current-context": "a"}
        (folder / "config").write_text(json.dumps(config))
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "config")}
        commands = {
            "etcd": f"""--data-dir etcd --listen-client-urls {etcd} --advertise-client-urls {etcd}
                --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}""",
            "kube-apiserver": f"""--etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
                --endpoint-reconciler-type none --secure-port {port} --cert-dir . --token-auth-file tokens.csv
                --authorization-mode RBAC --service-account-issuer test --service-account-key-file {key.name}
                --service-account-signing-key-file {key.name} --service-cluster-ip-range 10.0.0.0/24""",
        }
        for name, flags in commands.items():
            log = stack.enter_context(open(folder / f"{name}.log", "w"))  # noqa: SIM115
            process = subprocess.Popen([program(name), *flags.split()], cwd=folder, env=self.env, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
        self.wait_for("/readyz")

    def wait_for(self, path):
        def answer():
            with suppress(RefusedError):
                return self.kubectl("get", "--raw", path)

        wait_until(answer)

    def kubectl(self, *arguments, given=None):
        return run("kubectl", "--warnings-as-errors", *arguments, given=given, env=self.env)

    def namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        made = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        self.kubectl("create", "-f", "-", given=json.dumps(made))
        return name

    def helm(self, namespace, example, values):
        flags = ["--install", "--namespace", namespace, *values_flags(example)]
        return run("helm", "upgrade", "layertap", CHART, *flags, given=json.dumps(values), env=self.env)

    def get(self, namespace, kinds):
        return json.loads(self.kubectl("get", kinds, "-n", namespace, "-o", "json"))["items"]

    def admit(self, namespace, templates):
        """A CRD lets through pod templates that could never be pods."""
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
            | {"metadata": template["metadata"] | {"name": "-".join(place)}}
            for place, template in templates.items()
        ]
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
        assert self.kubectl("create", "-n", namespace, "--dry-run=server", "-f", "-", given=given)
        for each in (each for pod in pods for each in pod["spec"]["containers"]):
            assert {"cpu", "memory"} <= set(each["resources"]["requests"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("kubernetes"), stack)


@pytest.fixture(scope="module")
def with_kuberay(plain, shared):
    plain.kubectl("create", "-f", shared / "kuberay-crds", "-f", "-", given=MONITORS)
    for group in ("ray.io/v1/rayjobs", "ray.io/v1/rayclusters", "monitoring.coreos.com/v1/servicemonitors"):
        plain.wait_for(f"/apis/{group}")
    return plain


def test_the_service_needs_no_kuberay(plain):
    assert plain.get("default", "crd") == [], "this test must come first"
    plain.kubectl("apply", "-n", plain.namespace("base"), "-k", ROOT / "deploy/kustomize/service")
    plain.admit("base", pod_templates(plain.get("base", "deployments")))
    assert "YOUR-BUCKET" in plain.helm(plain.namespace("defaults"), None, {}).partition("WARNING")[2]


def test_the_standard_is_really_enforced(plain):
    plain.helm(plain.namespace("lax"), None, {})
    templates = pod_templates(render())
    del container(templates["service", "layertap"])["securityContext"]
    with pytest.raises(RefusedError, match="violates PodSecurity"):
        plain.admit("lax", templates)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_installs_and_upgrades(with_kuberay, example):
    cluster, kinds = with_kuberay, "deployments,rayjobs,rayclusters,configmaps"
    space = cluster.namespace(example.removesuffix(".yaml"))
    notes, first = cluster.helm(space, example, {}), cluster.get(space, kinds)
    cluster.admit(space, pod_templates(first))
    job, probes = (one(first, kind)["metadata"] for kind in ("RayJob", "RayCluster"))
    assert job["name"] in notes

    # As the autoscaler and the operator do, which makes them the owners of the worker groups.
    for kind, name, path, value in [
        ("raycluster", probes["name"], "/spec/workerGroupSpecs/0/replicas", 1),
        ("rayjob", job["name"], "/spec/rayClusterSpec/workerGroupSpecs/0/scaleStrategy", {}),
    ]:
        patch = json.dumps([{"op": "add", "path": path, "value": value}])
        cluster.kubectl("patch", kind, name, "-n", space, "--type=json", "-p", patch, "--field-manager=kuberay")
    cluster.helm(space, example, {"service": {"cpu": 3}})
    second = cluster.get(space, kinds)
    assert one(second, "RayJob")["metadata"]["uid"] == job["uid"]
    assert one(second, "RayCluster")["spec"]["workerGroupSpecs"][0]["replicas"] == 1

    cluster.helm(space, example, EVERYTHING | {"extraction": {"input": "s3://b/more/*.tar"}})
    third = cluster.get(space, f"{kinds},ingresses,servicemonitors")
    assert one(third, "RayJob")["metadata"]["name"] != job["name"]
    assert extract_parameters(third)["source"] == "s3://b/more/*.tar"
    assert [rule["host"] for rule in one(third, "Ingress")["spec"]["rules"]] == ["a.example.com", "b.example.com"]
    assert one(third, "ServiceMonitor")
    assert len(pod_templates(third)) == 7
    cluster.admit(space, pod_templates(third))


def test_the_bases_apply_together(with_kuberay):
    cluster, bases = with_kuberay, ROOT / "deploy/kustomize"
    cluster.kubectl("apply", "-n", cluster.namespace("layertap"), "-k", bases / "example")
    applied = cluster.get("layertap", "deployments,rayjobs,configmaps")
    images = {container(template)["image"].partition(":")[0] for template in pod_templates(applied).values()}
    assert images == {"registry.example.com/layertap"}
    assert extract_parameters(applied)["layers"] == "12,20,47"
    for name in ("service-with-probes", "model"):
        cluster.kubectl("apply", "-n", "layertap", "-k", bases / name)
    templates = pod_templates(cluster.get("layertap", "deployments,rayjobs,rayclusters"))
    assert len(templates) == 7
    cluster.admit("layertap", templates)


def test_the_model_cache_and_its_pod_are_admitted(plain):
    plain.kubectl("create", "serviceaccount", "default", "-n", plain.namespace("cache"))
    made = plain.kubectl("apply", "-n", "cache", "-f", ROOT / "deploy/model-cache.yaml", "-o", "yaml")
    assert [found["kind"] for found in parse(made)[0]["items"]] == ["PersistentVolumeClaim", "Pod"]
