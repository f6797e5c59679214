"""The one resolver of a method's settings. A run and its --show-config both call it.

From weakest to strongest: the settings class's own defaults; its defaults for the data, backbone
and preset at hand; what a labels file was made with; and the user's.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fslcli.data.labels.class_names import ClassMatcher
from fslcli.engine.method import Method
from fslcli.errors import UserError, unknown
from fslcli.methods import METHODS, find_method
from fslcli.pipeline.request.class_names import (
    matched_descriptions,
    read_descriptions,
    updated_descriptions,
)
from fslcli.pipeline.request.inputs import Inputs, split_overrides
from fslcli.pipeline.support.table import SupportTable
from fslcli.settings.base import Overrides, Settings, as_toml, build, values_of
from fslcli.settings.classifier import ClassifierSettings
from fslcli.settings.episodes import ALL_WAYS, FIXED_SPLIT_EPISODES, MAX_SHOTS, episode_values
from fslcli.settings.images import ARCHITECTURES, BackboneSpec, published_input
from fslcli.settings.methods import Context, MethodSettings
from fslcli.settings.pretraining import PRESETS
from fslcli.store.info import BackboneInfo

PSEUDOLABEL = Method(
    "fslcli.methods.teacher:fit", "fslcli.settings.methods:LabelSettings", {"teacher", "base"}
)
"""What `fsl pseudolabel` runs: the method `teacher`, with the entropy filter's settings."""
DEFAULT_SIZE = 224


@dataclass(frozen=True)
class Config:
    """A method with all of its settings."""

    name: str
    method: Method
    settings: MethodSettings
    classifier: ClassifierSettings | None = None
    """Set when the result is a classifier."""
    is_support: bool = False
    input_toml: str = ""
    """The settings that the images are read with. They are in the key of the features."""
    preset: str = "paper"

    @property
    def uses_middle_layers(self) -> bool:
        return "layers" in self.method.needs and bool(self.settings.uses_middle_layers)

    @property
    def parts(self) -> list[Settings | Overrides]:
        return [part for part in (self.settings, self.classifier) if part]

    def to_toml(self) -> str:
        """A support set decides the episode's shape, so --config must not be given it again."""
        hidden = [key for key in values_of(self.settings) if self.is_support and _is_shape(key)]
        parts = [as_toml(part, hidden) for part in (self.settings, self.classifier) if part]
        return "\n".join(filter(None, [self.input_toml, *parts]))


def resolve_method(inputs: Inputs, name: Any, preset: str | None, overrides: Overrides) -> Config:
    """The method and settings of `adapt`, or of one row of `benchmark`.

    `name` is a method's name, FILE.py:NAME, or a Python object.
    """
    name, method = find_method(name)
    if method.fine_tunes and inputs.backbone and "+" in inputs.backbone.spec.name:
        raise UserError(
            f"{inputs.backbone.title} cannot be fine-tuned: that takes a single network. Use "
            "`--backbone small`, `--backbone clip` or a timm model, or a method that leaves the "
            "backbone as it is, such as auto."
        )
    preset = _preset(inputs, method, preset)
    given = _method_overrides(inputs, overrides)
    if not inputs.is_support:
        settings = _resolve(inputs, name, method, preset, given)
        return Config(name, method, settings, input_toml=inputs.settings_toml(), preset=preset)

    earlier = _earlier_choices(inputs, name, method, preset)
    given = earlier | given
    for_classifier = {
        key: given.pop(key) for key in ClassifierSettings.model_fields if key in given
    }
    settings = _resolve(inputs, name, method, preset, given)
    if inputs.support and (new := getattr(settings, "descriptions", ())):
        kept = earlier.get("descriptions", ())
        descriptions = updated_descriptions(kept, new, inputs.support.photos.classes)
        settings = settings.model_copy(update={"descriptions": descriptions})
    if method.is_transductive(settings):
        raise UserError(
            f"{name} is transductive here: it needs its queries beforehand, so it cannot make a "
            "classifier."
        )
    if not method.has_linear_head:
        raise UserError(
            f"A classifier file holds a linear head, and {name} gives none. It runs only on "
            "episodes, as in `fsl benchmark --dataset FOLDER`."
        )
    classifier = build(ClassifierSettings, _classifier_defaults(name, method), for_classifier)
    if classifier.patches and method.needs_pixels:
        raise UserError(f"{name} trains on the photos themselves, and cannot use patches.")
    if inputs.support:
        classifier = classifier.model_copy(update={"recall": _recalls(inputs.support, classifier)})
    return Config(name, method, settings, classifier, True, inputs.settings_toml(), preset)


