import pytest
import torch

from fslcli.methods import cosine
from fslcli.settings.methods import LinearProbing
from tests import oracles
from tests.synthetic import make_task


@pytest.mark.parametrize(
    ("episodes", "sizes", "dimension", "options"),
    [
        (40, [1] * 5, 64, {"epochs": 300, "firth": 1}),  # along the episodes
        (40, [5] * 5, 64, {"epochs": 20}),
        (2, [5] * 5, 64, {"epochs": 20, "firth": 3}),  # by matrix products
        (2, [7, 1, 4], 6, {"epochs": 20, "firth": -0.1, "lr": 0.1}),  # more samples than features
        (2, [2, 2], 16, {"epochs": 20, "momentum": 0}),
        (1, [1] * 201, 8, {"epochs": 1}),  # the larger scale
        (3, [2] * 3, 24, {"epochs": 40, "firth": 1, "head": "mlp", "weight_decay": 0.05}),
    ],
)
def test_cosine_probe_takes_autograds_steps(episodes, sizes, dimension, options):
    task, settings = make_task(episodes, sizes, dimension), LinearProbing(**options)
    start, logits = (
        cosine.initial_probe(task, settings),
        cosine.train(task, settings).head()(task.query),
    )
    for episode in {0, episodes - 1}:
        hidden = None if start.hidden is None else start.hidden[episode]
        head = oracles.CosineHead(dimension, len(sizes), start.direction[episode], hidden)
        orders = cosine.epoch_orders(task, settings)
        oracles.linear_probe(
            head, task.support[episode], torch.tensor(task.classes), orders, settings
        )
        torch.testing.assert_close(logits[episode], head(task.query[episode]), atol=2e-4, rtol=1e-3)
