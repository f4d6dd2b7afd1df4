"""One writer at a time, and a fence that stops a writer that has lost its turn."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .errors import ConflictError, LeaseError, StorageError
from .objects import ABSENT, PRIVATE, Folder, Objects

KEY = f"{PRIVATE}/lease.json"
BEAT_SECONDS = 2.0
EXPIRY_SECONDS = 15.0


def _holder(objects: Objects) -> dict[str, Any]:
    try:
        return json.loads(objects.get(KEY) or b"{}")
    except ValueError:
        return {"token": "unreadable"}


def is_held(objects: Objects) -> bool:
    """Whether a writer has taken the lease and not released it. It may be dead."""
    return bool(_holder(objects).get("token"))


@dataclass(frozen=True)
class Fence:
    """The right to write, as the lease's holder and its workers carry it."""

    objects: Objects
    token: str

    def check(self) -> None:
        if _holder(self.objects).get("token") != self.token:
            raise LeaseError(f"This job has lost its lease on {self.objects.url} to another one, and has stopped.")

    def put(self, key: str, data: bytes, *, new: bool = False) -> None:
        """Write an object without ever replacing a successor's. `new` saves two requests if it does not exist.

        The tag is read before the lease is checked, so a writer paused at any point either fails the check or
        finds that the object has changed.
        """
        if new:
            with suppress(ConflictError):
                return self.objects.put(key, data, expect=ABSENT)
        for _ in range(5):
            tag = self.objects.tag(key)
            self.check()
            with suppress(ConflictError):
                return self.objects.put(key, data, expect=tag)
        raise StorageError(f"{key} in {self.objects.url} keeps changing: something else is writing to it.")


class Lease:
    """Held from construction until `release`. Expiry is judged by watching, so clocks need not agree."""

    def __init__(self, objects: Objects) -> None:
        self.fence = Fence(objects, uuid.uuid4().hex)
        self._objects = objects
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._lock: int | None = None
        try:
            self.inherited = self._acquire()
            """Whether the last holder never released it, and so may still wake."""
        except BaseException as error:
            self._unlock()
            if not isinstance(error, ConflictError):
                raise
            holder = _holder(objects)
            raise LeaseError(
                f"Another job is writing to {objects.url} (process {holder.get('pid')} on {holder.get('host')}). "
                "Wait for it to end, or stop it."
            ) from None

    def release(self) -> None:
        self._stop.set()
        if self._heart.is_alive():
            self._heart.join()
        with suppress(LeaseError, StorageError):
            self.fence.put(KEY, b"{}")
        self._unlock()

    def _acquire(self) -> bool:
        objects = self._objects
        if isinstance(objects, Folder):
            self._lock = objects.lock("lease", wait=False)
        tag, inherited = objects.tag(KEY), is_held(objects)
        if inherited and self._lock is None:
            self._outwait(tag)
        objects.put(KEY, self._record(), expect=tag)
        if self._lock is None:
            self._require_conditions()
            self._heart.start()
        return inherited

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _record(self) -> bytes:
        record = {"token": self.fence.token, "host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        return json.dumps(record).encode()

    def _outwait(self, tag: str) -> None:
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            if self._objects.tag(KEY) != tag:
                raise ConflictError(KEY)

    def _require_conditions(self) -> None:
        for wrong in (ABSENT, '"0"'):
            with suppress(ConflictError):
                self._objects.put(KEY, b"{}", expect=wrong)
                raise StorageError(
                    f"The server of {self._objects.url} ignores If-Match or If-None-Match, so two jobs could "
                    "overwrite each other. Use a server with conditional writes, or a folder."
                )

    def _beat(self) -> None:
        with suppress(LeaseError):
            while not self._stop.wait(BEAT_SECONDS):
                with suppress(StorageError):
                    self.fence.put(KEY, self._record())
