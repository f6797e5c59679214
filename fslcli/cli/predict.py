import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fslcli
from fslcli.cli import options as o
from fslcli.errors import UserError


def command(
    classifier: Annotated[Path, Argument(help="A classifier file, from `fsl adapt --support`.")],
    images: Annotated[
        list[Path] | None, Argument(help="Files and folders; else the paths piped in, one a line.")
    ] = None,
    format: Annotated[
        str | None, Option(help="table, csv or jsonl.", show_default="by the suffix of -o, else table")
    ] = None,
    top_k: Annotated[int, Option(help="Classes to give for each image.")] = 1,
    reject: Annotated[bool, Option("--reject", help='Answer "none of these" for an unfamiliar image.')] = False,
    threshold: Annotated[float | None, Option(help="Reject below this familiarity, not the classifier's own.")] = None,
    evaluate: Annotated[
        bool, Option("--evaluate", help="The images are class folders or a CSV: report accuracy and confusion.")
    ] = False,
    output: o.Output = None,
    workspace: o.Workspace = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """Classify images. Unreadable ones are named, the rest are written, and the exit code is then 2.

    Example: fsl predict birds.h5 new/ --format csv
    """
    from fslcli.data.photos import labelled_images
    from fslcli.report.predictions import FORMATS, Lines, Tally
    from fslcli.report.text import printable
    from fslcli.runtime.memory import keep_freed_memory
    from fslcli.runtime.progress import note
    from fslcli.store.documents import writing_document
    from fslcli.store.hdf5 import File
    from fslcli.store.workspace import Workspace

    if not images and (evaluate or not o.is_piped()):
        raise UserError("Name the images: files or folders after the classifier, or paths piped in.")
    keep_freed_memory()
    classes, suffix = File(classifier, "classifier").read_names("classes"), output.suffix[1:].lower() if output else ""
    lines, tally = Lines(format or (suffix if suffix in FORMATS else "table"), classes, top_k), Tally(classes)
    truths = dict(pair for source in images or () for pair in labelled_images(source)) if evaluate else {}
    piped = (os.fsdecode(line.rstrip(b"\r\n")) for line in (() if images else sys.stdin.buffer) if line.strip())
    paths: Iterable[str | Path] = truths or images or piped

    seen = failed = 0
    with ExitStack() as stack:
        stream = sys.stdout.buffer
        if output:
            stream = stack.enter_context(stack.enter_context(writing_document(Workspace(workspace), output)).open("wb"))
        options = {"top_k": top_k, "reject": reject, "threshold": threshold, "device": device, "precision": precision}
        for seen, prediction in enumerate(fslcli.predict(classifier, paths, **options), 1):  # type: ignore[arg-type]
            text = (lines.header() if seen == 1 else "") + ("" if prediction.error else lines.line(prediction))
            stream.write(text.encode(errors="surrogateescape"))
            stream.flush()
            if prediction.error:
                failed += 1
                note(printable(prediction.error))
            elif evaluate:
                tally.add(prediction, truths[prediction.path])
        if not seen:
            raise UserError("The pipe ended without a path, so the command before this one found no images or failed.")
    if output:
        o.emit_path(output.absolute())
    for line in tally.describe():
        note(printable(line))
    if failed:
        raise UserError(f"{failed:,} of {seen:,} inputs could not be read. The others were classified.")
