from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fslcli
from fslcli.cli import options as o
from fslcli.errors import UserError


def command(
    file: Annotated[
        Path | None,
        Argument(help="A classifier or backbone file. Without one, it is read from a pipe."),
    ] = None,
    format: Annotated[
        str | None,
        Option(help="onnx or safetensors.", show_default="by the suffix of -o, else onnx"),
    ] = None,
    output: o.Output = None,
    workspace: o.Workspace = None,
) -> None:
    """Write a classifier or a backbone as ONNX or safetensors.

    Example: fsl export birds.h5 -o birds.onnx
    """
    if not (source := o.one_input(file)):
        raise UserError("Name the classifier or backbone file to export.")
    o.emit_path(fslcli.export(source, output, format=format, workspace=workspace))