def _classifier_defaults(name: str, method: Method) -> dict[str, Any]:
    return {"folds": 2 if method.fine_tunes else 5, "patches": name == "auto"}


def _recalls(table: SupportTable, settings: ClassifierSettings) -> tuple[tuple[str, float], ...]:
    """Those of an edited classifier follow their classes. A share of 0 takes one back."""
    classes, rename = table.photos.classes, table.edits.rename
    stored = table.classifier.settings.get("recall", ()) if table.classifier else ()
    shares = {
        rename.get(old, old): share for old, share in stored if rename.get(old, old) in classes
    }
    for name, share in settings.recall:
        if len(meant := [name] if name in classes else ClassMatcher(classes).find(name)) != 1:
            raise unknown("class in --recall", name, classes)
        shares[meant[0]] = share
    return tuple((name, share) for name, share in shares.items() if share)


def resolve_pseudolabel(inputs: Inputs, preset: str | None, overrides: Overrides) -> Config:
    name, preset = "pseudolabel", _preset(inputs, PSEUDOLABEL, preset)
    given = _method_overrides(inputs, overrides)
    settings = _resolve(inputs, name, PSEUDOLABEL, preset, given)
    return Config(
        name, PSEUDOLABEL, settings, None, inputs.is_support, inputs.settings_toml(), preset
    )


def _method_overrides(inputs: Inputs, overrides: Overrides) -> dict[str, Any]:
    """Without the input settings, which `InputFlags.find` has applied."""
    for_inputs, others = split_overrides(overrides)
    for key, value in for_inputs.items():
        if inputs.given_settings.get(key) != value:
            raise UserError(f"{key} holds for all of a command's rows. Give it with --set.")
    if isinstance(others.get("descriptions"), str | Path):
        others["descriptions"] = read_descriptions(Path(others["descriptions"]))
    return others


def default_method(inputs: Inputs) -> str:
    """The method that `adapt` runs without --method."""
    if inputs.labels:
        return "felmi"
    if inputs.support and (earlier := inputs.support.classifier):
        if earlier.info.method not in METHODS:  # A stored name must not cause an import.
            raise UserError(f"{earlier.path} was made with your own method. Give --method again.")
        return earlier.info.method
    return "auto" if inputs.support else "logistic"


def _earlier_choices(inputs: Inputs, name: str, method: Method, preset: str) -> dict[str, Any]:
    """The settings of an edited classifier that were not defaults. Defaults follow its new size."""
    table = inputs.support
    if not (table and table.classifier):
        return {}
    stored: dict[str, Any] = table.classifier.settings | {"recall": []}  # See `_recalls`.
    if table.classifier.info.method != name:  # Only the chosen risks hold for another method.
        return {"max_error": stored.get("max_error", 1)}
    if descriptions := stored.get("descriptions"):
        # They follow their classes, under the spelling that they were matched to.
        matched = matched_descriptions(descriptions, table.classifier.class_names)
        renamed = {(table.edits.rename.get(old, old), words) for old, words in matched}
        stored["descriptions"] = sorted(pair for pair in renamed if pair[0] in table.photos.classes)
    settings_class = method.settings_class()
    context = _context(inputs, stored["episode.way"], stored["episode.shot"], preset)
    defaults = values_of(build(settings_class, settings_class.defaults(context)))
    defaults |= values_of(build(ClassifierSettings, _classifier_defaults(name, method)))
    return {
        key: stored[key]
        for key, default in defaults.items()
        if stored.get(key, default) != default and not _is_shape(key)
    }


