"""Heads, indexes, reports and the like: kept beside the groups, written atomically, outside the lease."""

import os
import re

from .errors import InputError, NotFoundError
from .objects import ABSENT, PRIVATE, Http, Objects, connect

_NAME = re.compile(r"\w[\w.@+=-]{0,199}", re.ASCII)


class Artefacts:
    """Files by kind and name under a store's URL, or under any other folder or S3 prefix."""

    def __init__(self, url: str | os.PathLike[str] | Objects) -> None:
        self.objects = connect(url)

    def save(self, kind: str, name: str, data: bytes, *, new: bool = False) -> str:
        """Write a file and return its URL. With `new`, raise `ConflictError` if it exists."""
        self.objects.put(self.key(kind, name), data, expect=ABSENT if new else None)
        return self.url(kind, name)

    def find(self, kind: str, name: str) -> bytes | None:
        return self.objects.get(self.key(kind, name))

    def load(self, kind: str, name: str) -> bytes:
        if (data := self.find(kind, name)) is None:
            raise NotFoundError(f"{self.objects.url} has no {name!r} among its {kind}.")
        return data

    def names(self, kind: str) -> list[str]:
        """Sorted. Over HTTP this needs a server that lists folders."""
        return self.objects.names(f"{PRIVATE}/{kind}")

    def listable(self) -> bool:
        """Many HTTP servers list no folders, and then `names` finds nothing."""
        return not isinstance(self.objects, Http) or bool(self.objects.names(PRIVATE))

    def url(self, kind: str, name: str) -> str:
        return f"{self.objects.url}/{self.key(kind, name)}"

    @staticmethod
    def key(kind: str, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} is not a valid name: use up to 200 letters, digits and . _ - @ + =")
        return f"{PRIVATE}/{kind}/{name}"
