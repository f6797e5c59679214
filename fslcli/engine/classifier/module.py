"""A finished classifier: what its file stores of the head, and the modules that are exported."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fslcli.engine.classifier.cross_validation import ValidatedFit
from fslcli.engine.classifier.decisions import Rule
from fslcli.engine.classifier.numpy_head import uses_middle_layers
from fslcli.engine.classifier.patch_scores import DETECTED_PATCHES, UNUSUAL_PATCHES
from fslcli.engine.classifier.rejection import familiarity
from fslcli.engine.head import LinearHead, Transform, l2_normalize
from fslcli.models.encoder import Encoder
from fslcli.models.multi_layer import FeaturesAndPatches


def head_content(
    result: ValidatedFit, noise: Tensor | None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the transform that `Classifier` takes. The weights include the calibration."""
    head, rejected = result.fit.head, result.fit.rejected
    if rejected is not None:  # The rule for noise then rejects these very photos at any threshold.
        noise = rejected if noise is None else torch.cat([noise, rejected])
    tensors = {
        "weight": result.inverse_temperature * head.weight[0],
        "bias": result.inverse_temperature * head.bias[0],
        "hidden": None if head.hidden is None else head.hidden[0],
        "centre": head.transform.centre,
        "prototypes": result.fit.prototypes,
        "noise": noise,
        "rejected": rejected,
        "ridge": result.fit.ridge,
    }
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
    transform = {name: getattr(head.transform, name) for name in ("power", "normalise", "blocks")}
    return arrays | (result.local.arrays() if result.local else {}), transform


class Head(nn.Module):
    """What `NumpyHead` and `Rule` compute, in operators that every ONNX runtime has."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], transform: Mapping[str, Any], rule: Rule
    ) -> None:
        super().__init__()
        self.tensors = nn.ParameterDict(
            {name: nn.Parameter(torch.tensor(array), False) for name, array in arrays.items()}
        )
        self.transform: dict[str, Any] = dict(transform, blocks=tuple(transform["blocks"]))
        self.rule = rule
        self.uses_middle_layers = uses_middle_layers(arrays)
        self.uses_patches = "patch_weight" in arrays
        self.outputs = ["probabilities", "familiarity", *(["label", "unsure"] if any(rule) else [])]

    def forward(self, features: Tensor, patches: Tensor | None = None) -> tuple[Tensor, ...]:
        get = self.tensors.get
        weight, bias, hidden = (
            self.tensors[name][None] if name in self.tensors else None
            for name in ("weight", "bias", "hidden")
        )
        assert weight is not None and bias is not None
        head = LinearHead(weight, bias, Transform(get("centre"), **self.transform), hidden)
        logits = head(features[None, :, : weight.shape[2]])[0]
        known = familiarity(features, *map(get, ("prototypes", "noise", "rejected", "ridge")))
        if self.uses_patches and patches is not None:
            terms = self._local_terms(patches)
            logits, known = logits + terms[:, :-1], known + terms[:, -1:].flatten()
        probabilities = logits.softmax(1)
        return probabilities, known, *(self._decide(probabilities) if any(self.rule) else ())

    def _local_terms(self, patches: Tensor) -> Tensor:
        stored = {
            name.removeprefix("patch_"): tensor
            for name, tensor in self.tensors.items()
            if name.startswith("patch_")
        }
        whitened = (l2_normalize(patches.flatten(1, 2)) - stored["mean"]) @ stored["whitening"]
        maps = [(whitened.norm(dim=2, keepdim=True), UNUSUAL_PATCHES)]
        if len(stored["detectors"]):
            maps.append((whitened @ stored["detectors"].T, DETECTED_PATCHES))
        scores = [
            values.topk(min(count, values.shape[1]), dim=1).values.mean(1) for values, count in maps
        ]
        return torch.cat(scores, dim=1) @ stored["weight"] + stored["bias"]

    def _decide(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        # OpenCV has only floats, and mistakes the shape of a tensor with one dimension.
        of_label, labels = probabilities.amax(1, True), probabilities.argmax(1, True).float()
        for label, cutoff in reversed(self.rule.cutoffs):
            own = probabilities[:, label : label + 1]
            labels = torch.where(own >= cutoff, torch.full_like(own, label), labels)
            of_label = torch.where(own >= cutoff, own, of_label)
        return labels.long().flatten(), (of_label < (self.rule.min_probability or 0)).flatten()


class Classifier(nn.Module):
    """uint8 [image, side, side, 3] to the outputs of `head`."""

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.extractor = FeaturesAndPatches(encoder, head.uses_middle_layers or head.uses_patches)
        self.head = head.to(encoder.runtime.device)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.head(*self.extractor(images)))
