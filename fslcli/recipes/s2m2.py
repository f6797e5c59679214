"""S2M2 (Mangla et al. 2020), behind LP-FT-FB's figures: quarter turns, then manifold mixup as well."""

from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslcli.models.encoder import Encoder
from fslcli.models.heads import CosineLayer
from fslcli.models.staged import StagedNetwork
from fslcli.recipes.recipe import Batch, Outputs, Recipe, quarter_turns, view_numbers
from fslcli.settings.pretraining import S2m2Settings

NO_MIXUP = -1


class S2m2(Recipe):
    """A step's variant is the number of stages that run before the mix."""

    draws = 3

    def __init__(self, encoder: Encoder, classes: int, images: int, settings: S2m2Settings) -> None:
        super().__init__(encoder, classes, images, settings)
        self.classifier = CosineLayer(encoder.dimension, classes)
        self.turn_classifier = nn.Linear(encoder.dimension, 4)

    @property
    def network(self) -> StagedNetwork:
        return cast(StagedNetwork, self.encoder.network)

    @staticmethod
    def phase(settings: S2m2Settings, epoch: int) -> tuple[int, int]:
        mixing = epoch >= round(settings.epochs * (1 - settings.mixup_share))
        return (1, settings.mixup_batch) if mixing else (0, settings.batch)

    def variant(self, phase: int, random: np.random.Generator) -> int:
        return int(random.integers(len(self.network.stages()) + 1)) if phase else NO_MIXUP

    def predict(self, batch: Batch) -> Outputs:
        features = self.encoder(quarter_turns(batch.pixels[: _turned(batch)]))
        outputs = {"classes": self.classifier(features), "turns": self.turn_classifier(features)}
        if batch.variant != NO_MIXUP:
            stages, maps = self.network.stages(), self.encoder.normalise(batch.pixels)
            with self.encoder.runtime.autocast():
                for stage in stages[: batch.variant]:
                    maps = stage(maps)
                # A batch is in random order, so an image's neighbour is a random partner.
                share = _mix_share(batch)
                maps = share * maps + (1 - share) * maps.roll(1, 0)
                for stage in stages[batch.variant :]:
                    maps = stage(maps)
                mixed = self.network.pool(maps)
            outputs["mixed"] = self.classifier(mixed.float())
        return outputs

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        turn_loss = F.cross_entropy(outputs["turns"], view_numbers(4, outputs["turns"]))
        loss = (self.class_loss(outputs["classes"], batch.labels[: _turned(batch)]) + turn_loss) / 2
        if batch.variant == NO_MIXUP:
            return loss
        own, partner = (
            self.class_loss(outputs["mixed"], labels)
            for labels in (batch.labels, batch.labels.roll(1))
        )
        return loss + torch.lerp(partner, own, _mix_share(batch))


def _turned(batch: Batch) -> int:
    return len(batch.labels) if batch.variant == NO_MIXUP else max(1, len(batch.labels) // 4)


def _mix_share(batch: Batch) -> Tensor:
    """The middle one of three uniform numbers is Beta(2, 2)."""
    draws = batch.draws[0]
    return draws.sum() - draws.amax() - draws.amin()
