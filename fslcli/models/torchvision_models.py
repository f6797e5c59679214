"""torchvision's classification networks without their heads, for imported checkpoints."""

from typing import Any

from torch import nn

from fslcli.errors import unknown
from fslcli.settings.images import BackboneSpec

PREFIX = "torchvision."
UNSUPPORTED = ("googlenet", "inception_v3", "squeezenet1_0", "squeezenet1_1")
"""The first two rescale their input or not, and the weights do not say which. The others have
no linear head, and so no features before it."""


def architectures() -> list[str]:
    from torchvision import models

    return [name for name in models.list_models(module=models) if name not in UNSUPPORTED]


def without_head(architecture: str) -> tuple[nn.Module, str]:
    """The network with random weights and without its last linear layer, and that layer's name."""
    from torchvision import models

    if architecture not in architectures():
        raise unknown("torchvision model", architecture, architectures())
    network: Any = models.get_model(architecture)
    *_, (name, head) = (pair for pair in network.named_modules() if isinstance(pair[1], nn.Linear))
    network.set_submodule(name, nn.Identity())
    network.num_features, network.num_classes = head.in_features, 0
    return network, name


def create(spec: BackboneSpec) -> nn.Module:
    return without_head(spec.name.removeprefix(PREFIX))[0]


def published_input(architecture: str) -> dict[str, Any]:
    """The preprocessing of torchvision's IMAGENET1K_V1 weights. This downloads nothing."""
    from torchvision import models

    weights = models.get_model_weights(architecture)
    # The largest transformers have only weights from other data.
    preset = getattr(weights, "IMAGENET1K_V1", weights.DEFAULT).transforms()
    return {
        "size": preset.crop_size[0],
        # Half a pixel more, so that rounding down gives the published side.
        "zoom": (preset.resize_size[0] + 0.5) / preset.crop_size[0],
        "fit": "crop",
        "mean": preset.mean,
        "std": preset.std,
    }
