"""`fsl extract-features`: run a backbone over a data set."""

from pathlib import Path
from typing import Unpack

from fslcli.pipeline.inputs import InputFlags
from fslcli.pipeline.run import PathLike, Run, RunOptions, as_list
from fslcli.settings.base import Overrides, build
from fslcli.settings.images import ExtractSettings


def extract_features(
    source: PathLike | None = None,
    *,
    backbone: str | None = None,
    dataset: PathLike | None = None,
    data: PathLike | None = None,
    download: bool = False,
    settings: Overrides | None = None,
    **options: Unpack[RunOptions],
) -> Path:
    """Compute a backbone's features of its own data set or of another. Returns their file's path."""
    run, resolved = Run.of(**options), extraction_settings(settings)
    run.check_output("features")
    inputs = InputFlags(as_list(source), backbone, dataset, data, download).find(run, ["backbone"])
    return inputs.extract(run, resolved).path


def extraction_settings(overrides: Overrides | None) -> ExtractSettings:
    return build(ExtractSettings, overrides, owner="extract-features")
