"""What runs a backbone on a user's own images: onnxruntime or torch, and in which precision.

Support images and later predictions both come through here, so they are treated alike.
"""

import hashlib
import io
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np

from fslcli import __version__
from fslcli.data.images.folders import Skipped, walk
from fslcli.errors import UserError
from fslcli.models.onnx.extraction import OnnxExtractor
from fslcli.pipeline.predict import onnx_cache
from fslcli.pipeline.run import Run
from fslcli.runtime.gpu_driver import runs_on_cpu
from fslcli.runtime.progress import note
from fslcli.runtime.threads import compute_threads
from fslcli.settings.backbones import full_name, is_own
from fslcli.settings.images import BackboneSpec
from fslcli.store.file import digest
from fslcli.store.kinds import BackboneFile, ClassifierFile
from fslcli.store.user_cache import UserCache

INT8_BACKBONES = {full_name(name) for name in ("small", "default")}
"""Those for which `benchmarks.int8` finds that int8 costs under 0.3 points."""
CORE_MEGABYTES, MIN_MEGABYTES = 10_000, 100
"""Images x the network's megabytes that a core gets through while torch starts on a GPU."""


class ImageExtractor(Protocol):
    batch_size: int

    def groups(self) -> list[list[int]]: ...

    def features(self, images: np.ndarray) -> np.ndarray: ...

    def features_and_patches(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]: ...


def _onnxruntime_precision(run: Run, spec: BackboneSpec) -> str | None:
    """None where torch runs the backbone: on a GPU, and in a precision that the user named."""
    if run.precision != "auto" or not runs_on_cpu(run.device):
        return None
    return "int8" if spec.name in INT8_BACKBONES else "float32"


def extractor_key(run: Run, spec: BackboneSpec) -> tuple[object, ...]:
    """What stands in a key for the way that `image_extractor` computes."""
    if precision := _onnxruntime_precision(run, spec):
        return "onnxruntime", precision, onnx_cache.REVISION
    return run.device_and_precision


def run_for_head_fitting(run: Run, spec: BackboneSpec) -> Run:
    """The run for torch's part of the work, such as fitting a head. It is not for cache keys.

    A reduced precision applies only to a backbone, and here torch may run none.
    """
    return replace(run, precision="float32") if _onnxruntime_precision(run, spec) else run


def run_for_few_images(run: Run, file: ClassifierFile, sources: Iterable[str]) -> Run:
    """On the CPU, if that will have finished these files and folders before torch reaches a GPU."""
    if (run.device, run.precision) != ("auto", "auto") or not file.has("graph"):
        return run
    megabytes = max(MIN_MEGABYTES, file.network_file.path.stat().st_size // 10**6)
    most = CORE_MEGABYTES * compute_threads() // megabytes
    images = (
        image
        for source in sources
        for image in (walk(source, Skipped()) if Path(source).is_dir() else [source])
    )
    return run if next(islice(images, most, None), None) else replace(run, device="cpu")


def image_extractor(
    run: Run, file: BackboneFile | ClassifierFile, middle: bool = True
) -> ImageExtractor:
    """Without `middle`, the features may end after the usual ones."""
    precision = _onnxruntime_precision(run, file.backbone.spec)
    if isinstance(file, ClassifierFile) and is_own(file.backbone.spec.name):
        precision = "float32"  # The code of its torch network is not in the file.
    if precision and (graph := onnx_cache.graph_for(file)):
        weights = file.weights
        try:
            extractor = OnnxExtractor(graph, weights, int8=precision == "int8")
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower class.
            raise UserError(
                f"onnxruntime cannot run the graph of {file.path}: {error} Upgrade onnxruntime, "
                "or add --precision float32 to use torch."
            ) from None
        note(f"Running the backbone on the CPU in {precision}, with onnxruntime.")
        return extractor
    from fslcli.engine.extraction import Extractor

    return Extractor(file.load_encoder(run.runtime()), middle)


class FeatureCache:
    """Features by a file's content hash. Classifiers with the same network share them."""

    def __init__(self, run: Run, file: ClassifierFile, middle: bool, patches: bool) -> None:
        self.cache, self.patches = UserCache(), patches
        # What a file says of its network is not trusted, or it could change others' features.
        if not (network := self.cache.get(name := f"network {file.fingerprint}")):
            hasher = hashlib.sha256(b"" if (graph := file.graph) is None else graph.data)
            for key, array in sorted(file.weights.items()):
                hasher.update(f"{key} {array.shape} {array.dtype}".encode() + array.tobytes())
            self.cache.put({name: (network := hasher.digest())})
        way = extractor_key(run, file.backbone.spec), middle, patches, __version__
        self.prefix = digest(network.hex(), file.backbone.model_dump(mode="json"), way)[:32]

    def get(self, content: str) -> tuple[np.ndarray, ...] | None:
        """An image's features, and its patches if those are kept too."""
        if not (stored := self.cache.get(self.prefix + content)):
            return None
        file = io.BytesIO(stored)
        return tuple(np.load(file) for _ in range(1 + self.patches))

    def put(self, images: Mapping[str, tuple[np.ndarray, ...]]) -> None:
        files = {
            key: io.BytesIO() for key, arrays in images.items() if np.isfinite(arrays[0]).all()
        }
        for key, file in files.items():
            for array in images[key]:
                np.save(file, array)
        self.cache.put({self.prefix + key: file.getvalue() for key, file in files.items()})
