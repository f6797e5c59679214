"""From the user's own images to a classifier, its predictions and its exports."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors
import torch
from PIL import Image
from scipy import stats

import fslcli
from benchmarks.fixtures import CPU, image_task, method_settings
from fslcli.data import decode
from fslcli.errors import UserError
from fslcli.methods import METHODS, held_out
from fslcli.methods.fine_tuning import FineTuner
from fslcli.models import pretrained
from fslcli.models.describer import Describer
from fslcli.models.encoder import Encoder
from fslcli.report.statistics import wilson
from fslcli.store.hdf5 import File
from tests.conftest import SHARED, as_flags, pictures, quick, shell, write_classes

NAMES = ["=owl", "tit, blue", "wr\u00e9n"]


@pytest.fixture
def photos(tmp_path):
    """Unequal classes to learn from, and other images of them."""
    write_classes(tmp_path / "new", NAMES, 12, first_label=70, noise=25)
    for name, count in zip(NAMES, (6, 4, 1), strict=True):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(count):
            (tmp_path / "new" / name / f"{index:03}.png").rename(tmp_path / "photos" / name / f"{index:03}.png")
    return tmp_path / "photos"


@pytest.fixture
def classifier(lab, photos):
    return fslcli.adapt(support=photos, backbone=str(lab.backbone), output="birds.h5")


def accuracy(classifier):
    return np.mean([each.label == Path(each.path).parent.name for each in fslcli.predict(classifier, "new")])


@pytest.mark.parametrize("method", [name for name in METHODS if name != "tim"])
def test_every_inductive_method_makes_a_classifier(lab, photos, method):
    learning = {"student.from_teacher": True, "student.lr": 0.001} if method in ("felmi", "labelhalluc") else {}
    whole = "lp.", "ft.", "teacher."
    settings = {key: value for key, value in quick(method).items() if not key.startswith(whole)} | learning
    for name in NAMES[1:]:
        for path in sorted(Path("new", name).iterdir())[:2]:
            path.rename(photos / name / path.name)
    path = fslcli.adapt(
        lab.backbone, support=photos, unlabeled="new" if learning else None, method=method, settings=settings
    )
    assert File(path).about["report"]["images"] == 15
    assert accuracy(path) > 0.6


def test_the_file_alone_predicts_and_tells_nothing_of_this_disk(classifier, photos, workspace, fsl, tmp_path):
    shutil.rmtree(photos), shutil.rmtree(workspace)
    rows = list(csv.DictReader(io.StringIO(fsl("predict", classifier, "new", "--format", "csv", "--top-k", 9).out)))
    assert len(rows) == 25 and {row["label"] for row in rows} <= {"'=owl", *NAMES[1:]}
    assert all(
        sum(float(row[f"probability{rank}"]) for rank in ("", "_2", "_3")) == pytest.approx(1, abs=1e-4) for row in rows
    )
    lines = fsl(
        "predict", classifier, "--format", "jsonl", stdin="".join(f"{row['path']}\r\n" for row in rows[::-1])
    ).out.splitlines()
    for line, row in zip(map(json.loads, lines), rows[::-1], strict=True):
        assert (line["path"], line["probability"]) == (row["path"], pytest.approx(float(row["probability"]), abs=1e-4))
    assert str(tmp_path).encode() not in classifier.read_bytes()
    assert not workspace.exists()


def test_predictions_stream(classifier):
    def endless():
        while True:
            yield "new/wr\u00e9n/005.png"

    assert next(fslcli.predict(classifier, endless())).top[0][0] in NAMES
    assert shell(f"yes 'new/=owl/010.png' | fsl predict {classifier} | head -n 2").err == ""


def test_an_unreadable_image_is_named_and_the_rest_are_written(lab, classifier, photos, fsl):
    Path("new/broken.jpg").write_text("no image")
    ran = fsl("predict", classifier, "new", "absent.png", "-o", "out.jsonl")
    assert ran.code == 2 and all(part in ran.err for part in ("broken.jpg", "absent.png", "2 of 27"))
    assert len(Path("out.jsonl").read_text().splitlines()) == 25
    shutil.copy("new/broken.jpg", photos / "=owl")
    fsl("adapt", "--support", photos, "--backbone", lab.backbone).refused("=owl/broken.jpg")


def test_adding_a_class_costs_only_its_own_images(lab, classifier, photos, fsl):
    write_classes(photos, ["jay"], 3, first_label=90)
    (photos / "=owl").rename(photos / "owl")
    assert (
        "support set: 3 images" in fsl("adapt", "--support", photos, "--backbone", lab.backbone, "-o", classifier).err
    )
    assert File(classifier).read_names("classes") == ["jay", "owl", *NAMES[1:]]


@pytest.mark.parametrize(
    ("start", "separator", "ending"),
    [
        ("path,label\n", ",", "\n"),
        ("\ufeffMy birds;;\r\n;;\r\nFile Name ; Class;note\r\n", ";", ";\r\n;;\r\n"),
        ("", "\t", "\n"),
    ],
    ids=["plain", "spreadsheet", "no header"],
)
def test_a_table_gives_the_folders_classifier(lab, classifier, photos, start, separator, ending):
    paths = sorted(photos.glob("*/*"), reverse=True)
    rows = (f'"{path.parent.name}\\{path.name}"{separator} "{path.parent.name} "{ending}' for path in paths)
    (photos / "list.csv").write_text(start + "".join(rows), newline="")
    assert File(fslcli.adapt(lab.backbone, support=photos / "list.csv")).fingerprint == File(classifier).fingerprint


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b\n1,2\n", ["header", "'label'"]),
        ("path,label\nnone.png,x\n", ["line 2", "none.png"]),
        ("path,label\n=owl/000.png,\n", ["line 2", "label is empty"]),
        ("path,label\n=owl/000.png,tit, blue\n", ["line 2", "more cells"]),
        ("path,label\n=owl/000.png,Owl\n=owl/001.png,owl\n", ["'Owl'", "case"]),
        ("path,label\n=owl/000.png,owl\n", ["from 2 to 1,000", "has 1"]),
        ("path,label\n=owl/000.png,owl\0\n", ["line 2", "control character"]),
        ("path,label\nx.png,wr\u00e9n\n", ["UTF-8"]),
    ],
)
def test_a_bad_table_is_explained(photos, fsl, text, words):
    (photos / "list.csv").write_text(text, encoding="cp1252")
    fsl("adapt", "--support", photos / "list.csv").refused("list.csv", *words)


def test_it_reports_mislabelled_images_copies_and_untested_classes(lab, tmp_path, fsl):
    root = write_classes(tmp_path / "photos", "abc", 8, first_label=70, noise=10)
    write_classes(root, "d", 1, first_label=80)
    (root / "a" / "007.png").rename(root / "b" / "stray.png")
    shutil.copy(root / "c" / "000.png", root / "a" / "twin.png")
    shutil.copy(root / "c" / "001.png", root / "c" / "copy.png")
    ran = fsl("adapt", "--support", root, "--backbone", lab.backbone)
    for text in (ran.err, fsl("inspect", ran.path).out):
        assert all(
            part in text
            for part in (
                "b/stray.png looks like a",
                "b taken for a: 1",
                "a/twin.png (a) = c/000.png (c)",
                "on 23 images",
                "images:\n  d\n",
            )
        )
    assert fsl("plot", ran.path).path.suffix == ".png"


def test_the_stated_accuracy_is_not_flattered_by_the_selection(lab, tmp_path):
    """With labels that mean nothing, it must be chance."""
    stated = []
    for seed in range(8):
        for index, picture in enumerate(pictures(seed, 24)):
            (folder := tmp_path / str(seed) / str(index % 4)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(folder / f"{index}.png")
        stated.append(File(fslcli.adapt(lab.backbone, support=tmp_path / str(seed))).about["report"]["accuracy"])
    assert np.mean(stated) < 32


def test_calibration_finds_the_true_sharpness_and_never_certainty():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4000, 4, generator=generator)
    assert held_out.best_sharpness(
        logits, torch.multinomial((3 * logits).softmax(1), 1, generator=generator)[:, 0]
    ) == pytest.approx(3, rel=0.07)
    assert (held_out.best_sharpness(torch.eye(2), torch.arange(2)) * torch.eye(2)).softmax(1).max() == pytest.approx(
        0.75, abs=0.01
    )


@pytest.mark.parametrize(("right", "count"), [(0, 5), (33, 40), (40, 40)])
def test_wilsons_interval_is_scipys(right, count):
    assert wilson(right, count) == pytest.approx(
        [100 * each for each in stats.binomtest(right, count).proportion_ci(method="wilson")]
    )


def test_none_of_these_and_the_score_on_a_labelled_folder(classifier, fsl, tmp_path):
    write_classes(tmp_path / "new", ["stranger"], 10, first_label=99, noise=25)
    ran = fsl("predict", classifier, "new", "--evaluate")
    assert "none of these" not in ran.out and "on 25 images" in ran.err and "10 images are of classes" in ran.err
    assert float(ran.err.rpartition(": ")[2]) > 0.8
    scored = list(fslcli.predict(classifier, "new", evaluate=True))
    assert len(scored) == 35 and all(each.truth == Path(each.path).parent.name for each in scored)
    rejected = {each.path for each in fslcli.predict(classifier, "new", reject=True) if each.label is None}
    assert sum("stranger" in path for path in rejected) >= 6
    assert fsl("predict", classifier, "new", "--threshold", 2).out.count("(none of these)") == 35


def test_a_pool_is_labelled_and_piped_into_felmi(lab, photos, fsl):
    Path("new/broken.jpg").write_text("no image")
    ran = fsl("pseudolabel", "--support", photos, "--unlabeled", "new", "--backbone", lab.backbone, "--csv", "pool.csv")
    rows = list(csv.DictReader(io.StringIO(Path("pool.csv").read_text())))
    assert len(rows) == 25 and "broken.jpg" in ran.err
    assert np.mean([row["label"].lstrip("'") == Path(row["path"]).parent.name for row in rows]) > 0.6
    assert all(0 < float(row["entropy"]) < np.log(3) for row in rows)
    made = fsl("adapt", "--method", "felmi", "--set", "student.steps=3", stdin=ran.out).path
    assert File(made).kind == "classifier"
    weights = File(made).read_group("weights")
    assert any(
        not np.array_equal(array, weights[name]) for name, array in File(lab.backbone).read_group("weights").items()
    )
    assert fsl("plot", ran.path, "--kind", "neighbours").code == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--method", "tim"], ["transductive"]),
        (["--shot", 3], ["does not apply"]),
        (["--method", "felmi"], ["--unlabeled"]),
        (["--backbone", "resnet1800"], ["Did you mean"]),
    ],
)
def test_what_does_not_suit_a_support_set_is_refused(photos, fsl, flags, words):
    fsl("adapt", "--support", photos, *flags).refused(*words)


@pytest.mark.parametrize(
    ("method", "settings"), [("auto", {}), ("dc", {"dc.power": 0.5}), ("firth", {"lp.head": "mlp"})]
)
def test_onnxruntime_gives_our_predictions(lab, photos, fsl, tmp_path, method, settings):
    classifier = fsl("adapt", lab.backbone, "--support", photos, "--method", method, *as_flags(settings)).path
    exported = fsl("export", classifier, "-o", "birds.onnx").path
    session, ours = onnxruntime.InferenceSession(exported), list(fslcli.predict(classifier, "new"))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    probabilities, familiarity = session.run(
        None, {"images": np.stack([np.asarray(Image.open(each.path)) for each in ours])}
    )
    assert [classes[each] for each in probabilities.argmax(1)] == [each.label for each in ours]
    np.testing.assert_allclose(
        [probabilities.max(1), familiarity],
        np.transpose([(each.probability, each.familiarity) for each in ours]),
        atol=1e-3,
    )
    assert b"site-packages" not in exported.read_bytes()


def test_safetensors_holds_the_weights_the_head_and_the_classes(classifier):
    with safetensors.safe_open(fslcli.export(classifier, "birds.safetensors"), "np") as file:
        assert json.loads(file.metadata()["classes"]) == NAMES
        assert np.array_equal(file.get_tensor("fsl_head.weight"), File(classifier).read("head/weight"))
        assert np.array_equal(file.get_tensor("layer1.0.weight"), File(classifier).read("weights/layer1.0.weight"))


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_timm_models_describe_images_and_fine_tune(name, monkeypatch):
    create = pretrained.create
    monkeypatch.setattr(pretrained, "create", lambda spec, download: create(spec, False))
    with CPU.seeded(0):
        encoder = Encoder(pretrained.describe(name).model_copy(update={"size": 32}), CPU)
    task, describer = image_task(encoder, 3, 2, 8), Describer(encoder)
    assert len(describer.sizes()) == 4
    torch.testing.assert_close(describer.groups(task.images)[0][0], task.support[0])
    tuner = FineTuner(
        METHODS["lpftfb"].load(), encoder, 3, method_settings("lpftfb", lp={"epochs": 1}, ft={"epochs": 1})
    )
    tuner.fit(task)
    layers = {
        f"{key}.weight"
        for key, module in encoder.network.named_modules()
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear)
    }
    assert {key for key, each in tuner.student.network.named_parameters() if each.requires_grad} == layers
    changed = {
        key for key, array in tuner.student.weights().items() if not np.array_equal(array, encoder.weights()[key])
    }
    assert changed and changed <= layers


def saved(image, name, **options):
    image.save(name, **options)
    return np.asarray(decode.open_picture(name, 64)).astype(int)


def test_images_as_people_have_them_decode_to_the_same_picture():
    x, y = np.meshgrid(np.linspace(0, 255, 48), np.linspace(0, 255, 32))
    pixels = np.stack([x, y, 255 - x], axis=2).astype(np.uint8)
    colour, grey = Image.fromarray(pixels), np.asarray(Image.fromarray(pixels).convert("L"))
    for name in ("a.png", "a.webp", "a.tiff", "a.avif", "a.bmp", "a.heic", "a.JPG"):
        decode._formats()
        assert np.abs(saved(colour, name) - pixels).mean() < 5, name
    assert np.abs(saved(colour.convert("CMYK"), "cmyk.jpg") - pixels).mean() < 5
    assert np.abs(saved(colour.quantize(), "palette.png") - pixels).mean() < 6
    for name, values in {
        "8.png": grey,
        "16.png": grey.astype("u2") * 257,
        "16.tiff": grey.astype("u2") * 257,
        "f.tiff": grey / np.float32(255),
    }.items():
        assert np.array_equal(saved(Image.fromarray(values), name), grey[..., None].repeat(3, 2)), name
    for orientation, turn in ((3, 2), (6, 1), (8, -1)):
        (exif := Image.Exif())[0x0112] = orientation
        assert np.abs(saved(Image.fromarray(np.rot90(pixels, turn)), "turned.jpg", exif=exif) - pixels).mean() < 5
    colour.putalpha(0)
    assert saved(colour, "clear.png").min() == 255


@pytest.mark.skipif(not SHARED.exists(), reason="the real images in ../shared are absent")
def test_real_files_of_each_kind(tmp_path):
    shutil.unpack_archive(SHARED / "image-kinds.tar.xz", tmp_path, filter="data")
    squares = {
        path.name: decode.to_square(decode.open_picture(path, 64), 64, "crop").astype(int)
        for path in tmp_path.glob("image-kinds/*.*")
    }
    assert all(np.abs(squares[f"Landscape_{each}.jpg"] - squares["Landscape_1.jpg"]).mean() < 3 for each in (3, 6, 7))
    deep = np.asarray(Image.open(path := tmp_path / "image-kinds" / "L_16__128x128.png"))
    assert np.abs(np.asarray(decode.open_picture(path, 64))[..., 0] - deep / 257).max() <= 0.5
    assert all(squares[name].std() > 30 for name in ("L_8__128x128.heif", "RGB_10__128x128.heif"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_and_missing_decoders_are_explained(monkeypatch):
    Image.new("1", (13_000, 12_000)).save("vast.png")
    with pytest.raises(UserError, match=r"vast\.png has more than 150 megapixels"):
        decode.open_picture("vast.png", 64)
    Path("photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(decode, "_formats", decode._formats.__wrapped__)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        decode.open_picture("photo.HEIC", 64)
