"""The baselines beside EasyFSL's, on the same real episodes. It needs the extra `bench`.

python -m benchmarks.baselines FEATURES.h5

Our side runs from file to file. EasyFSL's is given each episode's tensors, already preprocessed
as our method does it, which its own classes leave to the caller.
"""

import contextlib
import io
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch
from easyfsl.methods import BDCSPN, PTMAP, LaplacianShot, PrototypicalNetworks

import fslcli
from fslcli.engine.head import l2_normalize
from fslcli.methods.ptmap import preprocess
from fslcli.runtime.memory import keep_freed_memory
from fslcli.store.file import File

EPISODES, PEER_EPISODES = 10_000, 200


class PreprocessedPtMap(PTMAP):
    def compute_features(self, images: torch.Tensor) -> torch.Tensor:
        return images


PEERS = {
    "protonet": PrototypicalNetworks,
    "ptmap": partial(PreprocessedPtMap, fine_tuning_steps=20),  # As published, and as in ours.
    "bdcspn": BDCSPN,
    "laplacianshot": LaplacianShot,
}


def peer_inputs(
    method: str, support: torch.Tensor, query: torch.Tensor, centre: torch.Tensor
) -> tuple:
    if method == "protonet":
        return support, query
    if method == "ptmap":
        return preprocess(support[None], 0.5)[0], preprocess(query[None], 0.5)[0]
    support, query = l2_normalize(support - centre), l2_normalize(query - centre)
    return support, query + support.mean(0) - query.mean(0)


def compare(path: str, method: str, shot: int) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        results = File(
            fslcli.adapt(path, method=method, shot=shot, episodes=EPISODES, workspace=folder)
        )
        ours = (time.perf_counter() - start) / EPISODES
        rows = {
            name: results.read(name, slice(PEER_EPISODES))
            for name in ("support", "query", "predicted")
        }
    file, peer, classes = File(path), PEERS[method](), torch.arange(5).repeat_interleave(shot)
    features, labels = torch.from_numpy(file.read("novel/features")), file.read("novel/labels")
    centre, answers = torch.from_numpy(file.read("base/features")).mean(0), []
    start = time.perf_counter()
    for support, query in zip(rows["support"], rows["query"], strict=True):
        support_features, query_features = peer_inputs(
            method, features[support], features[query], centre
        )
        peer.process_support_set(support_features, classes)
        answers.append(labels[support[::shot]][peer(query_features).argmax(1)])
    theirs = (time.perf_counter() - start) / PEER_EPISODES
    same = 100 * np.mean(answers == rows["predicted"])
    return (
        f"| `{method}` | {shot} | {1e3 * ours:.3f} | {1e3 * theirs:.3f} | {theirs / ours:.1f}x | "
        f"{same:.2f}% |"
    )


if __name__ == "__main__":
    keep_freed_memory()
    compare(sys.argv[1], "protonet", 1)  # This pays for the imports.
    print(
        "| Method | Shots | fsl, ms | EasyFSL, ms | Ratio | Same predictions "
        "|\n|---|--:|--:|--:|--:|--:|"
    )
    for name in PEERS:
        for shots in (1, 5):
            print(compare(sys.argv[1], name, shots), flush=True)
