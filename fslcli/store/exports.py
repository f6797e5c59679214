"""A classifier or a backbone in the formats that other programs load."""

import json
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fslcli.errors import UserError
from fslcli.store.kinds import BackboneFile, ClassifierFile

if TYPE_CHECKING:
    from torch import nn

TOLERANCE = 2e-3


def _metadata(source: BackboneFile | ClassifierFile) -> dict[str, str]:
    spec = source.backbone.spec
    facts: dict[str, Any] = {"backbone": spec.model_dump(), "side": spec.side, "fit": spec.fit}
    if isinstance(source, ClassifierFile):
        facts["classes"] = source.class_names
        facts |= source.info.model_dump(include={"threshold", "transform"})
    return {key: json.dumps(value) for key, value in facts.items()}


def write_safetensors(source: BackboneFile | ClassifierFile, path: Path) -> None:
    from safetensors.numpy import save

    head = {f"fsl_head.{name}": array for name, array in source.read_group("head").items()}
    path.write_bytes(save(source.read_group("weights") | head, _metadata(source)))


def write_onnx(source: BackboneFile | ClassifierFile, path: Path) -> None:
    try:
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    except ImportError:
        raise UserError(
            "ONNX export needs three more packages: pip install onnx onnxruntime onnxscript"
        ) from None
    import torch

    from fslcli.models.multi_layer import MultiLayerFeatures
    from fslcli.runtime.device import choose_runtime

    runtime = choose_runtime("cpu", "float32")
    model: nn.Module
    if isinstance(source, ClassifierFile):
        model, outputs = source.load(runtime), ["probabilities", "familiarity"]
    else:
        model = MultiLayerFeatures(source.load_encoder(runtime), middle=False).eval()
        outputs = ["features"]
    side = source.backbone.spec.side
    images = torch.from_numpy(
        np.random.default_rng(0).integers(0, 256, (3, side, side, 3), np.uint8)
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=outputs,
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            verbose=False,
        )
        expected = model(images) if len(outputs) > 1 else [model(images)]
    assert program
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # These are stack traces, which hold this computer's paths.
    onnx.helper.set_model_props(graph, _metadata(source))
    path.write_bytes(graph.SerializeToString())

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for theirs, ours in zip(session.run(None, {"images": images.numpy()}), expected, strict=True):
        if not np.allclose(theirs, ours, rtol=TOLERANCE, atol=TOLERANCE):
            raise UserError(
                f"onnxruntime does not reproduce {source.path}, so nothing was written. "
                "Export it as safetensors."
            )
