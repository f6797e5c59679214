import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fslcli.data.augment import augment
from fslcli.data.decode import to_square
from fslcli.engine.fine_tuning import FineTuner
from fslcli.errors import UserError
from fslcli.methods import METHODS, cosine, felmi
from fslcli.methods.labelhalluc import support_copies
from fslcli.runtime.device import Runtime
from fslcli.settings.methods import Mixup
from tests import oracles
from tests.synthetic import image_task, method_settings, random_encoder, random_images

SPEC = {"name": "resnet12", "width": 0.125, "size": 16, "dropout": False}


SMALL = {"student": {"steps": 3, "base_batch": 6, "support_batch": 12}}


@pytest.fixture(scope="module")
def encoder():
    return random_encoder(**SPEC)


def tuner_for(method, encoder, **overrides):
    settings = method_settings(method, way=3, shot=2, size=16, **overrides)
    return FineTuner(METHODS[method].load(), encoder, 3, settings), settings


def assert_same_steps(ours, theirs, before):
    """Compare the changes, which are far smaller than the weights, by norm: rounding can flip a maximum in pooling."""
    moved = 0
    for name, start in before.items():
        expected = theirs.state_dict()[name].numpy() - start
        assert np.linalg.norm(ours[name] - start - expected) <= 1e-6 + 0.02 * np.linalg.norm(
            expected
        ), name
        moved += expected.any()
    assert moved > 5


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
        ft={"epochs": 2, "lr": 0.01, "momentum": 0.9 * (method == "lpft")},
    )
    task = image_task(encoder, 3, 2, 8)
    ours = tuner.fit(task)

    network, labels = oracles.network(encoder.spec, encoder.weights()), torch.tensor(task.classes)
    images = torch.stack(
        [
            oracles.Pictures(task.images[0].numpy(), labels, oracles.transform(encoder.spec))[row][
                0
            ]
            for row in range(6)
        ]
    )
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


@pytest.mark.parametrize("method", ["labelhalluc", "felmi"])
def test_hallucination_takes_the_plain_loops_steps(method, encoder):
    tuner, settings = tuner_for(
        method,
        encoder,
        **SMALL,
        **({"mixup": {"count": 9, "anchors": 2, "weight": 2}} if method == "felmi" else {}),
    )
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


def test_felmi_without_its_additions_is_label_hallucination(encoder):
    task = image_task(encoder, 3, 2, 30)
    off = {"filter.enabled": False, "mixup.kinds": "none", "student.support_weight": 1}
    bare = tuner_for("felmi", encoder, **SMALL, **off)[0].fit(task)
    assert torch.equal(bare.weight, tuner_for("labelhalluc", encoder, **SMALL)[0].fit(task).weight)


@pytest.mark.parametrize(
    "change",
    [
        {"filter.threshold": 0.01},
        {"student.from_teacher": True},
        {"student.decay": True},
        {"student.frozen_share": 0.5},
        {"student.support_batch": 4},
        *(
            {f"mixup.{key}": value}
            for key, value in [("kinds", "novel"), ("kinds", "base"), ("hard", False), ("count", 5)]
        ),
        *(
            {f"mixup.{key}": value}
            for key, value in [("pairing", "within"), ("pairing", "random"), ("alpha", 4)]
        ),
        *(
            {f"mixup.{key}": value}
            for key, value in [("base_weight", "beta"), ("base_high", 1), ("anchors", 3)]
        ),
        {"mixup.features": "frozen"},
    ],
    ids=str,
)
def test_each_felmi_choice_changes_the_student(encoder, change):
    task = image_task(encoder, 3, 2, 30)
    assert not torch.equal(
        *(tuner_for("felmi", encoder, **SMALL, **each)[0].fit(task).weight for each in ({}, change))
    )


@given(st.lists(st.integers(2, 5), min_size=2, max_size=5), st.integers(0, 99))
def test_partners_follow_the_pairing(sizes, seed):
    random = np.random.default_rng(seed)
    classes = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    first = np.tile(np.arange(len(classes)), 400)
    same = classes[:, None] == classes
    for pairing, allowed in {"across": ~same, "within": same, "random": same | ~same}.items():
        seen = np.zeros_like(same)
        seen[first, felmi._partners(first, classes, pairing, random)] = True
        assert np.array_equal(seen, allowed & ~np.eye(len(classes), dtype=bool))


def test_hard_mixes_have_the_smallest_margins_and_the_surest_anchors(encoder):
    task = image_task(encoder, 3, 2, 30)
    logits, rows = (
        task.teacher(task.base.features[None])[0],
        support_copies(task, method_settings("felmi", **SMALL)),
    )

    def margins(mixes):
        top = (
            task.teacher((mixes.shares @ mixes.features)[None])[0]
            .softmax(1)
            .sort(descending=True)
            .values
        )
        return top[:, 0] - top[:, 1]

    hard, any_half = (
        felmi.choose_mixes(task, rows, logits, Mixup(count=200, anchors=4, hard=each))
        for each in (True, False)
    )
    assert 0.4 < (margins(any_half) <= margins(hard).max()).float().mean() < 0.6
    assert set(hard.anchors) == set(
        torch.distributions.Categorical(logits=logits).entropy().argsort()[:4].tolist()
    )
    assert hard.shares[:, 12:].sum(1).max() <= 0.2
    torch.testing.assert_close(
        hard.labels, hard.shares @ torch.cat([task.one_hot[rows], logits[hard.anchors].softmax(1)])
    )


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
    for each in (encoder, random_encoder(Runtime(torch.device("cpu"), dtype), **SPEC)):
        tuner, _ = tuner_for("lpftfb", each, lp={"epochs": 3}, ft={"epochs": 1})
        tuner.fit(image_task(encoder, 3, 2, 8))
        changes.append(
            torch.cat(
                [
                    (new - old).flatten()
                    for new, old in zip(tuner.student.parameters(), each.parameters(), strict=True)
                ]
            )
        )
    assert changes[1].dtype == torch.float32
    assert torch.cosine_similarity(*changes, dim=0) > 0.8


def test_images_on_the_host_give_the_same_student(encoder):
    heads = (
        tuner_for("felmi", encoder, **SMALL)[0].fit(image_task(encoder, 3, 2, 30, resident=each))
        for each in (True, False)
    )
    assert torch.equal(*(head.weight for head in heads))


@pytest.mark.parametrize("method", ["labelhalluc", "felmi"])
@pytest.mark.parametrize("side", [8, 24])
def test_base_and_support_images_stored_at_different_sizes_share_a_batch(encoder, method, side):
    stored = random_images(6, side)
    enlarged = encoder.resized(torch.from_numpy(stored))
    expected = np.stack([to_square(Image.fromarray(each), 16, "squash") for each in stored])
    assert np.abs(enlarged.numpy().astype(int) - expected).mean() < 1
    tasks = (
        replace(image_task(encoder, 3, 2, 30), images=each[None])
        for each in (torch.from_numpy(stored), enlarged)
    )
    assert torch.equal(*(tuner_for(method, encoder, **SMALL)[0].fit(task).weight for task in tasks))


def test_divergence_names_the_episode_and_the_setting(encoder):
    with pytest.raises(UserError, match=r"episode 7.*student\.lr"):
        tuner_for("labelhalluc", encoder, **SMALL, **{"student.lr": 1e6})[0].fit(
            image_task(encoder, 3, 2, 30, episode=7)
        )
