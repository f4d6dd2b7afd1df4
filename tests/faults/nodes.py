"""A Ray cluster of several nodes on loopback, whose parts can be killed."""

import os
import tempfile
from contextlib import suppress

import psutil

from layertap.extractor.cluster import LOOPBACK


class Nodes:
    def __init__(self, home, patch):
        """`patch` is a `MonkeyPatch`. Ray asks the clouds' metadata services unless its HOME has this file."""
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = LOOPBACK | {"HOME": str(home), "RAY_gcs_rpc_server_reconnect_timeout_s": "10"}
        self.environment["RAY_worker_niceness"] = "0"  # or stages starve on a busy machine
        self._patch, self.cluster = patch, None

    def start(self):
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # short, as Ray keeps sockets there
        self.environment["RAY_TMPDIR"] = self._scratch.name
        for name, value in self.environment.items():
            self._patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        self._patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        head = {"num_cpus": 0, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
        head["_system_config"] = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}
        self.cluster = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
        self.add()
        return self.cluster.address

    def add(self):
        self.cluster.add_node(num_cpus=1, memory=8 * 2**30, node_ip_address="127.0.0.1")

    def _processes(self, nodes):
        roots = [entry.process.pid for node in nodes for entries in node.all_processes.values() for entry in entries]
        found = []
        for pid in roots:
            with suppress(psutil.Error):
                found += [root := psutil.Process(pid), *root.children(recursive=True)]
        return found

    def stages(self):
        found = []
        for process in self._processes(self.cluster.worker_nodes):
            with suppress(psutil.Error):
                found += [process] * ("ray::StageActor" in " ".join(process.cmdline()))
        return found

    def kill(self, nodes):
        for process in self._processes(nodes):
            with suppress(ProcessLookupError):
                os.kill(process.pid, 9)

    def stop(self):
        if self.cluster:
            self.kill(self.cluster.list_all_nodes())
            self.cluster.global_state.disconnect()
            self._scratch.cleanup()
            self.cluster = None
