from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fslcli
from fslcli.cli import options as o


def command(
    files: Annotated[
        list[Path] | None,
        Argument(help="Files of fsl's; else those piped in, or the whole workspace."),
    ] = None,
    clean: Annotated[
        bool,
        Option(
            "--clean",
            help="Remove unfinished work, and results and labels that a longer file holds.",
        ),
    ] = False,
    workspace: o.Workspace = None,
) -> None:
    """Describe a file with its lineage, or list the workspace.

    Example: fsl pretrain | fsl inspect
    """
    paths = o.inputs(files, unless=clean)
    reports = (fslcli.inspect(path, workspace=workspace, clean=clean) for path in paths)
    o.emit("\n".join(reports) if paths else fslcli.inspect(workspace=workspace, clean=clean))
