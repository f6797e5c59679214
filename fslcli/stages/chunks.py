"""Long work in chunks that are saved as they finish, and dealt out among the processes."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fslcli.runtime import team
from fslcli.runtime.memory import is_out_of_memory
from fslcli.runtime.threads import side_by_side
from fslcli.store.atomic import replacing
from fslcli.store.hdf5 import Blocks, File

Chunk = dict[str, np.ndarray]
"""Arrays with one row for each item of a range."""


class Journal:
    """The finished chunks of `total` items, one file each."""

    def __init__(self, folder: Path, total: int) -> None:
        self.folder, self.total = folder, total

    def _path(self, items: range) -> Path:
        return self.folder / f"{items.start}-{items.stop}.npz"

    def _saved(self) -> list[range]:
        bounds = (map(int, path.stem.split("-")) for path in self.folder.glob("[0-9]*.npz"))
        return sorted((range(*each) for each in bounds), key=lambda items: items.start)

    def save(self, items: range, chunk: Chunk) -> None:
        with replacing(self._path(items)) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **chunk)

    def adopt(self, earlier: list[File], names: list[str]) -> None:
        """Start from the longest finished file of the same series."""
        if whole := [file for file in earlier if file.intact]:
            longest = max(whole, key=lambda file: file.shapes[names[0]][0])
            count = min(longest.shapes[names[0]][0], self.total)
            self.save(range(count), {name: longest.read(name, slice(count)) for name in names})

    def missing(self, size: int) -> list[range]:
        """The chunks still to do, the same in every process."""
        chunks, position = [], 0
        for items in [*self._saved(), range(self.total, self.total)] if team.leads() else []:
            gap_end = min(items.start, self.total)
            chunks += [range(start, min(start + size, gap_end)) for start in range(position, gap_end, size)]
            position = max(position, items.stop)
        return team.share(chunks)

    def fill(self, chunks: list[range], compute: Callable[[range], Chunk], lanes: int = 1) -> None:
        """`lanes` chunks are computed at once."""
        side_by_side(lambda items: self._fill_one(items, compute), chunks[team.rank() :: team.size()], lanes)
        team.barrier()

    def _fill_one(self, items: range, compute: Callable[[range], Chunk]) -> None:
        try:
            return self.save(items, compute(items))
        except (MemoryError, RuntimeError) as error:
            if len(items) == 1 or not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
        for half in (items[: len(items) // 2], items[len(items) // 2 :]):
            self._fill_one(half, compute)
        return None

    def _pieces(self, name: str) -> Iterator[np.ndarray]:
        position = 0
        for items in self._saved():
            stop = min(items.stop, self.total)
            if stop > position:
                with np.load(self._path(items)) as chunk:
                    yield chunk[name][position - items.start : stop - items.start]
                position = stop

    def array(self, name: str) -> Blocks:
        first = next(self._pieces(name))
        return Blocks((self.total, *first.shape[1:]), first.dtype, self._pieces(name))
