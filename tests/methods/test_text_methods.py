"""Tip-Adapter and GDA against their papers' formulas, and class names through the commands."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

import fslcli
from fslcli.engine.task import Names
from fslcli.methods import gda, tip_adapter
from fslcli.models.text import TextEncoder
from fslcli.settings.auto import GdaSettings, TipAdapterSettings
from fslcli.store.file import File
from tests import joint
from tests.conftest import write_classes
from tests.synthetic import make_task


def named_task(sizes):
    task, columns = make_task(2, sizes, 12), slice(4, 12)
    for features in (task.support, task.query):
        features[..., columns] = F.normalize(features[..., columns], dim=2)
    texts = F.normalize(torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0)), dim=2)
    arrays = [tensor[1].double().numpy()[:, -8:] for tensor in (task.support, task.query, texts)]
    return replace(task, names=Names(texts, columns, 100.0)), *arrays


def test_tip_adapter_is_a_loop_over_the_cache():
    task, support, query, texts = named_task([2, 2, 2])
    expected = 100 * query @ texts.T
    for key, label in zip(support, task.classes, strict=True):
        expected[:, label] += 3 * np.exp(-2 * (1 - query @ key))
    cache = tip_adapter.fit(task, TipAdapterSettings(alpha=3, beta=2))
    scores = cache.scores(SimpleNamespace(features=task.query))
    np.testing.assert_allclose(scores[1], expected, atol=1e-3)


def test_gda_is_the_papers_estimator():
    task, support, query, texts = named_task([4, 4, 4])
    means = support.reshape(3, 4, 8).mean(1)
    covariance = np.cov((support - means[task.classes]).T)
    precision = 8 * np.linalg.pinv(11 * covariance + covariance.trace() * np.eye(8))
    discriminant = query @ precision @ means.T - np.diag(means @ precision @ means.T) / 2
    scores = gda.fit(task, GdaSettings(alpha=2))(task.query)
    np.testing.assert_allclose(scores[1], 100 * query @ texts.T + 2 * discriminant, atol=1e-2)


def test_gda_follows_single_images_when_they_outweigh_the_names():
    task, support, query, _ = named_task([1, 1, 1])
    predicted = gda.fit(task, GdaSettings(alpha=1e4))(task.query)[1].argmax(1)
    assert np.array_equal(predicted, (query @ support.T).argmax(1))


def test_a_class_without_words_gets_the_mean_score_of_the_names():
    task, _, query, texts = named_task([1, 1, 1])
    task.names.embeddings[:, 2] = 0
    scores = gda.fit(task, GdaSettings(alpha=0))(task.query)[1]
    np.testing.assert_allclose(scores[:, 2], 100 * (query @ texts[:2].T).mean(1), atol=1e-3)


def test_they_need_a_text_tower(lab, fsl):
    fsl("adapt", lab.features, "--method", "gda", "--episodes", 2).refused("--backbone clip")


def test_names_and_descriptions_reach_the_text_tower(tmp_path, monkeypatch, fsl):
    joint.write_checkpoint(tmp_path), joint.stand_in(monkeypatch, tmp_path)
    texts, embed = [], TextEncoder.embed
    monkeypatch.setattr(
        TextEncoder, "embed", lambda *given: texts.extend(given[1]) or embed(*given)
    )
    photos = write_classes(tmp_path / "photos", ["017.SeaLake", "007", "8"], 2)
    Path("words.csv").write_text("Class;Description\n7;a red, round fruit\n8;\nother;a cat\n")
    flags = "adapt", "--backbone", "test_vit+clip", "--support", photos

    made = fsl(*flags, "--descriptions", "words.csv")
    assert "descriptions for 1 of 3" in made.err
    assert [text for text in texts if text.startswith("a photo of a")] == [
        "a photo of a a red, round fruit.",
        "a photo of a sea lake.",
    ]
    assert fsl(*flags).path != made.path
    texts.clear()
    assert len(list(fslcli.predict(made.path, photos))) == 6 and not texts
    more = write_classes(tmp_path / "more", ["River"], 1, first_label=9)
    Path("more.csv").write_text("class,description\n8,a pear\n")
    grown = fslcli.adapt(made.path, support=more, descriptions="more.csv", workspace="elsewhere")
    assert {"river", "sea lake", "a red, round fruit", "a pear"} <= set(texts)
    assert File(grown).shapes["head/weight"][0] == 4

    methods = ["auto", "tip-adapter", "gda"]
    shape = {"way": 3, "shot": 1, "queries": 1, "episodes": 2}
    table = fslcli.benchmark(backbone="test_vit+clip", dataset=photos, method=methods, **shape)
    assert len(table.rows) == 3 and len(table.differences) == 3
    Path("words.csv").write_text("class,description\nsea-lakes,water\n")
    fsl(*flags, "--descriptions", "words.csv").refused("sea-lakes")
