import numpy as np
import pytest
import torch

from fslcli.engine.fine_tuning import FineTuner
from fslcli.methods import METHODS
from fslcli.models import pretrained
from fslcli.models.encoder import Encoder
from fslcli.models.multi_layer import MultiLayerFeatures
from tests.synthetic import CPU, image_task, method_settings


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_timm_models_describe_images_and_fine_tune(name, monkeypatch):
    create = pretrained.create
    monkeypatch.setattr(pretrained, "create", lambda spec, download: create(spec, False))
    with CPU.seeded(0):
        encoder = Encoder(pretrained.spec_for(name).model_copy(update={"size": 32}), CPU)
    task, extractor = image_task(encoder, 3, 2, 8), MultiLayerFeatures(encoder)
    assert len(extractor.sizes()) == 4
    torch.testing.assert_close(
        extractor.groups(encoder.clean(task.images[0]))[0][0], task.support[0]
    )
    tuner = FineTuner(
        METHODS["lpftfb"].load(),
        encoder,
        3,
        method_settings("lpftfb", lp={"epochs": 1}, ft={"epochs": 1}),
    )
    tuner.fit(task)
    layers = {
        f"{key}.weight"
        for key, module in encoder.network.named_modules()
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear)
    }
    assert {
        key for key, each in tuner.student.network.named_parameters() if each.requires_grad
    } == layers
    changed = {
        key
        for key, array in tuner.student.weights().items()
        if not np.array_equal(array, encoder.weights()[key])
    }
    assert changed and changed <= layers
