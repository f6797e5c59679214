"""`fsl benchmark`: a table of results. Rows that are not cached are run first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from fslcli.errors import UserError, unknown
from fslcli.pipeline.cells import Cell, Choices, cells_of, rows_of
from fslcli.pipeline.inputs import InputFlags, Inputs, split_overrides
from fslcli.pipeline.published import departure_notes, with_published
from fslcli.pipeline.results import results_for
from fslcli.pipeline.rows import outcome_of, workspace_results
from fslcli.pipeline.run import PathLike, Run, RunOptions, as_list
from fslcli.pipeline.settings import Config, inherited_settings, resolve_method
from fslcli.pipeline.sources import SOURCE_KINDS
from fslcli.report.comparison import PAIRINGS, Outcome, compare
from fslcli.report.formats import FORMATS, LAYOUTS, format_for
from fslcli.report.table import Table
from fslcli.runtime import distributed
from fslcli.settings.base import Overrides, with_flags
from fslcli.settings.episodes import episode_flags
from fslcli.settings.suites import Suite
from fslcli.store.documents import check_document, writing_document
from fslcli.store.kinds import FeaturesFile, ResultsFile, open_file


@dataclass(frozen=True)
class RowFlags:
    """The flags that say which rows to run."""

    methods: list[Any]
    suite: PathLike | None
    ways: list[int]
    shots: list[int]
    grid: Choices
    tune: Choices
    preset: str | None
    overrides: dict[str, Any]

    @property
    def asks_for_rows(self) -> bool:
        return any(
            [self.methods, self.suite, self.ways, self.shots, self.grid, self.tune, self.overrides]
        )


@dataclass(frozen=True)
class Plan:
    suite: Suite
    preset: str | None
    finished: list[ResultsFile]
    inputs: list[Inputs]
    cells: list[Cell]
    """Each is run on each of `inputs`."""

    def config(self, inputs: Inputs, cell: Cell, more: Overrides | None = None) -> Config:
        return resolve_method(inputs, cell.method, self.preset, {**cell.overrides, **(more or {})})


def benchmark(
    sources: PathLike | Sequence[PathLike] | None = None,
    *,
    method: Any = None,
    way: int | Sequence[int] | None = None,
    shot: int | Sequence[int] | None = None,
    suite: PathLike | None = None,
    grid: Choices | None = None,
    tune: Choices | None = None,
    backbone: str | Sequence[str] | None = None,
    dataset: PathLike | Sequence[PathLike] | None = None,
    data: PathLike | None = None,
    download: bool = False,
    queries: int | None = None,
    episodes: int | None = None,
    split: str | None = None,
    seed: int | None = None,
    preset: str | None = None,
    settings: Overrides | None = None,
    against: str | None = None,
    format: str | None = None,
    layout: str = "long",
    **options: Unpack[RunOptions],
) -> Table:
    """Accuracies and paired differences.

    `method` is one method or several: names, estimators, or `fit(task, settings)` functions.
    `grid` gives a row for every combination of its values, and `tune` chooses among its values on
    the validation classes. `output` gets the table in `format`, or in the one its suffix names.
    """
    run = Run.of(**options)
    if format and format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if against and against not in PAIRINGS:
        raise unknown("choice of pairs", against, PAIRINGS)
    if layout not in LAYOUTS:
        raise unknown("layout", layout, LAYOUTS)
    if run.output:
        format = format or format_for(run.output.suffix)
        check_document(run.workspace, run.output)
    overrides = with_flags(settings, episode_flags(None, None, queries, episodes, split, seed))
    rows = RowFlags(
        as_list(method),
        suite,
        as_list(way),
        as_list(shot),
        grid or {},
        tune or {},
        preset,
        overrides,
    )
    flags = input_combinations(
        as_list(sources), as_list(backbone), as_list(dataset), data, download
    )
    plan = _plan(replace(run, output=None), flags, rows)

    finished = plan.finished
    if not (finished or plan.inputs):
        finished = [
            file
            for choice in flags
            for file in workspace_results(run.workspace, choice.dataset, choice.backbone)
        ]
    outcomes = [outcome_of(run.workspace, results) for results in finished]
    notes = [plan.suite.note] if plan.suite.note else []
    for inputs in plan.inputs:
        features = inputs.features()
        outcomes += [_run_cell(plan, inputs, features, cell, notes) for cell in plan.cells]

    notes += departure_notes(plan.suite, outcomes)
    comparison = compare(outcomes, against or plan.suite.against, plan.suite.title, notes)
    table = Table(**vars(comparison), layout=layout)
    if run.output and distributed.is_main():
        with writing_document(run.workspace, run.output) as draft:
            draft.write_text(table.render(format or "table"), "utf-8")
    return table


def input_combinations(
    paths: Sequence[PathLike],
    backbones: list[str],
    datasets: list[PathLike],
    data: PathLike | None,
    download: bool,
) -> list[InputFlags]:
    """Every backbone with every data set."""
    return [
        InputFlags(paths, backbone, dataset, data, download)
        for dataset in dict.fromkeys(datasets) or [None]
        for backbone in dict.fromkeys(backbones) or [None]
    ]


def show_config(run: Run, flags: list[InputFlags], rows: RowFlags) -> str:
    plan, sections = _plan(run, flags, rows, for_config=True), []
    for inputs in plan.inputs:
        for cell in plan.cells:
            heading = f"## {cell.name}\n"
            if cell.candidates:
                heading += f"## --tune will choose {', '.join(cell.candidates[0])}.\n"
            sections.append(heading + plan.config(inputs, cell).to_toml())
    return "\n".join(sections)


def _plan(run: Run, flags: list[InputFlags], rows: RowFlags, for_config: bool = False) -> Plan:
    """Find the inputs and check every row's settings, so that no mistake waits for long work."""
    files = [open_file(path, *SOURCE_KINDS, "results") for path in dict.fromkeys(flags[0].paths)]
    finished = [file for file in files if isinstance(file, ResultsFile)]
    starts = [file.path for file in files if not isinstance(file, ResultsFile)]
    suite, methods = rows_of(rows.suite, rows.methods)
    input_settings, overrides = split_overrides(rows.overrides)
    if not (starts or rows.asks_for_rows or for_config):
        return Plan(suite, rows.preset, finished, [], [])

    if finished and not starts:  # More rows are run on the episodes of the first results.
        if not (rows.methods or rows.suite):
            raise UserError(
                "These results are finished, so no setting can apply. Add --method to "
                "run more rows."
            )
        starts = [run.workspace.input_of(finished[0], "features", FeaturesFile).path]
        episodes = {
            key: value for key, value in finished[0].settings.items() if key.startswith("episode.")
        }
        overrides = episodes | overrides
    cells = cells_of(suite, methods, rows.ways, rows.shots, overrides, rows.grid, rows.tune)
    each_start = [replace(choice, paths=[path]) for choice in flags for path in starts] or flags
    plan = Plan(
        suite,
        rows.preset or ("paper" if rows.suite else None),
        finished,
        [
            start.find(run, required=not for_config, overrides=input_settings)
            for start in each_start
        ],
        cells,
    )

    for inputs in plan.inputs:
        if inputs.is_support:
            raise UserError(
                "These labels belong to a support set, which has no episodes. Give them to "
                "`fsl adapt`."
            )
        for cell in cells:
            if plan.config(inputs, cell).settings.episode.split == "val" and cell.candidates:
                raise UserError(
                    "--tune chooses on the validation classes, so its result on them would be too "
                    "high. Leave out --split val, or use --grid to see every value there."
                )
            for candidate in cell.candidates:
                plan.config(inputs, cell, candidate)
    return plan


