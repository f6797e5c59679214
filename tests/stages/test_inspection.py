"""A quality engineer's job: small defects, a chosen risk, and shipping what was tested."""

import csv
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import mahalanobis

import fslcli
from fslcli.engine.classifier.local_evidence import SHRINKAGE, usual_patches
from fslcli.engine.classifier.patch_scores import directions
from fslcli.models import quantised
from fslcli.pipeline.predict import extractors
from fslcli.pipeline.support import patch_sample
from fslcli.store.kinds import ClassifierFile
from tests.conftest import write_classes
from tests.pipeline.datasets.test_backbones import save_model

pytestmark = pytest.mark.usefixtures("default_precision")
SIDE, CELLS = 96, 6


def write_parts(root, seed, **counts):
    """Mottled grey parts. A defect is a red speck, and its file is named for the cell."""
    random = np.random.default_rng(seed)
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.uniform(90, 160, (12, 12, 1)).repeat(8, 0).repeat(8, 1)
            pixels = (pixels + random.normal(0, 6, (SIDE, SIDE, 3))).astype(np.uint8)
            y, x = random.integers(0, CELLS, 2)
            if name == "defect":
                pixels[16 * y + 4 : 16 * y + 12, 16 * x + 4 : 16 * x + 12] = 190, 70, 70
            Image.fromarray(pixels).save(root / name / f"{x}{y}-{seed}-{index}.png")
    return root


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    root = tmp_path_factory.mktemp("plant")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        save_model(root / "model")
    write_parts(root / "parts", 0, good=20, defect=6)
    write_parts(root / "test", 1, good=20, defect=20)
    return root


@pytest.fixture
def adapt(plant):
    def run(output="parts.h5", support=plant / "parts", settings=None, **options):
        backbone, settings = f"local-dir:{plant / 'model'}", {"size": SIDE, **(settings or {})}
        return fslcli.adapt(
            support=support, backbone=backbone, settings=settings, output=output, **options
        )

    return run


def accuracy(classifier, folder):
    return np.mean(
        [row.label == row.truth for row in fslcli.predict(classifier, folder, evaluate=True)]
    )


def test_a_patch_is_as_unusual_as_its_mahalanobis_distance():
    *photos, new = np.random.default_rng(0).integers(-127, 128, (5, 3, 3, 6), np.int8)
    known = directions(np.array(photos)).reshape(-1, 6)
    covariance = np.cov(known.T, bias=True)
    inverse = np.linalg.inv(covariance + SHRINKAGE * np.trace(covariance) / 6 * np.eye(6))
    expected = [mahalanobis(patch, known.mean(0), inverse) for patch in directions(new)]
    np.testing.assert_allclose(usual_patches(photos).maps(new)[:, 0], expected, rtol=1e-4)


def test_patches_find_a_speck_and_show_where_it_is(adapt, plant, fsl):
    local, whole = adapt(), adapt("whole.h5", settings={"patches": False})
    assert accuracy(local, plant / "test") == 1 > accuracy(whole, plant / "test")
    for precision in ("auto", "auto", "float32"):  # The second pass comes from the cache.
        for row in fslcli.predict(local, plant / "test", precision=precision):
            cell = row.spot and "".join(str(int(CELLS * share)) for share in row.spot)
            assert cell == (Path(row.path).name[:2] if row.label == "defect" else None)
    for folder in ("parts", "test"):
        page = fsl(
            "predict", local, plant / folder, "--evaluate", "-o", f"{folder}.html"
        ).path.read_text()
        assert all(words in page for words in ("A ring marks", "Precision", "AUROC 100.0"))


def test_only_a_classifier_that_patches_help_keeps_any_and_within_the_bound(adapt, monkeypatch):
    patterns = write_classes(Path("patterns"), "ab", 8, side=SIDE, noise=25)
    assert not [
        name
        for name in ClassifierFile(adapt(support=patterns)).shapes
        if "/patch" in name and "weights" not in name
    ]
    monkeypatch.setattr(patch_sample, "MAX_PHOTOS", 16)
    file = ClassifierFile(adapt())
    assert file.shapes["support/patches"][0] == file.info.report["images"] == 16


def test_edits_elsewhere_equal_training_at_once_and_keep_the_risks(adapt, plant, fsl):
    shutil.copytree(plant / "parts", "parts")
    first = adapt(support="parts", recall={"Defect": 0.6}, max_error=0.3)
    more = write_parts(Path("more"), 2, good=3, defect=3)
    at_once = adapt(
        "all.h5", ["parts", more], rename={"defect": "bad"}, recall={"bad": 0.6}, max_error=0.3
    )
    shutil.rmtree("parts")
    grown = fslcli.adapt(first, support=more, rename={"defect": "bad"}, workspace="elsewhere")
    ours, theirs = ClassifierFile(grown), ClassifierFile(at_once)
    assert ours.rule == theirs.rule and ours.rule.cutoffs and "patch_weight" in ours.head
    np.testing.assert_equal(ours.head, theirs.head)
    plain = fsl("adapt", grown, "--recall", "bad=0", "--max-error", "1").path
    assert not any(ClassifierFile(plain).rule)


