from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fslcli
from fslcli.cli import options as o

METHODS = (
    "auto, ncm, logistic, cosine, firth, dc, tim (transductive), finetune, lpft, lpftfb, teacher, labelhalluc or felmi."
)


def command(
    sources: Annotated[
        list[Path] | None, Argument(help="A backbone, features or labels; else the file piped in, or the workspace's.")
    ] = None,
    method: Annotated[
        str | None, Option(help=METHODS, show_default="logistic; auto with --support; felmi for labels")
    ] = None,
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
    """Run a few-shot method on episodes, or make a classifier of your own images.

    Example: fsl adapt --support photos/ -o birds.h5

    Example: fsl adapt --method lpftfb --way 5 --shot 1 --episodes 20 | fsl benchmark
    """
    from fslcli.settings.episodes import episode_flags
    from fslcli.stages.adapt import default_method
    from fslcli.stages.configuration import method_settings, support_settings

    given = o.overrides(assignments, config) | episode_flags(way, shot, queries, episodes, split, seed)
    if show_config:
        name, source = method or default_method(bool(unlabeled), bool(support)), sources[-1] if sources else None
        if support:
            return o.emit(support_settings(name, support, source, backbone, preset, given))
        return o.emit_settings(method_settings(name, source, dataset, backbone, preset or "paper", given, workspace))
    path = fslcli.adapt(
        o.inputs(sources, unless=o.stands_alone(backbone) or support),
        support=support,
        unlabeled=unlabeled,
        method=method,
        backbone=backbone,
        dataset=dataset,
        data=data,
        download=download,
        preset=preset,
        settings=given,
        **o.running(workspace, output, force, device, precision),
    )
    return o.emit_path(path)
