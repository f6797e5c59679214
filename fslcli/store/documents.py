"""Tables, plots and exports that are written for other programs."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fslcli.errors import UserError
from fslcli.store.atomic import replacing
from fslcli.store.workspace import Workspace


def _receipt(workspace: Workspace, path: Path) -> Path:
    with path.open("rb") as file:
        return workspace.root / ".written" / hashlib.file_digest(file, "sha256").hexdigest()[:24]


def check_document(workspace: Workspace, path: Path) -> None:
    """Such a file cannot say who wrote it, so the workspace remembers. Any other, or an edited one, is never replaced."""
    if path.exists() and not (path.is_file() and _receipt(workspace, path).exists()):
        raise UserError(
            f"{path} exists, and is not as fsl wrote it from this workspace. Choose another name, or remove it."
        )


@contextmanager
def writing_document(workspace: Workspace, path: Path) -> Iterator[Path]:
    check_document(workspace, path)
    with replacing(path) as draft:
        yield draft
        with suppress(OSError):  # A read-only workspace only means that the file will not be replaced later.
            receipt = _receipt(workspace, draft)
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
