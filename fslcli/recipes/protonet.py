"""Episodic training of Prototypical Networks (Snell et al. 2017).

A step is an episode of base classes. A query's logits are its negative squared distances to the
means of the support images, so there is no head. Several processes share the classes, and each
trains on an episode of its own share.
"""

import numpy as np
import torch
from torch import Tensor

from fslcli.errors import UserError
from fslcli.models.encoder import Encoder
from fslcli.recipes.recipe import Batch, Outputs, Recipe
from fslcli.runtime import distributed
from fslcli.settings.pretraining import ProtonetSettings


class Protonet(Recipe):
    """A process's batch cycles through its episode's classes: supports first, then queries."""

    settings: ProtonetSettings

    def __init__(
        self, encoder: Encoder, classes: int, images: int, settings: ProtonetSettings
    ) -> None:
        super().__init__(encoder, classes, images, settings)
        self.way = min(settings.way // distributed.world_size(), classes)
        if self.way < 2:
            raise UserError(
                "An episode needs 2 classes or more for each process, but way is "
                f"{settings.way} and the base split has {classes}."
            )

    def batch_rows(
        self, labels: np.ndarray, steps: int, batch: int, random: np.random.Generator
    ) -> np.ndarray:
        shot, processes, sizes = self.settings.shot, distributed.world_size(), np.bincount(labels)
        if sizes.min() <= shot:
            raise UserError(
                f"{shot} shots and a query need {shot + 1} images a class, but the smallest base "
                f"class has {sizes.min()}. Lower the setting shot, or add images."
            )
        if batch < (needed := processes * self.way * (shot + 1)):
            raise UserError(
                f"An episode with a query for each class needs {needed} images, but a batch has "
                f"{batch}. Lower the setting way or shot, or raise batch and epoch_images."
            )
        members = np.split(np.argsort(labels, kind="stable"), sizes.cumsum()[:-1])
        rows = np.empty((steps, batch), np.int64)
        for step, rank in np.ndindex(steps, processes):
            episode = rows[step, rank::processes]
            for position, label in enumerate(random.choice(len(sizes), self.way, replace=False)):
                slots = episode[position :: self.way]
                drawn = random.choice(members[label], min(len(slots), sizes[label]), replace=False)
                # A small class repeats its queries, and never takes a support image as one.
                slots[:shot] = drawn[:shot]
                slots[shot:] = np.resize(drawn[shot:], len(slots) - shot)
        return rows

    def predict(self, batch: Batch) -> Outputs:
        features, support_count = self.encoder(batch.pixels), self.way * self.settings.shot
        prototypes = features[:support_count].unflatten(0, (-1, self.way)).mean(0)
        # -|z - m|^2, without the term that all classes share.
        return {"classes": 2 * features[support_count:] @ prototypes.T - prototypes.square().sum(1)}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits = outputs["classes"]
        return self.class_loss(logits, torch.arange(len(logits), device=logits.device) % self.way)
