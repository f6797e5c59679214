"""A workspace that release 1.0.0 filled is used as it is. Above all, nothing is trained again."""

import shutil

import pytest

import fslcli
from fslcli.store.file import File
from tests.conftest import ROOT, TINY, write_classes

# The names that release 1.0.0 gave these files. Each ends in the file's key or fingerprint.
RELEASED_NAMES = {
    "images": "images-patterns-16px-a305edc68711.h5",
    "ce": "backbone-patterns-conv4-ce-1ep-44962804b1bf.h5",
    "s2m2": "backbone-patterns-conv4-s2m2-1ep-7899680f3659.h5",
}


@pytest.fixture
def patterns(tmp_path):
    names = [f"{split}/{split}-{index}" for split in ("train", "val", "test") for index in range(3)]
    return write_classes(tmp_path / "patterns", names, 6)


@pytest.mark.parametrize("recipe", ["ce", "s2m2"])
def test_a_backbone_has_the_key_that_the_release_gave_it(patterns, workspace, recipe):
    settings = TINY | ({"mixup_batch": 8} if recipe == "s2m2" else {})
    backbone = fslcli.pretrain(patterns, recipe=recipe, epochs=1, settings=settings)
    assert backbone.name == RELEASED_NAMES[recipe]
    assert recipe != "ce" or (workspace / RELEASED_NAMES["images"]).exists()


def test_a_released_backbone_is_found_and_left_as_it_is(workspace, fsl):
    workspace.mkdir()
    names = {
        "images": "images-patterns-16px-843fedc53e52.h5",
        "backbone": "backbone-patterns-conv4-ce-2ep-cf37a6d029e2.h5",
    }
    for kind, name in names.items():
        shutil.copy(ROOT / "tests" / "format-1" / f"{kind}.h5", workspace / name)
    before = {path: path.read_bytes() for path in workspace.iterdir()}
    results = fsl("adapt", "--way", 2, "--shot", 1, "--queries", 2, "--episodes", 2).path
    assert File(results).about["backbone"] == File(workspace / names["backbone"]).about
    assert "Pretraining" not in fsl("benchmark").err
    assert all(path.read_bytes() == content for path, content in before.items())
