"""Finding the timm or torchvision network that a checkpoint's weights belong to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fslcli.errors import unknown
from fslcli.models import pretrained, torchvision_models
from fslcli.settings.base import Overrides, build
from fslcli.settings.images import BackboneSpec

RESNETS = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d"),
    *("wide_resnet50_2", "wide_resnet101_2"),
)
"""The networks that are tried if nothing names one. Shapes alone do not decide most others: they
do not show a transformer's number of heads, for example."""
TAG = f"{pretrained.CUSTOM_TAG}imported"

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Match:
    architecture: str
    spec: BackboneSpec
    weights: Weights
    """Without the head's."""
    misfits: int
    """The number of tensors that are missing, spare or of another shape."""


def named_network(name: str, weights: Weights, overrides: Overrides) -> Match:
    """timm and torchvision have some names in common. This takes the one that fits better."""
    if not (matches := list(_matches(name, weights, overrides))):
        import timm

        known = [*torchvision_models.architectures(), *timm.list_models()]
        raise unknown("timm or torchvision architecture", name, known)
    return min(matches, key=lambda match: match.misfits)


def guessed_network(hints: Sequence[str], weights: Weights, overrides: Overrides) -> Match | None:
    """The first network that fits exactly, of those that `hints` name and the usual ResNets."""
    matches = (match for name in hints for match in _matches(name, weights, overrides))
    if found := next((match for match in matches if not match.misfits), None):
        return found
    for name in RESNETS:
        with torch.device("meta"):  # Only the shapes are needed.
            match = next(_matches(name, weights, overrides))
        if not match.misfits:
            return match
    return None


def _matches(name: str, weights: Weights, overrides: Overrides) -> Iterator[Match]:
    import timm

    if timm.is_model(architecture := name.partition(".")[0]):
        spec = _timm_spec(name, overrides)
        network: Any = pretrained.create(spec, download=False)
        heads = network.pretrained_cfg["classifier"]
        heads = [heads] if isinstance(heads, str) else heads or []
        yield _match(architecture, spec, network, heads, _with_positions_resized(weights, network))
    architecture = name.removeprefix(torchvision_models.PREFIX)
    if architecture in torchvision_models.architectures():
        network, head = torchvision_models.without_head(architecture)
        published = torchvision_models.published_input(architecture)
        spec = build(BackboneSpec, published, overrides, owner="checkpoint")
        spec = spec.model_copy(update={"name": torchvision_models.PREFIX + architecture})
        yield _match(architecture, spec, network, [head], weights)


def _timm_spec(name: str, overrides: Overrides) -> BackboneSpec:
    """The preprocessing of the name's tag. Without one it is torchvision's, where timm has that."""
    import timm

    architecture, _, tag = name.partition(".")
    if not tag and timm.list_pretrained(f"{architecture}.tv_in1k"):
        name = f"{architecture}.tv_in1k"
    config = (
        timm.get_pretrained_cfg(pretrained.registry_name_of(name)) or timm.models.PretrainedCfg()
    )
    size = build(BackboneSpec, overrides, owner="checkpoint").size if "size" in overrides else None
    spec = pretrained.spec_from_config(f"{architecture}.{TAG}", config, size, name)
    return build(BackboneSpec, spec.model_dump(), overrides, {"name": spec.name})


def _with_positions_resized(weights: Weights, network: Any) -> Weights:
    """A transformer's position embeddings for the network's input size, as timm loads them."""
    from timm.layers import resample_abs_pos_embed

    stored = weights.get("pos_embed")
    wanted = getattr(network, "pos_embed", None)
    if stored is None or not hasattr(network, "num_prefix_tokens") or not torch.is_tensor(wanted):
        return weights
    prefix = 0 if getattr(network, "no_embed_class", False) else network.num_prefix_tokens
    if stored.ndim != 3 or stored.shape == wanted.shape:
        return weights
    if (patches := stored.shape[1] - prefix) < 1 or patches**0.5 % 1:
        return weights  # They are no square grid, so they belong to another network.
    resized = resample_abs_pos_embed(
        torch.from_numpy(stored), network.patch_embed.grid_size, num_prefix_tokens=prefix
    )
    return weights | {"pos_embed": resized.numpy()}


def _match(
    architecture: str,
    spec: BackboneSpec,
    network: nn.Module,
    heads: Sequence[str],
    weights: Weights,
) -> Match:
    def shapes(tensors: Mapping[str, Any]) -> set[tuple[str, tuple[int, ...]]]:
        return {
            (name, tuple(tensor.shape))
            for name, tensor in tensors.items()
            if "num_batches_tracked" not in name  # Older checkpoints have no such counts.
        }

    in_head = tuple(f"{head}." for head in heads)
    kept = {name: array for name, array in weights.items() if not name.startswith(in_head)}
    return Match(architecture, spec, kept, len(shapes(kept) ^ shapes(network.state_dict())))
