"""Results files as rows of a table."""

from dataclasses import replace

import numpy as np

from fslcli.errors import UserError
from fslcli.report.comparison import Outcome, Row
from fslcli.report.statistics import estimate
from fslcli.settings.suites import Suite, SuiteRow
from fslcli.store import backbones
from fslcli.store.hdf5 import File, in_blocks


def outcome_of(results: File, label: str = "") -> Outcome:
    if not results.intact:
        raise UserError(f"{results.path} was changed after fsl wrote it. Make it again with `fsl adapt`.")
    blocks = zip(in_blocks(results.map("predicted")), in_blocks(results.map("truth")), strict=True)
    accuracies = np.concatenate([100 * (predicted == truth).mean(1) for predicted, truth in blocks])
    about, settings, accuracy = results.about, results.settings, estimate(accuracies)
    home, views = about["backbone"].get("dataset"), about["views"]
    details = [home] * bool(home and home != about["dataset"]) + [f"{views} views"] * (views > 1)
    row = Row(
        label=label,
        method=about["method"],
        dataset=about["dataset"],
        backbone=backbones.title(results) + (f" ({', '.join(details)})" if details else ""),
        way=settings["episode.way"],
        shot=settings["episode.shot"],
        split=settings["episode.split"],
        episodes=len(accuracies),
        accuracy=accuracy.mean,
        ci95=accuracy.ci95,
        seconds=float(results.read("seconds").mean()),
        transductive=about["transductive"],
        outside_data=about["backbone"].get("outside_data"),
        file=str(results.path),
        settings=settings | {"precision": results.provenance["precision"]},
    )
    return Outcome(row, accuracies, about["episodes"])


def tell_backbones_apart(outcomes: list[Outcome], files: list[File]) -> list[Outcome]:
    """Where one name covers several features files, add the start of each one's fingerprint."""
    marks = [file.inputs["features"]["fingerprint"][:6] for file in files]
    under: dict[tuple[str, str], set[str]] = {}
    for outcome, mark in zip(outcomes, marks, strict=True):
        under.setdefault((outcome.row.backbone, outcome.row.dataset), set()).add(mark)
    return [
        replace(each, row=replace(each.row, backbone=f"{each.row.backbone} {mark}"))
        if len(under[each.row.backbone, each.row.dataset]) > 1
        else each
        for each, mark in zip(outcomes, marks, strict=True)
    ]


def with_published(outcome: Outcome, results: File, suite: Suite, entry: SuiteRow, changed: bool) -> Outcome:
    """The paper's figure for this data if it has one, else for its first data set, with whatever differs."""
    row, backbone = outcome.row, results.about["backbone"]
    home = backbone.get("dataset")
    ours = f"{home}>{row.dataset}" if home and home != row.dataset else row.dataset
    columns = list(dict.fromkeys(name for each in suite.rows for name in each.published))
    column = ours if ours in columns else next(iter(columns), "")
    figure = entry.published.get(column, {}).get(row.shot)
    if figure is None or row.way not in (suite.ways or (5,)):
        return outcome
    departures = {
        "backbone": (backbones.title(results), backbone.get("recipe")) != (suite.backbone, suite.recipe),
        "data": column != ours or not results.about["complete"] or row.split != "novel",
        "settings": changed or results.about["views"] > 1,
    }
    differs = tuple(name for name, departs in departures.items() if departs)
    return replace(outcome, row=replace(row, published=figure, published_for=column, differs=differs))
