"""Backbones from timm."""

from typing import Any

from torch import nn

from fslcli.errors import UserError, unknown
from fslcli.settings.images import BackboneSpec

LARGEST_DEFAULT_SIZE = 224


def _config(name: str) -> Any:
    import timm

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise unknown("backbone file or timm model", name, timm.list_models())
    tags = timm.list_pretrained(f"{architecture}.*")
    if name != architecture and name not in tags:
        raise unknown("timm model", name, tags)
    return timm.get_pretrained_cfg(name)


def spec_for(name: str) -> BackboneSpec:
    """The preprocessing that travels with a timm model's weights, at no more than 224 pixels."""
    config = _config(name)
    if config is None or not config.has_weights or config.input_size[0] != 3:
        raise UserError(f"timm has no pretrained RGB weights for {name}.")
    return BackboneSpec(
        name=name,
        size=min(config.input_size[-1], LARGEST_DEFAULT_SIZE),
        zoom=min(max(1 / config.crop_pct, 1), 2),
        fit="squash" if config.crop_mode == "squash" else "crop",
        mean=config.mean,
        std=config.std,
    )


def create(spec: BackboneSpec, download: bool) -> nn.Module:
    import timm

    sized: dict[str, Any] = {"img_size": spec.size} if _config(spec.name).fixed_input_size else {}
    try:
        return timm.create_model(spec.name, pretrained=download, num_classes=0, **sized)
    except Exception as error:  # The hub's client raises many kinds.
        if not download:
            raise
        raise UserError(
            f"The weights of {spec.name} could not be loaded from huggingface.co: {error}"
        ) from None
