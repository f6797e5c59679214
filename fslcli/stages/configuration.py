"""--show-config: the settings that a command would use, without running anything."""

from contextlib import suppress
from pathlib import Path

from fslcli.data.photos import read_support
from fslcli.errors import UserError
from fslcli.methods import method_named
from fslcli.settings.base import Overrides, as_toml
from fslcli.settings.methods import LabelSettings, MethodSettings
from fslcli.stages.adapt import SOURCE_KINDS, settings_for
from fslcli.stages.episodic import resolve
from fslcli.stages.lineage import dataset_name, roots
from fslcli.stages.own_classifier import DEFAULT_PRESET, classifier_settings
from fslcli.stages.run import PathLike
from fslcli.store.hdf5 import File
from fslcli.store.workspace import Workspace


def method_settings(
    method: str | None,
    source: PathLike | None,
    dataset: PathLike | None,
    backbone: str | None,
    preset: str,
    given: Overrides,
    workspace: PathLike | None,
) -> MethodSettings:
    """A method's settings, or `pseudolabel`'s without one. Defaults follow the input, where there is one yet."""
    file = File(source, *SOURCE_KINDS) if source else None
    if not file:
        with suppress(UserError, ValueError):
            [file] = roots(Workspace(workspace), dataset, backbone)
    name = dataset_name(dataset, [file] if file else []) if dataset else ""
    if not method:
        return resolve(LabelSettings, "pseudolabel", file, preset, given, name)
    return settings_for(
        method_named(method)[0], file, file if file and file.kind == "labels" else None, preset, given, name
    )


def support_settings(
    method: str, support: Path, source: PathLike | None, backbone: str | None, preset: str | None, given: Overrides
) -> str:
    """A classifier's settings as TOML, less the episodes' shape, which the support set decides."""
    path = source or (backbone if backbone and Path(backbone).is_file() else None)
    labels, file = read_support(support).labels, File(path, "backbone") if path else None
    settings = classifier_settings(method_named(method)[0], file, preset or DEFAULT_PRESET, given, labels)
    entries = "\n".join(map(as_toml, settings)).split("\n\n")
    return "\n\n".join(each for each in entries if "\nepisode." not in each or "\nepisode.seed" in each)
