"""The rendered containers as local processes: from a bucket, through `ray job submit`, to a search."""

import http.server
import json
import secrets
import shutil
import threading
from functools import partial

import httpx
import pytest
import s3fs

from layertap.store import open_store, verify
from tests import reference
from tests.conftest import free_port, listening, wait_until
from tests.deploy.charts import container, one, pod_templates, render
from tests.deploy.pods import Host
from tests.extractor.test_shards import caption, tar

pytestmark = pytest.mark.timeout(1800, func_only=True)

PROMPT = """it's a "dog", $HOME `id` $(PATH) * \\ ;"""
IMAGES = 40
TOKENS = {name: secrets.token_hex(16) for name in ("LAYERTAP_TOKEN", "LAYERTAP_READ_TOKEN", "auth_token")}
WANTED = """
import sys, ray, ray.autoscaler.v2.sdk as sdk
(wanted,) = sdk.get_cluster_resource_state(ray._raylet.GcsClient(sys.argv[1])).cluster_resource_constraints
print([(dict(each.request.resources_bundle), each.count) for each in wanted.resource_requests])
"""


@pytest.fixture(scope="module")
def identity(minio, tmp_path_factory):
    """Variables such as EKS Pod Identity injects, and a stand-in for its agent that hands out MinIO's keys."""
    (token := tmp_path_factory.mktemp("identity") / "token").write_text(secrets.token_hex(16))
    keys = {"AccessKeyId": "tests", "SecretAccessKey": minio.environment["AWS_SECRET_ACCESS_KEY"]}

    class Agent(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps(keys | {"Token": "", "Expiration": "2100-01-01T00:00:00Z"}).encode()
            self.send_response(200 if self.headers["Authorization"] == token.read_text() else 403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Agent) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{server.server_port}/credentials",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(token),
        }
        server.shutdown()


@pytest.fixture(scope="module")
def site(minio, tiny, programs, tmp_path_factory):
    """An operator's preparations: shards in a bucket, weights on a volume, and values. There is no hub."""
    folder, prefix, commit = tmp_path_factory.mktemp("site"), f"s3://tests/{secrets.token_hex(4)}", "a" * 40
    shards = {f"{prefix}/shards/{first:02}.tar": tar(range(first, first + 20)) for first in range(0, IMAGES, 20)}
    s3fs.S3FileSystem(skip_instance_cache=True).pipe(shards)
    cached = folder / "volume/huggingface/hub/models--example--tiny"
    shutil.copytree(tiny("gemma4"), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    options = {"model": "example/tiny", "prompt": PROMPT, "layers": "2,4", "shard-rows": 8}
    values = {
        "stores": f"{prefix}/stores",
        "s3": {"endpoint": minio.environment["AWS_ENDPOINT_URL"], "region": "us-east-1"},
        "modelCache": {"claim": "models", "offline": True},
        "extraction": {"input": f"{prefix}/shards/*.tar", "options": options, "workers": {"min": 1}},
    }
    objects = render("values-cpu-trial.yaml", values)

    def host(secret):
        claims = {"models": folder / "volume"}
        return Host(tmp_path_factory.mktemp("pods"), programs, objects, {"layertap": secret}, claims)

    return host, f"{prefix}/stores/trial.zarr"


@pytest.fixture(scope="module")
def extraction(site, identity):
    """With no keys. The first attempt's head is told to stop, and the second attempt finishes."""
    make_host, store = site
    with make_host(TOKENS) as host:
        job = one(host.objects, "RayJob")["spec"]
        cluster = job["rayClusterSpec"]
        head = host.start_head(cluster, identity)
        host.start_workers(cluster, head, 2, identity)
        bucket = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        submitter = host.ray_pod(cluster, job["submitterPodTemplate"])
        submit = f"ray job submit --address {head.dashboard} -- {head.local(job['entrypoint'])}"
        seen = {"anonymous": httpx.get(f"{head.dashboard}/api/jobs/").status_code}

        def lease():
            try:
                return json.loads(bucket.cat_file(f"{store}/_layertap/lease.json"))
            except FileNotFoundError:
                return None

        submitter.start("bash", "-ce", submit).wait_until(lease)
        head.run(*head.spec["lifecycle"]["preStop"]["exec"]["command"]).check_returncode()
        seen |= {"lease": lease(), "stopped": submitter.process.wait(120)}
        done = submitter.run("bash", "-ce", submit)
        assert done.returncode == 0, done.stdout + done.stderr
        seen["wanted"] = head.run("python", "-c", WANTED, head.address).stdout
    return seen | {"store": store, "log": done.stdout}


@pytest.fixture(scope="module")
def serving(site, extraction, minio):
    """With keys. Yields clients of the two services, a function that adds a probe worker, and the probes' head."""
    with site[0](TOKENS | minio.environment) as host:
        cluster, clients = one(host.objects, "RayCluster")["spec"], {}
        head = host.start_head(cluster)
        port = one(host.objects, "Service", "layertap-probes")["spec"]["ports"][0]["port"]
        host.addresses[f"layertap-probes:{port}"] = f"127.0.0.1:{head.ports['ray-client-server-port']}"
        for name in ("service", "model"):
            pod, port = host.pod(pod_templates(host.objects)[name, "layertap"]), free_port()
            pod.places |= {"0.0.0.0": "127.0.0.1", f"={pod.spec['ports'][0]['containerPort']}": f"={port}"}
            pod.start(*pod.spec["command"], *map(pod.local, pod.spec["args"])).wait_until(partial(listening, port))
            clients[name] = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120)
        for name, client in clients.items():
            spec = container(pod_templates(host.objects)[name, "layertap"])
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                wait_until(lambda c=client, path=spec[probe]["httpGet"]["path"]: c.get(path).status_code == 200, 300)
            assert client.get("/v1/stores").status_code == 401
            client.headers["Authorization"] = f"Bearer {TOKENS['LAYERTAP_TOKEN']}"
        yield clients, partial(host.start_workers, cluster, head, 1), head


