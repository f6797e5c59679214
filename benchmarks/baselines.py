"""The baselines beside EasyFSL's, on the same real episodes. It needs the extra `bench`.

python -m benchmarks.baselines FEATURES.h5 [METHOD ...]

Our side runs from file to file. EasyFSL's is given each episode's tensors, already preprocessed
as our method does it, which its own classes leave to the caller.
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from easyfsl.methods import (
    BDCSPN,
    PTMAP,
    TIM,
    FewShotClassifier,
    LaplacianShot,
    PrototypicalNetworks,
)

import fslcli
from fslcli.engine.head import l2_normalize
from fslcli.methods.ptmap import preprocess
from fslcli.runtime.memory import keep_freed_memory
from fslcli.store.file import File

ROUNDS = 3
"""Each side's time is its best of this many."""


class PreprocessedPtMap(PTMAP):
    def compute_features(self, images: torch.Tensor) -> torch.Tensor:
        return images


class AlphaTim(TIM):
    """EasyFSL has no alpha-TIM. This is the loop of its TIM, with alpha-TIM's logits and loss."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(
            fine_tuning_steps=settings["steps"],
            fine_tuning_lr=settings["lr"],
            temperature=settings["temperature"],
        )
        self.alpha = settings["alpha"]

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        return self.temperature * (
            features @ self.prototypes.T - self.prototypes.square().sum(1) / 2
        )

    def entropy(self, probabilities: torch.Tensor) -> torch.Tensor:
        return (1 - (probabilities**self.alpha).sum(-1)) / (self.alpha - 1)

    def forward(self, query_images: torch.Tensor) -> torch.Tensor:
        optimizer = torch.optim.Adam([self.prototypes.requires_grad_()], lr=self.fine_tuning_lr)
        for _ in range(self.fine_tuning_steps):
            probabilities = self.logits(query_images).softmax(1)
            information = self.entropy(probabilities.mean(0)) - self.entropy(probabilities).mean()
            loss = F.cross_entropy(self.logits(self.support_features), self.support_labels)
            optimizer.zero_grad()
            (loss - information).backward()
            optimizer.step()
        return self.logits(query_images).detach()


class Peer(NamedTuple):
    make: Callable[[dict[str, Any]], FewShotClassifier]
    """Takes the settings of our run."""
    our_episodes: int
    episodes: int


PEERS = {
    "protonet": Peer(lambda settings: PrototypicalNetworks(), 10_000, 1000),
    "ptmap": Peer(
        lambda settings: PreprocessedPtMap(fine_tuning_steps=settings["steps"]), 2000, 20
    ),
    "bdcspn": Peer(lambda settings: BDCSPN(), 10_000, 1000),
    "laplacianshot": Peer(lambda settings: LaplacianShot(), 10_000, 300),
    "alpha-tim": Peer(AlphaTim, 100, 4),
}


def peer_inputs(
    method: str, support: torch.Tensor, query: torch.Tensor, centre: torch.Tensor
) -> tuple:
    if method == "protonet":
        return support, query
    if method == "ptmap":
        return preprocess(support[None], 0.5)[0], preprocess(query[None], 0.5)[0]
    if method == "alpha-tim":
        return l2_normalize(support), l2_normalize(query)
    support, query = l2_normalize(support - centre), l2_normalize(query - centre)
    return support, query + support.mean(0) - query.mean(0)


def measure(path: str, method: str, shot: int) -> tuple[float, float, float]:
    """Our seconds an episode, EasyFSL's, and the share of predictions that are the same."""
    make, our_episodes, episodes = PEERS[method]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        results = File(
            fslcli.adapt(path, method=method, shot=shot, episodes=our_episodes, workspace=folder)
        )
        ours = (time.perf_counter() - start) / our_episodes
        rows = {
            name: results.read(name, slice(episodes)) for name in ("support", "query", "predicted")
        }
    file, peer, classes = (
        File(path),
        make(results.settings),
        torch.arange(5).repeat_interleave(shot),
    )
    features, labels = torch.from_numpy(file.read("novel/features")), file.read("novel/labels")
    centre, answers = torch.from_numpy(file.read("base/features")).mean(0), []
    start = time.perf_counter()
    for support, query in zip(rows["support"], rows["query"], strict=True):
        support_features, query_features = peer_inputs(
            method, features[support], features[query], centre
        )
        peer.process_support_set(support_features, classes)
        answers.append(labels[support[::shot]][peer(query_features).argmax(1)])
    theirs = (time.perf_counter() - start) / episodes
    return ours, theirs, float(np.mean(answers == rows["predicted"]))


def compare(path: str, method: str, shot: int) -> str:
    ours, theirs, same = np.min([measure(path, method, shot) for _ in range(ROUNDS)], axis=0)
    return (
        f"| `{method}` | {shot} | {1e3 * ours:.3f} | {1e3 * theirs:.3f} | {theirs / ours:.1f}x | "
        f"{100 * same:.2f}% |"
    )


if __name__ == "__main__":
    keep_freed_memory()
    measure(sys.argv[1], "protonet", 1)  # This pays for the imports.
    print("| Method | Shots | fsl, ms | EasyFSL, ms | Ratio | Same predictions |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in sys.argv[2:] or PEERS:
        for shots in (1, 5):
            print(compare(sys.argv[1], name, shots), flush=True)
