"""Backbone files."""

from typing import TYPE_CHECKING, Any

from fslcli.errors import UserError
from fslcli.settings.base import build
from fslcli.settings.images import BackboneSpec
from fslcli.store.hdf5 import File

if TYPE_CHECKING:
    import numpy as np

    from fslcli.models.encoder import Encoder
    from fslcli.runtime.device import Runtime


def describe(spec: BackboneSpec, dataset: str, recipe: str, outside_data: bool = False, **more: Any) -> dict[str, Any]:
    """The `about` of a backbone. Files made from it carry a copy, so that they can be read without it."""
    return {
        "spec": spec.model_dump(mode="json"),
        "dataset": dataset,
        "recipe": recipe,
        "outside_data": outside_data,
        **more,
    }


def description(file: File) -> dict[str, Any]:
    """What a file of any kind knows of its backbone; empty for imported features."""
    return file.about if file.kind == "backbone" else dict(file.about.get("backbone", {}))


def title(file: File) -> str:
    """Such as resnet12x0.5."""
    spec = description(file).get("spec", {})
    return str(spec.get("name", "imported")) + ("" if spec.get("width", 1) == 1 else f"x{spec['width']:g}")


def spec_of(file: File) -> BackboneSpec:
    if "spec" not in description(file):
        raise UserError(f"{file.path} does not say what its backbone is.")
    return build(BackboneSpec, description(file)["spec"])


def weight_arrays(encoder: "Encoder") -> dict[str, "np.ndarray"]:
    return {f"weights/{name}": array for name, array in encoder.weights().items()}


def load_encoder(file: File, runtime: "Runtime") -> "Encoder":
    """From a backbone or classifier file."""
    from fslcli.models.encoder import Encoder

    spec, weights = spec_of(file), file.read_group("weights")
    try:
        with runtime.seeded(0):  # Building a network draws random weights.
            return Encoder(spec, runtime, weights)
    except UserError as error:
        raise UserError(f"{file.path}: {error}") from None
