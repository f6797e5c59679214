import numpy as np
import pytest
import torch

from fslcli.errors import UserError
from fslcli.runtime.device import Runtime
from tests.fine_tuning import SMALL, SPEC, tuner_for
from tests.synthetic import image_task, random_encoder


@pytest.fixture(scope="module")
def encoder():
    return random_encoder(**SPEC)


def test_frozen_layers_keep_their_weights_and_statistics(encoder):
    tuner, _ = tuner_for("labelhalluc", encoder, **SMALL, **{"student.frozen_share": 0.5})
    tuner.fit(image_task(encoder, 3, 2, 30))
    for name, array in tuner.student.weights().items():
        assert np.array_equal(array, encoder.weights()[name]) == name.startswith(
            ("layer1", "layer2")
        ), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reduced_precision_moves_float32_weights_the_same_way(encoder, dtype):
    changes = []
    for pretrained in (encoder, random_encoder(Runtime(torch.device("cpu"), dtype), **SPEC)):
        tuner, _ = tuner_for("lpftfb", pretrained, lp={"epochs": 3}, ft={"epochs": 1})
        tuner.fit(image_task(encoder, 3, 2, 8))
        changes.append(
            torch.cat(
                [
                    (new - old).flatten()
                    for new, old in zip(
                        tuner.student.parameters(), pretrained.parameters(), strict=True
                    )
                ]
            )
        )
    assert changes[1].dtype == torch.float32
    assert torch.cosine_similarity(*changes, dim=0) > 0.8


def test_divergence_names_the_episode_and_the_setting(encoder):
    with pytest.raises(UserError, match=r"episode 7.*student\.lr"):
        tuner_for("labelhalluc", encoder, **SMALL, **{"student.lr": 1e6})[0].fit(
            image_task(encoder, 3, 2, 30, episode=7)
        )
