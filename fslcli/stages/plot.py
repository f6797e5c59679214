"""`fsl plot`: a figure from any of our files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np
from matplotlib.figure import Figure

from fslcli.errors import UserError, unknown
from fslcli.methods import METHODS
from fslcli.report import charts, episode_plots, figures
from fslcli.report.comparison import Table, compare
from fslcli.report.episode_plots import Cloud
from fslcli.stages.benchmark import listed, workspace_results
from fslcli.stages.lineage import only
from fslcli.stages.outcomes import outcome_of, tell_backbones_apart
from fslcli.stages.run import PathLike, Run, RunOptions
from fslcli.store import backbones
from fslcli.store.documents import check_document, writing_document
from fslcli.store.features import FeatureSplit
from fslcli.store.hdf5 import File, digest

MOST_MIXES, MOST_CLASSES, EACH_END = 200, 10, 3


def plot(
    files: PathLike | Sequence[PathLike] | None = None,
    *,
    kind: str | None = None,
    episode: int = 0,
    **options: Unpack[RunOptions],
) -> Path:
    """Draw a figure, and return its path. The suffix of `output` chooses PNG, SVG or PDF."""
    run = Run.of(**options)
    if kind and kind not in PLOTS:
        raise unknown("kind of plot", kind, PLOTS)
    opened = [File(path, *(PLOTS[kind][1] if kind else ())) for path in listed(files)] or _from_workspace(run, kind)
    kind = kind or _default_kind(opened)
    draw, kinds, several = PLOTS[kind]
    if any(file.kind not in kinds for file in opened) or (len(opened) > 1 and not several):
        raise UserError(
            f"A {kind} plot takes {'' if several else 'one file of '}{' or '.join(kinds)}. Name the file to draw."
        )
    name = f"plot-{kind}-{digest([file.fingerprint for file in opened], episode)[:12]}.png"
    output = run.output or run.workspace.root / name
    if (format := output.suffix.lower().removeprefix(".")) not in figures.FORMATS:
        raise UserError(f"-o {output} should end in .png, .svg or .pdf.")
    check_document(run.workspace, output)
    figure = draw(run.inner, opened, episode)
    with writing_document(run.workspace, output) as draft, draft.open("wb") as file:
        figures.save(figure, file, format)
    return output


def _from_workspace(run: Run, kind: str | None) -> list[File]:
    if kind and "results" not in PLOTS[kind][1]:
        if not (found := run.workspace.files(PLOTS[kind][1][-1])):
            raise UserError(f"{run.workspace.root} holds no {PLOTS[kind][1][-1]} file to draw.")
        return [only(found, "files", "Name one as the argument")]
    return workspace_results(run, None, None)


def _default_kind(files: list[File]) -> str:
    if files[0].kind == "results" and len(files) > 1:
        table = _table(files)
        return "sweep" if charts.swept_setting(table) else "differences" if table.differences else "accuracy"
    return next(kind for kind, (_, kinds, _) in PLOTS.items() if files[0].kind in kinds)


def _table(files: list[File]) -> Table:
    return compare(tell_backbones_apart([outcome_of(file) for file in files], files))


def _training(run: Run, files: list[File], episode: int) -> Figure:
    for file in files:
        if "curve/loss" not in file.shapes:
            raise UserError(f"{file.path} was not trained by `fsl pretrain`, so it has no training curve.")
    names = [f"{file.about['recipe']}, {backbones.title(file)}" for file in files]
    names = [
        f"{name} {file.key[:6]}" if names.count(name) > 1 else name for name, file in zip(names, files, strict=True)
    ]
    return charts.training({name: file.read_group("curve") for name, file in zip(names, files, strict=True)})


def _confusion(run: Run, files: list[File], episode: int) -> Figure:
    [file] = files
    if file.kind == "classifier":
        truth, predicted, title = file.read("support/labels"), file.read("support/held_out"), "Held-out support images"
    else:
        row = outcome_of(file).row
        truth, predicted = file.read("truth"), file.read("predicted")
        title = f"{row.method}{' (transductive)' * row.transductive} on {row.dataset}, {row.way}-way {row.shot}-shot"
    return charts.confusion(truth[predicted >= 0], predicted[predicted >= 0], file.read_names("classes"), title)


def _entropy(run: Run, files: list[File], episode: int) -> Figure:
    from fslcli.stages.soft_labels import soft_labels

    soft, settings = soft_labels(run, files[0], episode), files[0].settings
    threshold = settings["filter.threshold"] if settings["filter.enabled"] else None
    return episode_plots.entropy(soft.entropies, soft.kept, threshold, len(soft.classes))


def _neighbours(run: Run, files: list[File], episode: int) -> Figure:
    """Of the base images that the teacher gives to a class, those of lowest and of highest entropy."""
    from fslcli.stages.soft_labels import soft_labels

    [labels] = files
    soft = soft_labels(run, labels, episode)
    split = FeatureSplit(soft.base.file, labels.settings["episode.split"])
    support, classes = labels.read("support", episode), labels.read("episode_classes", episode)[:MOST_CLASSES]
    firsts = support[(split.labels[support] == classes[:, None]).argmax(1)]
    winners, chosen = soft.probabilities.argmax(1), []
    for index in range(len(classes)):
        rows = np.flatnonzero(winners == index)
        if len(rows) >= 2 * EACH_END:
            rows = rows[soft.entropies[rows].argsort()]
        else:  # Too few are given to this class, so all are ranked by its probability.
            rows = np.argsort(-soft.probabilities[:, index])
        chosen.append(np.concatenate([np.resize(rows, EACH_END), np.resize(rows[::-1], EACH_END)]))
    novel, base = split.images(run.workspace)[firsts], soft.base.images(run.workspace)[np.array(chosen)]
    images = [[first, *others] for first, others in zip(novel, base, strict=True)]
    captions = [[soft.base.classes[soft.base.labels[row]] for row in rows] for rows in chosen]
    return episode_plots.neighbours(soft.classes[:MOST_CLASSES], images, captions, EACH_END)


def _tsne(run: Run, files: list[File], episode: int) -> Figure:
    import torch

    from fslcli.methods.task import unit
    from fslcli.stages.adapt import tuning_of
    from fslcli.stages.soft_labels import check_episode

    [results] = files
    check_episode(results, episode)
    split = FeatureSplit(run.workspace.input_of(results, "features"), results.settings["episode.split"])
    support, query, name = results.read("support", episode), results.read("query", episode), results.about["method"]
    labels = list(dict.fromkeys(split.labels[support].tolist()))
    position = np.zeros(len(split.classes), int)
    position[labels] = range(len(labels))

    def cloud(*parts: torch.Tensor) -> Cloud:
        return Cloud(*(unit(part).cpu().numpy() for part in parts))

    before = [torch.from_numpy(split.features[rows]) for rows in (support, query, query[:0])]
    if not METHODS[name].fine_tunes:
        clouds = {f"Features, which {name} does not change": cloud(*before)}
    else:
        from fslcli.methods.felmi import Felmi
        from fslcli.methods.labelhalluc import support_copies
        from fslcli.runtime.progress import progress

        tuning = tuning_of(run, results)
        with progress(f"Running {name} again", 1, "episode") as advance:
            _, task, _ = tuning.fit(episode, advance)
        after = [tuning.tuned_features(support), tuning.tuned_features(query), before[2]]
        if isinstance(objective := tuning.tuner.objective, Felmi) and (mixes := objective.mixes):
            assert task.base and task.base.images
            sources = [after[0][support_copies(task, objective.settings)]]
            if len(mixes.anchors):
                sources.append(objective.embed(task.base.images.take(mixes.anchors)))
            shares = mixes.shares[:: -(-len(mixes.shares) // MOST_MIXES)]
            before[2], after[2] = shares @ mixes.features, shares @ torch.cat(sources)
        clouds = {"Before adaptation": cloud(*before), f"After {name}": cloud(*after)}
    names = [split.classes[each] for each in labels]
    return episode_plots.tsne(clouds, position[split.labels[support]], position[split.labels[query]], names)


def _classes(run: Run, files: list[File], episode: int) -> Figure:
    """Some classes of the last split: their features, or their images."""
    [file] = files
    name = next(split for split in ("novel", "val", "base") if f"{split}/labels" in file.shapes)
    labels, names = file.read(f"{name}/labels"), file.read_names(f"{name}/classes")[:MOST_CLASSES]
    members = [np.flatnonzero(labels == index) for index in range(len(names))]
    if file.kind == "images":
        return episode_plots.samples(
            names, file.map(f"{name}/images")[np.array([np.resize(rows, 10) for rows in members])]
        )
    rows = np.concatenate([each[:60] for each in members])
    features = FeatureSplit(file, name).features[rows]
    features = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
    return episode_plots.tsne(
        {f"The {name} split": Cloud(features[:0], features, features[:0])}, labels[:0], labels[rows], names
    )


PLOTS: dict[str, tuple[Callable[[Run, list[File], int], Figure], tuple[str, ...], bool]] = {
    # Each kind's drawing, the kinds of file that it takes, and whether it takes several. A file's first is its default.
    "training": (_training, ("backbone",), True),
    "classes": (_classes, ("images", "features"), False),
    "entropy": (_entropy, ("labels",), False),
    "neighbours": (_neighbours, ("labels",), False),
    "confusion": (_confusion, ("results", "classifier"), False),
    "tsne": (_tsne, ("results",), False),
    "accuracy": (lambda run, files, episode: charts.accuracies(_table(files)), ("results",), True),
    "differences": (lambda run, files, episode: charts.differences(_table(files)), ("results",), True),
    "sweep": (lambda run, files, episode: charts.sweep(_table(files)), ("results",), True),
}
