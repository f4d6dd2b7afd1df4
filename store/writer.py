"""The lease holder's side of a store: stage changes in memory, then commit them."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from . import columns, layout, manifest, thumbnails
from .errors import ConflictError, DamagedError, InputError, LeaseError, MismatchError
from .lease import Lease
from .manifest import Cells, Column, Group, Manifest, Shard
from .objects import ABSENT, PRIVATE, Http, Objects, connect
from .recipe import Recipe
from .shards import Block
from .table import Table
from .verification import reported_damage

FOLD_EVERY = 8
MAX_SHARD_ROWS = 16_384


@contextmanager
def open_writer(url: str | os.PathLike[str], recipe: Recipe) -> Iterator[Writer]:
    """Take the store's lease. A new store comes into being with its first commit."""
    objects = connect(url)
    names = [] if isinstance(objects, Http) else objects.names()
    if names and PRIVATE not in names:
        raise InputError(f"{objects.url} holds other files ({names[0]}); a new store needs a new or empty place.")
    lease = Lease(objects := connect(url, patient=True))
    try:
        writer = Writer(objects, lease, recipe)
        try:
            yield writer
        finally:
            with suppress(LeaseError):
                writer.fold()
    finally:
        lease.release()


class Writer:
    def __init__(self, objects: Objects, lease: Lease, recipe: Recipe) -> None:
        self.objects, self.fence = objects, lease.fence
        self.state = self._take_over(lease) or Manifest(manifest.FORMAT_VERSION, uuid.uuid4().hex[:12], recipe)
        self.state.recipe.require(recipe)
        self.layers = list(self.state.layers)
        self._libraries = list(self.state.libraries)
        self.recipe = recipe
        self._staged = {name: replace(group, shards={}) for name, group in self.state.groups.items()}
        self.tables = {name: self._load_table(name, group) for name, group in self.state.groups.items()}
        self._published: dict[str, Any] = {}
        self._folded = self.state.commit
        self.repaired: list[str] = []
        """The damaged objects whose rows are withdrawn, to be computed again."""
        if self.state.commit:
            self._withdraw_damage()
            self.commit()
            self._folded = 0
            self._publish()
            self.fold()

    def table(self, group: str, shard_rows: int) -> Table:
        """The group's rows. `shard_rows` applies if the group is new."""
        if group not in self.tables:
            if not 1 <= shard_rows <= MAX_SHARD_ROWS:
                raise InputError(f"--shard-rows must be from 1 to {MAX_SHARD_ROWS}.")
            self.tables[group], self._staged[group] = Table(group), Group(shard_rows)
        return self.tables[group]

    def require_shard_rows(self, shard_rows: int) -> None:
        for name, group in self._staged.items():
            if group.shard_rows != shard_rows:
                raise MismatchError(f"The store's {name} have --shard-rows {group.shard_rows}, which cannot change.")

    def add_layers(self, layers: Iterable[int]) -> None:
        self.layers = sorted({*self.layers, *layers})

    def note_libraries(self, versions: dict[str, str]) -> None:
        if versions not in self._libraries:
            self._libraries.append(versions)

    def done(self, group: str, layers: list[int]) -> NDArray[np.bool_]:
        """(row,) over committed and staged rows: whether the row is committed at every one of `layers`."""
        return replace(self._committed(group), rows=len(self.tables[group])).done(layers)

    def started(self, group: str) -> NDArray[np.bool_]:
        """(row,): whether the row has a hash that states were committed under, at any layer."""
        mask = np.zeros(len(self.tables[group]), bool)
        committed = self._committed(group)
        for index, by_layer in committed.shards.items():
            part = mask[index * committed.shard_rows : (index + 1) * committed.shard_rows]
            for shard in {(shard.rows, shard.missing): shard for shard in by_layer.values() if shard}.values():
                part |= shard.held(len(part))
        return mask

    def block(self, group: str, index: int) -> Block:
        committed = self._committed(group)
        return Block(group, index, committed.shard_rows, self.recipe.width, committed.shards.get(index, {}))

    def stage(self, block: Block, shards: Mapping[int, Shard | None]) -> None:
        """Put shards, already written, into the next commit."""
        if shards:
            self._staged[block.group].shards.setdefault(block.index, {}).update(shards)

    def commit(self) -> None:
        """Write the staged columns, then the marker that makes it all count, then what stock readers derive from it."""
        self._put_all(pair for table in self.tables.values() for pair in table.stale_chunks())
        for table in self.tables.values():
            table.stale.clear()
        marker = self._marker()
        if marker is None:
            return
        self.fence.check()
        if not self._append(marker):
            raise LeaseError(f"Another job has committed to {self.objects.url}; this one has stopped.")
        grew = any(group.rows != self._committed(name).rows for name, group in marker.groups.items())
        self.state = self.state.after(marker)
        self._staged = {name: replace(group, shards={}) for name, group in marker.groups.items()}
        for table in self.tables.values():
            table.changes = []
        if grew or self.state.commit - self._folded >= FOLD_EVERY:
            self.fold()
        self._publish()

    def fold(self) -> None:
        if self._folded != self.state.commit:
            self.fence.put(manifest.MANIFEST, manifest.encode(self.state))
            self._folded = self.state.commit

    def _committed(self, group: str) -> Group:
        return self.state.groups.get(group) or Group(self._staged[group].shard_rows)

    def _marker(self) -> Manifest | None:
        number = self.state.commit + 1
        cells = [change for table in self.tables.values() for change in table.changes]
        changed = cells or self.layers != self.state.layers or any(group.shards for group in self._staged.values())
        if not changed and self.recipe == self.state.recipe:
            return None
        groups = {}
        for name, table in self.tables.items():
            staged, touched = self._staged[name], {change.column for change in table.changes}
            kept = {column: spec for column, spec in staged.columns.items() if column not in touched}
            specs = {column: kept.get(column) or Column(kind, number) for column, kind in table.kinds.items()}
            groups[name] = replace(staged, rows=len(table), columns=specs)
        return replace(
            self.state,
            recipe=self.recipe,
            commit=number,
            version=number if changed else self.state.version,
            layers=list(self.layers),
            libraries=list(self._libraries),
            groups=groups,
            cells=cells,
        )

    def _append(self, marker: Manifest) -> bool:
        key, data = manifest.marker_key(marker.commit), manifest.encode(marker)
        try:
            self.objects.put(key, data, expect=ABSENT)
        except ConflictError:
            return self.objects.get(key) == data  # a retry after a lost reply meets its own first attempt
        return True

    def _take_over(self, lease: Lease) -> Manifest | None:
        """The newest commit. After an unreleased lease, an empty marker takes the number its holder would use next."""
        while True:
            state = manifest.load(self.objects)
            following = manifest.marker_key(state.commit + 1 if state else 1)
            if any(f"{manifest.MARKERS}/{name}" > following for name in self.objects.names(manifest.MARKERS)):
                raise DamagedError(following, "missing")
            if state is None or not lease.inherited:
                return state
            groups = {name: replace(group, shards={}) for name, group in state.groups.items()}
            marker = replace(state, commit=state.commit + 1, groups=groups)
            if self._append(marker):
                return state.after(marker)

    def _load_table(self, name: str, group: Group) -> Table:
        table = Table(name)
        for column, spec in group.columns.items():
            table.kinds[column] = spec.kind
            try:
                table.values[column] = columns.read_column(self.objects, name, column, spec.kind, group.rows)
            except DamagedError:
                table.replay(column, self._log(), group.rows)
        return table

    def _log(self) -> Iterator[Cells]:
        for commit in range(1, self.state.commit + 1):
            if (marker := manifest.fetch(self.objects, manifest.marker_key(commit))) is None:
                raise DamagedError(manifest.marker_key(commit), "missing")
            yield from marker.cells

    def _withdraw_damage(self) -> None:
        """Uncommit what the last `verify` reported and is still damaged, so that it counts as work to do."""
        for key in reported_damage(self.objects):
            try:
                match key.split("/"):
                    case [group, pooling, "c", layer, index, "0"] if group in self.tables:
                        lost = [(self.block(group, int(index)), int(layer))]
                        lost[0][0].read(self.objects, pooling, int(layer))
                    case [_, "thumbnails", pack] if "images" in self.tables:
                        table, size = self.tables["images"], self._committed("images").shard_rows
                        rows = np.flatnonzero([cell.startswith(pack) for cell in table["thumbnail"]])
                        lost = [(self.block("images", row // size), self.layers[0]) for row in rows.tolist()]
                        if lost:
                            thumbnails.check_pack(self.objects, key)
            except DamagedError:
                self.repaired.append(key)
                for block, lost_layer in lost:
                    self.stage(block, {lost_layer: None})

    def _publish(self) -> None:
        """Bring statuses, coverage and metadata up to the commit, the root last."""
        depth, fresh = self.state.recipe.depth, {}
        for name, group in self.state.groups.items():
            status = columns.statuses(group.done(self.state.layers), self.tables[name]["error"])
            vectors = {("layer", 0): np.arange(depth + 1), ("rows_done", 0): group.rows_done(depth)}
            for chunk in columns.chunks(group.rows):
                vectors["status", chunk] = status[chunk * layout.COLUMN_ROWS : (chunk + 1) * layout.COLUMN_ROWS]
            for (column, chunk), values in vectors.items():
                key = layout.chunk_key(name, column, chunk)
                if not np.array_equal(self._published.get(key, ()), values):
                    self._published[key] = values
                    shape = ("string", layout.COLUMN_ROWS) if column == "status" else ("int64", depth + 1)
                    fresh[key] = columns.encode_chunk(values, *shape)  # type: ignore[arg-type]
        documents = {
            key: data for key, data in layout.documents(self.state).items() if self._published.get(key) != data
        }
        self._published |= documents
        root = documents.pop(layout.ROOT, None)
        self._put_all((fresh | documents).items())
        if root:
            self.fence.put(layout.ROOT, root)

    def _put_all(self, objects: Iterable[tuple[str, bytes]]) -> None:
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda pair: self.fence.put(*pair), objects))
