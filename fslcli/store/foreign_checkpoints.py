"""The weights in another tool's checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fslcli.errors import UserError
from fslcli.store.foreign import CHECKPOINTS, FEATURE_KEYS, ForeignFile

_STATE_KEYS = ("model", "state", "state_dict", "model_state_dict")
_PAPER_PREFIXES = ("module.", "feature.")
_WRAPPERS = ("module.", "_orig_mod.", "model.", "net.", "backbone.")
"""What DataParallel, torch.compile and Lightning modules put before every name."""
_PAPER_HEADS = ("classifier", "rot_classifier", "eq_head", "inv_head", "linear")

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    """With any heads."""
    hints: list[str]
    """What the checkpoint and its file name call the architecture. They may be wrong."""
    preprocessing: dict[str, Any]
    """What timm's training script was told, by the names of our settings."""


@dataclass(frozen=True)
class PaperNetwork:
    """The backbone in a checkpoint of RFS, SKD, IER or S2M2."""

    weights: Weights
    name: str
    width: float
    recipe: str


def holds_features(source: ForeignFile) -> bool:
    """Whether a torch or safetensors file has features, and not the weights of a network."""
    loaded = source.content
    if not isinstance(loaded, dict):
        return True
    return any(key in loaded for key in FEATURE_KEYS) or not any(
        key in _STATE_KEYS or str(key).endswith(".weight") for key in loaded
    )


def read_checkpoint(source: ForeignFile) -> Checkpoint:
    import torch

    content = source.content if isinstance(source.content, dict) else {}
    state = next((content[key] for key in _STATE_KEYS if key in content), content)
    if not (isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))):
        raise UserError(
            f"{source.path} has no weights, by themselves or under "
            f"{' or '.join(map(repr, _STATE_KEYS))}. Expected {CHECKPOINTS}."
        )
    weights = {}
    for name, tensor in state.items():
        try:
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            weights[str(name)] = tensor.detach().numpy()
        except (TypeError, RuntimeError):
            raise UserError(f"{source.path}: {name} is sparse, quantised or empty.") from None
    while wrapper := next((w for w in _WRAPPERS if all(n.startswith(w) for n in weights)), None):
        weights = {name.removeprefix(wrapper): array for name, array in weights.items()}

    # The training scripts of timm and torchvision store their flags.
    flags = getattr(content.get("args"), "__dict__", {})
    names = content.get("arch"), flags.get("model"), re.split(r"[-.]", source.path.name)[0]
    hints = [name for name in dict.fromkeys(map(str, filter(None, names))) if name.isascii()]
    stated = {"size": flags.get("img_size"), "mean": flags.get("mean"), "std": flags.get("std")}
    return Checkpoint(weights, hints, {key: value for key, value in stated.items() if value})


def paper_network(checkpoint: Checkpoint) -> PaperNetwork | None:
    weights, heads = {}, set()
    for name, array in checkpoint.weights.items():
        while name.startswith(_PAPER_PREFIXES):
            name = name.partition(".")[2]
        if (owner := name.partition(".")[0]) in _PAPER_HEADS:
            heads.add(owner)
        else:
            weights[name] = array

    def has(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in weights)

    def width(first_convolution: str, full_width: int) -> float:
        return len(weights[first_convolution]) / full_width if first_convolution in weights else 1

    if has("block1.layer.0."):
        return PaperNetwork(weights, "wrn28", width("block1.layer.0.conv1.weight", 160), "s2m2")
    if has("layer1.0.") and not has("conv1."):  # Other ResNets have a stem before their blocks.
        recipe = "ier" if "eq_head" in heads else "skd" if "rot_classifier" in heads else "ce"
        return PaperNetwork(weights, "resnet12", width("layer1.0.conv1.weight", 64), recipe)
    return None


def check_finite_weights(weights: Mapping[str, np.ndarray]) -> None:
    for name, array in weights.items():
        if not np.isfinite(array).all():
            raise UserError(f"{name} holds NaN or infinite values.")
