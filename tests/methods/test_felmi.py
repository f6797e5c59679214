import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fslcli.methods import felmi
from fslcli.methods.labelhalluc import support_copies
from fslcli.settings.methods import Mixup
from tests.fine_tuning import SMALL, SPEC, tuner_for
from tests.synthetic import image_task, method_settings, random_encoder


@pytest.fixture(scope="module")
def encoder():
    return random_encoder(**SPEC)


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
        {"mixup.kinds": "novel"},
        {"mixup.kinds": "base"},
        {"mixup.hard": False},
        {"mixup.count": 5},
        {"mixup.pairing": "within"},
        {"mixup.pairing": "random"},
        {"mixup.alpha": 4},
        {"mixup.base_weight": "beta"},
        {"mixup.base_high": 1},
        {"mixup.anchors": 3},
        {"mixup.features": "frozen"},
    ],
    ids=str,
)
def test_each_felmi_choice_changes_the_student(encoder, change):
    task = image_task(encoder, 3, 2, 30)
    assert not torch.equal(
        *(
            tuner_for("felmi", encoder, **SMALL, **given)[0].fit(task).weight
            for given in ({}, change)
        )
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
        felmi.choose_mixes(task, rows, logits, Mixup(count=200, anchors=4, hard=is_hard))
        for is_hard in (True, False)
    )
    assert 0.4 < (margins(any_half) <= margins(hard).max()).float().mean() < 0.6
    assert set(hard.anchors) == set(
        torch.distributions.Categorical(logits=logits).entropy().argsort()[:4].tolist()
    )
    assert hard.shares[:, 12:].sum(1).max() <= 0.2
    torch.testing.assert_close(
        hard.labels, hard.shares @ torch.cat([task.one_hot[rows], logits[hard.anchors].softmax(1)])
    )
