"""Classifier files: a method fitted to the user's support set, with its held-out report."""

from pathlib import Path

import numpy as np

from fslcli.pipeline.labels import teachers_identity, usable_labels
from fslcli.pipeline.learners import load_learner
from fslcli.pipeline.run import Run
from fslcli.pipeline.settings import Config
from fslcli.report.quality import assess
from fslcli.runtime.progress import progress
from fslcli.store.info import ClassifierInfo, HeadTransform
from fslcli.store.kinds import BackboneFile, ClassifierFile, FeaturesFile, LabelsFile
from fslcli.store.writing import Content, in_group

NOT_HELD_OUT = -1


def classifier_for(
    run: Run, features: FeaturesFile, config: Config, labels: LabelsFile | None = None
) -> ClassifierFile:
    """`labels` supplies the teacher, if it holds the one that `config` asks for."""
    labels = usable_labels(labels, features, config)

    def make(scratch: Path) -> Content:
        from fslcli.engine.classifier import head_content
        from fslcli.engine.cross_validation import CrossValidation

        assert config.cross_validation and features.backbone
        support, backbone = (
            features.split("novel"),
            run.workspace.input_of(features, "backbone", BackboneFile),
        )
        names, hashes = features.read_names("novel/paths"), features.read_names("novel/hashes")
        teachers = labels.read_teachers if labels else None
        validation = CrossValidation(
            *load_learner(run, features, config), np.array(hashes), teachers
        )
        with progress(f"Fitting and checking {config.name}", 1, "classifier") as advance:
            result = validation.run(np.arange(len(names)), config.cross_validation.folds, advance)

        held_out = np.full(len(names), NOT_HELD_OUT)
        held_out[result.held_out_rows] = result.probabilities.argmax(1)
        head, transform = head_content(
            result.fit.head, result.inverse_temperature, result.fit.prototypes
        )
        weights = (
            result.fit.tuned_weights()
            if result.fit.tuned_weights
            else backbone.read_group("weights")
        )
        arrays = in_group("weights", weights) | in_group("head", head)
        arrays |= in_group(
            "support", {"names": names, "labels": support.labels, "held_out": held_out}
        )
        arrays["classes"] = support.class_names
        info = ClassifierInfo(
            method=config.name,
            backbone=features.backbone,
            transform=HeadTransform(**transform),
            threshold=result.threshold,
            report=assess(
                support.class_names,
                names,
                hashes,
                support.labels,
                result.held_out_rows,
                result.probabilities,
            ),
        )
        return Content(
            arrays, info, run.runtime().provenance(), {"labels": labels} if labels else {}
        )

    label = f"{features.info.dataset}-{config.name}"
    extra = (
        config.name
        if not config.method.needs_teacher
        else [config.name, labels and teachers_identity(labels)]
    )
    entry = run.entry(
        ClassifierFile,
        label,
        config.values(),
        {"features": features},
        extra,
        config.method.revision,
    )
    return run.get_or_make(entry, make)
