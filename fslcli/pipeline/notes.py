"""Printing notes that quote the user's file and class names."""

from collections.abc import Iterable

from fslcli.report.text import printable
from fslcli.runtime.progress import note


def print_notes(lines: Iterable[str]) -> None:
    for line in lines:
        note(printable(line))
