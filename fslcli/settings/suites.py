"""A suite: the rows of one published table or figure, read from a TOML file."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from fslcli.errors import UserError, unknown
from fslcli.settings.base import Settings, read_toml


class SuiteRow(Settings):
    label: str = ""
    method: str
    set: dict[str, Any] = Field(default_factory=dict)
    published: dict[str, dict[int, float]] = Field(default_factory=dict)
    """Accuracy by data set, or "base>evaluated" across domains, and then by shot."""


class Suite(Settings):
    title: str
    backbone: str = ""
    recipe: str = ""
    """With `backbone`, what the published figures were measured on."""
    ways: tuple[int, ...] = ()
    shots: tuple[int, ...] = ()
    episodes: int | None = None
    against: str = "auto"
    note: str = ""
    rows: tuple[SuiteRow, ...] = Field(min_length=1)


def builtin_suites() -> dict[str, Path]:
    folder = Path(str(files("fslcli") / "suites"))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def suite_path(name: str | Path) -> Path:
    path = builtin_suites().get(str(name), Path(name))
    if not path.is_file():
        raise unknown("suite or suite file", str(name), builtin_suites())
    return path


def load_suite(name: str | Path) -> Suite:
    path = suite_path(name)
    try:
        return Suite.model_validate(read_toml(path))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise UserError(f"{path}: {key}: {problem['msg']}.") from None


def listing() -> str:
    """What `--suite list` prints."""
    suites = builtin_suites().items()
    return "".join(f"{name}: {load_suite(name).title}\n  {path}\n" for name, path in suites)
