"""Pinned arrays of every method on both paths, so that a refactoring changes no result.

On the processor and torch version that wrote arrays.npz they must match to the bit, and elsewhere
closely. After a change that is meant to give other numbers, raise the method's `revision` and pin
the cases that it touches:

    PIN_GOLDEN=1 pytest tests/golden -k NAME
"""

import os
import platform
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import torch

import fslcli
from fslcli.engine.evaluation import Evaluation
from fslcli.methods import METHODS
from fslcli.models.resnet12 import ResNet12
from fslcli.settings.methods import Calibration
from tests.conftest import quick, write_classes

ARRAYS = Path(__file__).with_name("arrays.npz")
TOLERANCE = 1e-3
"""Of an array's norm. Processors differ by up to 1e-4, and fine-tuning moves the scores by 4e-3."""
# A method that scores class names needs a text tower, which the tiny backbone here lacks.
CASES = {name: (name, {}) for name in METHODS if "names" not in METHODS[name].needs} | {
    "auto": ("auto", {}),
    "auto-usual-features": ("auto", {"middle_layers": False}),
    "dc-published": ("dc", {"dc": Calibration(samples=20).model_dump()}),
    "felmi-live": ("felmi", {"mixup.features": "live"}),
    "firth-mlp": ("firth", {"lp.head": "mlp"}),
    "lpftfb-calibrate": ("lpftfb", {"calibrate": True}),
    "lpftfb-batch-statistics": ("lpftfb", {"ft.batch_statistics": True}),
}
TRANSDUCTIVE = [
    *(name for name in METHODS if "queries" in METHODS[name].needs),
    "lpftfb-batch-statistics",
]


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = sorted(
        {line for line in lines if line.startswith(("vendor_id", "cpu family", "model\t"))}
    )
    return (
        f"{platform.machine()} {model} {torch.backends.cpu.get_cpu_capability()} "
        f"{torch.__version__}"
    )


def check(case, arrays):
    pinned = dict(np.load(ARRAYS)) if ARRAYS.exists() else {}
    arrays = {f"{case} {name}": array for name, array in arrays.items()}
    if os.environ.get("PIN_GOLDEN"):
        pinned |= arrays | {f"{case} machine": np.array(machine())}
        np.savez_compressed(ARRAYS, **pinned)
    for name, array in arrays.items():
        if pinned[f"{case} machine"] == machine() or name.endswith(("support", "query")):
            np.testing.assert_array_equal(array, pinned[name], err_msg=name)
        else:
            error = np.linalg.norm(array - pinned[name])
            assert error <= TOLERANCE * np.linalg.norm(pinned[name]) + 1e-6, name


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A data set, a support folder of unequal classes, and a checkpoint that no machine changes."""
    root = tmp_path_factory.mktemp("golden")
    names = [f"{split}/{split}-{index}" for split in ("train", "test") for index in range(5)]
    write_classes(root / "patterns", names, 10)
    for label, (name, count) in enumerate({"ant": 5, "bee": 3, "cat": 2}.items()):
        write_classes(root / "photos", [name], count, first_label=70 + label, noise=40)
    random, state = np.random.default_rng(0), ResNet12(1 / 32, 16, True).state_dict()
    for tensor in state.values():
        if tensor.ndim == 4:
            tensor.copy_(
                torch.from_numpy(random.normal(0, (2 / tensor[0].numel()) ** 0.5, tensor.shape))
            )
    torch.save({"model": state}, root / "weights.pth")
    return root


@pytest.fixture
def backbone(folder):
    options = {"dataset": str(folder / "patterns"), "settings": {"size": 16}}
    return fslcli.import_file(folder / "weights.pth", **options)


@pytest.mark.parametrize("case", CASES)
def test_episodes(folder, backbone, case):
    method, extra = CASES[case]
    shape = {"way": 3, "shot": 2, "queries": 3, "episodes": 2, "settings": quick(method) | extra}
    with mock.patch.object(
        Evaluation, "outcome", autospec=True, side_effect=Evaluation.outcome
    ) as outcome:
        results = fslcli.adapt(backbone, dataset=folder / "patterns", method=method, **shape)
    # A teacher's scores come first, where there is one.
    scores = np.concatenate([call.args[-1].numpy() for call in outcome.call_args_list])
    with h5py.File(results) as file:
        check(
            f"episodes {case}",
            {"support": file["support"][:], "query": file["query"][:], "scores": scores},
        )


@pytest.mark.parametrize("case", [case for case in CASES if case not in TRANSDUCTIVE])
def test_support_folder(folder, backbone, case, monkeypatch):
    # A few steps pin the arithmetic, but would be refused as too short to have learnt anything.
    monkeypatch.setattr("fslcli.engine.classifier.cross_validation.MAX_LOSS", 1)
    method, extra = CASES[case]
    pool = folder / "patterns" / "train" if method in ("labelhalluc", "felmi") else None
    classifier = fslcli.adapt(
        backbone,
        support=folder / "photos",
        unlabeled=pool,
        method=method,
        settings=quick(method) | extra,
    )
    predictions = list(fslcli.predict(classifier, folder / "photos"))
    with h5py.File(classifier) as file:
        arrays = {name: array[:] for name, array in file["head"].items()}
    arrays["predictions"] = np.array([(row.probability, row.familiarity) for row in predictions])
    check(f"support {case}", arrays)
