"""Features of single images, cached by content, so that adding a class costs only its own images."""

from contextlib import suppress

import numpy as np

from fslcli.store.atomic import replacing
from fslcli.store.workspace import HASH_LENGTH, Workspace


class DescriptorCache:
    def __init__(self, workspace: Workspace, key: str) -> None:
        self.folder = workspace.descriptors / key[: 2 * HASH_LENGTH]

    def get(self, content: str) -> np.ndarray | None:
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(self.folder / content[:2] / content[:32]))
        return None

    def put(self, content: str, values: np.ndarray) -> None:
        with replacing(self.folder / content[:2] / content[:32]) as draft, draft.open("wb") as file:
            np.save(file, values)
