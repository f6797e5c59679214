"""`fsl benchmark`: results to a table, running whatever cells of a grid or suite are lacking."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from fslcli.errors import UserError, unknown
from fslcli.methods import METHODS
from fslcli.report.comparison import PAIRINGS, Outcome, Table, compare
from fslcli.report.formats import FORMATS, SUFFIXES
from fslcli.runtime import team
from fslcli.settings.base import Overrides, with_flags
from fslcli.settings.episodes import episode_flags
from fslcli.settings.methods import MethodSettings
from fslcli.settings.suites import Suite
from fslcli.stages.adapt import SOURCE_KINDS, results_for, settings_for
from fslcli.stages.cells import Cell, Choices, cells_of, plan_of
from fslcli.stages.extract_features import Data, features_for
from fslcli.stages.lineage import dataset_name, find_source, made_from, only, roots
from fslcli.stages.outcomes import outcome_of, tell_backbones_apart, with_published
from fslcli.stages.run import PathLike, Run, RunOptions
from fslcli.store.documents import check_document, writing_document
from fslcli.store.hdf5 import File


def listed(values: Any) -> list[Any]:
    """None, one value or several, as a list."""
    return [] if values is None else list(values) if isinstance(values, list | tuple | range) else [values]


def benchmark(
    sources: PathLike | Sequence[PathLike] | None = None,
    *,
    method: str | Sequence[str] | None = None,
    way: int | Sequence[int] | None = None,
    shot: int | Sequence[int] | None = None,
    suite: PathLike | None = None,
    grid: Choices | None = None,
    tune: Choices | None = None,
    backbone: str | None = None,
    dataset: PathLike | None = None,
    data: PathLike | None = None,
    download: bool = False,
    queries: int | None = None,
    episodes: int | None = None,
    split: str | None = None,
    seed: int | None = None,
    preset: str = "paper",
    settings: Overrides | None = None,
    against: str | None = None,
    format: str | None = None,
    **options: Unpack[RunOptions],
) -> Table:
    """Accuracies and paired differences. `output` gets the table in `format`, or in the one its suffix names.

    `grid` gives a row for every combination of its values. `tune` chooses among its values on the validation classes.
    """
    run = Run.of(**options)
    for what, value, known in (("format", format, FORMATS), ("choice of pairs", against, PAIRINGS)):
        if value and value not in known:
            raise unknown(what, value, known)
    if run.output:
        check_document(run.workspace, run.output)
    files = [File(path, *SOURCE_KINDS, "results") for path in dict.fromkeys(listed(sources))]
    results = [file for file in files if file.kind == "results"]
    starts = [file for file in files if file.kind != "results"]
    given = with_flags(settings, episode_flags(None, None, queries, episodes, split, seed))
    plan = plan_of(suite, listed(method))
    outcomes, notes = [outcome_of(file) for file in results], [plan.note] * bool(plan.note)

    if starts or method or suite or way or shot or grid or tune or given:
        if results and not starts:
            if not (method or suite):
                raise UserError(
                    "Results are finished, so settings cannot apply to them. Add --method to run more rows."
                )
            starts = [run.workspace.input_of(results[0], "features")]
            shared = {key: value for key, value in results[0].settings.items() if key.startswith("episode.")}
            given = shared | given
        cells = cells_of(plan, listed(way), listed(shot), given, grid or {}, tune or {})
        for cell in cells:  # Find mistakes before any long work.
            for candidate in cell.candidates:
                settings_for(cell.method, None, None, preset, cell.given | candidate)
        for start in starts or [find_source(run, None, dataset, backbone, *SOURCE_KINDS)]:
            features = features_for(run, start, Data(dataset, data, download), named=bool(starts))
            for cell in cells:
                file, outcome = _run_cell(replace(run, output=None), start, features, cell, preset, notes)
                results.append(file)
                outcomes.append(with_published(outcome, file, plan, cell.entry, cell.changed or preset != "paper"))
    elif not results:
        results = workspace_results(run, dataset, backbone)
        outcomes = [outcome_of(file) for file in results]

    outcomes = tell_backbones_apart(outcomes, results)
    table = compare(outcomes, against or plan.against, plan.title, notes + _departures(plan, outcomes))
    if run.output and team.leads():
        with writing_document(run.workspace, run.output) as draft:
            draft.write_text(table.render(format or SUFFIXES.get(run.output.suffix.lower(), "table")), "utf-8")
    return table


def _spelled(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _run_cell(run: Run, start: File, features: File, cell: Cell, preset: str, notes: list[str]) -> tuple[File, Outcome]:
    labels = start if start.kind == "labels" else None

    def resolved(values: dict[str, Any], labels: File | None) -> MethodSettings:
        return settings_for(cell.method, features, labels, preset, cell.given | values)

    best = cell.candidates[0]
    if best:
        shape = {f"episode.{key}": value for key, value in resolved({}, labels).episode} | {"episode.split": "val"}
        scores = [
            outcome_of(results_for(run, features, cell.method, resolved(candidate | shape, None))).row.accuracy
            for candidate in cell.candidates
        ]
        best = cell.candidates[scores.index(max(scores))]
        notes.append(
            f"{cell.method}, {shape['episode.way']}-way {shape['episode.shot']}-shot: {_spelled(best)} was the best of "
            f"{len(scores)} on the validation classes ({max(scores):.2f}%; the worst {min(scores):.2f}%)."
        )
    file = results_for(run, features, cell.method, resolved(best, labels), labels)
    # Without a label, a row is named later after whatever tells it from the others.
    label = (
        f"{cell.entry.label or cell.method} {_spelled(cell.point | best)}".strip() if cell.entry.label or best else ""
    )
    return file, outcome_of(file, label)


def _departures(plan: Suite, outcomes: list[Outcome]) -> list[str]:
    marked: dict[str | None, dict[str, None]] = {}
    for row in (each.row for each in outcomes if each.row.differs):
        marked.setdefault(row.published_for, {}).update(dict.fromkeys(row.differs))
    return [
        f"* Published for {column} with {plan.backbone} ({plan.recipe}). This run differs in: {', '.join(differs)}."
        for column, differs in marked.items()
    ]


def workspace_results(run: Run, dataset: PathLike | None, backbone: str | None) -> list[File]:
    """The results of the workspace's one fitting lineage; of those that differ only in length, the longest."""
    features, results = run.workspace.files("features"), run.workspace.files("results")
    if dataset:
        name = dataset_name(dataset, results)
        results = [file for file in results if file.about["dataset"] == name]

    def below(root: File) -> list[File]:
        return made_from(results, "features", root, *made_from(features, "backbone", root))

    named = (
        [File(backbone, "backbone")]
        if backbone and Path(backbone).is_file()
        else roots(run.workspace, dataset, backbone)
    )
    if not (fitting := [root for root in named if below(root)]):
        raise UserError(f"{run.workspace.root} holds no fitting results. Run `fsl adapt` first, or give --method.")
    found = below(only(fitting, "lineages", "Name results as arguments, or narrow them with --dataset or --backbone"))
    longest = {file.series: file for file in sorted(found, key=lambda file: file.settings["episode.count"])}

    def place(file: File) -> tuple[Any, ...]:
        shape = (file.settings[f"episode.{key}"] for key in ("split", "way", "shot"))
        return file.about["dataset"], *shape, list(METHODS).index(file.about["method"])

    return sorted(longest.values(), key=place)