def test_the_job_fills_the_store_from_several_nodes_without_keys(extraction):
    store = open_store(extraction["store"])
    assert "2 replicas" in extraction["log"]
    assert (len(store["images"]), len(store["texts"]), store.layers) == (IMAGES, IMAGES, [2, 4])
    assert verify(extraction["store"]).ok
    assert (store.recipe.model, store.recipe.prompt) == ("example/tiny", PROMPT)


def test_a_stopping_head_frees_the_store_and_fails_the_attempt_so_that_it_is_retried(extraction):
    assert (extraction["lease"], extraction["stopped"]) == ({}, 1)


def test_the_job_asks_the_autoscaler_for_all_its_workers(extraction):
    assert extraction["wanted"].strip() == "[({'CPU': 1.0}, 2)]"


def test_ray_refuses_a_request_without_its_token(extraction):
    assert extraction["anonymous"] == 401


def test_the_services_answer_lookups_and_searches(serving, tiny):
    service, model = serving[0].values()
    route, text = "/v1/stores/trial", caption(7)
    found = model.post(f"{route}/search", json={"text": text, "in": "texts", "layer": 4, "k": 1})
    assert found.status_code == 200, found.text
    query = {"id": found.json()["results"][0]["id"], "layer": 4, "pooling": "last"}
    vectors = service.get(f"{route}/texts/features", params=query).json()["vectors"]
    assert vectors[0] == pytest.approx(reference.text_states(tiny("gemma4"), [text])["last"][4, 0], abs=1e-3)
    found = service.post(f"{route}/search", json={"id": "007", "from": "images", "layer": 4, "k": 5})
    assert len(found.json().get("results", [])) == 5, found.text


def test_prometheus_can_scrape_with_the_monitors_token(serving):
    (endpoint,) = one(render(values={"serviceMonitor": {"enabled": True}}), "ServiceMonitor")["spec"]["endpoints"]
    headers = {"Authorization": f"Bearer {TOKENS[endpoint['authorization']['credentials']['key']]}"}
    assert "layertap_" in serving[0]["service"].get(endpoint["path"], headers=headers).text


def test_a_job_waits_for_a_probe_worker_and_runs_on_it(serving):
    clients, start_worker, head = serving
    service, jobs = clients["service"], "/v1/stores/trial/jobs"
    asked = {"analysis": "profile", "probes": ["cca"], "poolings": ["mean"], "holdout": 10, "validation": 10}
    path = f"{jobs}/{service.post(jobs, json=asked).json()['id']}"
    wait_until(lambda: (job := service.get(path).json())["total"] or job["error"], 300)
    start_worker()
    wait_until(lambda: service.get(path).json()["state"] != "running", 300)
    job = service.get(path).json()
    assert (job["state"], job["error"]) == ("done", None)
    assert service.get(f"/v1/stores/trial/reports/{job['report']}").json()["rows"]
    tasks = partial(
        httpx.get, f"{head.dashboard}/api/v0/tasks", headers={"Authorization": f"Bearer {TOKENS['auth_token']}"}
    )
    assert wait_until(lambda: "_on_worker" in tasks().text)
