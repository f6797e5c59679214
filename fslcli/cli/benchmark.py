from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fslcli.cli import options as o
from fslcli.cli import streams

CHOICES = "KEY=A,B,C"


def _choices(flag: str, assignments: list[str] | None) -> dict[str, list[str]]:
    return {
        key: [value.strip() for value in values.split(",") if value.strip()]
        for key, values in o.assignments_by_key(flag, assignments).items()
    }


def command(
    sources: Annotated[
        list[Path] | None,
        Argument(
            help="Results files to show, or backbone, features or labels files to run methods on. "
            "Without any, they are read from a pipe or found in the workspace."
        ),
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(
            help=f"A method to run. Can be repeated. One of {o.METHOD_NAMES}.",
            rich_help_panel=o.METHOD,
        ),
    ] = None,
    suite: Annotated[
        str | None,
        Option(help="A published table or figure to run, or a suite file. 'list' shows them."),
    ] = None,
    grid: Annotated[
        list[str] | None, Option(metavar=CHOICES, help="Run a row for each value. Can be repeated.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        Option(
            metavar=CHOICES,
            help="Choose the best value on the validation classes. "
            "'firth' without values tries the lambdas of the Firth bias reduction paper.",
        ),
    ] = None,
    against: Annotated[
        str | None, Option(help="The rows to compare each row with: first, previous or all.")
    ] = None,
    format: Annotated[
        str | None, Option(help="table, json, csv, markdown, latex, html or paths.")
    ] = None,
    layout: Annotated[
        str,
        Option(
            help="long gives a line for each result. paper gives a line for each method, "
            "with a column for each data set and shot."
        ),
    ] = "long",
    metric: Annotated[
        list[str] | None,
        Option(help="A column beside the accuracy: balanced, macro-f1 or ece. Can be repeated."),
    ] = None,
    average_seeds: Annotated[
        bool,
        Option("--average-seeds", help="Give backbones that differ only in their seed one row."),
    ] = False,
    backbone: Annotated[
        list[str] | None,
        Option(
            help=f"{o.BACKBONE_HELP} Can be repeated.",
            callback=o.list_backbones_if_asked,
            rich_help_panel=o.METHOD,
        ),
    ] = None,
    dataset: Annotated[
        list[str] | None, Option(help=f"{o.DATASET_HELP} Can be repeated.", rich_help_panel=o.DATA)
    ] = None,
    data: o.Data = None,
    download: o.Download = False,
    way: Annotated[
        list[str] | None,
        Option(help=f"{o.WAY_HELP} Can be repeated.", rich_help_panel=o.EPISODES),
    ] = None,
    shot: Annotated[
        list[int] | None,
        Option(help="Support images per class. Can be repeated.", rich_help_panel=o.EPISODES),
    ] = None,
    queries: o.Queries = None,
    episodes: o.Episodes = None,
    split: o.Split = None,
    seed: o.Seed = None,
    preset: o.MethodPreset = None,
    assignments: o.Set = None,
    config: o.Config = None,
    show_config: o.ShowConfig = False,
    dry_run: o.DryRun = False,
    output: o.Output = None,
    workspace: o.Workspace = None,
    force: o.Force = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """Print accuracies with 95% intervals and paired differences, running any rows not cached.

    Example: fsl benchmark --method logistic --method firth --shot 1 --shot 5 --format latex
    """
    flags = o.stage_arguments(locals(), "sources")
    # These load while the stage before is still at work.
    from fslcli.settings.suites import listing
    from fslcli.stages.benchmark import benchmark

    if suite == "list":
        return streams.emit(listing())
    flags |= {"grid": _choices("--grid", grid), "tune": _choices("--tune", tune)}
    named_by_flags = any(map(streams.names_input, backbone or ()))
    table = benchmark(streams.input_paths(sources, named_by_flags, show_config), **flags)
    if output and not dry_run:
        return streams.emit_path(output.absolute())
    return streams.emit_table(table, format)
