"""Reading other tools' pickles without running their code."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from fslcli.errors import UserError


def _encode_latin1(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")


def _empty_array(*_: object) -> np.ndarray:
    """The pickle's next step gives it its shape and bytes, which NumPy checks against each other."""
    return np.empty(0)


_ALLOWED: dict[tuple[str, str], Any] = {
    # Pickles of arrays only name the class. Calling it could lay Python objects over raw bytes.
    ("numpy", "ndarray"): "ndarray",
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _empty_array for core in ("core", "_core")},
    ("numpy", "dtype"): np.dtype,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): collections.defaultdict,
    ("_codecs", "encode"): _encode_latin1,  # How protocol 2 spells bytes.
    **{
        (module, kind.__name__): kind
        for module in ("builtins", "__builtin__")
        for kind in (list, dict, set, tuple)
    },
}
_NUMPY_FUNCTIONS = (("multiarray", "scalar"), ("numeric", "_frombuffer"))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, inner = module.rpartition(".")
        if package in ("numpy.core", "numpy._core") and (inner, name) in _NUMPY_FUNCTIONS:
            return super().find_class(f"numpy._core.{inner}", name)
        if (module, name) in _ALLOWED:
            return _ALLOWED[module, name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")


def check_data_file(path: Path) -> None:
    """Name what a failed download leaves behind."""
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise UserError(f"{path} is empty. Download or copy it again.")
    if (
        start.lstrip(b"\xef\xbb\xbf \t\r\n")
        .lower()
        .startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--"))
    ):
        raise UserError(
            f"{path} is a web page, not data: its download link was probably dead. Download it again."
        )


def load_pickle(path: Path) -> Any:
    check_data_file(path)
    try:
        with path.open("rb") as file:
            return _PlainUnpickler(file, encoding="latin1").load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(
            f"{path} is not a whole pickle of plain containers and NumPy arrays: {error}."
        ) from None


def entry(table: Any, path: Path, *names: str) -> Any:
    """The first of these entries that a loaded file has."""
    if isinstance(table, dict):
        for key in (spelling for name in names for spelling in (name, name.encode())):
            if key in table:
                return table[key]
    raise UserError(f"{path} should hold a dictionary with the entry '{names[0]}', and does not.")
