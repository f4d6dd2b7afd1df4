"""What the chart renders, without a cluster."""

import json
import re
import runpy

import pytest
import typer

from layertap.extractor import plan_extraction
from layertap.services.cli import app
from tests.conftest import ROOT, program
from tests.deploy.charts import (
    CHART,
    EVERYTHING,
    EXAMPLES,
    RefusedError,
    cli_parameters,
    container,
    extract_parameters,
    one,
    pod_templates,
    render,
)

TRIAL = "values-cpu-trial.yaml"


@pytest.fixture(scope="module")
def everything():
    return render("values-31b-80gb.yaml", EVERYTHING)


def job_name(values):
    return one(render(TRIAL, values), "RayJob")["metadata"]["name"]


def test_the_defaults_are_the_service_alone():
    kinds = {found["kind"] for found in render()}
    assert kinds == {"ServiceAccount", "Deployment", "Service", "PodDisruptionBudget", "HorizontalPodAutoscaler"}


def test_the_kustomize_bases_have_not_drifted():
    files = runpy.run_path(str(ROOT / "deploy/generate.py"))["generate"](program("helm"))
    assert {path: path.read_text() for path in files} == files, "run `python deploy/generate.py`"


def test_the_schema_lists_the_commands_options():
    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    fixed = {
        "extract": {"store", "dry-run", "gpus", "gpu-memory"},
        "serve": {"host", "port", "load-model", "stages"},  # stages would run on the probes' cluster
    }
    for name, own in fixed.items():
        flags = [parameter.opts[0] for parameter in typer.main.get_command(app).commands[name].params]
        options = {flag[2:] for flag in flags if flag.startswith("--")} - own - {"json"}
        assert set(definitions[name]["properties"]) == options, "update helm/values.schema.json"


def test_options_reach_the_commands_as_typed():
    options = {"limit": 1_000_000, "layers": "4,12", "thumbnails": False, "image-option": ["a=1", "b=2"]}
    objects = render(TRIAL, {"stores": "s3://b/p/", "extraction": {"store": "x.zarr", "options": options}})
    parsed = extract_parameters(objects)
    assert (parsed["limit"], parsed["layers"], parsed["thumbnails"]) == (1_000_000, "4,12", False)
    assert (list(parsed["image_option"]), parsed["store"]) == (["a=1", "b=2"], "s3://b/p/x.zarr")
    parsed = cli_parameters(container(pod_templates(objects)["model", "layertap"])["args"])
    assert (parsed["load_model"], parsed["job_workers"], parsed["search_cache_gb"]) == (True, 0, 0.5)


def test_only_a_change_to_the_extraction_renames_the_job():
    changes = [{"input": "s3://b/more.csv"}, {"options": {"layers": 3}}, {"workers": {"max": 3}}, {"run": 2}]
    names = [job_name(values) for values in [{}, {"image": {"cpuTag": "2"}}, *({"extraction": c} for c in changes)]]
    assert len(set(names)) == len(names)
    assert job_name({"service": {"cpu": 3}, "probes": {"enabled": False}, "model": {"enabled": False}}) == names[0]


def test_names_fit_kuberays_limits():
    objects = render(TRIAL, release="a" * 30)
    assert len(one(objects, "RayJob")["metadata"]["name"]) == 47
    with pytest.raises(RefusedError, match="30 letters"):
        render(TRIAL, release="a" * 31)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"stores": "/data"}, "stores"),
        ({"extraction": {"options": {"layer": 4}}}, "layer"),
        ({"extraction": {"options": {"layers": [4, 12]}}}, "layers"),
        ({"extraction": {"options": {"dtype": "float16"}}}, "dtype"),
        ({"extraction": {"input": ""}}, "Set extraction.input"),
        ({"extraction": {"store": "s3://b/x.zarr"}}, "store"),
        ({"extraction": {"workers": {"min": 3}}}, "extraction.workers.min"),
        ({"service": {"memory": "8"}}, "memory"),
        ({"service": {"replicas": {"min": 2}}}, "service.replicas.min"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"ingress": {"enabled": True, "host": "a", "modelHost": "a"}}, "different names"),
    ],
)
def test_bad_values_are_refused_by_name(values, cause):
    with pytest.raises(RefusedError, match=cause):
        render(TRIAL, values)


