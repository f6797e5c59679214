"""Fitting a method to a support set, and what its held-out photos say of the result."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fslcli.engine.classifier.decisions import Rule, choose_rule
from fslcli.errors import UserError, short_list
from fslcli.methods import METHODS
from fslcli.pipeline.datasets.features import images_of
from fslcli.pipeline.fit.learners import load_learner
from fslcli.pipeline.request.settings import Config
from fslcli.pipeline.run import Run
from fslcli.report.photos import quality
from fslcli.runtime.progress import progress
from fslcli.settings.auto import AutoSettings
from fslcli.settings.classifier import ClassifierSettings
from fslcli.store.kinds import FeaturesFile, FeatureSplit, LabelsFile

if TYPE_CHECKING:
    from torch import Tensor

    from fslcli.engine.classifier.cross_validation import ValidatedFit


MAX_REJECTED = 5000
"""Every prediction is compared with these, so of more rejected photos the head takes a sample."""


@dataclass(frozen=True)
class Validated:
    result: "ValidatedFit"
    noise: "Tensor | None"
    """The features of noise images, if some class has no held-out photo."""
    rule: Rule
    report: quality.Report
    perceptual_hashes: np.ndarray
    originals: np.ndarray
    """[photo]: equal for those that shared a fold as copies."""


def validate(
    run: Run,
    features: FeaturesFile,
    config: Config,
    labels: LabelsFile | None,
    patches: dict[int, np.ndarray],
) -> Validated:
    assert config.classifier
    support = features.split("novel")
    classes, names = support.class_names, support.paths
    perceptual_hashes = _perceptual_hashes(run, support)
    originals, copies = _copies(support, perceptual_hashes, uniform := list[str]())
    result, noise = _fit(run, features, config, labels, originals, patches)
    rule, report = _rule(result, support, config.classifier)

    tested = result.held_out_rows
    truth, guesses = support.labels[tested], rule.labels(result.probabilities)
    report |= quality.held_out_report(
        classes, [names[row] for row in tested], truth, guesses, result.probabilities
    )
    report |= quality.copies_report(classes, names, support.labels, originals, copies)
    report |= quality.familiarity_report(result.familiarities)
    report["uniform"] = uniform
    if result.local:
        report["plain_class"] = classes[result.local.plain_class]
    if len(classes) == 1:
        report["one_class"] = classes[0]
    if result.fit.tuned_encoder and len(tested):
        report["plain_accuracy"] = _plain_accuracy(run, features, config, originals)
    return Validated(result, noise, rule, report, perceptual_hashes, originals)


def _perceptual_hashes(run: Run, support: FeatureSplit) -> np.ndarray:
    """A labels file from an earlier release leads to features without them, but with images."""
    from PIL import Image

    from fslcli.data.images.decode import to_square
    from fslcli.engine.classifier.perceptual_hash import SIDE, perceptual_hashes

    if (stored := support.perceptual_hashes) is not None:
        return stored
    images = map(Image.fromarray, images_of(run.workspace, support).stored)
    return perceptual_hashes(np.stack([to_square(image, SIDE, "squash") for image in images]))


def _copies(
    support: FeatureSplit, hashes: np.ndarray, uniform: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The groups that share a fold, and the groups of copies whatever their labels.

    A copy under another label is tested, since a class may differ from another by a turn alone.
    """
    from fslcli.engine.classifier.copies import find_copies, joined

    names = [
        (support.class_names[label], name)
        for label, name in zip(support.labels, support.paths, strict=True)
    ]
    groups = find_copies(hashes, support.features, names, uniform)
    if (earlier := support.earlier_originals) is not None:
        groups = joined(groups, np.where(earlier < 0, -1 - np.arange(len(earlier)), earlier))
    return joined(zip(groups, support.labels, strict=True), support.hashes or ()), groups


def _fit(
    run: Run,
    features: FeaturesFile,
    config: Config,
    labels: LabelsFile | None,
    originals: np.ndarray,
    patches: dict[int, np.ndarray],
) -> tuple["ValidatedFit", "Tensor | None"]:
    from fslcli.engine.classifier.cross_validation import CrossValidation
    from fslcli.engine.classifier.local_evidence import with_local_evidence
    from fslcli.engine.classifier.one_class import fit_one_class
    from fslcli.engine.classifier.rejection import noise_features

    assert config.classifier
    support, folds = features.split("novel"), config.classifier.folds
    if (strangers := features.rejected.features) is not None:
        strangers = strangers[:MAX_REJECTED]
    if len(support.class_names) == 1:
        return fit_one_class(support.features, originals, folds, patches, strangers), None
    learner, tasks = load_learner(run, features, config)
    teachers = labels.read_teachers if labels else None
    validation = CrossValidation(learner, tasks, originals, teachers, strangers)
    with progress(f"Fitting and checking {config.name}", 1, "classifier") as advance:
        result = validation.run(np.arange(len(originals)), folds, advance)
        result = with_local_evidence(result, support.labels, patches)
    if len(np.unique(support.labels[result.held_out_rows])) == len(support.class_names):
        return result, None
    return result, noise_features(result.fit.tuned_encoder or learner.encoder)


def _rule(
    result: "ValidatedFit", support: FeatureSplit, settings: ClassifierSettings
) -> tuple[Rule, quality.Report]:
    """The cut-offs for --recall and --max-error, and what they promise."""
    classes, truth = support.class_names, support.labels[result.held_out_rows]
    if not settings.recall and settings.max_error == 1:
        return Rule(), {}
    if len(classes) == 1:
        raise UserError("--recall and --max-error choose between classes, so they need two.")
    wanted, tested = [name for name, _ in settings.recall], {classes[label] for label in truth}
    if not tested or not tested.issuperset(wanted):
        untested = [name for name in wanted or classes if name not in tested]
        raise UserError(
            f"--recall and --max-error go by held-out photos, and {short_list(untested)} has none. "
            "That needs two different photos of a class, and the setting folds above 1."
        )
    recalls = [(classes.index(name), share) for name, share in settings.recall]
    rule, promises = choose_rule(result.probabilities, truth, recalls, settings.max_error)
    for name, promise in zip(wanted, promises["recall"], strict=True):
        promise["class"] = name
    return rule, {"promises": promises}


def _plain_accuracy(
    run: Run, features: FeaturesFile, config: Config, originals: np.ndarray
) -> float:
    """What `auto` reaches on the same backbone and folds, without fine-tuning."""
    from fslcli.engine.classifier.cross_validation import CrossValidation

    assert config.classifier
    settings = AutoSettings(episode=config.settings.episode)
    plain = replace(config, name="auto", method=METHODS["auto"], settings=settings)
    validation = CrossValidation(*load_learner(run, features, plain), originals)
    result = validation.run(np.arange(len(originals)), config.classifier.folds)
    truth = validation.labels[result.held_out_rows]
    classes = features.split("novel").class_names
    return float(
        quality.cross_validated_accuracy(classes, truth, result.probabilities.argmax(1))["accuracy"]
    )
