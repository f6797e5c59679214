"""Tables of image paths and labels, as people and spreadsheets save them."""

import csv
import io
import unicodedata
from pathlib import Path

from fslcli.data.folders import EXTENSIONS
from fslcli.errors import UserError

PATH_COLUMNS = ("path", "filename", "filepath", "file", "image", "imagepath", "photo")
LABEL_COLUMNS = ("label", "class", "classname", "category")


def _column(row: list[str], names: tuple[str, ...]) -> int | None:
    cells = ["".join(filter(str.isalnum, cell)).casefold() for cell in row]
    return next((cells.index(name) for name in names if name in cells), None)


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(EXTENSIONS)


def _rows(table: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UserError(f"{table}, line {reader.line_num}: {error}.") from None
    return [(line, row) for line, row in rows if any(row)]


def _locate(table: Path, text: str) -> tuple[list[tuple[int, list[str]]], list[str], int, int]:
    """The data rows, the header, and the columns of the path and the label."""
    for delimiter in ",;\t|":
        rows = _rows(table, text, delimiter)
        for position, (_, row) in enumerate(rows[:50]):
            path, label = _column(row, PATH_COLUMNS), _column(row, LABEL_COLUMNS)
            if path is not None and label is not None:
                return rows[position + 1 :], row, path, label
        if rows and len(rows[0][1]) == 2 and _is_image(rows[0][1][0]):
            return rows, ["path", "label"], 0, 1
    raise UserError(
        f"{table} needs a header row with a column 'path' (or 'filename') and a column 'label'."
    )


def read_list(table: Path, *folders: Path) -> list[tuple[str, str]]:
    """Each image's path and label. A relative path starts at the first of `folders` that holds it."""
    try:
        text = table.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{table} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    rows, header, path_column, label_column = _locate(table, text)
    pairs = []
    for line, row in rows:
        if row == header:
            continue
        if any(row[len(header) :]):
            raise UserError(
                f"{table}, line {line}: more cells than the header has. Quote a cell that holds the separator."
            )
        name, label = (
            [*row, *[""] * len(header)][column] for column in (path_column, label_column)
        )
        if not name or not label:
            raise UserError(
                f"{table}, line {line}: the {'label' if name else 'path'} is empty. Fill it in or remove the row."
            )
        label = unicodedata.normalize("NFC", " ".join(label.split()))
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise UserError(
                f"{table}, line {line}: the label {label!r} holds a control character. Retype it."
            )
        spellings = dict.fromkeys(
            [
                name,
                name.replace("\\", "/"),
                *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")),
            ]
        )
        candidates = (
            folder / Path(spelling).expanduser() for folder in folders for spelling in spellings
        )
        if (path := next((each for each in candidates if each.is_file()), None)) is None:
            raise UserError(f"{table}, line {line}: there is no image '{name}' in {folders[0]}.")
        pairs.append((str(path), label))
    if not pairs:
        raise UserError(f"{table} lists no images.")
    return pairs
