"""Small JPEGs, packed one object per block. A row's `thumbnail` cell is `pack:offset:length:crc32c`."""

from collections.abc import Sequence

import google_crc32c

from .errors import DamagedError
from .objects import PRIVATE, Objects
from .recipe import content_hash


def pack_key(cell: str) -> str:
    return f"{PRIVATE}/thumbnails/{cell.partition(':')[0]}"


def write_pack(objects: Objects, thumbnails: Sequence[bytes]) -> list[str]:
    """Each thumbnail's cell. A pack is named by its content, so it needs no fence."""
    pack = b"".join(thumbnails)
    name, offset, cells = content_hash(pack), 0, []
    objects.put(pack_key(name), pack)
    for thumbnail in thumbnails:
        cells.append(f"{name}:{offset}:{len(thumbnail)}:{google_crc32c.value(thumbnail)}")
        offset += len(thumbnail)
    return cells


def check_pack(objects: Objects, key: str) -> None:
    if (pack := objects.get(key)) is None:
        raise DamagedError(key, "missing")
    if pack_key(content_hash(pack)) != key:
        raise DamagedError(key, "damaged")


def read_thumbnail(objects: Objects, cell: str) -> bytes:
    offset, length, crc = map(int, cell.split(":")[1:])
    if (data := objects.get(pack_key(cell), offset, offset + length)) is None:
        raise DamagedError(pack_key(cell), "missing")
    if len(data) > length:  # an HTTP server without Range support sends the whole pack
        data = data[offset : offset + length]
    if google_crc32c.value(data) != crc:
        raise DamagedError(pack_key(cell), "damaged")
    return data
