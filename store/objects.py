"""Whole objects under one root, in a folder, on S3 or over HTTP, with atomic and conditional writes."""

import copy
import errno
import fcntl
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from stat import S_ISDIR
from typing import Any

from .errors import ConflictError, InputError, ReadOnlyError, StorageError
from .recipe import content_hash

PRIVATE = "_layertap"
ABSENT = "absent"
"""The tag of an object that does not exist."""
_PATIENT_RETRIES = 7
S3_OPTIONS = {"use_listings_cache": False, "max_concurrency": 1}
"""With more concurrency, s3fs asks for an object's size before each read, and lists the bucket if it is missing."""


class Objects(ABC):
    def __init__(self, url: str, *, patient: bool = False) -> None:
        self.url, self.patient = url, patient

    def get(self, key: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """The object's bytes, or None if there is no such object."""
        with self._errors(), suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return self._get(key, start, end)
        return None

    def stat(self, key: str) -> tuple[str, int]:
        """The object's tag, which changes whenever it does, and its size."""
        with self._errors(), suppress(FileNotFoundError, NotADirectoryError):
            return self._stat(key)
        return ABSENT, 0

    def tag(self, key: str) -> str:
        return self.stat(key)[0]

    def delete(self, key: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._delete(key)

    def put(self, key: str, data: bytes, *, expect: str | None = None) -> None:
        """Write all of `data` or none. With `expect`, raise `ConflictError` unless the object has that tag."""
        with self._errors():
            try:
                self._put(key, data, expect)
            except OSError as error:
                if isinstance(error, PermissionError) or error.errno == errno.EROFS:
                    raise ReadOnlyError(f"Cannot write to {self.url}: {error}") from error
                raise

    def require_writable(self, key: str) -> None:
        """Find out now, not after minutes of work."""
        self.put(trial := f"{key}.{os.getpid()}.trial", b"")
        self.delete(trial)

    def names(self, prefix: str = "") -> list[str]:
        """The names directly under `prefix`, sorted."""
        with self._errors(), suppress(FileNotFoundError):
            paths = self._list(prefix)
            return sorted({name for path in paths if not (name := path.rstrip("/").split("/")[-1]).startswith(".")})
        return []

    def child(self, name: str) -> Objects:
        """The objects under one of `names()`, through the same client."""
        child = copy.copy(self)
        child.url = f"{self.url}/{name}"
        return child

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            raise StorageError(f"Cannot use {self.url}: {error or type(error).__name__}") from error

    @abstractmethod
    def kvstore(self) -> dict[str, Any]:
        """The same root as a tensorstore key-value store."""

    @abstractmethod
    def _get(self, key: str, start: int | None, end: int | None) -> bytes: ...

    @abstractmethod
    def _stat(self, key: str) -> tuple[str, int]: ...

    @abstractmethod
    def _delete(self, key: str) -> None: ...

    @abstractmethod
    def _put(self, key: str, data: bytes, expect: str | None) -> None: ...

    @abstractmethod
    def _list(self, prefix: str) -> list[str]: ...


class Folder(Objects):
    def kvstore(self) -> dict[str, Any]:
        return {"driver": "file", "path": f"{self.url}/"}

    def lock(self, name: str, *, wait: bool = True) -> int:
        """A descriptor that holds an exclusive lock until it is closed or its process dies."""
        with self._errors():
            path = Path(self.url, PRIVATE, f".{name}.lock")
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                os.close(descriptor)
                raise ConflictError(str(path)) from None
            return descriptor

    def _get(self, key: str, start: int | None, end: int | None) -> bytes:
        with open(Path(self.url, key), "rb") as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))

    def _stat(self, key: str) -> tuple[str, int]:
        stat = Path(self.url, key).stat()
        return ABSENT if S_ISDIR(stat.st_mode) else f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}"', stat.st_size

    def _delete(self, key: str) -> None:
        Path(self.url, key).unlink()

    def _put(self, key: str, data: bytes, expect: str | None) -> None:
        path = Path(self.url, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            with open(draft, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with _closing(self.lock("rename")):
                if expect is not None and self.tag(key) != expect:
                    raise ConflictError(key)
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        with _closing(os.open(path.parent, os.O_RDONLY)) as folder:
            os.fsync(folder)

    def _list(self, prefix: str) -> list[str]:
        return os.listdir(Path(self.url, prefix))


class Remote(Objects):
    """Read through fsspec."""

    fs: Any

    def _get(self, key: str, start: int | None, end: int | None) -> bytes:
        return self.fs.cat_file(self._path(key), start=start, end=end)

    def _list(self, prefix: str) -> list[str]:
        return self.fs.ls(self._path(prefix).rstrip("/") + "/", detail=False)

    def _path(self, key: str) -> str:
        return f"{self.url}/{key}"


class S3(Remote):
    @cached_property
    def fs(self) -> Any:
        import s3fs

        retries = {"max_attempts": _PATIENT_RETRIES if self.patient else 1, "mode": "standard"}
        patience = {"connect_timeout": 5, "read_timeout": 60, "retries": retries}
        return s3fs.S3FileSystem(
            skip_instance_cache=True, config_kwargs=patience | {"max_pool_connections": 64}, **S3_OPTIONS
        )

    def kvstore(self) -> dict[str, Any]:
        bucket, path, _ = self.fs.split_path(self.url)
        with self._errors():
            client = self.fs.s3.meta
        spec = {"driver": "s3", "bucket": bucket, "path": f"{path}/" if path else ""}
        if os.environ.get("AWS_ACCESS_KEY_ID"):  # or it logs an error for each file of ~/.aws that is not there
            spec["context"] = {"aws_credentials": {"type": "environment"}}
        if not client.endpoint_url.endswith(".amazonaws.com"):
            region = (client.region_name or "").replace("aws-global", "") or "us-east-1"
            spec |= {"endpoint": client.endpoint_url, "aws_region": region}
        return spec

    def _call(self, method: str, key: str, **arguments: Any) -> Any:
        bucket, path, _ = self.fs.split_path(self._path(key))
        return self.fs.call_s3(method, Bucket=bucket, Key=path, **arguments)

    def _stat(self, key: str) -> tuple[str, int]:
        head = self._call("head_object", key)
        return head["ETag"], head["ContentLength"]

    def _delete(self, key: str) -> None:
        self._call("delete_object", key)

    def _put(self, key: str, data: bytes, expect: str | None) -> None:
        if expect is None:
            self.fs.pipe_file(self._path(key), data)  # in parts if it is large: one request holds at most 5 GB
            return
        condition = {"IfNoneMatch": "*"} if expect == ABSENT else {"IfMatch": expect}
        try:
            self._call("put_object", key, Body=data, **condition)
        except OSError as error:
            # s3fs turns S3's error codes into several kinds of OSError; the code is on the cause.
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if isinstance(error, FileExistsError) or code in (
                "PreconditionFailed",
                "ConditionalRequestConflict",
                "NoSuchKey",
            ):
                raise ConflictError(key) from error
            raise


class Http(Remote):
    @cached_property
    def fs(self) -> Any:
        import fsspec

        return fsspec.filesystem("http")

    def kvstore(self) -> dict[str, Any]:
        return {"driver": "http", "base_url": self.url}

    def _stat(self, key: str) -> tuple[str, int]:
        data = self._get(key, None, None)  # not every server gives an ETag
        return f'"{content_hash(data)}"', len(data)

    def _put(self, key: str, data: bytes, expect: str | None) -> None:
        self._delete(key)

    def _delete(self, key: str) -> None:
        raise ReadOnlyError(f"{self.url} is read-only: writing needs a folder or an s3:// URL.")


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def connect(url: str | os.PathLike[str] | Objects, *, patient: bool = False) -> Objects:
    """The objects at a path or a file://, s3://, http:// or https:// URL. Nothing is contacted yet.

    A `patient` S3 client backs off and retries for about half a minute; any other fails at once.
    """
    if isinstance(url, Objects):
        return url
    scheme, _, rest = os.fspath(url).rpartition("://")
    if scheme in ("", "file") and rest:
        return Folder(os.path.abspath(os.path.expanduser(rest)))
    if scheme in ("s3", "http", "https") and rest.strip("/"):
        return (S3 if scheme == "s3" else Http)(f"{scheme}://{rest.rstrip('/')}", patient=patient)
    raise InputError(f"{os.fspath(url)!r} cannot hold a store: give a folder, an s3:// URL or an http(s):// URL.")
