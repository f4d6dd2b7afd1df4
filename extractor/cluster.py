"""Attach to a Ray cluster, or start a private one that contacts nothing but loopback."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..store.errors import PlanError

# By default Ray reports usage, and asks a public DNS address which of this machine's addresses to listen on.
LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    # Keeps this machine's other users out, without the token file that Ray would write. Ray reads it once a process.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def cluster_given() -> bool:
    """Whether the user has named a cluster in RAY_ADDRESS, or attached to one."""
    ray = sys.modules.get("ray")
    return bool(os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()))


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def ray_session() -> Iterator[None]:
    """Ray is usable inside. A cluster that was already attached stays so; one started here ends here."""
    if cluster_given():
        with _attached():
            yield
        return
    real_home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="layertap-") as home, _environment(LOOPBACK):
        import ray

        # Ray probes the clouds' metadata services unless its HOME has this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment only at import
        try:
            with _environment(
                {"HOME": home, "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", f"{real_home}/.local")}
            ):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    runtime_env={"env_vars": {"HOME": real_home}},
                )
            yield
        finally:
            ray.shutdown()


def _connect(attempts: int = 4) -> None:
    """The server that a ray:// head forks for each client sometimes dies at once: ray-project/ray#63202."""
    import ray

    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionAbortedError:
        ray.util.disconnect()
        if attempts == 1:
            raise
        _connect(attempts - 1)


@contextmanager
def _attached() -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        _connect()
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        address = os.environ["RAY_ADDRESS"]
        hint = " Only its own nodes can attach to HOST:PORT; from elsewhere, probes can use ray://HOST:10001."
        raise PlanError(
            f"Cannot reach the Ray cluster at RAY_ADDRESS={address}: {error}{'' if '://' in address else hint}"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()
