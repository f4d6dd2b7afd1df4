"""Image files at any fsspec URL: their bytes, and a cheap sign that they have not changed."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import fsspec

from ..store.errors import InputError
from ..store.objects import S3_OPTIONS
from ..store.recipe import content_hash, fingerprint
from . import archives
from .archives import Member

File = tuple[bytes, str] | InputError
MAX_BYTES = 256 * 2**20
_WORTH_LISTING = 64


def filesystem(url: str, *, fresh: bool = False) -> tuple[Any, str]:
    """A `fresh` one remembers nothing, such as a zip file's index. S3's never does, and takes 0.3 s to make."""
    if "://" not in url:
        return fsspec.filesystem("file"), url
    options = S3_OPTIONS if url.startswith("s3://") else {"skip_instance_cache": fresh}
    return fsspec.url_to_fs(url, **options)


def _stamp(info: dict[str, Any]) -> str:
    """Empty when the storage offers nothing that a rewrite is sure to change."""
    if tag := info.get("ETag") or info.get("etag"):
        return tag.strip('"')
    return f"{info['size']}:{info['mtime']}:{info['created']}" if "ino" in info else ""


def archive_stamp(url: str) -> str:
    try:
        fs, path = filesystem(url)
        info = fs.info(path)
    except FileNotFoundError:
        raise InputError(f"{url} does not exist.") from None
    except Exception as error:
        raise InputError(f"Cannot read {url}: {error or type(error).__name__}") from error
    return _short(info)


def _short(info: dict[str, Any]) -> str:
    return fingerprint([_stamp(info), info.get("size")])[:12]


def fetch(run: list[Member] | str | bytes) -> list[File]:
    """For one of `archives.runs`, each image's bytes and its stamp from just before, or why it cannot be read."""
    if isinstance(run, bytes):
        return [(run, "")]
    url = run if isinstance(run, str) else run[0].file
    try:
        fs, path = filesystem(url)
        info = fs.info(path)
        if isinstance(run, str):
            size = info.get("size") or 0
        else:
            size = max(found.minor for found in run) if run[0].kind == "tar" else 0
        if size > MAX_BYTES:
            problem = f"is or holds an image larger than {MAX_BYTES // 2**20} MiB"
        elif isinstance(run, str):
            return [(fs.cat_file(path), _stamp(info))]
        else:
            images = archives.read_run(fs, path, run) if _short(info) == run[0].stamp else []
            if images and _short(fs.info(path)) == run[0].stamp:
                return [(data, run[0].stamp) for data in images]
            problem = "has changed since it was indexed"
    except FileNotFoundError:
        problem = "does not exist"
    except Exception as error:
        problem = f"cannot be read: {error or type(error).__name__}"
    return [InputError(f"{url} {problem}")] * (1 if isinstance(run, str) else len(run))


def hashes(urls: Sequence[str]) -> list[str]:
    files = (file for run in archives.runs(urls) for file in fetch(run))
    return ["unreadable" if isinstance(file, InputError) else content_hash(file[0]) for file in files]


@contextmanager
def _looking(url: str) -> Iterator[None]:
    """A file that cannot be had is its own row's fault. A protocol or credentials that do not work are the input's."""
    try:
        yield
    except OSError:
        pass
    except Exception as error:
        if not url.startswith("http"):
            raise InputError(f"Cannot read {url}: {error or type(error).__name__}") from error


def stamps(urls: Sequence[str]) -> list[str | None]:
    """Each file's stamp now, or None if it cannot be found. Well-used folders are listed once."""
    folders: dict[str, list[str]] = defaultdict(list)
    found: dict[str, str | None] = {}
    for url in urls:
        if inside := archives.member(url):
            found[url] = inside.stamp
        else:
            folders[posixpath.dirname(url)].append(url)
    for folder, members in folders.items():
        if len(members) >= _WORTH_LISTING and "::" not in folder and not folder.startswith("http"):
            with _looking(folder):
                fs, path = filesystem(folder)
                found |= {f"{folder}/{posixpath.basename(i['name'])}": _stamp(i) for i in fs.ls(path, detail=True)}

    def one(url: str) -> str | None:
        with _looking(url):
            fs, path = filesystem(url)
            return _stamp(fs.info(path))
        return None

    rest = [url for url in urls if url not in found]
    with ThreadPoolExecutor(16) as pool:
        found |= zip(rest, pool.map(one, rest))
    return [found[url] for url in urls]
