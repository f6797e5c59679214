import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import fslcli
from tests.conftest import NAMES, shell, write_classes


def test_the_file_alone_predicts_and_tells_nothing_of_this_disk(
    classifier, photos, workspace, fsl, tmp_path
):
    shutil.rmtree(photos), shutil.rmtree(workspace)
    rows = list(
        csv.DictReader(
            io.StringIO(fsl("predict", classifier, "new", "--format", "csv", "--top-k", 9).out)
        )
    )
    assert len(rows) == 25 and {row["label"] for row in rows} <= {"'=owl", *NAMES[1:]}
    assert all(
        sum(float(row[f"probability{rank}"]) for rank in ("", "_2", "_3"))
        == pytest.approx(1, abs=1e-4)
        for row in rows
    )
    lines = fsl(
        "predict",
        classifier,
        "--format",
        "jsonl",
        stdin="".join(f"{row['path']}\r\n" for row in rows[::-1]),
    ).out.splitlines()
    for line, row in zip(map(json.loads, lines), rows[::-1], strict=True):
        assert (line["path"], line["probability"]) == (
            row["path"],
            pytest.approx(float(row["probability"]), abs=1e-4),
        )
    assert str(tmp_path).encode() not in classifier.read_bytes()
    assert not workspace.exists()


def test_predictions_stream(classifier):
    def endless():
        while True:
            yield "new/wr\u00e9n/005.png"

    assert next(fslcli.predict(classifier, endless())).top[0][0] in NAMES
    ran = shell(f"yes 'new/=owl/010.png' | fsl predict {classifier} | head -n 2")
    assert [line for line in ran.err.splitlines() if not line.startswith("Running on")] == []
    assert len(ran.out.splitlines()) == 2


def test_an_unreadable_image_is_named_and_the_rest_are_written(lab, classifier, photos, fsl):
    Path("new/broken.jpg").write_text("no image")
    ran = fsl("predict", classifier, "new", "absent.png", "-o", "out.jsonl")
    assert ran.code == 2 and all(
        part in ran.err for part in ("broken.jpg", "absent.png", "2 of 27")
    )
    assert len(Path("out.jsonl").read_text().splitlines()) == 25
    shutil.copy("new/broken.jpg", photos / "=owl")
    fsl("adapt", "--support", photos, "--backbone", lab.backbone).refused("=owl/broken.jpg")


def test_none_of_these_and_the_score_on_a_labelled_folder(classifier, fsl, tmp_path):
    write_classes(tmp_path / "new", ["stranger"], 10, first_label=99, noise=25)
    for path in (tmp_path / "new" / "stranger").iterdir():
        Image.open(path).point(lambda level: level // 3).save(path)
    ran = fsl("predict", classifier, "new", "--evaluate")
    assert (
        "none of these" not in ran.out
        and "on 25 images" in ran.err
        and "10 images are of classes" in ran.err
    )
    assert float(ran.err.rpartition(": ")[2]) > 0.8
    scored = list(fslcli.predict(classifier, "new", evaluate=True))
    assert len(scored) == 35 and all(each.truth == Path(each.path).parent.name for each in scored)
    rejected = {
        each.path for each in fslcli.predict(classifier, "new", reject=True) if each.label is None
    }
    assert sum("stranger" in path for path in rejected) >= 6
    assert sum("stranger" not in path for path in rejected) <= 1
    assert fsl("predict", classifier, "new", "--threshold", 2).out.count("(none of these)") == 35
