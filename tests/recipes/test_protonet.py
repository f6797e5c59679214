import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fslcli.errors import UserError
from fslcli.recipes.protonet import Protonet
from fslcli.runtime import distributed
from fslcli.settings.pretraining import resolve_pretraining
from tests import oracles
from tests.recipes.test_loop import IMAGES, LABELS, STILL, finish, training_for


def test_protonet_takes_the_plain_loops_steps(monkeypatch):
    training = training_for(
        "protonet",
        way=3,
        shot=2,
        batch=14,
        decay_after=[],
        augment=STILL,
        **{"backbone.width": 0.25},
    )
    spec, before, episodes = training.settings.backbone, training.encoder.weights(), []
    batch_rows = Protonet.batch_rows

    def recorded(*arguments):
        episodes.extend(rows := batch_rows(*arguments))
        return rows

    monkeypatch.setattr(Protonet, "batch_rows", recorded)
    ours = finish(training)

    network = oracles.network(spec, before).train()
    pictures = oracles.Pictures(IMAGES, LABELS, oracles.transform(spec))
    optimizer, losses = torch.optim.Adam(network.parameters(), 0.001), []
    for rows in episodes:
        features = network(torch.stack([pictures[row][0] for row in rows]))
        classes, labels = np.unique(LABELS[rows], return_inverse=True)
        prototypes = [features[:6][labels[:6] == label].mean(0) for label in range(len(classes))]
        distances = torch.cdist(features[6:], torch.stack(prototypes)).square()
        losses.append(F.cross_entropy(-distances, torch.tensor(labels[6:])))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    expected = torch.stack(losses).detach().view(2, 2).mean(1).tolist()
    assert [epoch["loss"] for epoch in training.curve] == pytest.approx(expected, rel=0.01)
    for name, array in ours.items():
        if array.ndim == 4:
            change = network.state_dict()[name].numpy() - before[name]
            assert np.linalg.norm(array - before[name] - change) < 0.05 * np.linalg.norm(change)


@pytest.mark.parametrize("processes", [1, 2])
def test_each_process_gets_whole_episodes_whose_queries_are_not_supports(processes, monkeypatch):
    settings = resolve_pretraining("", "paper", {"recipe": "protonet", "way": 4, "shot": 2})
    monkeypatch.setattr(distributed, "world_size", lambda: processes)
    random, way = np.random.default_rng(0), 4 // processes
    labels = random.permutation(np.arange(6).repeat([3, 4, 9, 9, 9, 30]))
    rows = Protonet(None, 6, len(labels), settings).batch_rows(labels, 200, 22, random)
    assert len(np.unique(rows)) == len(labels)
    for rank in range(processes):
        for episode in rows[:, rank::processes]:
            classes, support = labels[episode[:way]], set(episode[: 2 * way])
            assert len(set(classes)) == way and len(support) == 2 * way
            assert np.array_equal(labels[episode], np.resize(classes, len(episode)))
            assert support.isdisjoint(episode[2 * way :])


def test_the_batch_follows_the_episodes_shape_under_either_preset():
    for preset in ("paper", "fast"):
        omniglot = resolve_pretraining("omniglot", preset, {"recipe": "protonet"})
        assert (omniglot.way, omniglot.batch, omniglot.backbone.width) == (60, 600, 1)
        given = {"recipe": "protonet", "way": 30, "shot": 1}
        assert resolve_pretraining("mini", preset, given).batch == 30 * 16


@pytest.mark.parametrize(
    ("settings", "words"), [({"shot": 8}, "smallest base class has 8"), ({"shot": 2}, "needs 12")]
)
def test_an_episode_that_cannot_be_filled_is_refused(settings, words):
    with pytest.raises(UserError, match=words):
        finish(training_for("protonet", **settings))
