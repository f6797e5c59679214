"""Large matrices as int8 with a scale for each row, at a quarter of their size. No torch."""

from collections.abc import Mapping

import numpy as np

from fslcli.errors import UserError

SCALE_SUFFIX = ".row_scale"
MIN_VALUES = 2**16
"""Smaller matrices would save little, and keep their precision."""


def quantise(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    stored = dict(weights)
    for name, matrix in weights.items():
        if matrix.ndim == 2 and matrix.size >= MIN_VALUES and matrix.dtype == np.float32:
            largest = np.maximum(matrix.max(1), -matrix.min(1))
            scale = np.maximum(largest / 127, np.finfo(np.float32).tiny)
            steps = matrix / scale[:, None]
            stored[name] = np.rint(steps, out=steps).astype(np.int8, order="C")
            stored[name + SCALE_SUFFIX] = scale
    return stored


def dequantise(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Weights without a scale pass as they are."""
    weights = {name: array for name, array in stored.items() if not name.endswith(SCALE_SUFFIX)}
    for name, matrix in weights.items():
        if (scale := stored.get(name + SCALE_SUFFIX)) is not None:
            if matrix.ndim != 2 or scale.shape != matrix.shape[:1]:
                raise UserError(f"The scales of {name} do not fit its rows.")
            weights[name] = matrix * scale[:, None]
    return weights
