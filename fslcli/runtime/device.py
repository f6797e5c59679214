"""Where the work runs, and in which precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from fslcli.errors import UserError
from fslcli.runtime import distributed

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype = torch.float32
    """The type of a backbone's arithmetic. Weights, heads and probes stay in float32."""
    graphs: bool = True
    """Replay training steps as CUDA graphs, where the device is a GPU."""

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    def provenance(self) -> dict[str, str]:
        name = torch.cuda.get_device_name(self.device) if self.cuda else self.device.type
        return {
            "device": name,
            "precision": str(self.dtype).removeprefix("torch."),
            "torch": str(torch.__version__),
        }

    def autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        # A captured graph must cast the weights again on every replay.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.cuda:
            torch.cuda.manual_seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed torch inside the block, and give the caller's random state back after it."""
        with torch.random.fork_rng(devices=[self.device] if self.cuda else []):
            self.seed(seed)
            yield


def choose_runtime(device: str = "auto", precision: str = "auto") -> Runtime:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = torch.device(device)
    if chosen.type == "cuda":
        chosen = torch.device(
            "cuda", distributed.local_rank() if chosen.index is None else chosen.index
        )
        if chosen.index >= torch.cuda.device_count():
            raise UserError(
                f"There is no {chosen}: torch sees {torch.cuda.device_count()} GPUs. Use --device cpu."
            )
        torch.cuda.set_device(chosen)
        torch.backends.cudnn.benchmark = True
        # cuDNN would otherwise round float32 inputs to TF32's ten bits.
        torch.backends.cudnn.allow_tf32 = False
        fastest = (
            "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
        )
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        fastest = "bfloat16" if native else "float32"
    return Runtime(chosen, DTYPES[fastest if precision == "auto" else precision])
