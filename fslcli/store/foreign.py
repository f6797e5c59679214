"""Other tools' feature files and checkpoints. Reading one never runs its code."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fslcli.data.pickles import check_data_file, load_pickle
from fslcli.errors import UserError, short_list
from fslcli.store.hdf5 import BLOCK_BYTES, MAX_EXPANSION, open_hdf5
from fslcli.store.kinds import check_finite

TORCH_SUFFIXES = (".pth", ".pt", ".tar", ".ckpt")
_PREFIXES = ("module.", "feature.")
_HEADS = ("classifier", "rot_classifier", "eq_head", "inv_head", "linear")
_FEATURE_KEYS = ("features", "feats", "embeddings", "feature", "x", "X")
_LABEL_KEYS = ("labels", "targets", "label", "y")
_LAYOUTS = (
    "an array [n, d] in a .npy or torch file, features and labels in an .npz or torch file, "
    "all_feats in HDF5 (S2M2), or a pickled dictionary from label to vectors (DC)"
)
_CHECKPOINTS = "a checkpoint of RFS, SKD, IER or S2M2"
_READ_ERRORS = ValueError, TypeError, IndexError, KeyError, EOFError, zipfile.BadZipFile

FeaturesAndLabels = tuple[np.ndarray, np.ndarray | None]


def read_features(path: Path, labels_path: Path | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """float32 features [n, d], labels from 0, and the file's own labels as class names."""
    check_data_file(path)
    try:
        features, labels = _read_hdf5(path) if h5py.is_hdf5(path) else _unpack(_load(path))
        with np.errstate(over="ignore"):
            features = np.asarray(features, np.float32)
    except _READ_ERRORS as error:
        raise UserError(
            f"{path} cannot be read as features ({error}). Expected {_LAYOUTS}."
        ) from None
    if labels is not None and labels_path:
        raise UserError(f"{path} has labels of its own. Leave out {labels_path}.")
    if labels is None:
        if not labels_path:
            raise UserError(
                f"{path} holds features without labels. Give their file with --labels, or with "
                "--base-labels or --val-labels for those splits."
            )
        labels = _read_labels(labels_path)
    labels = labels.squeeze(1) if labels.shape[1:] == (1,) else labels
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)  # They were one-hot.
    if features.shape[:1] != labels.shape and features.shape[1:] == labels.shape:
        features = features.T  # Tip-Adapter's caches have a column for each image.
    if features.ndim != 2 or 0 in features.shape or labels.shape != features.shape[:1]:
        raise UserError(
            f"{path} has features of shape {features.shape} and labels of shape {labels.shape}, "
            "not [n, d] and [n]."
        )
    check_finite(features, path)
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise UserError(
                f"{labels_path or path} has labels that are neither whole numbers nor text."
            )
        labels = labels.astype(np.int64)
    classes, positions = np.unique(labels, return_inverse=True)
    names = [
        name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name)
        for name in classes.tolist()
    ]
    return np.ascontiguousarray(features), positions, names


def _read_labels(path: Path) -> np.ndarray:
    """An array, or text with a label on each line."""
    check_data_file(path)
    try:
        if path.suffix.lower() in (".txt", ".csv"):
            lines = path.read_text("utf-8-sig").splitlines()
            return np.array([line.strip() for line in lines if line.strip()])
        return _as_array(_load(path))
    except _READ_ERRORS as error:
        raise UserError(
            f"{path} cannot be read as labels ({error}). Expected an array in a .npy or torch "
            "file, or a .txt file with one label per line."
        ) from None


def _load(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in TORCH_SUFFIXES:
        return _load_torch(path)
    if suffix == ".npy":  # A memory map checks the header's shape against the file's size.
        return np.load(path, mmap_mode="r", allow_pickle=False)
    return _load_npz(path) if suffix == ".npz" else load_pickle(path)


def _as_array(value: Any) -> np.ndarray:
    """From an array, a tensor, or a list of them."""
    if isinstance(value, list | tuple):
        return np.stack(list(map(_as_array, value)))
    if hasattr(value, "detach"):  # A tensor. NumPy has no bfloat16.
        value = (value.float() if value.is_floating_point() else value).detach().numpy()
    if (array := np.asarray(value)).dtype.kind not in "biufSU":
        raise TypeError(f"it holds a {type(value).__name__}")
    return array


def _unpack(loaded: Any) -> FeaturesAndLabels:
    if isinstance(loaded, tuple | list) and len(loaded) == 2 and _as_array(loaded[0]).ndim == 2:
        return _as_array(loaded[0]), _as_array(loaded[1])
    if not isinstance(loaded, dict):
        return _as_array(loaded), None
    features, labels = (
        next((_as_array(loaded[key]) for key in keys if key in loaded), None)
        for keys in (_FEATURE_KEYS, _LABEL_KEYS)
    )
    if features is not None and features.ndim == 2 and (labels is not None or len(loaded) == 1):
        return features, labels
    by_label = {label: _as_array(vectors) for label, vectors in loaded.items() if len(vectors)}
    labels = np.repeat(list(by_label), list(map(len, by_label.values())))
    return np.concatenate(list(by_label.values())), labels


def _read_hdf5(path: Path) -> FeaturesAndLabels:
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


def _load_npz(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > MAX_EXPANSION * path.stat().st_size + BLOCK_BYTES:
        raise UserError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, which features never do."
        )
    with np.load(path, allow_pickle=False) as arrays:
        if len(arrays.files) == 1:
            return arrays[arrays.files[0]]
        known = {key: arrays[key] for key in arrays.files if key in _FEATURE_KEYS + _LABEL_KEYS}
        if known.keys().isdisjoint(_FEATURE_KEYS):
            raise ValueError(f"its arrays are called {short_list(arrays.files)}")
        return known


def _load_torch(path: Path) -> Any:
    import torch

    check_data_file(path)
    try:
        # RFS stores its options beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = "is cut short or is not a torch file"
        if "Unsupported global" in str(error):
            cause = "holds objects that could run code"
        raise UserError(
            f"{path} {cause}. Expected tensors of features, or {_CHECKPOINTS}."
        ) from None


def holds_features(path: Path) -> bool:
    """Whether a torch file has features, and not the weights of a network."""
    loaded = _load_torch(path)
    if not isinstance(loaded, dict):
        return True
    return any(key in loaded for key in _FEATURE_KEYS) or not any(
        key in ("model", "state", "state_dict") or str(key).endswith(".weight") for key in loaded
    )


def read_checkpoint(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The backbone's tensors, and the name, width and recipe that they imply."""
    import torch

    state = _load_torch(path)
    if isinstance(state, dict):
        state = next((state[key] for key in ("model", "state") if key in state), state)
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise UserError(f"{path} has no weights under 'model' or 'state'. Expected {_CHECKPOINTS}.")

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
        f"{path} is neither a ResNet-12 (layer1.0.conv1.weight, ...) nor a WRN-28-10 "
        "(block1.layer.0...)."
    )


def _recipe(network: str, heads: set[str]) -> str:
    if network == "wrn28":
        return "s2m2"
    return "ier" if "eq_head" in heads else "skd" if "rot_classifier" in heads else "ce"
