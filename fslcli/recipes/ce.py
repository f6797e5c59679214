"""Cross-entropy on the base classes: RFS (Tian et al. 2020), and Eq. 1 of FeLMi.

With `turn_share`, some images are rotated, and a class has a label for each quarter turn. That
teaches what the rotation losses of `skd` and `s2m2` do, without four passes an image.
"""

import torch
from torch import Tensor, nn

from fslcli.models.encoder import Encoder
from fslcli.recipes.recipe import Batch, Outputs, Recipe, quarter_turns
from fslcli.settings.pretraining import CeSettings


class CrossEntropy(Recipe):
    def __init__(self, encoder: Encoder, classes: int, images: int, settings: CeSettings) -> None:
        super().__init__(encoder, classes, images, settings)
        self.classes = classes
        self.classifier = nn.Linear(
            encoder.dimension, 4 * classes if settings.turn_share else classes
        )

    def predict(self, batch: Batch) -> Outputs:
        if not self.settings.turn_share:
            return {"classes": self.classifier(self.encoder(batch.pixels)), "labels": batch.labels}
        is_rotated = batch.draws[:, 0] < self.settings.turn_share
        turns = torch.where(is_rotated, 1 + (3 * batch.draws[:, 1]).long(), 0)
        count = len(turns)
        rows = count * turns + torch.arange(count, device=turns.device)
        logits = self.classifier(self.encoder(quarter_turns(batch.pixels)[rows]))
        return {"classes": logits, "labels": batch.labels + self.classes * turns}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.class_loss(outputs["classes"], outputs["labels"])
