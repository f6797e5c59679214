"""Other tools' feature files and checkpoints. Reading one never runs its code."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fslcli.data.pickles import check_data_file, load_pickle
from fslcli.errors import UserError
from fslcli.store.hdf5 import BLOCK_BYTES, MAX_EXPANSION, open_hdf5
from fslcli.store.kinds import check_finite

CHECKPOINT_SUFFIXES = (".pth", ".pt", ".tar", ".ckpt")
_PREFIXES = ("module.", "feature.")
_HEADS = ("classifier", "rot_classifier", "eq_head", "inv_head", "linear")
_LAYOUTS = "all_feats in HDF5 (S2M2), a pickled dictionary from label to vectors (DC), or features and labels in an .npz"


def read_features(path: Path) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """float32 features [n, d], labels from 0, and the class names: the file's own labels, as text."""
    check_data_file(path)
    reader = (
        _read_hdf5
        if h5py.is_hdf5(path)
        else _read_npz
        if path.suffix.lower() == ".npz"
        else _read_pickle
    )
    try:
        features, labels = reader(path)
        with np.errstate(over="ignore"):
            features = np.ascontiguousarray(features, np.float32)
    except (ValueError, TypeError, IndexError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} cannot be read as features ({error}). Expected {_LAYOUTS}."
        ) from None
    labels = labels.squeeze(1) if labels.shape[1:] == (1,) else labels
    if features.ndim != 2 or 0 in features.shape or labels.shape != features.shape[:1]:
        raise UserError(
            f"{path} has features of shape {features.shape} and labels of shape {labels.shape}, not [n, d] and [n]."
        )
    check_finite(features, path)
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise UserError(f"{path} has labels that are neither whole numbers nor text.")
        labels = labels.astype(np.int64)
    classes, positions = np.unique(labels, return_inverse=True)
    return (
        features,
        positions,
        [
            each.decode(errors="replace") if isinstance(each, bytes) else str(each)
            for each in classes.tolist()
        ],
    )


def _read_hdf5(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with open_hdf5(path) as reader:
        if "format_version" in reader.root.attrs:
            raise UserError(
                f"{path} was written by fsl and needs no import. Give it to the next stage."
            )
        features, labels = reader.array("all_feats"), reader.array("all_labels")
        # The rows after `count` are zero padding, which would make a false class 0.
        count = int(np.ravel(reader.array("count")[()])[0])
        if not 0 < count <= len(features):
            raise UserError(
                f"{path} says that it holds {count} rows, and all_feats has {len(features)}."
            )
        return features[:count], labels[:count]


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        if (
            sum(member.file_size for member in archive.infolist())
            > MAX_EXPANSION * path.stat().st_size + BLOCK_BYTES
        ):
            raise UserError(
                f"{path} unpacks to over {MAX_EXPANSION} times its size, which features never do."
            )
    with np.load(path, allow_pickle=False) as arrays:
        return arrays["features"], arrays["labels"]


def _read_pickle(path: Path) -> tuple[np.ndarray, np.ndarray]:
    table = load_pickle(path)
    if not isinstance(table, dict):
        raise TypeError(f"it holds a {type(table).__name__}")
    filled = {label: vectors for label, vectors in table.items() if len(vectors)}
    labels = np.repeat(list(filled), list(map(len, filled.values())))
    return np.concatenate([np.stack(vectors) for vectors in filled.values()]), labels


def read_checkpoint(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The backbone's tensors, and what they tell of its name, width and recipe."""
    import torch

    check_data_file(path)
    try:
        with torch.serialization.safe_globals(
            [argparse.Namespace]
        ):  # RFS stores its options beside the weights.
            loaded = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = (
            "holds objects that could run code"
            if "Unsupported global" in str(error)
            else "is cut or is no torch file"
        )
        raise UserError(
            f"{path} {cause}. Expected a checkpoint of RFS, SKD, IER or S2M2."
        ) from None
    state = (
        next((loaded[key] for key in ("model", "state") if key in loaded), loaded)
        if isinstance(loaded, dict)
        else None
    )
    if not isinstance(state, dict) or not all(
        isinstance(each, torch.Tensor) for each in state.values()
    ):
        raise UserError(
            f"{path} has no weights under 'model' or 'state'. Expected a checkpoint of RFS, SKD, IER or S2M2."
        )

    weights, heads = {}, set()
    for name, tensor in state.items():
        while name.startswith(_PREFIXES):
            name = name.partition(".")[2]
        if (owner := name.partition(".")[0]) in _HEADS:
            heads.add(owner)
            continue
        if not tensor.isfinite().all():
            raise UserError(f"{path}: {name} holds NaN or infinite values.")
        weights[name] = (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()

    for network, marker, full_width in (
        ("resnet12", "layer1.0.", 64),
        ("wrn28", "block1.layer.0.", 160),
    ):
        if any(name.startswith(marker) for name in weights):
            first = weights.get(f"{marker}conv1.weight")
            width = 1.0 if first is None else len(first) / full_width
            return weights, {"name": network, "width": width, "recipe": _recipe(network, heads)}
    raise UserError(
        f"{path} is neither a ResNet-12 (layer1.0.conv1.weight, ...) nor a WRN-28-10 (block1.layer.0...)."
    )


def _recipe(network: str, heads: set[str]) -> str:
    if network == "wrn28":
        return "s2m2"
    return "ier" if "eq_head" in heads else "skd" if "rot_classifier" in heads else "ce"
