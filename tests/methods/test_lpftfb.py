import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import cosine_similarity

from fslcli.methods import cosine
from tests import oracles
from tests.fine_tuning import SPEC, assert_same_steps, tuner_for
from tests.synthetic import image_task, random_encoder


@pytest.mark.parametrize("name", ["resnet12", "wrn28"])
@pytest.mark.parametrize(
    ("method", "head"),
    [("lpftfb", "cosine"), ("lpftfb", "mlp"), ("lpft", "cosine"), ("finetune", "cosine")],
)
def test_lpftfb_takes_the_plain_loops_steps(method, head, name):
    encoder = random_encoder(**SPEC | {"name": name, "width": 0.05, "dropout": True})
    epochs = {} if method == "finetune" else {"epochs": 4}
    tuner, settings = tuner_for(
        method,
        encoder,
        lp={"head": head, **epochs},
        ft={"epochs": 2, "lr": 0.01, "momentum": 0.9 if method == "lpft" else 0},
    )
    task = image_task(encoder, 3, 2, 8)
    ours = tuner.fit(task)

    network, labels = oracles.network(encoder.spec, encoder.weights()), torch.tensor(task.classes)
    pictures = oracles.Pictures(task.images[0].numpy(), labels, oracles.transform(encoder.spec))
    images = torch.stack([pictures[row][0] for row in range(6)])
    start = cosine.initial_probe(task, settings.lp)
    theirs = oracles.CosineHead(
        encoder.dimension, 3, start.direction[0], None if head == "cosine" else start.hidden[0]
    )
    oracles.linear_probe(
        theirs,
        network(images).detach(),
        labels,
        cosine.epoch_orders(task, settings.lp),
        settings.lp,
    )
    orders = torch.tensor(task.rng.generator("fine-tuning").random((2, 6)).argsort(1))
    tuned = oracles.fine_tune(network, theirs, images, labels, orders, settings.ft)

    assert_same_steps(tuner.student.weights(), tuned, encoder.weights())
    torch.testing.assert_close(
        ours(tuner.objective.embed(task.images[0])[None])[0],
        theirs(tuned(images)),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.parametrize("head", ["cosine", "mlp"])
def test_fast_finetune_starts_from_the_class_means(head):
    encoder = random_encoder(**SPEC)
    tuner, _ = tuner_for("finetune", encoder, preset="fast", lp={"head": head}, ft={"epochs": 0})
    task = image_task(encoder, 3, 2, 8)
    ours, features = tuner.fit(task), task.support[0].numpy()
    if head == "mlp":
        features = (features @ ours.hidden[0].numpy().T).clip(min=0)
    means = oracles.l2_normalize(features).reshape(3, 2, -1).mean(1)
    np.testing.assert_allclose(
        ours(task.support)[0], 10 * cosine_similarity(features, means), atol=1e-4
    )
