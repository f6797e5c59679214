"""One episode's features before and after fine-tuning, for plotting."""

from collections.abc import Callable

import numpy as np
import torch

from fslcli.engine.evaluation import Evaluation
from fslcli.engine.fine_tuning import FineTunedNetwork

MAX_MIXES = 200

Features = tuple[np.ndarray, np.ndarray, np.ndarray]
"""[sample, feature] of the support set, the queries, and any mixes that the method trained on."""


@torch.no_grad()
def before_and_after(
    evaluation: Evaluation, episode: int, advance: Callable[[float], None]
) -> tuple[Features, Features]:
    episodes, task = evaluation.draw(range(episode, episode + 1))
    network = evaluation.fit(task, advance)
    assert isinstance(network, FineTunedNetwork)
    support = evaluation.tasks.samples(episodes.support)
    query = evaluation.tasks.samples(episodes.query)
    tuned_support = network.features(support)[0]
    mixes, tuned_mixes = network.objective.mixed_features(task, tuned_support)
    thinned = slice(None, None, max(1, -(-len(mixes) // MAX_MIXES)))

    def on_host(support: torch.Tensor, query: torch.Tensor, mixes: torch.Tensor) -> Features:
        return support.cpu().numpy(), query.cpu().numpy(), mixes[thinned].cpu().numpy()

    before = on_host(support.features[0], query.features[0], mixes)
    return before, on_host(tuned_support, network.features(query)[0], tuned_mixes)
