"""Cross-entropy on the base classes: RFS (Tian et al. 2020), and Eq. 1 of FeLMi."""

from torch import Tensor, nn

from fslcli.models.encoder import Encoder
from fslcli.recipes.recipe import Batch, Outputs, Recipe
from fslcli.settings.pretraining import PretrainSettings


class CrossEntropy(Recipe):
    def __init__(self, encoder: Encoder, classes: int, images: int, settings: PretrainSettings) -> None:
        super().__init__(encoder, classes, images, settings)
        self.classifier = nn.Linear(encoder.dimension, classes)

    def predict(self, batch: Batch) -> Outputs:
        return {"classes": self.classifier(self.encoder(batch.pixels))}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.class_loss(outputs["classes"], batch.labels)
