"""What a timed case consists of: three functions that each do the same work once."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from fslcli.runtime.device import Runtime


@dataclass(frozen=True)
class Done:
    units: float
    """Episodes, steps or images."""
    score: float
    """A number that the sides should agree on."""
    flops: float = 0
    """The arithmetic of one unit, as the plain procedure counts it."""
    seconds: float | None = None
    """The time, where that is not the whole call's."""


@dataclass(frozen=True)
class Bench:
    runtime: Runtime
    folder: Path

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @property
    def options(self) -> dict:
        return {"workspace": self.folder / "workspace", "device": str(self.device), "force": True}


Sides = tuple[Callable[[], Done], Callable[[], Done], Callable[[], Done]]
"""Ours, the authors' way and a tuned loop."""
