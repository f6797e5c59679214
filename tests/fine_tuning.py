"""What the tests of fine-tuning share."""

import numpy as np

from fslcli.engine.fine_tuning import FineTuner
from fslcli.methods import METHODS
from tests.synthetic import method_settings

SPEC = {"name": "resnet12", "width": 0.125, "size": 16, "dropout": False}
SMALL = {"student": {"steps": 3, "base_batch": 6, "support_batch": 12}}
CACHED_STUDENT = {"student.cache": True, "student.frozen_share": 0.5}
"""A student whose frozen layers' activations are cached, as on large networks."""


def tuner_for(method, encoder, **overrides):
    settings = method_settings(method, way=3, shot=2, size=16, **overrides)
    return FineTuner(METHODS[method].load(), encoder, 3, settings), settings


def assert_same_steps(ours, theirs, before):
    """Compare the weights' changes by norm, since rounding can flip a maximum in pooling."""
    moved = 0
    for name, start in before.items():
        expected = theirs.state_dict()[name].numpy() - start
        assert np.linalg.norm(ours[name] - start - expected) <= 1e-6 + 0.02 * np.linalg.norm(
            expected
        ), name
        moved += expected.any()
    assert moved > 5
