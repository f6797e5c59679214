"""Methods or a suite, times ways, shots and a grid of settings: the cells of a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fslcli.errors import UserError, unknown
from fslcli.methods import METHODS, method_named
from fslcli.settings.base import flatten, values_of
from fslcli.settings.episodes import episode_flags
from fslcli.settings.methods import FIRTH_GRID
from fslcli.settings.suites import Suite, SuiteRow, load_suite
from fslcli.stages.run import PathLike

Choices = Mapping[str, Sequence[Any]]
DEFAULT_METHODS = ("ncm", "logistic", "firth")
FIRTH_KEYS = {"firth": "lp.firth", "lpftfb": "lp.firth", "dc": "dc.firth"}
"""What the key `firth` stands for in a grid or a tuning. For `logistic`, it is the setting's own name."""
_SHAPE = ("episode.count", "episode.way", "episode.shot", "episode.seed")


@dataclass(frozen=True)
class Cell:
    entry: SuiteRow
    method: str
    given: dict[str, Any]
    point: dict[str, Any]
    """The part of `given` that is this cell's place in the grid."""
    candidates: list[dict[str, Any]]
    """The values to choose among on the validation classes; a single empty one where nothing is tuned."""

    @property
    def changed(self) -> bool:
        """Whether the user's settings depart from the suite's."""
        return self.candidates != [{}] or bool(self.given.keys() - flatten(self.entry.set).keys() - set(_SHAPE))


def plan_of(suite: PathLike | None, methods: list[str]) -> Suite:
    if suite and methods:
        raise UserError("A suite names its own methods. Give either --suite or --method.")
    rows = tuple(SuiteRow(method=name) for name in dict.fromkeys(methods or DEFAULT_METHODS))
    return load_suite(suite) if suite else Suite(title="", rows=rows)


def _keys(method: str) -> set[str]:
    return set(values_of(METHODS[method].settings()))


def _check(methods: list[str], given: dict[str, Any], grid: Choices, tune: Choices) -> None:
    known = set().union(*map(_keys, methods))
    shorthand = {"firth"} if FIRTH_KEYS.keys() & methods else set()
    if strange := (given.keys() - known) | ((grid.keys() | tune.keys()) - known - shorthand):
        raise unknown(f"{' or '.join(dict.fromkeys(methods))} setting", min(strange), sorted(known))
    for key, values in (*grid.items(), *tune.items()):
        if not values and not key.endswith("firth"):
            raise UserError(f"{key} needs values to try, as in {key}=1,2,3.")
    if any(key.startswith("episode.") for key in tune):
        raise UserError("The episodes' settings cannot be tuned. Use --grid for them.")


def _combinations(choices: Choices, method: str, free: set[str]) -> list[dict[str, Any]]:
    spelled = {FIRTH_KEYS.get(method, key) if key == "firth" else key: values for key, values in choices.items()}
    own = {key: values or FIRTH_GRID for key, values in spelled.items() if key in free}
    return [dict(zip(own, values, strict=True)) for values in product(*own.values())]


def cells_of(
    plan: Suite, ways: list[int], shots: list[int], given: dict[str, Any], grid: Choices, tune: Choices
) -> list[Cell]:
    """A setting applies to the methods that have it. A suite row's own settings win, since they define the row."""
    methods = [method_named(entry.method)[0] for entry in plan.rows]
    _check(methods, given, grid, tune)
    all_ways: Sequence[int | None] = ways or ("episode.way" not in given and plan.ways) or [None]
    all_shots: Sequence[int | None] = shots or ("episode.shot" not in given and plan.shots) or [None]
    cells = []
    for way, shot, (entry, method) in product(all_ways, all_shots, zip(plan.rows, methods, strict=True)):
        fixed = flatten(entry.set)
        free = _keys(method) - fixed.keys()
        own = episode_flags(episodes=plan.episodes) | {key: value for key, value in given.items() if key in free}
        for point in _combinations(grid, method, free):
            values = own | episode_flags(way, shot) | point | fixed
            cells.append(Cell(entry, method, values, point, _combinations(tune, method, free)))
    return cells
