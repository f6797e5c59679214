import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fslcli
from fslcli.cli import options as o

CHOICES = "KEY=A,B,C"


def _choices(assignments: list[str] | None) -> dict[str, list[str]]:
    parts = (assignment.partition("=") for assignment in assignments or ())
    return {
        key.strip(): [value.strip() for value in values.split(",") if value.strip()]
        for key, _, values in parts
    }


def command(
    sources: Annotated[
        list[Path] | None,
        Argument(
            help="Results; or backbones, features or labels to run on. Else those piped in, or the workspace's."
        ),
    ] = None,
    method: Annotated[
        list[str] | None, Option(help=f"A method to run; repeatable. One of {o.METHOD_NAMES}.")
    ] = None,
    suite: Annotated[
        str | None, Option(help="A published table or figure, or a suite file; 'list' names them.")
    ] = None,
    grid: Annotated[
        list[str] | None, Option(metavar=CHOICES, help="A row for each value; repeatable.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        Option(
            metavar=CHOICES,
            help="Choose a value on the validation classes; 'firth' alone tries FBR's lambdas.",
        ),
    ] = None,
    against: Annotated[
        str | None, Option(help="Pair each row with the first, the previous or all others.")
    ] = None,
    format: Annotated[
        str | None, Option(help="table, json, csv, markdown, latex, html or paths.")
    ] = None,
    backbone: o.Backbone = None,
    dataset: o.Dataset = None,
    data: o.Data = None,
    download: o.Download = False,
    way: Annotated[
        list[int] | None,
        Option(help="Classes in an episode; repeatable.", rich_help_panel=o.EPISODES),
    ] = None,
    shot: Annotated[
        list[int] | None,
        Option(help="Support images a class; repeatable.", rich_help_panel=o.EPISODES),
    ] = None,
    queries: o.Queries = None,
    episodes: o.Episodes = None,
    split: o.Split = None,
    seed: o.Seed = None,
    preset: o.Preset = "paper",
    assignments: o.Set = None,
    config: o.Config = None,
    show_config: o.ShowConfig = False,
    output: o.Output = None,
    workspace: o.Workspace = None,
    force: o.Force = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """Print accuracies with 95% intervals and paired differences, running what is not cached.

    Example: fsl benchmark --method logistic --method firth --shot 1 --shot 5 --format latex
    """
    from fslcli.pipeline.inputs import InputFlags
    from fslcli.pipeline.run import Run
    from fslcli.report.formats import for_terminal
    from fslcli.settings.episodes import episode_flags
    from fslcli.settings.suites import builtin_suites, load_suite
    from fslcli.stages import benchmark as stage

    if suite == "list":
        return o.emit(
            "".join(
                f"{name}: {load_suite(name).title}\n  {path}\n"
                for name, path in builtin_suites().items()
            )
        )
    given = o.overrides(assignments, config) | episode_flags(
        None, None, queries, episodes, split, seed
    )
    paths = o.inputs(sources, unless=o.stands_alone(backbone) or show_config)
    if show_config:
        flags = InputFlags(paths, backbone, dataset, data, download)
        rows = stage.RowFlags(
            method or [],
            suite,
            way or [],
            shot or [],
            _choices(grid),
            _choices(tune),
            preset,
            given,
        )
        return o.emit(stage.show_config(Run.of(workspace=workspace), flags, rows))
    table = fslcli.benchmark(
        paths,
        method=method,
        way=way,
        shot=shot,
        suite=suite,
        grid=_choices(grid),
        tune=_choices(tune),
        backbone=backbone,
        dataset=dataset,
        data=data,
        download=download,
        preset=preset,
        settings=given,
        against=against,
        format=format,
        **o.running(workspace, output, force, device, precision),
    )
    if output:
        return o.emit_path(output.absolute())
    if format in (None, "table") and sys.stdout.isatty():
        return o.emit(for_terminal(table, shutil.get_terminal_size().columns, colour=True))
    return o.emit(table.render(format or "table"))
