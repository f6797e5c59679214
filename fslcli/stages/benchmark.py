"""`fsl benchmark`: results to a table, running whatever cells of a grid or suite are lacking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Unpack

from fslcli.errors import UserError, unknown
from fslcli.methods import METHODS, method_named
from fslcli.report.comparison import PAIRINGS, Outcome, Table, compare
from fslcli.report.formats import FORMATS, SUFFIXES
from fslcli.runtime import team
from fslcli.settings.base import Overrides, flatten, values_of, with_flags
from fslcli.settings.episodes import episode_flags
from fslcli.settings.methods import FIRTH_GRID, MethodSettings
from fslcli.settings.suites import Suite, SuiteRow, load_suite
from fslcli.stages.adapt import SOURCE_KINDS, results_for, settings_for
from fslcli.stages.extract_features import Data, features_for
from fslcli.stages.lineage import dataset_name, find_source, made_from, only, roots
from fslcli.stages.outcomes import outcome_of, tell_backbones_apart, with_published
from fslcli.stages.run import PathLike, Run, RunOptions
from fslcli.store.documents import check_document, writing_document
from fslcli.store.hdf5 import File

Choices = Mapping[str, Sequence[Any]]
DEFAULT_METHODS = ("ncm", "logistic", "firth")
FIRTH_KEYS = {"firth": "lp.firth", "lpftfb": "lp.firth", "dc": "dc.firth"}
"""What --tune firth means for these methods. For `logistic`, it is the setting's own name."""


def listed(values: Any) -> list[Any]:
    """None, one value or several, as a list."""
    return [] if values is None else list(values) if isinstance(values, list | tuple | range) else [values]


@dataclass(frozen=True)
class Cell:
    entry: SuiteRow
    given: dict[str, Any]
    candidates: list[dict[str, Any]]
    """The values to choose among on the validation classes; a single empty one where nothing is tuned."""

    @property
    def method(self) -> str:
        return method_named(self.entry.method)[0]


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
    results, starts = (
        [file for file in files if file.kind == "results"],
        [file for file in files if file.kind != "results"],
    )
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
                changed = (
                    preset != "paper"
                    or cell.candidates != [{}]
                    or any(
                        key not in flatten(cell.entry.set)
                        and key not in ("episode.count", "episode.way", "episode.shot", "episode.seed")
                        for key in cell.given
                    )
                )
                results.append(file)
                outcomes.append(with_published(outcome, file, plan, cell.entry, changed))
    elif not results:
        results = workspace_results(run, dataset, backbone)
        outcomes = [outcome_of(file) for file in results]

    outcomes = tell_backbones_apart(outcomes, results)
    table = compare(outcomes, against or plan.against, plan.title, notes + _departures(plan, outcomes))
    if run.output and team.leads():
        with writing_document(run.workspace, run.output) as draft:
            draft.write_text(table.render(format or SUFFIXES.get(run.output.suffix.lower(), "table")), "utf-8")
    return table


def plan_of(suite: PathLike | None, methods: list[str]) -> Suite:
    if suite and methods:
        raise UserError("A suite names its own methods. Give either --suite or --method.")
    rows = tuple(SuiteRow(method=name) for name in dict.fromkeys(methods or DEFAULT_METHODS))
    return load_suite(suite) if suite else Suite(title="", rows=rows)


def cells_of(
    plan: Suite, ways: list[int], shots: list[int], given: dict[str, Any], grid: Choices, tune: Choices
) -> list[Cell]:
    """A setting applies to the methods that have it. A suite row's own settings win, since they define the row."""
    keys = {
        method_named(entry.method)[0]: values_of(method_named(entry.method)[1].settings()).keys() for entry in plan.rows
    }
    known = {key for each in keys.values() for key in each}
    known |= {"firth"} if "firth" not in given and keys.keys() & FIRTH_KEYS.keys() else set()
    for key in (*given, *grid, *tune):
        if key not in known:
            raise unknown(f"setting of {' or '.join(keys)}:", key, known)
    for key, values in (*grid.items(), *tune.items()):
        if not values and not (key in tune and key.endswith("firth")):
            raise UserError(f"{key} needs values to try, as in {key}=1,2,3.")
    if any(key.startswith("episode.") for key in tune):
        raise UserError("The episodes' settings cannot be tuned. Use --grid for them.")

    def combinations(choices: Choices, entry: SuiteRow) -> list[dict[str, Any]]:
        name = method_named(entry.method)[0]
        choices = {FIRTH_KEYS.get(name, key) if key == "firth" else key: values for key, values in choices.items()}
        own = {key: values or FIRTH_GRID for key, values in choices.items() if key in keys[name]}
        own = {key: values for key, values in own.items() if key not in flatten(entry.set)}
        return [dict(zip(own, values, strict=True)) for values in product(*own.values())]

    shape = episode_flags(episodes=plan.episodes)
    all_ways: Sequence[int | None] = ways or ("episode.way" not in given and plan.ways) or [None]
    all_shots: Sequence[int | None] = shots or ("episode.shot" not in given and plan.shots) or [None]
    cells = []
    for way, shot in product(all_ways, all_shots):
        for entry in plan.rows:
            own = (
                shape
                | {key: value for key, value in given.items() if key in keys[method_named(entry.method)[0]]}
                | episode_flags(way, shot)
            )
            cells += [
                Cell(entry, own | point | flatten(entry.set), combinations(tune, entry))
                for point in combinations(grid, entry)
            ]
    return cells


def _run_cell(run: Run, start: File, features: File, cell: Cell, preset: str, notes: list[str]) -> tuple[File, Outcome]:
    labels = start if start.kind == "labels" else None

    def resolved(values: dict[str, Any], labels: File | None) -> MethodSettings:
        return settings_for(cell.method, features, labels, preset, cell.given | values)

    best, label = cell.candidates[0], cell.entry.label
    if best:
        shape = {f"episode.{key}": value for key, value in resolved({}, labels).episode} | {"episode.split": "val"}
        scores = [
            outcome_of(results_for(run, features, cell.method, resolved(candidate | shape, None))).row.accuracy
            for candidate in cell.candidates
        ]
        best = cell.candidates[scores.index(max(scores))]
        choice = " ".join(f"{key}={value}" for key, value in best.items())
        label = f"{label or cell.method} {choice}"
        notes.append(
            f"{cell.method}, {shape['episode.way']}-way {shape['episode.shot']}-shot: {choice} was the best of "
            f"{len(scores)} on the validation classes ({max(scores):.2f}%; the worst {min(scores):.2f}%)."
        )
    file = results_for(run, features, cell.method, resolved(best, labels), labels)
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
