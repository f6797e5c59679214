"""A backbone with its preprocessing: uint8 images in, float32 features out."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslcli.errors import UserError, short_list
from fslcli.models import pretrained, winograd
from fslcli.models.conv4 import Conv4
from fslcli.models.resnet12 import ResNet12
from fslcli.models.wrn28 import WideResNet28
from fslcli.runtime.device import Runtime
from fslcli.settings.images import BackboneSpec

NETWORKS = {"resnet12": ResNet12, "wrn28": WideResNet28, "conv4": Conv4}
CPU_BATCH_PIXELS, CUDA_BATCH_PIXELS = 2**18, 2**22
"""Pixels in a forward pass. On a CPU, a small batch keeps the activations in cache."""
_CORNERS = ((0, 0), (1, 1), (0, 1), (1, 0))


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, spec: BackboneSpec, runtime: Runtime, weights: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Without weights, our architectures start at random and timm's are downloaded."""
        super().__init__()
        self.spec, self.runtime = spec, runtime
        if spec.name in NETWORKS:
            self.network: nn.Module = NETWORKS[spec.name](spec.width, spec.size, spec.dropout)
        else:
            self.network = pretrained.create(spec, download=weights is None)
        if weights is not None:
            self._load(weights)
        self.dimension = int(getattr(self.network, "head_hidden_size", self.network.num_features))  # type: ignore[arg-type]
        if runtime.device.type == "cpu" and runtime.dtype == torch.float32:
            winograd.accelerate(self.network)
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        self.to(runtime.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def _load(self, weights: Mapping[str, np.ndarray]) -> None:
        expected = self.network.state_dict()
        problems = [
            f"{name} is missing"
            for name in expected
            if name not in weights and "num_batches_tracked" not in name
        ]
        problems += [f"{name} is not part of it" for name in weights if name not in expected]
        problems += [
            f"{name} has the shape {weights[name].shape}, not {tuple(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ]
        if problems:
            raise UserError(f"The weights do not fit {self.spec.name}: {short_list(problems, 3)}.")
        self.network.load_state_dict(
            expected | {name: torch.from_numpy(array) for name, array in weights.items()}
        )

    def weights(self) -> dict[str, np.ndarray]:
        return {
            name: tensor.cpu().numpy().copy(order="C")
            for name, tensor in self.network.state_dict().items()
        }

    def pixels(self, images: Tensor) -> Tensor:
        """uint8 [image, height, width, 3] to [image, 3, side, side] in 0 to 1."""
        pixels = images.permute(0, 3, 1, 2).float().div_(255)
        if pixels.shape[-1] != self.spec.side:
            pixels = F.interpolate(pixels, self.spec.side, mode="bicubic", antialias=True).clamp_(
                0, 1
            )
        return pixels

    def resized(self, images: Tensor) -> Tensor:
        """uint8 images at this backbone's side, so that sets of other sizes can share a batch."""
        if images.shape[1] == self.spec.side:
            return images
        return self.pixels(images).mul_(255).round_().byte().permute(0, 2, 3, 1)

    def clean(self, images: Tensor) -> Tensor:
        """The pixels without augmentation: the centre crop, [image, 3, size, size]."""
        margin, size = (self.spec.side - self.spec.size) // 2, self.spec.size
        return self.pixels(images)[..., margin : margin + size, margin : margin + size]

    def normalise(self, pixels: Tensor) -> Tensor:
        ordered = pixels.flip(1) if self.spec.bgr else pixels
        return ((ordered - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self.network(self.normalise(pixels)).float()

    @property
    def batch_size(self) -> int:
        return max(
            8, (CUDA_BATCH_PIXELS if self.runtime.cuda else CPU_BATCH_PIXELS) // self.spec.size**2
        )

    @torch.no_grad()
    def embed(
        self, images: Tensor, views: int = 1, forward: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Features of uint8 images, averaged over fixed views. Call it in evaluation mode.

        `forward`, from pixels to features, is called in place of this module.
        """
        features = []
        for batch in images.split(self.batch_size):
            batch = batch.to(self.runtime.device)
            by_view = [(forward or self)(self._view(batch, view)) for view in range(views)]
            features.append(torch.stack(by_view).mean(0))
        return torch.cat(features)

    def _view(self, images: Tensor, view: int) -> Tensor:
        """The clean image and its mirror, then the same for a small shift towards each corner.

        The shifts are whole pixels: zoomed crops blur a small image, and cost 2 points on CIFAR-FS.
        """
        pixels, size = self.clean(images), self.spec.size
        if view > 1:
            shift = max(1, size // 32)
            top, left = (2 * shift * corner for corner in _CORNERS[view // 2 - 1])
            pixels = F.pad(pixels, [shift] * 4, mode="reflect")[
                ..., top : top + size, left : left + size
            ]
        return pixels.flip(3) if view % 2 else pixels
