"""Files in surroundings other than a small array on a Linux disk."""

import ntpath
import os
from pathlib import PureWindowsPath

import h5py
import pytest

import fslcli
from fslcli.store import writing
from fslcli.store.file import FORMAT_VERSION, File


def test_an_array_larger_than_memory_is_mapped(tmp_path):
    rows = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    with h5py.File(tmp_path / "sparse.h5", "w") as file:  # It takes almost no room on the disk.
        file.attrs.update(kind="images", format_version=FORMAT_VERSION)
        file.create_dataset("images", (rows, 2**20), "u1", fill_time="never")[-1, -1] = 7
    assert File(tmp_path / "sparse.h5").map("images")[-1, -1] == 7


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_the_caller_has_open_in_h5py_is_read(lab, mode):
    path = fslcli.extract_features(lab.backbone, dataset=lab.data)
    with h5py.File(path, mode) as file:
        assert File(fslcli.adapt(path, episodes=2)).shapes["support"][0] == 2
        assert file["novel/features"].shape == File(path).shapes["novel/features"]


class WindowsPath(PureWindowsPath):
    def resolve(self):
        return self


def test_an_input_on_another_windows_drive_is_named_by_its_whole_path(monkeypatch):
    monkeypatch.setattr(writing.os.path, "relpath", ntpath.relpath)
    folder = WindowsPath(r"C:\work\results")
    assert writing._relative_path(WindowsPath(r"C:\work\a.h5"), folder) == r"..\a.h5"
    assert writing._relative_path(WindowsPath(r"D:\data\a.h5"), folder) == r"D:\data\a.h5"
