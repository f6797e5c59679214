"""--show-config: the settings that a command would use, without running anything."""

from contextlib import suppress

from fslcli.errors import UserError
from fslcli.methods import method_named
from fslcli.settings.base import Overrides
from fslcli.settings.methods import LabelSettings, MethodSettings
from fslcli.stages.adapt import SOURCE_KINDS, settings_for
from fslcli.stages.episodic import resolve
from fslcli.stages.lineage import dataset_name, roots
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
