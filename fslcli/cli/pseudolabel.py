from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fslcli.cli import options as o
from fslcli.cli import streams


def command(
    source: Annotated[
        Path | None,
        Argument(
            help="A backbone or features file. "
            "Without one, it is read from a pipe or found in the workspace."
        ),
    ] = None,
    csv: Annotated[
        Path | None, Option(help="Also write one episode's soft labels and entropies to this file.")
    ] = None,
    csv_episode: Annotated[int, Option(help="The episode for --csv, counted from 0.")] = 0,
    support: o.Support = None,
    unlabeled: o.Unlabeled = None,
    backbone: o.Backbone = None,
    dataset: o.Dataset = None,
    data: o.Data = None,
    download: o.Download = False,
    way: o.Way = None,
    shot: o.Shot = None,
    queries: o.Queries = None,
    episodes: o.Episodes = None,
    split: o.Split = None,
    seed: o.Seed = None,
    preset: o.MethodPreset = None,
    assignments: o.Set = None,
    config: o.Config = None,
    show_config: o.ShowConfig = False,
    output: o.Output = None,
    workspace: o.Workspace = None,
    force: o.Force = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """Fit each episode's teacher, which labels the base images for labelhalluc and felmi.

    Example: fsl pseudolabel --way 5 --shot 5 --episodes 20 | fsl adapt --method felmi
    """
    flags = o.stage_arguments(locals(), "source")
    # This loads while the stage before is still at work.
    from fslcli.stages.pseudolabel import pseudolabel

    source = streams.one_input_path(source, streams.names_input(backbone, support), show_config)
    streams.emit_path(pseudolabel(source, **flags))
