"""A finished classifier: images in, probabilities out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fslcli.methods.held_out import familiarity
from fslcli.methods.task import Head, Transform
from fslcli.models.describer import Describer
from fslcli.models.encoder import Encoder


def head_content(head: Head, sharpness: float, prototypes: Tensor) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the description that `Classifier` is built from. The calibration is folded into the weights."""
    tensors = {
        "weight": sharpness * head.weight[0],
        "bias": sharpness * head.bias[0],
        "hidden": None if head.hidden is None else head.hidden[0],
        "centre": head.transform.centre,
        "prototypes": prototypes,
    }
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
    return arrays, {name: getattr(head.transform, name) for name in ("power", "normalise", "blocks")}


class Classifier(nn.Module):
    weight: Tensor
    bias: Tensor
    prototypes: Tensor
    hidden: Tensor | None
    centre: Tensor | None

    def __init__(self, encoder: Encoder, arrays: Mapping[str, np.ndarray], transform: Mapping[str, Any]) -> None:
        super().__init__()
        self.describer = Describer(encoder, middle=len(transform["blocks"]) > 1)
        self.transform: dict[str, Any] = dict(transform, blocks=tuple(transform["blocks"]))
        for name in ("weight", "bias", "prototypes", "hidden", "centre"):
            self.register_buffer(
                name, torch.as_tensor(arrays[name], device=encoder.runtime.device) if name in arrays else None
            )
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [image, side, side, 3] to probabilities [image, class] and familiarity [image]."""
        features, hidden = self.describer(images), None if self.hidden is None else self.hidden[None]
        head = Head(self.weight[None], self.bias[None], Transform(self.centre, **self.transform), hidden)
        return head(features[None])[0].softmax(1), familiarity(features[:, : self.prototypes.shape[1]], self.prototypes)
