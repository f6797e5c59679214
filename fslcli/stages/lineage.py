"""Finding a stage's input when it is not given."""

from contextlib import suppress
from pathlib import Path

from fslcli.data.catalog import identify
from fslcli.errors import UserError
from fslcli.runtime.progress import note
from fslcli.settings.images import ARCHITECTURES
from fslcli.stages.run import Job, PathLike, Run
from fslcli.store import backbones
from fslcli.store.hdf5 import Content, File
from fslcli.store.workspace import Workspace


def only(files: list[File], what: str, remedy: str) -> File:
    if len(files) > 1:
        listing = "".join(f"\n  {file.path}" for file in files)
        raise UserError(f"Several {what} in the workspace fit. {remedy}:{listing}")
    note(f"Using {files[0].path}")
    return files[0]


def made_from(files: list[File], role: str, *sources: File) -> list[File]:
    fingerprints = {source.stated_fingerprint for source in sources}
    return [file for file in files if file.inputs.get(role, {}).get("fingerprint") in fingerprints]


def _is_called(file: File, name: str) -> bool:
    names = backbones.description(file).get("spec", {}).get("name"), backbones.title(file), file.path.name
    return name in names or (len(name) >= 4 and file.key.startswith(name))


def _descends(run: Run, file: File, backbone: str) -> bool:
    """Whether `backbone` is the path of the backbone that a file is, or was made from."""
    if not Path(backbone).is_file():
        return False
    while file.kind != "backbone" and (
        role := next((each for each in ("backbone", "features") if each in file.inputs), None)
    ):
        file = run.workspace.input_of(file, role)
    return file.fingerprint == File(backbone, "backbone").fingerprint


def dataset_name(dataset: PathLike, files: list[File]) -> str:
    """A name that files here carry serves even when the folder that it came from is elsewhere."""
    with suppress(UserError):
        return identify(dataset)[0]
    return str(dataset) if any(file.about.get("dataset") == dataset for file in files) else identify(dataset)[0]


def roots(workspace: Workspace, dataset: PathLike | None, backbone: str | None) -> list[File]:
    """The backbones and imported features that fit."""
    features = workspace.files("features")
    found = workspace.files("backbone") + [file for file in features if not backbones.description(file)]
    found = [file for file in found if not backbone or _is_called(file, backbone)]
    # A timm model that only ever made classifiers is no lineage of episodes, unless it is all there is.
    episodic = [file for file in features if not file.about.get("own")]
    found = [
        file for file in found if file.about.get("recipe") != "timm" or made_from(episodic, "backbone", file)
    ] or found
    if not dataset:
        return found
    name = dataset_name(dataset, found + features)
    extracted = [file for file in features if file.about.get("dataset") == name]
    related = [file for file in found if file.about.get("dataset") == name or made_from(extracted, "backbone", file)]
    return related or [file for file in found if file.kind == "backbone"]


def find_source(run: Run, source: PathLike | None, dataset: PathLike | None, backbone: str | None, *kinds: str) -> File:
    """The file given; else the one that --backbone names; else the root of the workspace's one fitting lineage."""
    if source:
        file = File(source, *kinds)
        if backbone and not _is_called(file, backbone) and not _descends(run, file, backbone):
            raise UserError(f"{source} was made from another backbone than {backbone}. Give just one of the two.")
        return file
    if backbone and (Path(backbone).is_file() or "/" in backbone or backbone.endswith(".h5")):
        beside = run.workspace.root / backbone
        return File(beside if beside.is_file() and not Path(backbone).exists() else backbone, "backbone")
    found = [file for file in roots(run.workspace, dataset, backbone) if file.kind in kinds]
    if found:
        return only(found, "lineages", "Name one as the argument, or narrow them with --dataset or --backbone")
    if backbone and backbone not in ARCHITECTURES:
        return timm_backbone(run, backbone)
    raise UserError(
        f"{run.workspace.root} holds no {backbone or 'backbone'} to start from. "
        "Run `fsl pretrain` or `fsl import` first, or name a timm model with --backbone."
    )


def timm_backbone(run: Run, name: str) -> File:
    """timm's weights as a backbone file, so that what is made from them is tied to these very weights."""

    def make(job: Job) -> Content:
        from fslcli.models import pretrained
        from fslcli.models.encoder import Encoder

        spec, runtime = pretrained.describe(name), Run(run.workspace, device="cpu").runtime()
        with runtime.seeded(0):
            arrays = backbones.weight_arrays(Encoder(spec, runtime))
        return Content(arrays, backbones.describe(spec, dataset="", recipe="timm", outside_data=True))

    return Run(run.workspace).produce("backbone", name, make, settings={"name": name}, inputs={})
