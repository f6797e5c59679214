import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from fslcli.data.images.decode import to_square
from fslcli.data.sampling.augment import augment
from fslcli.engine.fine_tuning import FineTuner
from fslcli.methods import METHODS
from fslcli.settings.base import build
from fslcli.settings.methods import Context
from tests import oracles
from tests.fine_tuning import SMALL, SPEC, assert_same_steps, tuner_for
from tests.synthetic import image_task, random_encoder, random_images


@pytest.fixture(scope="module")
def encoder():
    return random_encoder(**SPEC)


@pytest.mark.parametrize("method", ["labelhalluc", "felmi"])
def test_hallucination_takes_the_plain_loops_steps(method, encoder):
    mixup = {"mixup": {"count": 9, "anchors": 2, "weight": 2, "features": "live"}}
    tuner, settings = tuner_for(method, encoder, **SMALL, **(mixup if method == "felmi" else {}))
    task = image_task(encoder, 3, 2, 30)
    with torch.no_grad():
        batches = list(tuner.objective.start(task)[1])
    head = copy.deepcopy(tuner.objective.head)
    ours = tuner.fit(task)

    def plain_batches():
        for images, draws, logits, labels, copies, *_ in batches:
            pixels = encoder.normalise(
                augment(encoder.pixels(images), draws, settings.augment, 16)
            ).contiguous()
            # The teacher's labels must be those of the very images in the batch.
            torch.testing.assert_close(
                logits, task.teacher(encoder.embed(images[:6])[None])[0], atol=1e-3, rtol=0
            )
            order = copies.argsort()
            assert torch.equal(images[6:18][order], task.images[0].repeat(2, 1, 1, 1))
            yield pixels[:6], logits, pixels[6:18][order], labels[order], pixels[18:]

    mixes = None
    if method == "felmi":
        weights, pairs = tuner.objective.mixes.shares.topk(2)
        mixes = pairs[:, 0], pairs[:, 1], weights[:, 1], tuner.objective.mixes.labels
    tuned = oracles.hallucinate(
        oracles.network(encoder.spec, encoder.weights()), head, plain_batches(), settings, mixes
    )
    assert_same_steps(tuner.student.weights(), tuned, encoder.weights())
    torch.testing.assert_close(ours.weight[0], head.weight, atol=1e-4, rtol=0)


def test_images_on_the_host_give_the_same_student(encoder):
    heads = (
        tuner_for("felmi", encoder, **SMALL)[0].fit(
            image_task(encoder, 3, 2, 30, resident=resident)
        )
        for resident in (True, False)
    )
    assert torch.equal(*(head.weight for head in heads))


@pytest.mark.parametrize("method", ["labelhalluc", "felmi"])
@pytest.mark.parametrize("side", [8, 24])
def test_base_and_support_images_stored_at_different_sizes_share_a_batch(encoder, method, side):
    stored = random_images(6, side)
    enlarged = encoder.resized(torch.from_numpy(stored))
    expected = np.stack([to_square(Image.fromarray(image), 16, "squash") for image in stored])
    assert np.abs(enlarged.numpy().astype(int) - expected).mean() < 1
    tasks = (
        replace(image_task(encoder, 3, 2, 30), images=images[None])
        for images in (torch.from_numpy(stored), enlarged)
    )
    assert torch.equal(*(tuner_for(method, encoder, **SMALL)[0].fit(task).weight for task in tasks))


@pytest.mark.parametrize("method", ["labelhalluc", "felmi"])
@pytest.mark.parametrize("pretrained_on", ["", "cifar-fs"], ids=["timm", "ours"])
def test_on_a_support_folder_the_student_starts_as_its_teacher(method, pretrained_on, encoder):
    """Without learning it must stay so. Batch statistics alone would move its features."""
    model = METHODS[method].settings_class()
    defaults = model.defaults(
        Context(
            "",
            pretrained_on,
            16,
            3,
            2,
            "fast",
            is_support=True,
            is_small_network=bool(pretrained_on),
        )
    )
    settings = build(model, defaults, SMALL, {"student": {"lr": 1e-12, "head_lr": 1e-12}})
    tuner, task = (
        FineTuner(METHODS[method].load(), encoder, 3, settings),
        image_task(encoder, 3, 2, 9),
    )
    logits = tuner.fit(task)(tuner.objective.embed(task.images[0])[None])
    torch.testing.assert_close(logits, task.teacher(task.support), atol=1e-4, rtol=0)
