import csv
from pathlib import Path

import numpy as np
from scipy import stats

from fslcli.store.file import File
from tests.conftest import as_flags, quick


def test_soft_labels_as_csv_agree_with_the_labels_file(lab, fsl):
    labels = File(
        fsl(
            "pseudolabel",
            lab.features,
            "--episodes",
            3,
            "--csv",
            "soft.csv",
            "--csv-episode",
            2,
            *as_flags(quick("teacher")),
        ).path
    )
    with open("soft.csv") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    features = File(lab.features).read("base/features")
    logits = features / np.linalg.norm(features, axis=1, keepdims=True) @ labels.read(
        "teacher/weight", 2
    ).T + labels.read("teacher/bias", 2)
    shares = np.array(
        [[float(value) for key, value in row.items() if key.startswith("p:")] for row in rows]
    )
    np.testing.assert_allclose(
        shares, np.exp(logits) / np.exp(logits).sum(1, keepdims=True), atol=1e-5
    )
    np.testing.assert_allclose(
        [float(row["entropy"]) for row in rows], stats.entropy(shares, axis=1), atol=1e-4
    )
    assert sum(int(row["kept"]) for row in rows) >= 125
    fsl("pseudolabel", lab.features, "--episodes", 3, "--csv", "x.csv", "--csv-episode", 3).refused(
        "no episode 3"
    )


def test_a_csv_that_cannot_be_written_is_refused_before_the_work(lab, fsl, workspace):
    Path("mine.csv").write_text("notes")
    fsl("pseudolabel", lab.features, "--csv", "mine.csv").refused("mine.csv exists")
    fsl("pseudolabel", lab.features, "--csv", "new.csv", "--csv-episode", 600).refused("0 to 599")
    assert not workspace.exists()
