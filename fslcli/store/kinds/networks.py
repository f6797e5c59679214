"""Backbone and classifier files, which both hold a network."""

import copy
import json
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ValidationError

from fslcli.engine.classifier.decisions import Rule
from fslcli.errors import UserError
from fslcli.settings.backbones import members_of, text_member
from fslcli.settings.base import Settings
from fslcli.settings.images import BackboneSpec
from fslcli.settings.pretraining import MODELS
from fslcli.store.file import File
from fslcli.store.info import BackboneInfo, ClassifierInfo
from fslcli.store.kinds.base import Group, InfoT, Stored, TypedFile, method_settings, optional
from fslcli.store.writing import Arrays

if TYPE_CHECKING:
    from fslcli.engine.classifier.module import Classifier, Head
    from fslcli.models.encoder import Encoder
    from fslcli.models.text import TextEncoder
    from fslcli.runtime.device import Runtime


NETWORK_GROUPS = ("weights", "text")


class NetworkFile(TypedFile[InfoT]):
    @property
    def network_file(self) -> File:
        """The file that holds its network's tensors."""
        return self

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return self.network_file.read_group("weights")

    @property
    def backbone(self) -> BackboneInfo:
        raise NotImplementedError

    def network_arrays(self) -> dict[str, np.ndarray]:
        """The image and text towers, under the names that both kinds of file give them."""
        return {
            f"{group}/{name}": array
            for group in NETWORK_GROUPS
            for name, array in self.network_file.read_group(group).items()
        }

    def load_encoder(self, runtime: "Runtime") -> "Encoder":
        from fslcli.models.encoder import Encoder

        weights = self.weights
        try:
            with runtime.seeded(0):  # Building a network draws from the caller's random state.
                return Encoder(self.backbone.spec, runtime, weights)
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None


class BackboneFile(NetworkFile[BackboneInfo]):
    KIND, INFO = "backbone", BackboneInfo

    curve = Stored(File.read_group)
    """It is empty unless `fsl pretrain` trained the backbone."""

    def _settings_class(self) -> type[Settings] | None:
        return MODELS.get(str(self.settings.get("recipe")))

    @property
    def backbone(self) -> BackboneInfo:
        return self.info

    @property
    def class_names(self) -> list[str]:
        """The classes that it was trained on. Only `fsl pretrain` records them."""
        return super().class_names if "classes" in self.shapes else []

    @property
    def stored_spec(self) -> BackboneSpec:
        """The spec in the file, whatever `prepared_as` has put in its place."""
        return BackboneInfo.model_validate(self.about).spec

    def prepared_as(self, info: BackboneInfo) -> "BackboneFile":
        """The same weights, for images that are prepared as `info` says."""
        prepared = copy.copy(self)
        prepared.info = info
        return prepared

    def arrays_for_classifier(self) -> Arrays:
        """With `network_arrays`, these are enough to make this file again."""
        arrays: Arrays = {
            "backbone/about": [json.dumps(self.about)],
            "backbone/fingerprint": [self.fingerprint],
        }
        for name in self.shapes:
            if name.partition("/")[0] not in NETWORK_GROUPS:
                arrays[f"backbone/arrays/{name}"] = self.read(name)
        return arrays

    def load_text_encoder(self, runtime: "Runtime") -> "TextEncoder":
        name = self.info.spec.name
        if (position := text_member(name)) is None:
            raise UserError(
                f"{name} has no text tower. The backbones default, large and clip have one."
            )
        from fslcli.models.text import TextEncoder

        try:
            return TextEncoder(members_of(name)[position], self.read_group("text"), runtime)
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None


