"""What int8 costs `auto`: python -m benchmarks.int8 BACKBONE FOLDER ...

Each folder has a folder of at least 6 images for each class. Every arithmetic gets the same support
sets, and the other images are the queries. "Mixed" has float32 support images and int8 queries, as
a classifier that was made on a GPU has on a CPU. Features are kept in the workspace.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fslcli.data.decode import load_square
from fslcli.engine.cross_validation import CrossValidation
from fslcli.engine.onnx_extraction import OnnxExtractor
from fslcli.engine.task_builder import TaskBuilder
from fslcli.pipeline import extractors, graphs
from fslcli.pipeline.features import backbone_of
from fslcli.pipeline.inputs import InputFlags
from fslcli.pipeline.learners import load_learner
from fslcli.pipeline.run import Run
from fslcli.pipeline.settings import resolve_method
from fslcli.settings.backbones import full_name
from fslcli.store.file import digest
from fslcli.store.kinds import FeaturesFile

DRAWS = 20
COLUMNS = {
    "float32": ".1f",
    "int8": "+.2f",
    "mixed": "+.2f",
    "same label, mixed": ".1f",
    "mean change in probability": ".3f",
}


def float_features(run: Run, file: FeaturesFile, paths: list[str]) -> np.ndarray:
    key = digest(file.inputs["backbone"]["fingerprint"], file.read_names("novel/hashes"))
    saved = run.workspace.root / f"float32-{key[:12]}.npy"
    if not saved.exists():
        backbone, info = backbone_of(run.workspace, file), file.backbone
        extractor = OnnxExtractor(graphs.graph_for(backbone), backbone.read_group("weights"), False)
        images = np.stack([load_square(path, info.spec, info.decoding) for path in paths])
        np.save(saved, extractor.features(images))
    return np.load(saved)


def measure(backbone: str, folder: Path) -> dict[int, dict[str, float]]:
    run = Run.of(device="cpu")
    inputs = InputFlags(backbone=backbone, support=folder).find(run)
    file, config = inputs.features(), resolve_method(inputs, "auto", None, {})
    learner, in_int8 = load_learner(run, file, config)
    exact = float_features(run, file, inputs.support.photos.paths)
    in_float = TaskBuilder(
        replace(in_int8.split, features=exact), None, 0, in_int8.device, in_int8.names
    )
    labels, results = in_int8.split.labels, {}

    def fitted(tasks: TaskBuilder, support: np.ndarray):
        result = CrossValidation(learner, tasks, np.arange(len(labels))).run(support, folds=5)
        return lambda features: (
            (result.inverse_temperature * result.fit.head(torch.from_numpy(features)[None])[0])
            .softmax(1)
            .numpy()
        )

    for shot in (1, 5):
        random, scores = np.random.default_rng(shot), defaultdict(list)
        members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        for _ in range(DRAWS):
            support = np.concatenate([random.choice(rows, shot, replace=False) for rows in members])
            query = np.setdiff1d(np.arange(len(labels)), support)
            from_float, rounded = fitted(in_float, support), in_int8.split.features[query]
            reference, mixed = from_float(exact[query]), from_float(rounded)
            right, right_in_int8, right_when_mixed = (
                100 * np.mean(probabilities.argmax(1) == labels[query])
                for probabilities in (reference, fitted(in_int8, support)(rounded), mixed)
            )
            values = (
                right,
                right_in_int8 - right,
                right_when_mixed - right,
                100 * np.mean(mixed.argmax(1) == reference.argmax(1)),
                np.abs(mixed - reference).max(1).mean(),
            )
            for column, value in zip(COLUMNS, values, strict=True):
                scores[column].append(value)
        results[shot] = {column: float(np.mean(values)) for column, values in scores.items()}
    return results


def main() -> None:
    backbone, *folders = sys.argv[1:]
    extractors.INT8_BACKBONES.add(full_name(backbone))  # So that others can be tried.
    results = {folder: measure(backbone, Path(folder)) for folder in folders}
    for shot in (1, 5):
        print(f"\n| {shot}-shot | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
        rows = {folder: list(result[shot].values()) for folder, result in results.items()}
        table = list(rows.values())
        rows |= {"Mean": np.mean(table, 0), "Median": np.median(table, 0)}
        rows["Lowest"] = np.min(table, 0)
        for name, values in rows.items():
            print(f"| {name} | {' | '.join(map(format, values, COLUMNS.values()))} |")


if __name__ == "__main__":
    main()
