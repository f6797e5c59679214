"""Every method, recipe and stage on the mock GPU: with graphs, without them, and beside the CPU."""

from unittest import mock

import numpy as np
import pytest
import torch

import fslcli
from fslcli.data.sampling import bank
from fslcli.engine.evaluation import Evaluation
from fslcli.methods import METHODS
from fslcli.recipes import RECIPES
from fslcli.store.file import File
from tests.conftest import TINY, quick
from tests.mock_gpu import MockGpu
from tests.runtime import launches

pytestmark = pytest.mark.usefixtures("made_up_names")

LONGER = {"ft.epochs": 3, "student.steps": 4}
"""Enough steps for a capture in the first episode or the second, and replays after it."""


def scores_of(lab, method, device, extra=None, episodes=2, precision="float32"):
    """The last `episodes` score tensors of a run. Any before them are a teacher's."""
    settings = {key: LONGER.get(key, value) for key, value in quick(method).items()}
    with mock.patch.object(
        Evaluation, "outcome", autospec=True, side_effect=Evaluation.outcome
    ) as outcome:
        fslcli.adapt(
            lab.features,
            method=method,
            way=3,
            shot=2,
            episodes=episodes,
            settings=settings | (extra or {}),
            device=device,
            precision=precision,
            force=True,
        )
    return torch.cat([call.args[-1].cpu() for call in outcome.call_args_list])[-episodes:]


VARIANTS = [
    *((name, {}) for name in METHODS),
    ("firth", {"lp.head": "mlp"}),
    ("lpftfb", {"lp.head": "mlp", "calibrate": True}),
    ("felmi", {"student.decay": True, "mixup.features": "frozen"}),
    ("felmi", {"mixup.features": "live"}),
]


@pytest.mark.parametrize(("method", "extra"), VARIANTS, ids=str)
def test_a_method_gives_the_cpus_scores_and_the_same_with_graphs(lab, method, extra, monkeypatch):
    with MockGpu() as gpu:
        replayed = scores_of(lab, method, "cuda", extra)
    assert gpu.launches and bool(gpu.replays) == METHODS[method].fine_tunes
    torch.testing.assert_close(replayed, scores_of(lab, method, "cpu", extra), atol=2e-3, rtol=1e-3)
    if METHODS[method].fine_tunes:
        monkeypatch.setenv("FSL_CUDA_GRAPHS", "0")
        with MockGpu() as gpu:
            eager = scores_of(lab, method, "cuda", extra)
        assert torch.equal(replayed, eager) and not gpu.captures


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_reduced_precision_replays_with_images_on_the_host(lab, precision, monkeypatch):
    monkeypatch.setattr(bank, "DEVICE_SHARE", 0)
    with MockGpu() as gpu:
        replayed = scores_of(lab, "felmi", "cuda", precision=precision)
        monkeypatch.setenv("FSL_CUDA_GRAPHS", "0")
        assert gpu.replays
        assert torch.equal(replayed, scores_of(lab, "felmi", "cuda", precision=precision))


@pytest.mark.parametrize(
    ("recipe", "extra"),
    [*((name, {}) for name in RECIPES), ("ce", {"optimizer": "muon", "turn_share": 0.5})],
    ids=str,
)
def test_a_recipe_trains_the_same_weights_with_graphs(lab, recipe, extra, monkeypatch):
    settings = TINY | extra | {"batch": 4, "epoch_images": 12, "schedule": "triangle"}
    if recipe == "protonet":
        settings |= {"way": 2, "shot": 1}
    if recipe == "s2m2":
        settings |= {"mixup_batch": 4, "mixup_share": 0.5, "epoch_images": 60}
    else:
        settings |= {"distill.generations": 1}
    fingerprints, replays = [], []
    for switch in "01":
        monkeypatch.setenv("FSL_CUDA_GRAPHS", switch)
        with MockGpu() as gpu:
            path = fslcli.pretrain(
                lab.data, recipe=recipe, epochs=2, settings=settings, device="cuda", force=True
            )
        fingerprints.append(File(path).fingerprint)
        replays.append(gpu.replays)
    assert fingerprints[0] == fingerprints[1] and replays[0] == 0 < replays[1]


def test_extraction_gives_the_cpus_features(lab):
    options = {"dataset": lab.data, "settings": {"views": 3}}
    with MockGpu():
        features = File(fslcli.extract_features(lab.backbone, device="cuda", **options))
    expected = File(fslcli.extract_features(lab.backbone, **options)).read("novel/features")
    assert features.provenance["device"] == "mock GPU"
    np.testing.assert_allclose(features.read("novel/features"), expected, atol=1e-4)


@pytest.mark.parametrize(("method", "pool"), [("auto", None), ("auto", "new"), ("lpftfb", None)])
def test_a_classifier_is_fitted_and_predicts_as_on_the_cpu(lab, photos, method, pool):
    def predictions(device):
        options = {"method": method, "settings": quick(method), "device": device}
        classifier = fslcli.adapt(lab.backbone, support=photos, unlabeled=pool, **options)
        return list(fslcli.predict(classifier, photos.parent / "new", device=device))

    with MockGpu():
        on_gpu = predictions("cuda")
    for ours, expected in zip(on_gpu, predictions("cpu"), strict=True):
        assert ours.label == expected.label
        assert ours.probability == pytest.approx(expected.probability, abs=2e-3)


@pytest.mark.parametrize(("method", "tolerance"), [("lpftfb", 0), ("dc", 1e-3)])
def test_an_episodes_scores_do_not_depend_on_its_chunk(lab, method, tolerance):
    with MockGpu():
        alone, among_others = (scores_of(lab, method, "cuda", episodes=count) for count in (1, 3))
    torch.testing.assert_close(alone[0], among_others[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize(("method", "short"), [("lpftfb", {"lp.epochs": 100}), ("dc", {})])
def test_episodes_that_are_fitted_together_take_a_tenth_of_the_launches(method, short):
    alone, together = (launches.count(method, 1, count, 1, **short) for count in (1, 32))
    assert together < alone / 10
