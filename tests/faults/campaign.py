"""Break extractions in every way, at every phase of a commit, and check that nothing is lost.

    python -m tests.faults.campaign --faults 108 --seed 0

Each fault hits a run that appends to a store on MinIO, which must then verify. After a few faults the store is
finished, and must equal a clean run's. The seed fixes the faults and their order.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import pytest

from layertap.store import open_store, verify
from layertap.store.errors import LayertapError, LeaseError
from tests.faults.nodes import Nodes
from tests.faults.proxy import PHASES, Proxy

ON_RAY = ("stage", "node", "head")
IN_PROCESS = ("driver", "minio", "errors", "slow", "full_disk", "second_job", "pause", "memory", "sigterm")
FAULTS_PER_STORE = 4
IMAGES_PER_FAULT = 7
GRACE_SECONDS = 30
DONE, REFUSED, LEASE_LOST, STOPPED = 0, 3, 4, 130
ENDINGS = dict.fromkeys(("stage", "node", "minio", "errors", "slow", "second_job", "memory"), (DONE,)) | {
    "driver": (-signal.SIGKILL,),
    "head": (DONE, REFUSED, 1),  # Ray ends a driver that has lost its head
    "full_disk": (REFUSED,),
    "pause": (LEASE_LOST,),
    "sigterm": (STOPPED,),
}

# Jobs are forked from a process that has torch and transformers loaded.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        *(f"layertap.extractor.{name}" for name in ("job", "dispatch", "plan")),
        "s3fs",
        "transformers.models.gemma3.modeling_gemma3",
    ]
)


def job(environment, source, store, options):
    os.environ.update(environment)
    import torch

    from layertap.extractor import extract
    from layertap.extractor.stage import Stage
    from layertap.store import lease

    def scarce(stage, batch, *arguments, run=Stage.run, **keywords):
        torch.empty(2**60 if len(batch.tokens) > 1 else 0, dtype=torch.uint8)
        return run(stage, batch, *arguments, **keywords)

    signal.signal(signal.SIGUSR1, lambda *_: setattr(Stage, "run", scarce))
    lease.BEAT_SECONDS, lease.EXPIRY_SECONDS = 0.5, options.pop("expiry", 2.0)
    try:
        extract(source, store, layers=[2, 6], shard_rows=2, **options)
    except LayertapError as error:
        sys.exit(LEASE_LOST if isinstance(error, LeaseError) else REFUSED)
    except KeyboardInterrupt:
        sys.exit(STOPPED)


def schedule(count, seed):
    """Every kind at every phase once; then more of those that need no cluster."""
    rng = random.Random(seed)
    faults = [(kind, phase) for kind in (*IN_PROCESS, *ON_RAY) for phase in PHASES]
    while len(faults) < count:
        faults += [(kind, phase) for kind in IN_PROCESS for phase in PHASES]
    return rng.sample(faults[: max(count, 36)], count)


class Campaign:
    def __init__(self, minio, model, folder, patch, seed):
        from tests import samples

        self.minio, self.model, self.rng = minio, model, random.Random(seed)
        self.source = samples.pairs_file(folder, range(FAULTS_PER_STORE * IMAGES_PER_FAULT + 3))
        self.proxy, self.nodes, self.started = Proxy(minio.port), Nodes(folder, patch), []

    def run(self, faults):
        """Yields a record of each fault. Raises `AssertionError` at the first harm."""
        try:
            self.store = clean = self._new_store()
            assert self._end(self._start()) == DONE
            for first in range(0, len(faults), FAULTS_PER_STORE):
                self.store = self._new_store()
                for number, (kind, phase) in enumerate(faults[first : first + FAULTS_PER_STORE], 1):
                    self.limit = number * IMAGES_PER_FAULT
                    yield self._suffer(kind, phase)
                assert self._end(self._start()) == DONE
                assert verify(self.store).ok
                assert_same(open_store(self.store), open_store(clean))
        finally:
            for process in self.started:
                process.kill()
            self.nodes.stop()
            self.proxy.shutdown()

    def _new_store(self):
        return f"s3://tests/{uuid.uuid4().hex[:8]}"

    def _start(self, environment=(), **options):
        environment = self.minio.environment | dict(environment)
        arguments = (environment, self.source, self.store, {"model": self.model} | options)
        self.started.append(process := processes.Process(target=job, args=arguments))
        process.start()
        return process

    def _end(self, process, seconds=600):
        process.join(seconds)
        assert process.exitcode is not None, "the job hangs"
        return process.exitcode

    def _suffer(self, kind, phase):
        environment, options, self.failure = {"AWS_ENDPOINT_URL": self.proxy.url}, {"limit": self.limit}, None
        if kind in ON_RAY:
            environment |= self.nodes.environment | {"RAY_ADDRESS": self.nodes.start()}
            options["stages"] = 2 if kind == "stage" else 1

        def strike():
            try:
                getattr(self, f"_{kind}")()
            except Exception as error:
                self.failure = error
            self.struck_at = time.monotonic()

        self.proxy.arm(phase, strike, landed=self.rng.random() < 0.5)
        self.job = self._start(environment, **options)
        ending = self._end(self.job)
        assert self.proxy.struck.wait(60), f"{kind} {phase}: the job ended with {ending} before the fault"
        seconds = time.monotonic() - self.struck_at
        self.nodes.stop()
        if self.failure:
            raise self.failure
        assert ending in ENDINGS[kind], f"{kind} {phase}: the job ended with {ending}"
        assert kind != "sigterm" or seconds < GRACE_SECONDS
        found = verify(self.store)
        assert found.ok, f"{kind} {phase}: {found.rows}"
        return {"fault": kind, "phase": phase, "exit": ending, "seconds_to_exit": round(seconds, 1)}

    def _stage(self):
        self.rng.choice(self.nodes.stages()).kill()

    def _node(self):
        self.nodes.kill(self.nodes.cluster.worker_nodes)
        self.nodes.add()

    def _head(self):
        self.nodes.kill([self.nodes.cluster.head_node])

    def _driver(self):
        self.job.kill()

    def _minio(self):
        self.minio.stop()
        self.minio.start()

    def _errors(self):
        self.proxy.errors = self.rng.choice([1, 2, 4])

    def _slow(self):
        self.proxy.delays = 8

    def _full_disk(self):
        self.proxy.full = True

    def _second_job(self):
        assert self._end(self._start(expiry=60)) == LEASE_LOST

    def _pause(self):
        os.kill(self.job.pid, signal.SIGSTOP)
        try:
            time.sleep(0.5)  # a heartbeat that is on its way would make the next job stand back
            assert self._end(self._start(limit=self.limit + 2)) == DONE
        finally:
            os.kill(self.job.pid, signal.SIGCONT)

    def _memory(self):
        os.kill(self.job.pid, signal.SIGUSR1)

    def _sigterm(self):
        self.job.terminate()


def assert_same(found, clean):
    for name, expected in clean.collections.items():
        for column in set(expected.columns) - {"thumbnail"}:
            assert found[name].column(column).tolist() == expected.column(column).tolist(), column
        for layer in clean.layers:
            for pooling in expected.poolings:
                states = (collection.read(layer, pooling) for collection in (found[name], expected))
                np.testing.assert_allclose(*states, rtol=1e-3, atol=1e-4)
    assert [*map(found["images"].thumbnail, clean["images"].ids)] == [
        *map(clean["images"].thumbnail, clean["images"].ids)
    ]


def main():
    from tests import tiny_models
    from tests.conftest import Minio

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=108)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=(*ON_RAY, *IN_PROCESS), help="leave the other kinds out")
    given = parser.parse_args()
    faults = [fault for fault in schedule(given.faults, given.seed) if fault[0] in (given.only or fault)]
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        Path(scratch, "minio").mkdir()
        minio = Minio(Path(scratch, "minio"))
        minio.start()
        try:
            os.environ |= minio.environment
            model = str(tiny_models.build("gemma3", Path(scratch, "model")))
            for record in Campaign(minio, model, Path(scratch), patch, given.seed).run(faults):
                print(json.dumps(record), flush=True)
        finally:
            minio.stop()
    print(f"The store verified after each of {len(faults)} faults, and ended equal to a clean run's.")


if __name__ == "__main__":
    main()
