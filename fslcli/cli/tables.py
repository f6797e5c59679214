"""What `benchmark` and `pretrain` share: --dry-run, and printing a table."""

import shutil
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fslcli.cli import options as o

if TYPE_CHECKING:
    from fslcli.report.forecast import Forecast
    from fslcli.report.table import Table

DryRun = Annotated[
    bool,
    Option(
        "--dry-run",
        help="List what is cached and what is to do, with a time estimate, and stop.",
        rich_help_panel=o.RUNNING,
    ),
]


def emit_table(table: "Table | Forecast", format: str | None = None) -> None:
    if format in (None, "table") and sys.stdout.isatty():
        return o.emit(table.for_terminal(shutil.get_terminal_size().columns, colour=True))
    return o.emit(table.render(format or "table"))
