"""Image files at any fsspec URL: their bytes, and a cheap sign that they have not changed."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import fsspec

from ..store.errors import InputError

MAX_BYTES = 256 * 2**20
_WORTH_LISTING = 64


def _open(url: str) -> tuple[Any, str]:
    if "://" not in url:
        return fsspec.filesystem("file"), url
    return fsspec.url_to_fs(url, **({"use_listings_cache": False} if url.startswith("s3://") else {}))


def _stamp(info: dict[str, Any]) -> str:
    """Empty when the storage offers nothing that a rewrite is sure to change."""
    if tag := info.get("ETag") or info.get("etag"):
        return tag.strip('"')
    return f"{info['size']}:{info['mtime']}:{info['created']}" if "ino" in info else ""


def read(url: str) -> tuple[bytes, str]:
    """The file's bytes, and its stamp from just before."""
    try:
        fs, path = _open(url)
        info = fs.info(path)
        if (info.get("size") or 0) <= MAX_BYTES:
            return fs.cat_file(path), _stamp(info)
    except FileNotFoundError:
        raise InputError(f"{url} does not exist") from None
    except Exception as error:
        raise InputError(f"{url} cannot be read: {error or type(error).__name__}") from error
    raise InputError(f"{url} is larger than {MAX_BYTES // 2**20} MiB")


def stamps(urls: Sequence[str]) -> list[str | None]:
    """Each file's stamp now, or None if it cannot be found. Well-used folders are listed once."""
    folders: dict[str, list[str]] = defaultdict(list)
    for url in urls:
        folders[posixpath.dirname(url)].append(url)
    found: dict[str, str | None] = {}
    for folder, members in folders.items():
        if len(members) >= _WORTH_LISTING and "::" not in folder and not folder.startswith("http"):
            with suppress(OSError):
                fs, path = _open(folder)
                found |= {f"{folder}/{posixpath.basename(i['name'])}": _stamp(i) for i in fs.ls(path, detail=True)}

    def one(url: str) -> str | None:
        with suppress(OSError):
            fs, path = _open(url)
            return _stamp(fs.info(path))
        return None

    rest = [url for url in urls if url not in found]
    with ThreadPoolExecutor(16) as pool:
        found |= zip(rest, pool.map(one, rest))
    return [found[url] for url in urls]
