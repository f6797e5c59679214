"""IER (Rizve et al. 2021), behind FeLMi's figures: features that tell 16 views apart, and yet match across them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslcli.data.augment import resample
from fslcli.models.encoder import Encoder
from fslcli.models.losses import distillation
from fslcli.recipes.recipe import Batch, Outputs, Recipe, quarter_turns, view_numbers
from fslcli.runtime import distributed
from fslcli.settings.pretraining import IerSettings

VIEWS, EMBEDDING, BAND = 16, 64, 2 / 3


def _head(width: int, outputs: int) -> nn.Module:
    hidden = (
        layer
        for _ in range(2)
        for layer in (nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU())
    )
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Ier(Recipe):
    settings: IerSettings
    memory: Tensor
    draws = 6

    def __init__(self, encoder: Encoder, classes: int, images: int, settings: IerSettings) -> None:
        super().__init__(encoder, classes, images, settings)
        self.classifier = nn.Linear(encoder.dimension, classes)
        self.view_head, self.contrast_head = (
            _head(encoder.dimension, VIEWS),
            _head(encoder.dimension, EMBEDDING),
        )
        self.register_buffer("memory", F.normalize(torch.randn(images, EMBEDDING), dim=1))

    def predict(self, batch: Batch) -> Outputs:
        crops = [batch.pixels]
        for index, shares in enumerate([(1, BAND), (BAND, 1), (BAND, BAND)]):
            draws = batch.draws[:, 2 * index : 2 * index + 2]
            extents = torch.stack([torch.full_like(draws[:, 0], share) for share in shares], dim=1)
            crops.append(
                resample(
                    batch.pixels,
                    (2 * draws - 1) * (1 - extents),
                    extents,
                    crops[0].shape[-1],
                    "border",
                )
            )
        features = self.encoder(quarter_turns(torch.cat(crops)))
        heads = {
            "classes": self.classifier,
            "views": self.view_head,
            "embeddings": self.contrast_head,
        }
        return {"features": features} | {name: head(features) for name, head in heads.items()}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        view_loss = F.cross_entropy(outputs["views"], view_numbers(VIEWS, outputs["views"]))
        embeddings = F.normalize(outputs["embeddings"], dim=1).view(VIEWS, -1, EMBEDDING)
        loss = (
            self.class_loss(outputs["classes"], batch.labels)
            + view_loss
            + self._contrast(embeddings, batch.rows)
        )
        self._remember(batch.rows, embeddings[0].detach())
        return loss

    def _contrast(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        """View 0 should match its image's memory row, and every other view should match view 0."""
        positives = torch.cat([self.memory[rows][None], embeddings[:1].expand(VIEWS - 1, -1, -1)])
        drawn = torch.rand(len(self.memory), device=rows.device).topk(
            min(self.settings.negatives, len(self.memory))
        )[1]
        negative = (embeddings @ self.memory[drawn].T).masked_fill(
            drawn == rows[:, None], -torch.inf
        )
        logits = torch.cat([(embeddings * positives).sum(2, keepdim=True), negative], dim=2)
        return -(logits / self.settings.contrast_temperature).log_softmax(2)[..., 0].mean()

    def _remember(self, rows: Tensor, embeddings: Tensor) -> None:
        rows, embeddings = distributed.all_gather(rows), distributed.all_gather(embeddings)
        self.memory.index_copy_(
            0,
            rows,
            F.normalize(embeddings.lerp(self.memory[rows], self.settings.memory_momentum), dim=1),
        )

    def imitation(self, outputs: Outputs, teacher: Outputs) -> Tensor:
        views = distillation(outputs["views"], teacher["views"], self.settings.distill.temperature)
        embeddings, features = (
            F.mse_loss(outputs[name], teacher[name]) for name in ("embeddings", "features")
        )
        return super().imitation(outputs, teacher) + views + embeddings + features
