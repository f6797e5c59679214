"""The one resumable store: long work is saved in chunks, so an interruption loses little."""

from collections import deque
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fslcli.runtime import distributed
from fslcli.runtime.memory import is_out_of_memory
from fslcli.runtime.threads import run_in_parallel
from fslcli.store.atomic import replacing
from fslcli.store.hdf5 import BLOCK_BYTES
from fslcli.store.writing import Blocks

Chunk = dict[str, np.ndarray]
"""Arrays with one row for each item of a range. An item is an episode or an image."""


class ChunkStore:
    """A folder with a .npy file for each finished range of items, and in it a record an item."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _saved(self) -> dict[range, Path]:
        # Releases up to 1.1.0 saved .npz files, which NumPy indexes by name in the same way.
        paths = self.folder.glob("[0-9]*.np[yz]")
        chunks = [(range(*map(int, path.stem.split("-"))), path) for path in paths]
        return dict(sorted(chunks, key=lambda chunk: chunk[0].start))

    @property
    def end(self) -> int:
        """The number after the last saved item."""
        return max((items.stop for items in self._saved()), default=0)

    def count_saved(self, total: int, adopted: int = 0) -> int:
        """How many of the first `total` items are saved, or among the first `adopted`."""
        count = position = min(adopted, total)
        for items in self._saved():
            count += len(range(max(position, items.start), min(items.stop, total)))
            position = max(position, items.stop)
        return count

    def save(self, items: range, chunk: Chunk) -> None:
        fields = [(name, array.dtype, array.shape[1:]) for name, array in chunk.items()]
        records = np.empty(len(items), fields)
        for name, array in chunk.items():
            records[name] = array
        path = self.folder / f"{items.start}-{items.stop}.npy"
        with replacing(path) as draft, draft.open("wb") as file:
            np.save(file, records, allow_pickle=False)

    def missing(self, total: int, size: int) -> list[range]:
        """The chunks still to compute, of at most `size` items. All processes get one list."""
        chunks, position = [], 0
        if distributed.is_main():
            for items in [*self._saved(), range(total, total)]:
                gap_end = min(items.start, total)
                for start in range(position, gap_end, size):
                    chunks.append(range(start, min(start + size, gap_end)))
                position = max(position, items.stop)
        return distributed.broadcast(chunks)

    def fill(
        self, chunks: list[range], compute: Callable[[range], Chunk], workers: int = 1
    ) -> None:
        """Compute and save this process's share of `chunks`, and wait for the other processes."""
        share = chunks[distributed.rank() :: distributed.world_size()]
        saving: deque[Future[None]] = deque()
        # A thread of its own saves each chunk, so that a GPU does not wait for the disk.
        with ThreadPoolExecutor(1) as writer:

            def fill_one(items: range) -> None:
                for part in _computed(items, compute):
                    saving.append(writer.submit(self.save, *part))
                    if len(saving) > workers:
                        saving.popleft().result()

            run_in_parallel(fill_one, share, workers)
        for saved in saving:
            saved.result()
        distributed.barrier()

    def pieces(self, name: str, total: int) -> Iterator[tuple[range, np.ndarray]]:
        """The saved rows of one array below `total`, in order and without overlaps."""
        position = 0
        for items, path in self._saved().items():
            wanted = range(max(position, items.start), min(items.stop, total))
            if wanted:
                rows = slice(wanted.start - items.start, wanted.stop - items.start)
                yield wanted, _read(path, name, rows)
                position = wanted.stop

    def has(self, name: str, total: int) -> bool:
        """Whether all chunks of the first `total` items have this array. It reads no rows."""
        paths = (path for items, path in self._saved().items() if items.start < total)
        return all(name in _array_names(path) for path in paths)

    def array(self, name: str, total: int) -> Blocks:
        """The first `total` rows of one array."""
        _, first = next(self.pieces(name, total))
        blocks = (block for _, block in self.pieces(name, total))
        return Blocks((total, *first.shape[1:]), first.dtype, blocks)

    def read(self, name: str, total: int) -> np.ndarray:
        return np.concatenate(list(self.array(name, total).blocks))

    def take(self, name: str, rows: np.ndarray) -> Blocks:
        """Any rows of one array, in the order given. The chunks must not overlap."""
        saved = self._saved()
        starts, paths = np.array([items.start for items in saved]), list(saved.values())
        example = _read(paths[0], name, slice(1))
        step = max(1, BLOCK_BYTES // example.nbytes)

        def blocks() -> Iterator[np.ndarray]:
            for start in range(0, len(rows), step):
                wanted = rows[start : start + step]
                block = np.empty((len(wanted), *example.shape[1:]), example.dtype)
                chunk_of = np.searchsorted(starts, wanted, side="right") - 1
                for chunk in np.unique(chunk_of):
                    places = chunk_of == chunk
                    block[places] = _read(paths[chunk], name, wanted[places] - starts[chunk])
                yield block

        return Blocks((len(rows), *example.shape[1:]), example.dtype, blocks())


def _computed(items: range, compute: Callable[[range], Chunk]) -> Iterator[tuple[range, Chunk]]:
    """If memory runs out, compute each half by itself."""
    try:
        yield items, compute(items)
        return
    except (MemoryError, RuntimeError) as error:
        if len(items) == 1 or not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
    middle = len(items) // 2
    yield from _computed(items[:middle], compute)
    yield from _computed(items[middle:], compute)


def _array_names(path: Path) -> Container[str]:
    chunk = np.load(path, mmap_mode="r")
    return chunk.dtype.names if path.suffix == ".npy" else chunk.files


def _read(path: Path, name: str, rows: slice | np.ndarray) -> np.ndarray:
    return np.array(np.load(path, mmap_mode="r")[name][rows])
