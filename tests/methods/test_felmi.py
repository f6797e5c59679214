import numpy as np
import pytest
import torch
import torch.nn.functional as F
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
@pytest.mark.parametrize("reading", ["batch", "live"])
def test_each_felmi_choice_changes_the_student(encoder, reading, change):
    task, usual = image_task(encoder, 3, 2, 30), {"mixup.features": reading}
    tuners = (tuner_for("felmi", encoder, **SMALL, **given)[0] for given in (usual, usual | change))
    assert not torch.equal(*(tuner.fit(task).weight for tuner in tuners))


def started(encoder, **settings):
    tuner, _ = tuner_for("felmi", encoder, **SMALL | settings)
    with torch.no_grad():
        return tuner.objective, list(tuner.objective.start(image_task(encoder, 3, 2, 30)).batches)


def test_each_step_pairs_its_own_surest_base_images_and_different_classes(encoder):
    _, batches = started(encoder, mixup={"count": 60, "anchors": 2})
    for batch in batches:
        (first, second), shares = batch.mix_rows.T, batch.mix_shares
        entropies = torch.distributions.Categorical(logits=batch.teacher_logits).entropy()
        assert set(second[:60].tolist()) == set(entropies.argsort()[:2].tolist())
        assert shares[:60, 1].max() <= 0.2 < shares[60:, 1].max()
        assert first.min() >= 6 and second[60:].min() >= 6
        assert (batch.labels[first[60:] - 6] != batch.labels[second[60:] - 6]).all()
    assert not torch.equal(batches[0].mix_shares, batches[1].mix_shares)


def test_pairs_do_not_depend_on_how_many_steps_are_sent_together(encoder, monkeypatch):
    together = started(encoder)[1]
    monkeypatch.setattr(felmi, "MIXES_PER_TRANSFER", 1)
    for one, other in zip(together, started(encoder)[1], strict=True):
        assert torch.equal(one.mix_rows, other.mix_rows)


@pytest.mark.parametrize("pairing", ["across", "within", "random"])
def test_a_batch_of_one_support_image_mixes_it_with_itself(encoder, pairing):
    student = SMALL["student"] | {"support_batch": 1}
    _, batches = started(encoder, student=student, mixup={"kinds": "novel", "pairing": pairing})
    assert all((batch.mix_rows == 6).all() for batch in batches)


def test_a_steps_loss_is_that_of_its_hardest_mixes_of_normalised_features(encoder):
    objective, [batch, *_] = started(encoder, mixup={"count": 9, "anchors": 2, "weight": 2})
    features = torch.randn(18, encoder.dimension, requires_grad=True)
    units = F.normalize(features, dim=1)
    labels = torch.cat([batch.teacher_logits.softmax(1), F.one_hot(batch.labels, 3)])
    by_margin = []
    for (first, second), (one, other) in zip(batch.mix_rows, batch.mix_shares, strict=True):
        logits = objective.head(one * units[first] + other * units[second])
        best, runner_up, _ = logits.softmax(0).sort(descending=True).values.tolist()
        label = one * labels[first] + other * labels[second]
        by_margin.append((best - runner_up, -(label * logits.log_softmax(0)).sum()))
    expected = 2 * sum(loss for _, loss in sorted(by_margin)[:9]) / 9
    ours = objective.extra_loss(features, objective.head(units), batch)
    torch.testing.assert_close(ours, expected)
    gradients = (torch.autograd.grad(x, features, retain_graph=True) for x in (ours, expected))
    torch.testing.assert_close(*gradients)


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
