import json
import os
import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from pydantic import BaseModel

import fslcli
from fslcli.store.file import KINDS, File
from fslcli.store.writing import Content, write
from tests.conftest import ROOT


def test_results_have_the_documented_layout(lab):
    with h5py.File(
        fslcli.adapt(lab.features, method="ncm", way=3, shot=2, queries=4, episodes=7)
    ) as file:
        assert (file.attrs["kind"], file.attrs["format_version"]) == ("results", 1)
        assert (file["support"].shape, file["query"].shape, file["predicted"].shape) == (
            (7, 6),
            (7, 12),
            (7, 12),
        )
        assert (
            json.loads(file.attrs["inputs"])["features"]["fingerprint"]
            == File(lab.features).fingerprint
        )
        assert json.loads(file.attrs["settings"])["episode.way"] == 3
        assert {"device", "precision", "torch", "fslcli"} <= json.loads(
            file.attrs["provenance"]
        ).keys()


def test_files_of_format_version_1_open_and_work(tmp_path):
    """The files in tests/format-1 hold generated patterns. They must never be made again."""
    folder = shutil.copytree(ROOT / "tests" / "format-1", tmp_path / "old")
    paths = {kind: folder / f"{kind}.h5" for kind in KINDS}
    for kind, path in paths.items():
        assert File(path).intact and kind in fslcli.inspect(path)
    features = File(fslcli.extract_features(paths["backbone"], precision="float32"))
    np.testing.assert_allclose(
        features.read("novel/features"), File(paths["features"]).read("novel/features"), atol=1e-4
    )
    again = fslcli.adapt(paths["labels"], method="teacher")
    assert [
        each.difference for each in fslcli.benchmark([paths["results"], again]).differences
    ] == [0]
    assert (
        File(fslcli.adapt(paths["labels"], settings={"student": {"steps": 1}})).about["method"]
        == "felmi"
    )
    [prediction] = fslcli.predict(paths["classifier"], folder / "pattern.png", precision="float32")
    assert (prediction.label, prediction.probability) == ("test-0", pytest.approx(0.8130, abs=1e-3))


def test_strangers_files_are_refused_by_name(lab, fsl, tmp_path):
    def edited(name, edit):
        shutil.copy(lab.features, name)
        with h5py.File(name, "r+") as file:
            edit(file)
        return name

    def replaced(make):
        def edit(file):
            del file["novel/features"]
            make(file)

        return edit

    (tmp_path / "empty.h5").touch()
    (tmp_path / "cut.h5").write_bytes(lab.features.read_bytes()[:-5000])
    (tmp_path / "secret").write_bytes(os.urandom(10_000))
    link = h5py.ExternalLink(str(lab.features), "/novel/features")
    cases = {
        "empty.h5": "empty",
        "cut.h5": "not a whole",
        "absent.h5": "does not exist",
        edited("newer.h5", lambda file: file.attrs.update(format_version=2)): "Upgrade",
        edited("foreign.h5", lambda file: file.attrs.clear()): "fsl import",
        edited("damaged.h5", lambda file: file.attrs.update(about="[")): "damaged",
        edited(
            "link.h5", replaced(lambda file: file.update({"novel/features": link}))
        ): "not followed",
        edited(
            "raw.h5",
            replaced(
                lambda file: file.create_dataset(
                    "novel/features", (144, 16), "f4", external="secret"
                )
            ),
        ): "stored in the file",
        edited(
            "huge.h5",
            replaced(
                lambda file: file.create_dataset("novel/features", (10**9, 640), "f4", chunks=True)
            ),
        ): "far more",
    }
    for name, words in cases.items():
        fsl("adapt", name).refused(name, words)
    fsl("extract-features", lab.features).refused(
        lab.features.name, "is a features file", "needs a backbone file"
    )


class Names(BaseModel):
    names: list[str]


@given(
    st.sampled_from(KINDS),
    numpy_strategies.arrays(
        st.sampled_from(["u1", "i4", "i8", "f4"]),
        numpy_strategies.array_shapes(min_dims=0, max_side=30, max_dims=2),
    ),
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")), min_size=1
    ),
)
def test_any_content_survives_a_round_trip(tmp_path_factory, kind, array, names):
    path = tmp_path_factory.mktemp("trip") / "file.h5"
    write(
        path,
        kind,
        Content({"group/array": array, "classes": names}, Names(names=names)),
        settings={"a.b": 1},
    )
    os.utime(path)
    file = File(path)
    assert (
        file.intact
        and file.read_names("classes") == file.about["names"] == names
        and file.settings == {"a.b": 1}
    )
    assert (
        file.read("group/array").tobytes() == file.map("group/array").tobytes() == array.tobytes()
    )
