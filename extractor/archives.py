"""Images inside tar and Parquet files. Each has a URL of its own: `FILE#in-tar:STAMP:OFFSET:LENGTH` or
`FILE#in-parquet:STAMP:GROUP:ROW:COLUMN`. The stamp is the file's when it was indexed, as the numbers hold only for it.
"""

import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from cachetools import LRUCache, cached

MAX_ROW_GROUP_BYTES = 2**31
_RANGE_BYTES = 2**22
_MEMBER = re.compile(r"(.+)#in-(tar|parquet):(\w*):(\d+):(\d+)(?::([^:#/]+))?", re.DOTALL)


class Member(NamedTuple):
    file: str
    kind: str
    stamp: str
    major: int
    minor: int
    column: str = ""

    @property
    def url(self) -> str:
        column = self.column and f":{quote(self.column, safe='')}"
        return f"{self.file}#in-{self.kind}:{self.stamp}:{self.major}:{self.minor}{column}"


def member(url: str) -> Member | None:
    if "#in-" not in url or not (match := _MEMBER.fullmatch(url)):
        return None
    return Member(match[1], match[2], match[3], int(match[4]), int(match[5]), unquote(match[6] or ""))


def runs(contents: Sequence[str | bytes]) -> Iterator[list[Member] | str | bytes]:
    """The contents in their order, with members that one request can fetch put together."""
    run: list[Member] = []
    for content in contents:
        found = member(content) if isinstance(content, str) else None
        if run and not (found and _follows(run, found)):
            yield run
            run = []
        if found:
            run.append(found)
        else:
            yield content
    if run:
        yield run


def _follows(run: list[Member], found: Member) -> bool:
    if found[:3] != run[0][:3]:
        return False
    if found.kind == "tar":
        return run[-1].major < found.major <= run[0].major + _RANGE_BYTES
    return (found.major, found.column) == (run[0].major, run[0].column) and len(run) < 32


def read_run(fs: Any, path: str, run: list[Member]) -> list[bytes]:
    first, last = run[0], run[-1]
    if first.kind == "tar":
        data = fs.cat_file(path, start=first.major, end=last.major + last.minor)
        return [data[(start := found.major - first.major) : start + found.minor] for found in run]
    cells = _row_group(fs, path, first._replace(minor=0))
    values = (cells[found.minor].as_py() for found in run)
    return [(value["bytes"] if isinstance(value, dict) else value) or b"" for value in values]


@cached(
    LRUCache(MAX_ROW_GROUP_BYTES, getsizeof=lambda cells: max(cells.nbytes, MAX_ROW_GROUP_BYTES // 16)),
    key=lambda _fs, _path, group: group,
    condition=threading.Condition(),
)
def _row_group(fs: Any, path: str, group: Member) -> Any:
    """Parquet gives a row only with its whole row group, which the next rows will want too."""
    import pyarrow.parquet

    with fs.open(path, cache_type="none") as file:
        return pyarrow.parquet.ParquetFile(file).read_row_group(group.major, [group.column], use_threads=False)[0]
