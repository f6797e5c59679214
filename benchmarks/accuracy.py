"""The default classifier beside its peers: python -m benchmarks.accuracy SET ...

Every side gets the same support sets, and sees the whole photo at 224 px. Tip-Adapter and GDA run
on the backbone's text-image model. They have fsl's default settings. Their authors choose settings
on labelled validation images, so "tuned" is the better of the two under whichever settings do best
on the set's very queries.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.functional import normalize

from benchmarks.photo_sets import CPU, PhotoSet, argument_parser, first, load_sets, print_table
from fslcli.data.images.decode import open_picture, to_square
from fslcli.engine.classifier.cross_validation import ValidatedFit
from fslcli.engine.task_builder import TaskBuilder
from fslcli.methods import gda, tip_adapter
from fslcli.pipeline.run import Run
from fslcli.report.statistics import balanced_accuracy
from fslcli.runtime.device import choose_runtime
from fslcli.settings.auto import GdaSettings, TipAdapterSettings, gda_alpha
from fslcli.settings.backbones import DINOV2_B, DINOV2_S

BINS, SIDE = 10, 224
TIP_GRID = [
    TipAdapterSettings(alpha=alpha, beta=beta)
    for alpha, beta in product((1, 3, 10, 30, 100, 300), (1, 5.5, 12, 25))
]
GDA_GRID = [GdaSettings(alpha=10 ** (power / 2)) for power in range(-8, 5)]


@torch.inference_mode()
def class_tokens(photos: PhotoSet, model_name: str) -> np.ndarray:
    """From timm alone, in bfloat16 where the CPU has that. The workspace keeps them, by path."""
    cache = Run.of().workspace.image_features / "peers" / f"{photos.name}-{model_name}.npz"
    if not cache.exists():
        model = timm.create_model(model_name, pretrained=True, num_classes=0, img_size=SIDE)
        dtype, tokens = choose_runtime("cpu").dtype, []
        model = model.eval().to(dtype)
        for start in range(0, len(photos.paths), 8):
            paths = photos.paths[start : start + 8]
            images = np.stack(
                [to_square(open_picture(path, SIDE), SIDE, "squash") for path in paths]
            )
            pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
            pixels = normalize(pixels, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
            tokens.append(model(pixels.to(dtype)).float().numpy())
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cache, paths=photos.paths, tokens=np.concatenate(tokens))
    stored = np.load(cache)
    by_path = dict(zip(stored["paths"].tolist(), stored["tokens"], strict=True))
    return np.stack([by_path[path] for path in photos.paths])


def scikit_learn(photos: PhotoSet, model_name: str, supports: np.ndarray) -> float:
    tokens, labels = class_tokens(photos, model_name), photos.split.labels
    models = (
        LogisticRegression(max_iter=1000).fit(tokens[rows], labels[rows]) for rows in supports
    )
    return np.mean(
        [photos.accuracy(model.predict_proba(tokens[photos.is_test])) for model in models]
    )


def adapter(photos: PhotoSet, method, grid: list, supports: np.ndarray) -> Iterator[float]:
    """The mean accuracy under each of the settings."""
    columns = photos.names.columns
    split = replace(photos.split, features=photos.split.features[:, columns].copy(), groups=())
    tasks = TaskBuilder(split, None, 0, CPU, replace(photos.names, columns=slice(None)))
    count, classes = len(supports), split.labels[supports[0]]
    task = tasks.task(range(count), supports, classes, np.tile(np.arange(photos.ways), (count, 1)))
    queries = tasks.samples(np.tile(np.flatnonzero(photos.is_test), (count, 1)))
    for settings in grid:
        yield np.mean(list(map(photos.accuracy, method.fit(task, settings).scores(queries))))


def interval_holds(photos: PhotoSet, rows: np.ndarray, result: ValidatedFit, true: float) -> bool:
    truth = photos.split.labels[rows][result.held_out_rows]
    right = np.bincount(truth, result.probabilities.argmax(1) == truth)
    low, high = balanced_accuracy(right, np.bincount(truth), is_cross_validated=True)[1]
    return low <= true <= high + 1e-9


def calibration_error(probabilities: torch.Tensor, truth: np.ndarray) -> float:
    """The expected calibration error, in points."""
    confidence, guess = (tensor.numpy() for tensor in probabilities.max(1))
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return 100 * np.abs(np.bincount(bins, confidence - (guess == truth))).sum() / len(truth)


def beside_peers(photos: PhotoSet, shot: int, draws: int) -> dict[str, float]:
    supports = np.stack([first(draw, shot) for draw in photos.draws(draws)])
    scores, probabilities = defaultdict(list), []
    for rows in supports:
        result = photos.fit(rows, photos.names, folds=5)
        probabilities.append(photos.probabilities(result))
        scores["`auto`"].append(accuracy := photos.accuracy(probabilities[-1]))
        if shot > 1:
            scores["Interval holds"].append(100 * interval_holds(photos, rows, result, accuracy))
    ours = {name: float(np.mean(values)) for name, values in scores.items()}
    peers = {
        "DINOv2-S": scikit_learn(photos, DINOV2_S, supports),
        "DINOv2-B": scikit_learn(photos, DINOV2_B, supports),
        "Tip-Adapter": next(adapter(photos, tip_adapter, [TipAdapterSettings()], supports)),
        "GDA": next(adapter(photos, gda, [GdaSettings(alpha=gda_alpha(shot))], supports)),
        "Tuned": max(
            *adapter(photos, tip_adapter, TIP_GRID, supports),
            *adapter(photos, gda, GDA_GRID, supports),
        ),
    }
    gains = {f"Over {name}": ours["`auto`"] - accuracy for name, accuracy in peers.items()}
    error = calibration_error(torch.cat(probabilities), np.tile(photos.truth, draws))
    return peers | ours | gains | {"ECE": error}


def alone(photos: PhotoSet, shot: int, draws: int) -> dict[str, float]:
    fits = (photos.fit(first(draw, shot), photos.names) for draw in photos.draws(draws))
    return {"`auto`": np.mean([photos.accuracy(photos.probabilities(fit)) for fit in fits])}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--backbone", help="Measure `auto` alone, with this backbone.")
    arguments = parser.parse_args()
    sets = load_sets(arguments.sets, arguments.backbone or "default")
    measure, shots = (alone, (1, 5)) if arguments.backbone else (beside_peers, (1, 5, 20))
    for shot in shots:
        # Support sets of 20 from a pool of 30 differ little, so fewer of them do.
        draws = arguments.draws // 4 if shot == 20 else arguments.draws
        print_table(f"{shot}-shot", sets, partial(measure, shot=shot, draws=draws))


if __name__ == "__main__":
    main()
