import numpy as np
import pytest

from fslcli.errors import UserError
from fslcli.models.quantised import dequantise, quantise


def test_each_value_is_within_half_a_step_of_its_own_row():
    matrix = np.random.default_rng(0).normal(size=(256, 256)) * np.logspace(-6, 3, 256)[:, None]
    matrix[7] = 0
    weights = {"large": matrix.astype(np.float32), "small": np.full((4, 4), 0.1, np.float32)}
    stored = quantise(weights)
    restored = dequantise(stored)
    assert stored["large"].dtype == np.int8 and restored.keys() == weights.keys()
    half_steps = np.abs(matrix).max(1, keepdims=True) / 254
    assert (np.abs(restored["large"] - matrix) <= 1.001 * half_steps).all()
    assert np.array_equal(restored["small"], weights["small"])


def test_scales_of_another_shape_are_refused():
    with pytest.raises(UserError, match="scales of w"):
        dequantise({"w": np.ones((2, 3), np.int8), "w.row_scale": np.ones(3, np.float32)})
