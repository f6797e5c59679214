import numpy as np
import onnxruntime
import pytest
import torch

from fslcli.errors import UserError
from fslcli.store import exports
from fslcli.store.kinds import BackboneFile
from fslcli.store.workspace import Workspace
from tests.conftest import pictures
from tests.synthetic import CPU


def test_a_large_onnx_model_has_its_weights_beside_it(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "MAX_EMBEDDED_BYTES", 0)
    arguments = BackboneFile(lab.backbone), "onnx", tmp_path / "out" / "big.onnx", Workspace()
    exports.write_export(*arguments)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(path.name for path in moved.iterdir()) == ["big.onnx", "big.onnx.data"]
    session = onnxruntime.InferenceSession(moved / "big.onnx")
    [features] = session.run(None, {"images": pictures(0, 24)})
    expected = arguments[0].load_encoder(CPU).embed(torch.from_numpy(pictures(0, 24)))
    np.testing.assert_allclose(features, expected, atol=1e-3)

    (tmp_path / "out").mkdir()
    (theirs := tmp_path / "out" / "big.onnx.data").write_text("the user's own")
    with pytest.raises(UserError, match=r"big\.onnx\.data exists"):
        exports.write_export(*arguments)
    assert list((tmp_path / "out").iterdir()) == [theirs] and theirs.read_text() == "the user's own"
