import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fslcli.cli import options as o
from fslcli.errors import UserError


def command(
    classifier: Annotated[Path, Argument(help="A classifier file, from `fsl adapt --support`.")],
    images: Annotated[
        list[Path] | None, Argument(help="Files and folders; else the paths piped in, one a line.")
    ] = None,
    format: Annotated[
        str | None,
        Option(help="table, csv or jsonl.", show_default="by the suffix of -o, else table"),
    ] = None,
    top_k: Annotated[int, Option(help="Classes to give for each image.")] = 1,
    reject: Annotated[
        bool, Option("--reject", help='Answer "none of these" for an unfamiliar image.')
    ] = False,
    threshold: Annotated[
        float | None, Option(help="Reject below this familiarity, not the classifier's own.")
    ] = None,
    evaluate: Annotated[
        bool,
        Option(
            "--evaluate",
            help="The images are class folders or a CSV: report accuracy and confusion.",
        ),
    ] = False,
    output: o.Output = None,
    workspace: o.Workspace = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """Classify images. Unreadable ones are named, the rest are written, and the exit code is then 2.

    Example: fsl predict birds.h5 new/ --format csv
    """
    from fslcli.runtime.memory import keep_freed_memory
    from fslcli.stages.predict import write_predictions

    if not images and (evaluate or not o.is_piped()):
        raise UserError(
            "Name the images: files or folders after the classifier, or paths piped in."
        )
    keep_freed_memory()
    paths = images or (
        os.fsdecode(line.rstrip(b"\r\n")) for line in sys.stdin.buffer if line.strip()
    )
    options = {
        "reject": reject,
        "threshold": threshold,
        "evaluate": evaluate,
        "device": device,
        "precision": precision,
    }
    seen, failed = write_predictions(classifier, paths, output, workspace, format, top_k, **options)
    if output:
        o.emit_path(output.absolute())
    if failed:
        raise UserError(
            f"{failed:,} of {seen:,} inputs could not be read. The others were classified."
        )