def _run_cell(
    plan: Plan, inputs: Inputs, features: FeaturesFile, cell: Cell, notes: list[str]
) -> Outcome:
    best = _tune(plan, inputs, features, cell, notes) if cell.candidates else {}
    results = results_for(inputs.run, features, plan.config(inputs, cell, best), inputs.labels)
    label = ""  # `compare` then names the row after whatever tells it from the others.
    if cell.entry.label or best:
        label = f"{cell.name} {_assignments(cell.grid_point | best)}".strip()
    outcome = outcome_of(inputs.run.workspace, results, label)
    if best:
        untuned = f"{cell.name} (tuned) {_assignments(cell.grid_point)}".strip()
        outcome = replace(outcome, row=replace(outcome.row, untuned_label=untuned))
    return with_published(inputs.run, outcome, results, features, plan.suite, cell.entry)


def _tune(
    plan: Plan, inputs: Inputs, features: FeaturesFile, cell: Cell, notes: list[str]
) -> dict[str, Any]:
    """The candidate that does best on the validation classes. A note for the table says which."""
    run, config = inputs.run, plan.config(inputs, cell)
    # A labels file is for other episodes, but the teachers here should be fitted as its own were.
    overrides = (
        inherited_settings(inputs, config.method) | cell.overrides | {"episode.split": "val"}
    )
    scores = []
    for candidate in cell.candidates:
        tried = resolve_method(
            Inputs(run, features), cell.method, plan.preset, overrides | candidate
        )
        scores.append(float(results_for(run, features, tried).accuracies().mean()))
    best, episode = cell.candidates[scores.index(max(scores))], config.settings.episode
    notes.append(
        f"{cell.method.name}, {episode.shape}: {_assignments(best)} was "
        f"the best of {len(scores)} on the validation classes ({max(scores):.2f}%; the worst "
        f"{min(scores):.2f}%)."
    )
    return best


def _assignments(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