def test_an_edit_keeps_the_patches_that_another_method_was_given(adapt):
    first = adapt(method="logistic", settings={"patches": True})
    edited = ClassifierFile(fslcli.adapt(first, rename={"defect": "bad"}))
    assert edited.settings["patches"] and "patch_weight" in edited.head


def test_risks_are_stated_applied_and_written_out(adapt, plant, fsl):
    whole = adapt(settings={"patches": False})
    ran = fsl("adapt", whole, "--recall", "defect=0.95", "--max-error", "0.02", "-o", "risk.h5")
    assert "at least 68.1% of defect" in ran.err and "at least 39 more" in ran.err
    assert "False alarms" in ran.err and "cannot promise 2%" in ran.err
    held_out = list(csv.DictReader(fsl("export", "risk.h5", "-o", "a.csv").path.open()))
    assert [row["label"] for row in held_out if row["truth"] == "defect"] == 6 * ["defect"]
    [(_, cutoff)], least = ClassifierFile("risk.h5").rule
    assert cutoff == min(float(row["probability_of_defect"]) for row in held_out[:6]) < 0.5

    lines = fsl(
        "predict", "risk.h5", plant / "test", "--format", "csv", "--sort-into", "sorted"
    ).out
    rows = list(csv.DictReader(lines.splitlines()))
    for row, plain in zip(rows, fslcli.predict(whole, plant / "test", top_k=2), strict=True):
        assert (row["label"] == "defect") == (dict(plain.top)["defect"] >= cutoff)
        assert row["unsure"] == str(dict(plain.top)[row["label"]] < least)
    assert len(list(Path("sorted/_unsure").iterdir())) == lines.count("True") > 0
    assert fslcli.load(fsl("adapt", whole, "--support", "sorted").path).classes == [
        "defect",
        "good",
    ]

    fsl("adapt", whole, "--recall", "defect=95").refused("recall", "less than 1")
    fsl("adapt", whole, "--recall", "scratch=0.9").refused("scratch", "defect")
    fsl("adapt", whole, "--max-error", "0.1", "--set", "folds=0").refused("held-out")
    fsl("predict", whole, plant / "test", "--threshold", "0.999").refused("not a probability")
    assert fsl("predict", whole, plant / "test", "--threshold", "0.999", "--reject").code == 0


def test_good_photos_alone_make_a_classifier_that_can_grow(adapt, plant, fsl):
    alone = adapt("good.h5", plant / "parts" / "good")
    rows = list(fslcli.predict(alone, plant / "test"))
    assert all(row.rejected and row.spot for row in rows[:20])
    assert sum(row.label == "good" for row in rows[20:]) >= 16
    fsl("adapt", alone, "--support", plant / "parts" / "defect").refused("outside any class folder")
    fsl("adapt", alone, "--recall", "good=0.9").refused("need two")
    fsl("predict", alone, plant / "test", "--label-next", 2).refused("needs two")
    tested = fsl("predict", alone, plant / "test" / "good", "--evaluate").err
    assert "of 20 images of good" in tested and "Accuracy" not in tested
    shutil.copytree(plant / "parts" / "defect", "more/defect")
    grown = ClassifierFile(fslcli.adapt(alone, support="more"))
    np.testing.assert_equal(grown.head, ClassifierFile(adapt()).head)


@pytest.mark.parametrize("form", ["int8", "portable"])
def test_an_export_decides_as_the_classifier_that_was_tested(adapt, plant, fsl, monkeypatch, form):
    if form == "int8":
        monkeypatch.setattr(quantised, "MIN_VALUES", 1)
        monkeypatch.setattr(
            extractors, "INT8_BACKBONES", names := {ClassifierFile(adapt()).backbone.spec.name}
        )
        monkeypatch.setattr("fslcli.stages.export.INT8_BACKBONES", names)
    classifier = adapt(recall={"good": 0.5}, max_error=0.3)
    exported = fslcli.export(classifier, "parts.onnx", portable=form == "portable")
    ours, theirs = (fslcli.load(path).predict(plant / "test") for path in (classifier, exported))
    decisions = [(["defect", "good"].index(row.label), row.unsure) for row in ours]
    assert [(row.label, row.unsure) for row in theirs] == [(row.label, row.unsure) for row in ours]
    np.testing.assert_allclose(
        *([(row.probability, row.familiarity) for row in rows] for rows in (ours, theirs)),
        atol=1e-5 if form == "int8" else 2e-3,
    )
    assert "100.0%" in fsl("predict", exported, plant / "test", "--evaluate").err
    if form == "portable":
        model = onnx.load(exported)
        assert (model.ir_version, [used.version for used in model.opset_import]) == (8, [18])
    else:
        batch = np.stack([np.asarray(Image.open(row.path)) for row in ours])
        outputs = onnxruntime.InferenceSession(exported).run(["label", "unsure"], {"images": batch})
        assert list(zip(*outputs, strict=True)) == decisions
        fsl("predict", exported, plant / "test", "--label-next", "2").refused(".h5")


def test_another_onnx_file_is_refused(plant, fsl):
    Path("text.onnx").write_text("not a model")
    fsl("predict", "text.onnx", plant / "test").refused("cannot load")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> g (float x) => (float y) {y = Abs(x)}'
    )
    onnx.save(model, "other.onnx")
    fsl("predict", "other.onnx", plant / "test").refused("not a classifier")
