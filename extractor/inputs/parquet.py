"""Parquet, whose embedded images stay where they are until a stage wants them."""

from typing import Any

from ...store.errors import InputError
from .. import sources
from ..archives import MAX_ROW_GROUP_BYTES, Member
from .assembly import IDS, IMAGES
from .dataset import Options
from .files import Place
from .tables import Columns, check_names


def read_parquet(place: Place, options: Options) -> tuple[Columns, str | None]:
    """The table, and its column of embedded images: bytes, or `bytes` and `path` as Hugging Face's datasets saves."""
    import pyarrow.parquet

    with place.open(limit=None, cache_type="none") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        check_names(place, parquet.schema_arrow.names, 1)
        leaves = [parquet.schema.column(index).path for index in range(len(parquet.schema))]
        binary = [column.name for column in parquet.schema_arrow if "binary" in str(column.type)]
        values = parquet.read([name for name in parquet.schema_arrow.names if name not in binary]).to_pydict()
        table = Columns(place.name, values, list(range(1, parquet.metadata.num_rows + 1)))
        if not (column := _image_column(table, binary, options)):
            return table, None
        if not (leaf := next((name for name in (column, f"{column}.bytes") if name in leaves), None)):
            raise InputError(f"{place.name}: the column {column!r} must hold one image a row.")
        paths = [None] * len(table.lines)
        if f"{column}.path" in leaves:
            paths = [cell and cell["path"] for cell in parquet.read([f"{column}.path"])[0].to_pylist()]
    values[column] = _members(place, parquet.metadata, column, leaves.index(leaf), paths)
    if key := table.find(["image_id"]):  # a row for each caption repeats its image
        first: dict[str, str] = {}
        pairs = zip(values[key], values[column])
        values[column] = [url if id_ is None else first.setdefault(str(id_), url) for id_, url in pairs]
    if not table.find([options.id_column or IDS[0], "image_id"]):
        named = all(paths) and len(set(paths)) == len(paths)
        values["image_id"] = paths if named else [f"{place.name}:{line}" for line in table.lines]
    return table, column


def _image_column(table: Columns, binary: list[str], options: Options) -> str | None:
    embedded = Columns(table.name, {name: [] for name in binary}, [])
    if options.image_column or not binary:
        return embedded.find([options.image_column or ""])
    if len(binary) > 1 and not embedded.find(IMAGES):
        raise InputError(f"{table.name}: {' and '.join(binary)} hold bytes. Name the images' with --image-column.")
    return embedded.find(IMAGES) or binary[0]


def _members(place: Place, metadata: Any, column: str, leaf: int, paths: list[Any]) -> list[str]:
    """A row group that holds no bytes names its images by path."""
    stamp, urls = sources.archive_stamp(place.url), list[str]()
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        chunk = group.column(leaf)
        if chunk.total_uncompressed_size > MAX_ROW_GROUP_BYTES:
            raise InputError(f"{place.name} has over 2 GiB of images in one row group: save it with smaller groups.")
        if chunk.statistics and chunk.statistics.null_count == group.num_rows:
            urls += [path or "" for path in paths[len(urls) : len(urls) + group.num_rows]]
        else:
            urls += [Member(place.url, "parquet", stamp, index, row, column).url for row in range(group.num_rows)]
    return urls
