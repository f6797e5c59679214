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
    labels: Annotated[
        Path | None, Option(help="The novel split's labels, if they are in a file of their own.")
    ] = None,
    base_labels: Annotated[Path | None, Option(help="The same for the base split.")] = None,
    val_labels: Annotated[Path | None, Option(help="The same for the validation split.")] = None,
    dataset: Annotated[
        str | None,
        Option(help="The data set of the features, or the one that the checkpoint was trained on."),
    ] = None,
    assignments: o.Set = None,
    config: o.Config = None,
    show_config: o.ShowConfig = False,
    output: o.Output = None,
    workspace: o.Workspace = None,
    force: o.Force = False,
) -> None:
    """Read features (.pt, .npy, .npz, S2M2, DC) or a checkpoint (RFS, SKD, IER, S2M2).

    Example: fsl import features.pt --labels labels.pt | fsl benchmark

    Example: fsl import --base base.plk --novel novel.plk | fsl benchmark --method dc
    """
    from fslcli.stages import import_file as stage

    given = o.overrides(assignments, config)
    if show_config:
        return o.emit(stage.show_config(file, dataset, given))
    run = o.running(workspace, output, force, "auto", "auto")
    return o.emit_path(
        fslcli.import_file(
            file,
            base=base,
            val=val,
            novel=novel,
            labels=labels,
            base_labels=base_labels,
            val_labels=val_labels,
            dataset=dataset,
            settings=given,
            **run,
        )
    )
