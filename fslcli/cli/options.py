"""The flags that commands share, and standard input and output."""

import os
import stat
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fslcli.errors import UserError
from fslcli.methods import METHODS

if TYPE_CHECKING:
    from fslcli.pipeline.run import RunOptions

DATA, EPISODES, SETTINGS, RUNNING = "Data", "Episodes", "Settings", "Running"
METHOD_NAMES = ", ".join(
    f"{name} (transductive)" if "queries" in method.needs else name
    for name, method in METHODS.items()
)

Dataset = Annotated[
    str | None,
    Option(
        help="glyphs, digits, cifar-fs, fc100, mini, tiered, cub, omniglot, or a folder.",
        rich_help_panel=DATA,
    ),
]
Data = Annotated[
    Path | None, Option(help="Where a named set's files are; needed once.", rich_help_panel=DATA)
]
Support = Annotated[
    Path | None,
    Option(
        help="Your own images: a folder for each class, or a CSV of path and label.",
        rich_help_panel=DATA,
    ),
]
Unlabeled = Annotated[
    Path | None,
    Option(help="With --support: a folder of images without labels.", rich_help_panel=DATA),
]
Download = Annotated[
    bool, Option("--download", help="Fetch a named set that is missing.", rich_help_panel=DATA)
]
Backbone = Annotated[
    str | None,
    Option(
        help="A backbone file, a timm model, or a backbone's name in the workspace.",
        rich_help_panel=DATA,
    ),
]

Way = Annotated[
    int | None, Option(help="Classes in an episode.", show_default="5", rich_help_panel=EPISODES)
]
Shot = Annotated[
    int | None, Option(help="Support images a class.", show_default="5", rich_help_panel=EPISODES)
]
Queries = Annotated[
    int | None, Option(help="Query images a class.", show_default="15", rich_help_panel=EPISODES)
]
Episodes = Annotated[
    int | None, Option(help="Number of episodes.", show_default="600", rich_help_panel=EPISODES)
]
Split = Annotated[
    str | None, Option(help="val or novel.", show_default="novel", rich_help_panel=EPISODES)
]

Seed = Annotated[
    int | None,
    Option(help="Decides every random choice.", show_default="0", rich_help_panel=SETTINGS),
]
Preset = Annotated[
    str, Option(help="paper (the published procedure) or fast.", rich_help_panel=SETTINGS)
]
MethodPreset = Annotated[
    str | None,
    Option(
        help="paper (the published procedure) or fast.",
        show_default="paper; fast with --support",
        rich_help_panel=SETTINGS,
    ),
]
Set = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Change a setting; repeatable.", rich_help_panel=SETTINGS
    ),
]
Config = Annotated[
    Path | None,
    Option(help="A TOML file of settings. --set and flags win.", rich_help_panel=SETTINGS),
]
ShowConfig = Annotated[
    bool,
    Option(
        "--show-config",
        help="Print every setting with its description, and stop.",
        rich_help_panel=SETTINGS,
    ),
]

Output = Annotated[
    Path | None, Option("--output", "-o", help="Write the output here.", rich_help_panel=RUNNING)
]
Workspace = Annotated[
    Path | None,
    Option(
        help="The folder of cached files.",
        show_default="$FSL_WORKSPACE, else ./fsl-workspace",
        rich_help_panel=RUNNING,
    ),
]
Force = Annotated[
    bool, Option("--force", help="Compute again, even if cached.", rich_help_panel=RUNNING)
]
Device = Annotated[
    str, Option(help="auto (CUDA if there is one), cpu, cuda or cuda:N.", rich_help_panel=RUNNING)
]
Precision = Annotated[
    str, Option(help="auto, float32, bfloat16 or float16.", rich_help_panel=RUNNING)
]


def running(
    workspace: Path | None, output: Path | None, force: bool, device: str, precision: str
) -> "RunOptions":
    from fslcli.runtime.memory import keep_freed_memory

    keep_freed_memory()
    return {
        "workspace": workspace,
        "output": output,
        "force": force,
        "device": device,
        "precision": precision,
    }


def overrides(assignments: list[str] | None, config: Path | None) -> dict[str, Any]:
    from fslcli.settings.base import flatten, read_toml

    values = flatten(read_toml(config)) if config else {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, such as ft.lr=0.001, and got '{assignment}'.")
        values[key.strip()] = value.strip()
    return values


def is_piped() -> bool:
    """A terminal, /dev/null or a closed standard input is no pipe."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def stands_alone(backbone: str | None) -> bool:
    """Whether --backbone is itself an input, as a file or a timm model, and does not merely narrow the workspace."""
    from fslcli.settings.images import ARCHITECTURES

    return bool(backbone and (Path(backbone).is_file() or not backbone.startswith(ARCHITECTURES)))


def inputs(arguments: list[Path] | Path | None, unless: object = None) -> list[Path]:
    """The arguments; without any, the paths piped in. `unless` is a flag that stands for the input."""
    from fslcli.runtime import distributed

    if arguments:
        return arguments if isinstance(arguments, list) else [arguments]
    lines = distributed.broadcast(
        sys.stdin.buffer.read().splitlines() if distributed.is_main() and is_piped() else None
    )
    paths = [Path(os.fsdecode(line)) for line in lines or () if line.strip()]
    if lines is not None and not paths and not unless:
        raise UserError(
            "The pipe ended without a path, so the stage before this one failed. "
            "If no stage comes before, name the input, or add </dev/null to use the workspace."
        )
    return paths


def one_input(argument: Path | None, unless: object = None) -> Path | None:
    paths = inputs(argument, unless)
    if len(paths) > 1:
        raise UserError(f"This command takes one file, and {len(paths)} paths were piped in.")
    return paths[0] if paths else None


def emit(text: str) -> None:
    """Standard output is the leader's alone, so that a pipe gets one path however many processes run."""
    from fslcli.runtime import distributed

    if distributed.is_main():
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()


def emit_path(path: Path) -> None:
    emit(f"{path}\n")


def emit_settings(settings: Any) -> None:
    from fslcli.settings.base import as_toml

    emit(as_toml(settings))
