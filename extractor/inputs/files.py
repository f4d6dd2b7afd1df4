"""An input file or folder at a path or an fsspec URL."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

from ...store.errors import InputError, LayertapError
from .. import sources

MAX_BYTES = 8 * 2**30


class Place:
    def __init__(self, url: str | os.PathLike[str]) -> None:
        url = os.fspath(url).removeprefix("file://")
        self.url = url if "://" in url else os.path.abspath(os.path.expanduser(url))
        self._head, chained, tail = self.url.partition("::") if "://" in url else (self.url, "", "")
        self._tail = chained + tail
        self.name = PurePosixPath(self._head.partition("?")[0] if url.startswith("http") else self._head).name
        self.suffix = PurePosixPath(self.name.lower().removesuffix(".gz")).suffix

    def __str__(self) -> str:
        return self.url

    def child(self, name: str) -> str:
        """The URL of `name`, which may be relative to this folder, absolute, or a URL itself."""
        if "://" in name or name.startswith("/"):
            return name.removeprefix("file://")
        head = self._head if self._head.endswith("/") else f"{self._head}/"
        return head + name.replace("\\", "/").removeprefix("./") + self._tail

    @property
    def parent(self) -> Place:
        head = self._head.rpartition("/")[0]
        return Place((head + "/" if head.endswith(":/") or not head else head) + self._tail)

    @contextmanager
    def _filesystem(self) -> Iterator[tuple[Any, str]]:
        try:
            yield sources.filesystem(self.url, fresh=True)
        except LayertapError:
            raise
        except FileNotFoundError:
            raise InputError(f"{self.url} does not exist.") from None
        except Exception as error:
            raise InputError(f"Cannot read {self.url}: {error or type(error).__name__}") from error

    def is_folder(self) -> bool:
        with self._filesystem() as (fs, path):
            return self.url.endswith("/") if self.url.startswith("http") else fs.info(path)["type"] == "directory"

    def files(self) -> list[str]:
        """Every file below this folder that is not hidden, relative to it, sorted."""
        with self._filesystem() as (fs, path):
            names = (found.removeprefix(path).lstrip("/") for found in fs.find(path))
            return sorted(name for name in names if not re.search(r"(^|/)(\.|__MACOSX/)", name))

    def matches(self) -> list[str]:
        """The files that this pattern of * and ? names, sorted. A file with just this name stands for itself."""
        if not re.search(r"[*?]", self.url) or self.url.startswith("http") or self._tail:
            return [self.url]
        with self._filesystem() as (fs, path):
            found = [path] if fs.isfile(path) else sorted(fs.glob(path.replace("[", "[[]")))
            found = [name for name in found if not name.rpartition("/")[2].startswith(".")]
        if not found:
            raise InputError(f"No file matches {self.url}.")
        return [fs.unstrip_protocol(name).removeprefix("file://") for name in found]

    @contextmanager
    def open(self, limit: int | None = MAX_BYTES, **options: Any) -> Iterator[IO[bytes]]:
        with self._filesystem() as (fs, path):
            if limit and (fs.size(path) or 0) > limit:
                raise InputError(
                    f"{self.url} is larger than {limit // 2**30} GiB: split it, and name the parts with *."
                )
            with fs.open(path, compression="gzip" if self.name.lower().endswith(".gz") else None, **options) as file:
                yield file

    def text(self, encoding: str) -> str:
        with self.open() as file:
            return self.decode(file.read(), encoding)

    def decode(self, data: bytes, encoding: str) -> str:
        try:
            text = data.decode(encoding)
        except LookupError:
            raise InputError(f"--encoding {encoding} is not a known encoding.") from None
        except UnicodeDecodeError as error:
            raise self._not_text(data.count(b"\n", 0, error.start) + 1, encoding) from None
        if "\0" in text:
            raise self._not_text(text.count("\n", 0, text.index("\0")) + 1, encoding)
        return text

    def lines(self, encoding: str) -> list[str]:
        """Split only at line ends: `str.splitlines` also splits inside sentences, which would break alignment."""
        return re.split(r"\r\n|\r|\n", self.text(encoding))

    def parse_json(self, text: str, line: int = 1) -> Any:
        try:
            value = json.loads(text)
            if "\\ud" in text or "\\uD" in text:
                json.dumps(value, ensure_ascii=False).encode()
            return value
        except json.JSONDecodeError as error:
            raise InputError(f"{self.name}, line {line + error.lineno - 1}: invalid JSON: {error.msg}.") from None
        except UnicodeEncodeError:
            raise InputError(f"{self.name}, from line {line}: a \\u escape gives only half of a character.") from None
        except RecursionError, ValueError:
            raise InputError(f"{self.name}, line {line}: a value is nested too deeply or is too long.") from None

    def _not_text(self, line: int, encoding: str) -> InputError:
        return InputError(
            f"{self.name}, line {line}: not {encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, or name "
            "its encoding, such as --encoding cp1252 or --encoding utf-16."
        )
