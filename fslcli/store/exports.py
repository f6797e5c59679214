"""A classifier or a backbone in the formats that other programs load."""

import json
import logging
import shutil
import warnings
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from fslcli.errors import UserError
from fslcli.store.documents import check_document, writing_document
from fslcli.store.kinds import BackboneFile, ClassifierFile
from fslcli.store.workspace import Workspace

if TYPE_CHECKING:
    from torch import nn

TOLERANCE = 2e-3
MAX_EMBEDDED_BYTES = 1536 * 2**20
"""An ONNX file holds at most 2 GB. Above this, torch puts the weights in NAME.data beside it."""


def _metadata(source: BackboneFile | ClassifierFile) -> dict[str, str]:
    spec = source.backbone.spec
    facts: dict[str, Any] = {"backbone": spec.model_dump(), "side": spec.side, "fit": spec.fit}
    if isinstance(source, ClassifierFile):
        facts["classes"] = source.class_names
        facts |= source.info.model_dump(include={"threshold", "transform"})
        decoding = source.backbone.decoding
        facts["pixel_range"] = decoding.pixel_range if decoding else None
    return {key: json.dumps(value) for key, value in facts.items()}


def write_safetensors(source: BackboneFile | ClassifierFile, path: Path) -> None:
    from safetensors.numpy import save

    head = {f"fsl_head.{name}": array for name, array in source.read_group("head").items()}
    path.write_bytes(save(source.read_group("weights") | head, _metadata(source)))


def write_onnx(source: BackboneFile | ClassifierFile, path: Path) -> None:
    """Write the model, and check that onnxruntime reproduces it."""
    try:
        import onnx  # noqa: F401 (torch's exporter needs it)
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
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # These are stack traces, which hold this computer's paths.
    program.model.metadata_props.update(_metadata(source))
    weight_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    program.save(path, external_data=weight_bytes > MAX_EMBEDDED_BYTES)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for theirs, ours in zip(session.run(None, {"images": images.numpy()}), expected, strict=True):
        if not np.allclose(theirs, ours, rtol=TOLERANCE, atol=TOLERANCE):
            raise UserError(
                f"onnxruntime does not reproduce {source.path}, so nothing was written. "
                "Export it as safetensors."
            )


WRITERS = {"onnx": write_onnx, "safetensors": write_safetensors}


def write_export(
    source: BackboneFile | ClassifierFile, format: str, target: Path, workspace: Workspace
) -> None:
    """Write `target`, and any file that belongs beside it, once all of them are whole."""
    check_document(workspace, target)
    target.parent.mkdir(parents=True, exist_ok=True)
    # An ONNX file names its data file, so both are made under their final names.
    with TemporaryDirectory(".draft", ".", target.parent) as folder, ExitStack() as stack:
        WRITERS[format](source, Path(folder) / target.name)
        for made in sorted(Path(folder).iterdir()):
            draft = stack.enter_context(writing_document(workspace, target.with_name(made.name)))
            shutil.move(made, draft)
