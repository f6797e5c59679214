"""A table as papers print it: a row for each method, and a column for each data set and shot."""

from dataclasses import dataclass
from itertools import groupby

from fslcli.report import text
from fslcli.report.comparison import Comparison, Row

METHOD_NAMES = {
    "ncm": "SimpleShot",
    "logistic": "RFS",
    "cosine": "Baseline++",
    "firth": "FBR",
    "dc": "DC",
    "protonet": "ProtoNet",
    "tip-adapter": "Tip-Adapter",
    "gda": "GDA",
    "tim": "TIM",
    "alpha-tim": "alpha-TIM",
    "ptmap": "PT-MAP",
    "bdcspn": "BD-CSPN",
    "laplacianshot": "LaplacianShot",
    "finetune": "Fine-tuning",
    "lpft": "LP-FT",
    "lpftfb": "LP-FT-FB",
    "labelhalluc": "Label Hallucination",
    "felmi": "FeLMi",
}
DATASET_NAMES = {
    "mini": "miniImageNet",
    "tiered": "tieredImageNet",
    "cifar-fs": "CIFAR-FS",
    "fc100": "FC100",
    "cub": "CUB",
    "omniglot": "Omniglot",
}


@dataclass(frozen=True)
class Cell:
    text: str
    is_bold: bool = False