def _is_shape(key: str) -> bool:
    return key.startswith("episode.") and key != "episode.seed"


def _preset(inputs: Inputs, method: Method, preset: str | None) -> str:
    if preset and preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    return preset or ("fast" if inputs.is_support else method.settings_class().default_preset)


def _resolve(
    inputs: Inputs, name: str, method: Method, preset: str, given: dict[str, Any]
) -> MethodSettings:
    if inputs.is_support and (shape_keys := list(filter(_is_shape, given))):
        raise UserError(
            f"A support set has its own classes and images, so {shape_keys[0]} does not apply. "
            "Leave it out."
        )
    settings_class = method.settings_class()
    inherited = inherited_settings(inputs, method)
    chosen = _support_shape(inputs) | inherited | given
    if chosen.get("episode.way") == ALL_WAYS:
        fixed = {"episode.fixed_split": True, "episode.way": inputs.class_count}
        chosen = {"episode.count": FIXED_SPLIT_EPISODES} | chosen | fixed
    episode = build(MethodSettings, episode_values(chosen)).episode
    context = _context(inputs, episode.way, episode.shot, preset)
    context = replace(context, has_even_queries=not episode.imbalance)
    settings = build(settings_class, settings_class.defaults(context), chosen, owner=name)

    # A method without a teacher needs only the features behind the labels.
    labels = inputs.labels if method.needs_teacher else None
    for key, value in values_of(settings).items():
        is_fixed = key.startswith(("episode.", "teacher.")) and key != "episode.count"
        if labels and is_fixed and value != inherited.get(key, value):
            raise UserError(
                f"{labels.path} was made with {key} = {inherited[key]}, not {value}. "
                "Give that setting to `fsl pseudolabel`, or start from the features."
            )
    return settings


def inherited_settings(inputs: Inputs, method: Method) -> dict[str, Any]:
    """The settings of a labels file hold for what is made from it, where the method has them."""
    if not inputs.labels:
        return {}
    keys = values_of(method.settings_class()())
    return {key: value for key, value in inputs.labels.settings.items() if key in keys}


def _support_shape(inputs: Inputs) -> dict[str, Any]:
    """A support set is one episode. Its mean class size stands for the number of shots."""
    if not inputs.support:
        return {}
    sizes = np.bincount(inputs.support.photos.labels)
    shot = min(max(1, round(float(sizes.mean()))), MAX_SHOTS)
    return {"episode.way": max(2, len(sizes)), "episode.shot": shot, "episode.count": 1}


def _context(inputs: Inputs, way: int, shot: int, preset: str) -> Context:
    # A support folder's name says nothing about its images.
    dataset = "" if inputs.is_support else inputs.dataset_name
    if inputs.source is None:  # --show-config, before there is a backbone.
        spec = build(BackboneSpec, published_input(dataset, s2m2=False))
        planned = BackboneInfo(spec=spec, dataset=dataset, recipe="") if dataset else None
        return replace(context_of(planned, dataset, way, shot, preset), has_images=True)
    context = context_of(inputs.backbone, dataset, way, shot, preset)
    return replace(context, is_support=inputs.is_support)


def context_of(
    backbone: BackboneInfo | None, dataset: str, way: int, shot: int, preset: str
) -> Context:
    """That of a data set's episodes. Imported features have no backbone."""
    if not backbone:
        return Context(dataset, "", DEFAULT_SIZE, way, shot, preset, has_images=False)
    return Context(
        dataset,
        backbone.dataset,
        backbone.spec.size,
        way,
        shot,
        preset,
        backbone.fill,
        is_small_network=(backbone.architecture or backbone.spec.name) in ARCHITECTURES,
        is_demo=backbone.dataset == "glyphs",
    )
