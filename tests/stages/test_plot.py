import numpy as np
from PIL import Image

import fslcli
from tests.conftest import AWKWARD, QUICK, quick, write_classes


def test_every_plot_draws_something_in_each_format(lab, fsl, tmp_path):
    data = write_classes(tmp_path / "$awk_ward$", AWKWARD, 20, first_label=40)
    features = fslcli.extract_features(lab.backbone, dataset=data)
    labels = fslcli.pseudolabel(features, episodes=2, settings=quick("teacher"))
    felmi = fslcli.adapt(labels, settings={key: QUICK[key] for key in ("student", "mixup")})
    grid = fsl(
        "benchmark",
        features,
        "--method",
        "logistic",
        "--grid",
        "l2=0.1,1",
        "--episodes",
        3,
        "--format",
        "paths",
    ).out
    for kind, files in {
        "training": lab.backbone,
        "classes": features,
        "entropy": labels,
        "neighbours": labels,
        "tsne": felmi,
        "confusion": felmi,
        **dict.fromkeys(("sweep", "differences", "accuracy"), grid),
    }.items():
        with Image.open(fsl("plot", "--kind", kind, stdin=str(files)).path) as image:
            assert len(np.unique(np.asarray(image.convert("L")))) > 50, kind
    assert "sweep" in fsl("plot", stdin=grid).path.name
    assert fsl("plot", labels, "-o", "a.pdf").path.read_bytes().startswith(b"%PDF")
    assert "a_b 5% $x^$" in fsl("plot", felmi, "-o", "a.svg").path.read_text()
    fsl("plot", labels, "--kind", "sweep").refused("results")
    fsl("plot", labels, "-o", "a.gif").refused(".png")
