"""Adding images to a classifier with its file alone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fslcli
from fslcli.store.file import File
from tests.conftest import ROOT, write_classes


@pytest.mark.parametrize(
    "choices",
    [{}, {"unlabeled": "new"}, {"method": "logistic", "settings": {"l2": 0.1, "fit": "crop"}}],
    ids=["auto", "pool", "logistic"],
)
def test_growing_equals_training_on_everything(lab, photos, tmp_path, choices):
    more = write_classes(tmp_path / "more", ["jay"], 3, first_label=90)
    (more / "=owl").mkdir()
    for path in sorted(Path("new/=owl").iterdir())[:2]:
        shutil.copy(path, more / "=owl" / f"new-{path.name}")
    fslcli.adapt(lab.backbone, support=photos, output="first.h5", **choices)
    shutil.copytree(more, photos, dirs_exist_ok=True)
    at_once = File(fslcli.adapt(lab.backbone, support=photos, **choices))
    shutil.rmtree(photos), shutil.rmtree("new")

    grown = File(fslcli.adapt("first.h5", support=more, workspace=tmp_path / "elsewhere"))
    for name in ("classes", "support/names", "support/hashes"):
        assert grown.read_names(name) == at_once.read_names(name)
    for name, array in at_once.read_group("head").items():
        np.testing.assert_allclose(grown.read(f"head/{name}"), array, atol=2e-3, rtol=1e-3)
    assert grown.about["report"]["recalls"] == at_once.about["report"]["recalls"]
    assert grown.about["backbone"] == at_once.about["backbone"]
    assert not any("thumbnails" in name or "images" in name for name in grown.shapes)


def test_a_resaved_copy_of_an_earlier_photo_is_tested_once(classifier, photos, fsl):
    Path("more/=owl").mkdir(parents=True)
    Image.open(photos / "=owl/001.png").save("more/=owl/resaved.bmp")
    report = File(fsl("adapt", classifier, "--support", "more").path).about["report"]
    assert list(map(sorted, report["copies"])) == [["=owl/001.png", "=owl/resaved.bmp"]]


def test_what_cannot_grow_says_what_is_needed(lab, classifier, photos, fsl):
    released = next(
        path for path in (ROOT / "tests/format-1").rglob("*.h5") if File(path).kind == "classifier"
    )
    fsl("adapt", released, "--support", "new").refused("1.0.0", "in one folder")
    tuned = fslcli.adapt(lab.backbone, support=photos, method="teacher", settings={"folds": 0})
    fsl("adapt", tuned, "--support", "new").refused("teacher", "in one folder")
    grow = "adapt", classifier, "--support"
    fsl(*grow, "new", "--method", "lpft").refused("lpft", "in one folder")
    fsl(*grow, "new", "--backbone", "resnet18").refused("--backbone cannot change")
    fsl(*grow, "new", "-o", classifier).refused("is an input")
    fsl(*grow, photos).refused("already trained")
    Path("new/=owl").rename("new/=Owl")
    fsl(*grow, "new").refused("'=owl'", "'=Owl'")
