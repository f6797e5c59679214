"""Printing Markdown tables."""

from collections.abc import Iterable, Mapping

import numpy as np

SUMMARIES = {"Mean": np.mean, "Median": np.median, "Lowest": np.min, "Highest": np.max}


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str, text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold numbers."""
    print()
    print_row(*titles)
    print("|" + "---|" * text_columns + "--:|" * (len(titles) - text_columns))


def print_with_summaries(
    title: str,
    rows: Iterable[tuple[str, Mapping[str, float]]],
    formats: Mapping[str, str] | None = None,
) -> None:
    """Each named row as it comes, and then each column's mean, median and extremes."""
    table = []
    for name, row in rows:
        if not table:
            print_header(title, *row)
            column_formats = [(formats or {}).get(column, ".1f") for column in row]
        table.append(list(row.values()))
        print_row(name, *map(format, table[-1], column_formats))
    for name, summary in SUMMARIES.items():
        print_row(name, *map(format, summary(table, axis=0), column_formats))
