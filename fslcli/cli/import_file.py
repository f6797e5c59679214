from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fslcli
from fslcli.cli import options as o


def command(
    file: Annotated[
        Path | None, Argument(help="A checkpoint, or features of the novel split.")
    ] = None,
    base: Annotated[Path | None, Option(help="Features of the base split.")] = None,
    val: Annotated[Path | None, Option(help="Features of the validation split.")] = None,
    novel: Annotated[Path | None, Option(help="Features of the novel split.")] = None,
    dataset: Annotated[
        str | None,
        Option(
            help="The features' data set, or the checkpoint's, which decides its preprocessing."
        ),
    ] = None,
    assignments: o.Set = None,
    config: o.Config = None,
    show_config: o.ShowConfig = False,
    output: o.Output = None,
    workspace: o.Workspace = None,
    force: o.Force = False,
) -> None:
    """Read other tools' features (S2M2, DC, .npz) or checkpoints (RFS, SKD, IER, S2M2).

    Example: fsl import --base base_features.plk --novel novel_features.plk | fsl benchmark --method dc
    """
    from fslcli.stages import import_file as stage

    given = o.overrides(assignments, config)
    if show_config:
        return o.emit(stage.show_config(file, dataset, given))
    run = o.running(workspace, output, force, "auto", "auto")
    return o.emit_path(
        fslcli.import_file(
            file, base=base, val=val, novel=novel, dataset=dataset, settings=given, **run
        )
    )
