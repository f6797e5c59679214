"""The folder that holds every stage's files."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fslcli.errors import UserError
from fslcli.runtime.progress import note
from fslcli.store.hdf5 import File

HASH_LENGTH = 12


def files_in(folder: Path, *kinds: str, pattern: str = "*.h5") -> list[File]:
    """Our files in a folder, passing over anything else."""
    files = []
    for path in sorted(folder.glob(pattern)):
        with suppress(UserError, OSError):
            files.append(File(path, *kinds))
    return files


class Workspace:
    def __init__(self, root: str | Path | None = None) -> None:
        self.root = Path(root or os.environ.get("FSL_WORKSPACE") or "fsl-workspace").expanduser().absolute()

    def path_for(self, kind: str, label: str, key: str) -> Path:
        readable = re.sub(r"[^\w.]+", "-", label).strip("-").encode()[:120].decode(errors="ignore")
        return self.root / f"{kind}-{readable}-{key[:HASH_LENGTH]}.h5"

    def files(self, *kinds: str) -> list[File]:
        """The files that stages made here, by kind."""
        return [file for kind in kinds for file in files_in(self.root, kind, pattern=f"{kind}-*.h5")]

    @property
    def unfinished(self) -> Path:
        return self.root / ".unfinished"

    @property
    def descriptors(self) -> Path:
        return self.root / ".descriptors"

    def scratch(self, key: str) -> Path:
        """Where work in progress waits to be resumed. It belongs to whoever holds the key's lock."""
        return self.unfinished / key[: 2 * HASH_LENGTH]

    @contextmanager
    def lock(self, key: str, wait: bool = True) -> Iterator[bool]:
        """Yield whether the lock was taken. The operating system frees it when its holder dies."""
        from filelock import FileLock, Timeout

        folder = self.root / ".locks"
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / key[: 2 * HASH_LENGTH])
        with suppress(Timeout):
            lock.acquire(timeout=1 if wait else 0)
        if wait and not lock.is_locked:
            note("Waiting for another command that is making the same file.")
            lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def input_of(self, file: File, role: str) -> File:
        """The file that `file` was made from, where it was left or under any name beside it or here."""
        expected = file.inputs[role]
        stated = Path(os.path.normpath(file.path.resolve().parent / expected["path"]))
        for found in (files_in(stated.parent, pattern=_literal(stated.name)), self._nearby(file)):
            for candidate in found:
                named = candidate.path == stated or candidate.stated_fingerprint == expected["fingerprint"]
                if named and candidate.fingerprint == expected["fingerprint"]:
                    return candidate
        if stated.exists():
            raise UserError(
                f"{file.path} was made from another {role} file than {stated} now is. "
                f"Restore that file, or make the {file.kind} again from the new one."
            )
        raise UserError(f"{file.path} was made from {stated}, which is gone. Put it back, or anywhere in {self.root}.")

    def _nearby(self, file: File) -> Iterator[File]:
        for folder in dict.fromkeys([file.path.parent, self.root]):
            yield from files_in(folder)


def _literal(name: str) -> str:
    return re.sub(r"([*?[])", r"[\1]", name)
