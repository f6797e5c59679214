"""A module's weights to and from the arrays of a file."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from fslcli.errors import UserError, short_list
from fslcli.models.quantised import dequantise


def weights_of(module: nn.Module) -> dict[str, np.ndarray]:
    return {
        name: tensor.cpu().numpy().copy(order="C") for name, tensor in module.state_dict().items()
    }


def load_weights(module: nn.Module, stored: Mapping[str, np.ndarray], title: str) -> None:
    """Tensors on the meta device take over the arrays' memory, and others get a copy."""
    weights, expected = dequantise(stored), module.state_dict()
    problems = [
        f"{name} is missing"
        for name in expected
        if name not in weights and "num_batches_tracked" not in name
    ]
    problems += [f"{name} is not part of it" for name in weights if name not in expected]
    problems += [
        f"{name} has the shape {weights[name].shape}, not {tuple(tensor.shape)}"
        for name, tensor in expected.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    if problems:
        raise UserError(f"The weights do not fit {title}: {short_list(problems, 3)}.")
    given = {
        name: torch.from_numpy(array).to(expected[name].dtype) for name, array in weights.items()
    }
    empty = {name: given.pop(name) for name, tensor in expected.items() if tensor.is_meta}
    module.load_state_dict(empty, strict=False, assign=True)
    module.load_state_dict(given, strict=False)
