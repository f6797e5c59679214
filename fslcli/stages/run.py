"""What every stage shares: where it works, and making a file once."""

import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from fslcli.errors import UserError, unknown
from fslcli.runtime import team
from fslcli.store import hdf5
from fslcli.store.atomic import replacing
from fslcli.store.hdf5 import Content, File, digest
from fslcli.store.workspace import Workspace

if TYPE_CHECKING:
    from fslcli.runtime.device import Runtime

PathLike = str | Path
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
REVISIONS = {"images": 1, "backbone": 1, "features": 2, "labels": 1, "results": 2, "classifier": 2}
"""Raise a kind's number when the code gives other content for the same inputs, so that no cached file is reused."""


class RunOptions(TypedDict, total=False):
    """Keyword arguments of every stage, named as the flags are."""

    workspace: PathLike | None
    output: PathLike | None
    force: bool
    device: str
    precision: str


@dataclass(frozen=True)
class Job:
    scratch: Path
    """A folder that survives an interruption."""
    series: str
    """The hash of all that decides the content, apart from the number of episodes."""


@dataclass(frozen=True)
class Run:
    workspace: Workspace
    output: Path | None = None
    force: bool = False
    device: str = "auto"
    precision: str = "auto"

    @classmethod
    def of(cls, **options: Unpack[RunOptions]) -> "Run":
        given: dict[str, Any] = dict(options)
        for name in ("device", "precision"):
            if given.get(name, "auto") == "auto":
                given[name] = os.environ.get(f"FSL_{name.upper()}") or "auto"
        output = given.pop("output", None)
        run = cls(Workspace(given.pop("workspace", None)), Path(output).absolute() if output else None, **given)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", run.device):
            raise unknown("device", run.device, ("auto", "cpu", "cuda", "cuda:N"))
        if run.precision not in PRECISIONS:
            raise unknown("precision", run.precision, PRECISIONS)
        return run

    @property
    def inner(self) -> "Run":
        """The run for inputs that a stage makes on the way: -o and --force concern its own file only."""
        return replace(self, output=None, force=False)

    @property
    def arithmetic(self) -> tuple[str, str]:
        """Device and precision as they were asked for, which is how they enter a file's hash."""
        return self.device.partition(":")[0], self.precision

    def runtime(self) -> "Runtime":
        from fslcli.runtime.device import choose_runtime

        return choose_runtime(self.device, self.precision)

    def produce(
        self,
        kind: str,
        label: str,
        make: Callable[[Job], Content | None],
        *,
        settings: Mapping[str, Any],
        inputs: Mapping[str, File],
        also: object = None,
    ) -> File:
        """The file for these settings and inputs, from the cache or from `make`. `also` joins the hash.

        Under torchrun every process calls `make`, and the leader writes what its own call returns.
        """
        self.check_output(kind, *inputs.values())
        fingerprints = {role: file.fingerprint for role, file in inputs.items()}
        uncounted = {key: value for key, value in settings.items() if key != "episode.count"}
        series = digest(kind, REVISIONS[kind], uncounted, fingerprints, self.arithmetic, also)
        key = digest(series, settings.get("episode.count"))
        path = self.workspace.path_for(kind, label, key)

        def is_cached() -> bool:
            with suppress(UserError):
                return not self.force and (file := File(path, kind)).key == key and file.intact
            return False

        job = Job(self.workspace.scratch(series), series)
        with ExitStack() as stack:
            needed = team.leads() and not is_cached()
            if needed:
                stack.enter_context(self.workspace.lock(series))
                needed = not is_cached()
            if needed:
                if self.force:
                    shutil.rmtree(job.scratch, ignore_errors=True)
                job.scratch.mkdir(parents=True, exist_ok=True)
            if team.share(needed):
                start = time.monotonic()
                content = make(job)
                if team.leads() and content:
                    content.provenance["seconds"] = round(time.monotonic() - start, 3)
                    references = {role: hdf5.reference(file, path.parent) for role, file in inputs.items()}
                    draft = job.scratch / "draft"
                    hdf5.write(draft, kind, content, key=key, series=series, settings=settings, inputs=references)
                    draft.replace(path)
                    shutil.rmtree(job.scratch)
                team.barrier()
        return self.deliver(File(path))

    def check_output(self, kind: str, *inputs: File) -> None:
        """Refuse an -o that would destroy an input, or anything but an earlier file of this kind."""
        if not self.output or not self.output.exists():
            return
        if any(self.output.samefile(file.path) for file in inputs):
            raise UserError(f"-o {self.output} is an input of this command. Choose another name.")
        try:
            File(self.output, kind)
        except UserError:
            raise UserError(
                f"-o {self.output} exists and is not a {kind} file of fsl's. Choose another name, or remove it."
            ) from None

    def deliver(self, file: File) -> File:
        """The file under the name that -o asks for. The workspace keeps its own copy."""
        if not self.output:
            return file
        if team.leads() and not (self.output.exists() and _same(File(self.output), file)):
            with replacing(self.output) as draft:
                hdf5.copy(file, draft)
        team.barrier()
        return File(self.output)


def _same(one: File, other: File) -> bool:
    return (one.key, one.fingerprint) == (other.key, other.fingerprint)
