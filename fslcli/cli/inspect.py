from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fslcli
from fslcli.cli import options as o
from fslcli.cli import streams


def command(
    files: Annotated[
        list[Path] | None,
        Argument(
            help="Files that fsl wrote. Without any, they are read from a pipe, "
            "or the workspace is listed."
        ),
    ] = None,
    clean: Annotated[
        bool,
        Option(
            "--clean",
            help="Delete partial files left by interrupted commands, "
            "and results and labels whose episodes a longer run includes.",
        ),
    ] = False,
    workspace: o.Workspace = None,
) -> None:
    """Describe a file and what it was made from, or list the workspace.

    Example: fsl pretrain | fsl inspect
    """
    paths = streams.input_paths(files, named_by_flags=clean)
    reports = (fslcli.inspect(path, workspace=workspace, clean=clean) for path in paths)
    streams.emit("\n".join(reports) if paths else fslcli.inspect(workspace=workspace, clean=clean))
