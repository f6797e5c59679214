"""`fsl export`: write a classifier or a backbone as ONNX or safetensors."""

from pathlib import Path

from fslcli.errors import unknown
from fslcli.pipeline.run import PathLike
from fslcli.store.exports import WRITERS, write_export
from fslcli.store.kinds import ClassifierFile, open_file
from fslcli.store.workspace import Workspace


def export(
    file: PathLike,
    output: PathLike | None = None,
    *,
    format: str | None = None,
    workspace: PathLike | None = None,
) -> Path:
    """Write `file` for other programs, and return the path.

    Without `format`, the suffix of `output` chooses it. The default is ONNX.
    """
    source = open_file(file, "classifier", "backbone")
    if isinstance(source, ClassifierFile):
        source.require_intact()
    format = format or (Path(output).suffix.lower().removeprefix(".") if output else "onnx")
    if format not in WRITERS:
        raise unknown("format", format, WRITERS)
    target = Path(output or source.path.with_suffix(f".{format}")).absolute()
    write_export(source, format, target, Workspace(workspace))
    return target