def test_secrets_come_only_from_secrets_and_go_only_where_needed(everything):
    assert "Secret" not in {found["kind"] for found in everything}
    holders = {}
    for place, template in pod_templates(everything).items():
        for variable in container(template).get("env", []):
            if re.search("TOKEN|KEY", variable["name"]):
                assert variable["valueFrom"]["secretKeyRef"]
                holders.setdefault(variable["name"], set()).add(place[0])
    assert holders["LAYERTAP_TOKEN"] == {"service", "model"}
    assert holders["HF_TOKEN"] == {"extraction", "model"}
    assert "env" not in container(pod_templates(everything)["extraction", "submitter"])


def test_rays_ports_are_closed_to_other_pods(everything):
    pods = {place: ("own", template["metadata"]["labels"]) for place, template in pod_templates(everything).items()}
    pods["operator", ""] = ("ray-system", {"app.kubernetes.io/name": "kuberay-operator"})
    pods["stranger", ""] = ("own", pods["operator", ""][1])
    pods["other release", ""] = ("own", pods["extraction", "head"][1] | {"app.kubernetes.io/instance": "other"})

    def matches(peer, namespace, labels):
        wanted = peer.get("namespaceSelector", {}).get("matchLabels", {}).get("kubernetes.io/metadata.name", "own")
        return namespace == wanted and peer["podSelector"]["matchLabels"].items() <= labels.items()

    def admitted(target):
        (policy,) = [o["spec"] for o in everything if o["kind"] == "NetworkPolicy" and matches(o["spec"], *target)]
        return {
            (component, port.get("port"))
            for rule in policy["ingress"]
            for port in rule.get("ports", [{}])
            for (component, _), pod in pods.items()
            if any(matches(peer, *pod) for peer in rule["from"])
        }

    for node in ("head", "worker"):
        assert admitted(pods["extraction", node]) == {("extraction", None), ("operator", 8265)}
        assert admitted(pods["probes", node]) == {("probes", None), ("service", 10001), ("model", 10001)}


def test_each_service_selects_its_own_pods(everything):
    labels = {place: template["metadata"]["labels"] for place, template in pod_templates(everything).items()}
    labels = {place: own | {"ray.io/node-type": place[1]} for place, own in labels.items()}
    selected = {
        service["metadata"]["name"]: [p for p in labels if service["spec"]["selector"].items() <= labels[p].items()]
        for service in everything
        if service["kind"] == "Service"
    }
    assert selected == {
        "layertap": [("service", "layertap")],
        "layertap-model": [("model", "layertap")],
        "layertap-probes": [("probes", "head")],
    }


@pytest.mark.parametrize("example", EXAMPLES)
def test_rays_autoscaler_reads_the_clusters(example):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    objects = render(example)
    for spec in (one(objects, "RayCluster")["spec"], one(objects, "RayJob")["spec"]["rayClusterSpec"]):
        config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": spec})
        limits = container(spec["workerGroupSpecs"][0]["template"])["resources"]["limits"]
        head, workers = (kind["resources"] for kind in config["available_node_types"].values())
        assert (head["CPU"], workers["CPU"], workers.get("GPU")) == (0, limits["cpu"], limits.get("nvidia.com/gpu"))


@pytest.mark.parametrize(("example", "card_gb"), [("values-31b-80gb.yaml", 80), ("values-31b-4x24gb.yaml", 23.5)])
def test_the_first_workers_hold_the_31b_model(shared, tmp_path, example, card_gb):
    (group,) = one(render(example), "RayJob")["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    gpus = group["minReplicas"] * container(group["template"])["resources"]["limits"]["nvidia.com/gpu"]
    (table := tmp_path / "pairs.csv").write_text("image,caption\na.jpg,a dog\n")
    plan = plan_extraction(table, model=str(shared / "gemma4-31b-config.json"), gpus=gpus, gpu_memory=card_gb)
    assert (plan.stages, plan.replicas) == (gpus, 1)
