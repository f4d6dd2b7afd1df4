"""Pod templates as local processes: what a kubelet and KubeRay would do with them, on loopback.

A container's command, variables, Secrets and ConfigMaps are its own. Mount points become folders, addresses become
free loopback ports, and the commands that KubeRay adds are written here.
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import psutil

from layertap.extractor.cluster import LOOPBACK
from tests.conftest import free_port, listening, wait_until
from tests.deploy.charts import container, one

_PORTS = ("port", "dashboard-port", "ray-client-server-port", "dashboard-agent-listen-port")
# `ray start --address` refuses to run while Ray is kept to loopback, so workers join as in ray.cluster_utils.
_WORKER = """
import os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
own = f"{os.environ['RAY_TMPDIR']}/{os.getpid()}"
Node(RayParams(gcs_address=sys.argv[1], num_cpus=int(sys.argv[2]), memory=int(sys.argv[3]), node_manager_port=0,
     object_store_memory=10**8, min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=None,
     raylet_socket_name=f"{own}.raylet", plasma_store_socket_name=f"{own}.plasma",
     include_log_monitor=False, node_ip_address="127.0.0.1"), head=False)
print("joined", flush=True)
signal.pause()
"""


class Pod:
    def __init__(self, host, template, injected):
        self.spec, self.home = container(template), Path(tempfile.mkdtemp(dir=host.folder))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.log, self.places, self._started = self.home / "log", dict(host.addresses), host.processes
        volumes = {volume["name"]: volume for volume in template["spec"].get("volumes", [])}
        for mount in self.spec.get("volumeMounts", []):
            volume, folder = volumes[mount["name"]], self.home / mount["name"]
            folder.mkdir()
            if "configMap" in volume:
                for name, text in one(host.objects, "ConfigMap", volume["configMap"]["name"])["data"].items():
                    (folder / name).write_text(text)
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            self.places[mount["mountPath"]] = str(host.claims[claim] if claim else folder)
        self.env = host.base | {"HOME": str(self.home)} | injected
        for variable in self.spec.get("env", []):
            if "value" in variable:
                self.env[variable["name"]] = self.local(variable["value"])
                continue
            source = variable["valueFrom"]["secretKeyRef"]
            if source["key"] in host.secrets[source["name"]] or not source["optional"]:
                self.env[variable["name"]] = host.secrets[source["name"]][source["key"]]

    def local(self, text):
        return re.sub("|".join(map(re.escape, self.places)) or "(?!)", lambda match: self.places[match[0]], text)

    def start(self, *command):
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(command, env=self.env, cwd=self.home, stdout=log, stderr=log)
        self._started.append(self.process)
        return self

    def run(self, *command):
        return subprocess.run(command, env=self.env, cwd=self.home, capture_output=True, text=True, timeout=400)

    def wait_until(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition(), 300)
        assert self.process.poll() is None, self.log.read_text()


class Host(AbstractContextManager):
    def __init__(self, folder, programs, objects, secrets, claims):
        self.folder, self.objects, self.secrets, self.claims = folder, objects, secrets, claims
        self.addresses, self.processes = {}, []
        self._ray_folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # its sockets need short paths
        self.base = {name: value for name, value in LOOPBACK.items() if "AUTH" not in name}
        self.base |= {"AWS_EC2_METADATA_DISABLED": "true", "RAY_TMPDIR": self._ray_folder.name}
        self.base |= {"PATH": f"{programs}{os.pathsep}{os.defpath}", "RAY_raylet_start_wait_time_s": "180"}

    def pod(self, template, injected=None):
        return Pod(self, template, injected or {})

    def ray_pod(self, cluster, template, injected=None):
        token = self.secrets[cluster["authOptions"]["secretName"]]["auth_token"]
        auth = {"RAY_AUTH_MODE": cluster["authOptions"]["mode"], "RAY_AUTH_TOKEN": token}
        return self.pod(template, auth | (injected or {}))

    def start_head(self, cluster, injected=None):
        group, ports = cluster["headGroupSpec"], {name: free_port() for name in _PORTS}
        flags = group["rayStartParams"] | ports | {"min-worker-port": 0, "max-worker-port": 0}
        flags |= {"node-ip-address": "127.0.0.1", "object-store-memory": 10**8}
        address = f"127.0.0.1:{ports['port']}"
        added = {"RAY_ADDRESS": address, "RAY_enable_autoscaler_v2": "true"}
        head = self.ray_pod(cluster, group["template"], added | (injected or {}))
        head.start("ray", "start", "--head", "--block", "--no-monitor", *(f"--{n}={v}" for n, v in flags.items()))
        head.address, head.ports, head.dashboard = address, ports, f"http://127.0.0.1:{ports['dashboard-port']}"
        return head

    def start_workers(self, cluster, head, count, injected=None):
        head.wait_until(lambda: "Ray runtime started" in head.log.read_text())
        head.wait_until(lambda: listening(head.ports["dashboard-agent-listen-port"]))
        template = cluster["workerGroupSpecs"][0]["template"]
        limits = container(template)["resources"]["limits"]
        sizes = str(limits["cpu"]), str(int(limits["memory"].removesuffix("Gi")) << 30)
        workers = [self.ray_pod(cluster, template, injected) for _ in range(count)]
        for worker in workers:
            worker.start("python", "-c", _WORKER, head.address, *sizes)
        for worker in workers:
            worker.wait_until(lambda log=worker.log: "joined" in log.read_text())
        return workers

    def __exit__(self, *_):
        for process in [process for process in self.processes if process.poll() is None]:
            family = psutil.Process(process.pid)
            for member in [family, *family.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
        for log in self.folder.glob("*/log"):
            print(f"--- {log}\n{log.read_text()[-2000:]}", file=sys.stderr)
        self._ray_folder.cleanup()