@dataclass(frozen=True)
class PaperTable:
    caption: str
    row_headers: list[str]
    """Method, and Backbone if the rows of a column have several."""
    columns: list[tuple[str, str]]
    """Each column's data set and shape."""
    sections: dict[str, list[list[Cell]]]
    """Inductive rows, then transductive ones. The title is empty if all rows are inductive."""
    notes: list[str]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each data set, with its number of columns."""
        return [
            (name, len(list(group))) for name, group in groupby(name for name, _ in self.columns)
        ]

    @property
    def headers(self) -> list[str]:
        return [*self.row_headers, *(f"{dataset} {shape}" for dataset, shape in self.columns)]


def paper_table(comparison: Comparison) -> PaperTable:
    rows = comparison.rows
    ways, splits = {row.way for row in rows}, {row.split for row in rows}

    def column_of(row: Row) -> tuple[str, str]:
        shape = f"{row.shot}-shot" if len(ways) == 1 else f"{row.way}-way {row.shot}-shot"
        dataset = DATASET_NAMES.get(row.dataset, row.dataset)
        return dataset if len(splits) == 1 else f"{dataset} ({row.split})", shape

    datasets = list(dict.fromkeys(column_of(row)[0] for row in rows))
    in_order = sorted(rows, key=lambda row: (datasets.index(column_of(row)[0]), row.way, row.shot))
    columns = list(dict.fromkeys(map(column_of, in_order)))
    backbones = {
        dataset: {row.backbone for row in rows if column_of(row)[0] == dataset}
        for dataset in datasets
    }
    has_backbone_column = any(len(names) > 1 for names in backbones.values())

    # Two results for one cell, such as runs of different lengths, get a line each.
    lines: dict[tuple[bool, tuple[str, ...], int], dict[tuple[str, str], Cell]] = {}
    for row in rows:
        heads: tuple[str, ...] = (
            (_title(row), row.backbone) if has_backbone_column else (_title(row),)
        )
        repeat = 0
        while column_of(row) in lines.setdefault((row.transductive, heads, repeat), {}):
            repeat += 1
        accuracy = text.interval(row.accuracy, row.ci95)
        lines[row.transductive, heads, repeat][column_of(row)] = Cell(accuracy, row.best)
    sections: dict[str, list[list[Cell]]] = {}
    inductive_title = "Inductive" if any(row.transductive for row in rows) else ""
    for (is_transductive, heads, _), cells in sorted(lines.items(), key=lambda line: line[0][0]):
        line = [*map(Cell, heads), *(cells.get(column, Cell("-")) for column in columns)]
        sections.setdefault("Transductive" if is_transductive else inductive_title, []).append(line)

    caption = _caption(comparison, {} if has_backbone_column else backbones)
    row_headers = ["Method", "Backbone"] if has_backbone_column else ["Method"]
    return PaperTable(caption, row_headers, columns, sections, comparison.notes)


def _title(row: Row) -> str:
    """The row's label, with the paper's name of the method, and without tuned values."""
    method, space, rest = (row.untuned_label or row.label).partition(" ")
    return METHOD_NAMES.get(method, method) + space + rest


def _caption(comparison: Comparison, backbones: dict[str, set[str]]) -> str:
    rows = comparison.rows
    ways, splits, counts = (
        {getattr(row, key) for row in rows} for key in ("way", "split", "episodes")
    )
    subject = f"{min(ways)}-way accuracy" if len(ways) == 1 else "Accuracy"
    classes = (
        {"novel": " on novel classes", "val": " on validation classes"}[min(splits)]
        if len(splits) == 1
        else ""
    )
    episodes = f"{min(counts):,}" if len(counts) == 1 else f"{min(counts):,} to {max(counts):,}"
    sentences = [f"{comparison.title}."] if comparison.title else []
    sentences.append(
        f"{subject} in percent{classes}, with Student's 95% interval over {episodes} episodes."
    )
    if len(names := set().union(*backbones.values())) == 1:
        sentences.append(f"Backbone: {min(names)}.")
    elif names:
        sentences.append(
            "Backbones: "
            + "; ".join(f"{min(name)} for {data}" for data, name in backbones.items())
            + "."
        )
    if outside := sorted({row.backbone for row in rows if row.outside_data}):
        sentences.append(f"Pretrained on outside data: {', '.join(outside)}.")
    group = " within each group" if len({row.transductive for row in rows}) > 1 else ""
    sentences.append(
        f"Bold marks a column's best{group}, and any that a paired t-test at 5% cannot "
        "tell from it."
    )
    return " ".join(sentences)


def as_terminal(table: PaperTable, width: int, colour: bool) -> str:
    """Columns that do not fit the width continue in a block below."""
    heads, lines = len(table.row_headers), [table.headers]
    for title, section in table.sections.items():
        if title:
            lines.append([f"{title}:", *[""] * (len(table.headers) - 1)])
        lines += [
            [f"*{cell.text}" if cell.is_bold else cell.text for cell in line] for line in section
        ]
    widths = [2 + max(map(len, column)) for column in zip(*lines, strict=True)]
    per_block = max(1, (width - min(sum(widths[:heads]), width // 2)) // max(widths[heads:]))
    blocks = []
    for start in range(heads, len(table.headers), per_block):
        headers, *rows = (line[:heads] + line[start : start + per_block] for line in lines)
        blocks.append(
            text.Grid("", headers, rows, frozenset(headers[heads:])).for_terminal(width, colour)
        )
    footer = [table.caption.replace("Bold marks", "A star marks"), *table.notes]
    return "\n".join([*blocks, text.paragraphs(footer, width)])


def as_csv(table: PaperTable) -> str:
    lines = [text.csv_line([*table.headers, "Transductive", "Bold in"])]
    for title, section in table.sections.items():
        for line in section:
            bold = "; ".join(
                header for header, cell in zip(table.headers, line, strict=True) if cell.is_bold
            )
            cells = ["" if cell.text == "-" else cell.text for cell in line]
            lines.append(text.csv_line([*cells, title == "Transductive", bold]))
    return "".join(lines)


def as_markdown(table: PaperTable) -> str:
    lines = [
        list(map(text.markdown, table.headers)),
        ["---"] * len(table.row_headers) + ["---:"] * len(table.columns),
    ]
    for title, section in table.sections.items():
        if title:
            lines.append([f"*{title}*", *[""] * (len(table.headers) - 1)])
        for line in section:
            lines.append(
                [f"**{cell.text}**" if cell.is_bold else text.markdown(cell.text) for cell in line]
            )
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([body, *map(text.markdown, [table.caption, *table.notes])]) + "\n"


def as_latex(table: PaperTable) -> str:
    def row(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    first, groups, rules = len(table.row_headers) + 1, [], []
    for name, span in table.spans:
        groups.append(rf"\multicolumn{{{span}}}{{c}}{{{text.latex(name)}}}")
        rules.append(rf"\cmidrule(lr){{{first}-{first + span - 1}}}")
        first += span
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}[ht]",
        r"\centering\small",
        rf"\caption{{{text.latex(table.caption)}}}\smallskip",
        rf"\begin{{tabular}}{{{'l' * len(table.row_headers)}{'c' * len(table.columns)}}}",
        r"\toprule",
        row([""] * len(table.row_headers) + groups),
        " ".join(rules),
        row([*table.row_headers, *(shape for _, shape in table.columns)]),
    ]
    for title, section in table.sections.items():
        lines.append(r"\midrule")
        if title:
            lines.append(row([rf"\multicolumn{{{len(table.headers)}}}{{l}}{{\emph{{{title}}}}}"]))
        for line in section:
            lines.append(
                row(
                    [
                        rf"\textbf{{{text.latex(cell.text)}}}"
                        if cell.is_bold
                        else text.latex(cell.text)
                        for cell in line
                    ]
                )
            )
    lines += [r"\bottomrule", r"\end{tabular}"]
    lines += [rf"\par\smallskip{{\footnotesize {text.latex(note)}\par}}" for note in table.notes]
    return "\n".join([*lines, r"\end{table}"]) + "\n"
