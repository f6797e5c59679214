"""A network cut in two, so that fine-tuning runs its frozen front once for an image.

The cut is made from outside with hooks, so it works on any network whose data pass through one
block after another: ours, timm's and the user's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from fslcli.models.encoder import Encoder


class _ReachedCut(Exception):
    """Ends a forward pass early. Its argument is the input of the block at the cut."""


def _stop(block: nn.Module, arguments: tuple[Any, ...]) -> None:
    raise _ReachedCut(arguments[0])


def _constant(value: Any, *arguments: Any, **keywords: Any) -> Any:
    return value


def _first_token(layer: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
    return arguments[0][:, :1]


def _class_token_layers(network: Any) -> list[nn.Module]:
    """The layers of a vision transformer that need to see only the class token.

    After the last attention no token affects another, and the features are the class token alone.
    These layers are two thirds of the last block's work.
    """
    if type(network).__module__ != "timm.models.vision_transformer":
        return []
    from timm.models.vision_transformer import Block

    last = network.blocks[-1]
    if network.global_pool != "token" or network.attn_pool is not None or type(last) is not Block:
        return []
    return [last.get_submodule("attn.proj"), last.norm2]


class SplitNetwork:
    """`back(front(pixels))` is `encoder(pixels)`.

    Without a `cut`, the front does nothing. Only one thread may use an encoder that is split.
    """

    def __init__(self, encoder: Encoder, cut: nn.Module | None = None) -> None:
        self.encoder, self.cut = encoder, cut
        size = encoder.spec.size
        # `back` feeds this to the network's own forward method, which passes it on as far as the
        # cut. If any of it got past the cut, the features would be NaN.
        self._placeholder = torch.full((1, 3, size, size), torch.nan, device=encoder.runtime.device)
        self._class_token_layers = _class_token_layers(encoder.network)
        self._skipped: dict[nn.Module, Any] = {}
        self.values = self._record_front().numel()
        """The size of one image's activations."""

    @torch.no_grad()
    def _record_front(self) -> Tensor:
        """Note what each module before the cut makes of the placeholder."""

        def record(module: nn.Module, arguments: Any, output: Any) -> None:
            for part in module.modules():  # A module that is skipped never calls its parts.
                self._skipped.pop(part, None)
            self._skipped[module] = output

        with ExitStack() as hooks:
            for module in self.encoder.modules():
                if next(module.parameters(), None) is not None:
                    hooks.enter_context(module.register_forward_hook(record))
            return self.front(self._placeholder)

    def front(self, pixels: Tensor) -> Tensor:
        if self.cut is None:
            return pixels
        try:
            with self.cut.register_forward_pre_hook(_stop):
                self.encoder(pixels)
        except _ReachedCut as reached:
            return reached.args[0]
        raise RuntimeError("The network never calls the block at the cut.")

    def back(self, activations: Tensor) -> Tensor:
        if self.cut is None:
            return self.encoder(activations)
        with self._front_skipped(), ExitStack() as hooks:
            hooks.enter_context(
                self.cut.register_forward_pre_hook(lambda _, given: (activations, *given[1:]))
            )
            for layer in self._class_token_layers:
                hooks.enter_context(layer.register_forward_pre_hook(_first_token))
            return self.encoder(self._placeholder)

    @contextmanager
    def _front_skipped(self) -> Iterator[None]:
        for module, output in self._skipped.items():
            vars(module)["forward"] = partial(_constant, output)
        try:
            yield
        finally:
            for module in self._skipped:
                del vars(module)["forward"]


def named_weight_layers(encoder: Encoder) -> dict[str, nn.Conv2d | nn.Linear]:
    """The convolutions and, in a network that has them, the linear layers."""
    modules = encoder.network.named_modules()
    return {name: layer for name, layer in modules if isinstance(layer, nn.Conv2d | nn.Linear)}


def split_before_trained_layers(encoder: Encoder) -> SplitNetwork:
    """The latest cut that has only frozen layers before it, and that no connection bypasses.

    Call it in evaluation mode.
    """
    network, layers = encoder.network, named_weight_layers(encoder)
    names = list(layers)
    frozen = list(takewhile(lambda layer: not layer.weight.requires_grad, layers.values()))
    # The first layer alone costs less than keeping its large output would.
    path = names[len(frozen)].split(".") if 1 < len(frozen) < len(names) else []
    for depth in range(len(path), 0, -1):  # The layer itself, then the blocks around it.
        # A network may fail in any way when its parts disagree about the batch's size.
        with suppress(AssertionError, AttributeError, IndexError, RuntimeError, ValueError):
            split = SplitNetwork(encoder, network.get_submodule(".".join(path[:depth])))
            if _is_exact(split):
                return split
    return SplitNetwork(encoder)


def _is_exact(split: SplitNetwork) -> bool:
    size, device = split.encoder.spec.size, split.encoder.runtime.device
    pixels = torch.linspace(0, 1, 2 * 3 * size * size, device=device).view(2, 3, size, size)
    with torch.enable_grad():
        activations = split.front(pixels)
    if activations.requires_grad or len(activations) != len(pixels):
        return False
    with torch.no_grad():
        features, expected = split.back(activations), split.encoder(pixels)
    return features.shape == expected.shape and bool(
        (features - expected).norm() <= 0.01 * expected.norm()
    )