class KeptImages(Group):
    """What a file keeps of a support set, a pool or rejected photos. It holds no pixels."""

    names = Stored(lambda file, name: optional(File.read_names)(file, name) or [])
    hashes = Stored(lambda file, name: optional(File.read_names)(file, name) or [])
    """Files from 1.0.0 have none."""
    features = Stored(optional(File.map))
    """Only a classifier that can grow has these, and `middle`."""
    middle = Stored(File.map)

    @property
    def perceptual_hashes(self) -> np.ndarray:
        """The rows of photos that came through release 1.1.0 or earlier are 0."""
        if self.file.has(name := f"{self.name}/perceptual_hashes"):
            return self.file.read(name)
        from fslcli.engine.classifier.perceptual_hash import HASH_BYTES  # It imports SciPy.

        return np.zeros((len(self.hashes or self.names), HASH_BYTES), np.uint8)

    @property
    def without_perceptual_hash(self) -> set[str]:
        rows = zip(self.hashes, self.perceptual_hashes, strict=False)
        return {content for content, perceptual in rows if not perceptual.any()}


class KeptSupport(KeptImages):
    extremes = Stored(optional(File.read))
    labels = Stored(File.read)
    held_out = Stored(File.read)
    held_out_scores = Stored(File.read)
    held_out_probabilities = Stored(optional(File.read))
    """Files from 1.1.0 have none, nor do those of very many photos and classes."""
    originals = Stored(File.read)
    groups = Stored(lambda file, name: json.loads(file.read_names(name)[0]))

    @property
    def patches(self) -> dict[str, np.ndarray]:
        """By content hash. Only a classifier that uses patches keeps any."""
        if not self.file.has("support/patches"):
            return {}
        hashes, rows = self.hashes, self.file.read("support/patch_rows")
        return dict(
            zip((hashes[row] for row in rows), self.file.map("support/patches"), strict=True)
        )


class ClassifierFile(NetworkFile[ClassifierInfo]):
    KIND, INFO = "classifier", ClassifierInfo

    head = Stored(File.read_group)
    graph = Stored(optional(File.read))

    def _settings_class(self) -> type[Settings]:
        return method_settings(self.info.method)

    @property
    def backbone(self) -> BackboneInfo:
        return self.info.backbone

    @property
    def threshold(self) -> float:
        return self.info.threshold

    @property
    def rule(self) -> Rule:
        return Rule(self.info.cutoffs or (), self.info.min_probability)

    @property
    def support(self) -> KeptSupport:
        return KeptSupport(self, "support")

    @property
    def pool(self) -> KeptImages:
        return KeptImages(self, "pool")

    @property
    def rejected(self) -> KeptImages:
        return KeptImages(self, "rejected")

    @cached_property
    def network_file(self) -> File:
        """In a workspace, a classifier leaves its network in the backbone file beside it."""
        if "backbone" not in self.inputs or self.has("weights"):
            return self
        fingerprint = self.original_backbone()[1]
        for path in sorted(self.path.resolve().parent.glob("backbone-*.h5")):
            with suppress(UserError):
                if (file := File(path)).stated_fingerprint == fingerprint and file.intact:
                    return file
        raise UserError(
            f"{self.path} shares its network with a backbone file of its workspace, which is not "
            "beside it. Put it back there, or run `fsl adapt` again with -o for a complete file."
        )

    def borrowed_arrays(self) -> dict[str, np.ndarray]:
        return {} if self.network_file is self else self.network_arrays()

    def original_backbone(self) -> tuple[BackboneInfo, str | None]:
        """The `info` and fingerprint of the backbone file that its network is a copy of.

        A classifier that was fine-tuned, or written by 1.0.0, names no such file.
        """
        if "backbone/about" not in self.shapes:
            return self.backbone.model_copy(update={"decoding": None}), None
        try:
            info = BackboneInfo.model_validate_json("".join(self.read_names("backbone/about")))
        except ValidationError:
            raise self.damaged("/backbone/about does not describe a backbone") from None
        return info, "".join(self.read_names("backbone/fingerprint"))

    def arrays_for_backbone(self) -> Arrays:
        return {**self.network_arrays(), **self.read_group("backbone/arrays")}

    def load_head(self) -> "Head":
        from fslcli.engine.classifier.module import Head

        self.require_intact()
        return Head(self.head, self.info.transform.model_dump(), self.rule)

    def load(self, runtime: "Runtime") -> "Classifier":
        from fslcli.engine.classifier.module import Classifier

        return Classifier(self.load_encoder(runtime), self.load_head())
