import pytest
import torch

from fslcli.engine import calibration


def test_calibration_finds_the_true_sharpness_and_never_certainty():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4000, 4, generator=generator)
    assert calibration.fit_inverse_temperature(
        logits, torch.multinomial((3 * logits).softmax(1), 1, generator=generator)[:, 0]
    ) == pytest.approx(3, rel=0.07)
    assert (
        calibration.fit_inverse_temperature(torch.eye(2), torch.arange(2)) * torch.eye(2)
    ).softmax(1).max() == pytest.approx(0.75, abs=0.01)
