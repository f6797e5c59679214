"""Cross-entropy on the base classes: RFS (Tian et al. 2020), and Eq. 1 of FeLMi.

With `turn_share`, some images are turned, and a class has a label for each quarter turn. That teaches what the turn
losses of `skd` and `s2m2` do, without four passes an image.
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

    def turns(self, batch: Batch) -> Tensor:
        return (batch.draws[:, 0] < self.settings.turn_share) * (1 + (3 * batch.draws[:, 1]).long())

    def predict(self, batch: Batch) -> Outputs:
        pixels, count = batch.pixels, len(batch.pixels)
        if self.settings.turn_share:
            pixels = quarter_turns(pixels)[
                count * self.turns(batch) + torch.arange(count, device=pixels.device)
            ]
        return {"classes": self.classifier(self.encoder(pixels))}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.class_loss(outputs["classes"], batch.labels + self.classes * self.turns(batch))
