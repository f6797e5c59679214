"""Escaping users' text for terminals, LaTeX, Markdown and spreadsheets."""

import csv
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from io import StringIO
from typing import Any

COLUMNS = 80
"""The width of text that does not go to a terminal."""
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
} | {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    },
}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NOT_TEXT = re.compile(
    rf"\s*(true|false|[$€£(]?[.,]?\d[\d\s.,:/-]*(e[+-]?\d+|[%€)]|[ap]m)?"
    rf"|{_MONTH}[\s/-]?\d+|\d+[\s/-]?{_MONTH})\s*",
    re.IGNORECASE,
)
"""Names such as 007, 1e5, 3-4, MARCH1 and true, which a spreadsheet saves otherwise."""


def printable(text: str) -> str:
    """The text on one line, with control characters escaped so that no terminal acts on them."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: repr(match[0])[1:-1], text
    )


def latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in printable(text))
    # LaTeX would print a minus sign as a hyphen, and the hyphens of --seed as one dash.
    return re.sub(r"-(?=-)", "-{}", re.sub(r"^-(?=\d)", "$-$", escaped))


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", printable(text))


def spreadsheet_text(name: str) -> str:
    """A name that must come back from a spreadsheet as it went in.

    It gets a leading apostrophe if it would be taken for a formula, a number, a date or a truth
    value. So does one that starts with an apostrophe, so that different names stay different.
    """
    is_plain_integer = re.fullmatch(r"0|[1-9][0-9]{0,10}", name)
    is_changed = _FORMULA.match(name) or _NOT_TEXT.fullmatch(name) or name.startswith("'")
    return f"'{name}" if is_changed and not is_plain_integer else name


def spreadsheet_path(path: str) -> str:
    """A relative path that a spreadsheet takes for text, and that still leads to its file."""
    return path if spreadsheet_text(path) == path == path.lstrip() else f"./{path}"


def csv_line(cells: Iterable[Any]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    guarded = (
        f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells
    )
    buffer = StringIO()
    csv.writer(buffer).writerow(guarded)
    return buffer.getvalue().removesuffix("\r\n") + "\n"


def interval(mean: float, half_width: float | None, sign: str = "") -> str:
    return f"{mean:{sign}z.2f}" + ("" if half_width is None else f" ± {half_width:.2f}")


def paragraphs(texts: Iterable[str], width: int) -> str:
    return "".join(
        f"{textwrap.fill(printable(text), width, break_on_hyphens=False)}\n" for text in texts
    )


def size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.0f} kB"


@dataclass(frozen=True)
class Grid:
    """A table whose cells are already formatted."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    numeric: frozenset[str] = frozenset()
    """The headers of the columns that align right."""

    def for_terminal(self, width: int = COLUMNS, colour: bool = False) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for header in self.headers:
            numeric = header in self.numeric
            table.add_column(
                Text(printable(header)),
                justify="right" if numeric else "left",
                overflow="fold",
                no_wrap=numeric,
            )
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        buffer = StringIO()
        # Text folds to fit. Numbers must not be cut, so they may make the table wider than asked.
        least = sum(
            1 + (max(map(len, column)) if column[0] in self.numeric else 6)
            for column in zip(self.headers, *self.rows, strict=True)
        )
        console = Console(
            file=buffer, width=max(width, least + len(self.headers)), force_terminal=colour
        )
        if self.title:
            console.print(Text(printable(self.title), style="bold"))
        console.print(table)
        return "".join(f"{line.rstrip()}\n" for line in buffer.getvalue().splitlines())
