"""`fsl export`: a classifier or a backbone as ONNX or safetensors."""

import json
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fslcli.errors import UserError, unknown
from fslcli.stages.predict import load_classifier
from fslcli.stages.run import PathLike, Run
from fslcli.store import backbones
from fslcli.store.documents import check_document, writing_document
from fslcli.store.hdf5 import File

if TYPE_CHECKING:
    from torch import nn

FORMATS = ("onnx", "safetensors")
TOLERANCE = 2e-3


def export(
    file: PathLike, output: PathLike | None = None, *, format: str | None = None, workspace: PathLike | None = None
) -> Path:
    """Write `file` for other programs, and return the path. The suffix of `output` names the format; else ONNX."""
    run, source = Run.of(workspace=workspace, device="cpu", precision="float32"), File(file, "classifier", "backbone")
    format = format or (Path(output).suffix.lower().removeprefix(".") if output else "onnx")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    target = Path(output or source.path.with_suffix(f".{format}")).absolute()
    check_document(run.workspace, target)
    spec = backbones.spec_of(source)
    facts = {"backbone": spec.model_dump(), "side": spec.side, "fit": spec.fit}
    if source.kind == "classifier":
        facts |= {
            "classes": source.read_names("classes"),
            **{key: source.about[key] for key in ("threshold", "transform")},
        }
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    with writing_document(run.workspace, target) as draft:
        (_write_onnx if format == "onnx" else _write_safetensors)(run, source, draft, metadata)
    return target


def _write_safetensors(run: Run, source: File, path: Path, metadata: dict[str, str]) -> None:
    from safetensors.numpy import save

    head = {f"fsl_head.{name}": array for name, array in source.read_group("head").items()}
    path.write_bytes(save(source.read_group("weights") | head, metadata))


def _write_onnx(run: Run, source: File, path: Path, metadata: dict[str, str]) -> None:
    try:
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    except ImportError:
        raise UserError("ONNX export needs three more packages: pip install onnx onnxruntime onnxscript") from None
    import torch

    from fslcli.models.describer import Describer

    model: nn.Module
    if source.kind == "classifier":
        model, outputs = load_classifier(source, run.runtime()), ["probabilities", "familiarity"]
    else:
        model, outputs = Describer(backbones.load_encoder(source, run.runtime()), middle=False).eval(), ["features"]
    side = backbones.spec_of(source).side
    images = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, side, side, 3), np.uint8))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.onnx.export(
            model, (images[:2],), input_names=["images"], output_names=outputs, dynamic_shapes=shapes, verbose=False
        )
        expected = model(images)
    assert program
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this computer.
    onnx.helper.set_model_props(graph, metadata)
    path.write_bytes(graph.SerializeToString())

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    pairs = zip(
        session.run(None, {"images": images.numpy()}), expected if len(outputs) > 1 else [expected], strict=True
    )
    if not all(np.allclose(theirs, ours, rtol=TOLERANCE, atol=TOLERANCE) for theirs, ours in pairs):
        raise UserError(
            f"onnxruntime does not reproduce {source.path}, so nothing was written. Export it as safetensors."
        )
