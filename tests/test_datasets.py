import collections
import io
import json
import os
import pickle
import shutil
import unicodedata
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import fslcli
from fslcli.data import embedded
from fslcli.data.catalog import identify, published_splits
from fslcli.data.convert import Spool
from fslcli.errors import UserError
from fslcli.settings.images import SPLITS, BackboneSpec
from fslcli.stages.datasets import images_for
from fslcli.store.hdf5 import File
from fslcli.store.workspace import Workspace
from tests.conftest import TINY, as_flags, pictures, write_classes

SPEC = BackboneSpec(size=16)
PARTS = {"train": ["ant", "bee", "cat"], "val": ["dog", "eel"], "test": ["fox", "gnu"]}
NUMBERS = {name: 3 * index + 1 for index, name in enumerate(name for names in PARTS.values() for name in names)}


def convert(dataset, data=None, **options):
    return images_for(Workspace(), dataset, SPEC, data, **options)


def part(split):
    """A split's images and class names, in an order of no meaning."""
    pairs = [(picture, name) for name in PARTS[split] for picture in pictures(NUMBERS[name], 4)]
    images, names = zip(*(pairs[index] for index in np.random.default_rng(0).permutation(len(pairs))), strict=True)
    return np.stack(images), list(names)


def dump(path, value, protocol=2):
    path.write_bytes(pickle.dumps(value, protocol))


def save_each(folder_of, split):
    for index, (image, name) in enumerate(zip(*part(split), strict=True)):
        folder_of(name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path := folder_of(name) / f"{split}{index}.PNG")
        yield path, name


def as_folders(root, split):
    list(save_each(lambda name: root / split / name, split))


def as_csv(root, split):
    rows = [f"{path.name},{name}\n" for path, name in save_each(lambda name: root / "images", split)]
    (root / f"{split}.csv").write_text("filename,label\n" + "".join(rows))


def as_json(root, split):
    saved = list(save_each(lambda name: root / "somewhere" / name, split))
    table = {
        "label_names": PARTS[split],
        "image_names": [f"/home/someone/data/{name}/{path.name}" for path, name in saved],
        "image_labels": [2 * PARTS[split].index(name) for _, name in saved],
    }
    (root / f"{ {'train': 'base', 'test': 'novel'}.get(split, split) }.json").write_text(json.dumps(table))


def as_mini_pickles(root, split):
    images, names = part(split)
    table = {"data": images, "labels": [NUMBERS[name] for name in names], "catname2label": NUMBERS}
    dump(root / f"miniImageNet_category_split_{'train_phase_train' if split == 'train' else split}.pickle", table)
    dump(root / "miniImageNet_category_split_train_phase_val.pickle", table)


def as_mini_caches(root, split):
    images, names = part(split)
    rows = {each: [row for row, name in enumerate(names) if name == each] for each in PARTS[split]}
    dump(
        root / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl",
        {"image_data": images, "class_dict": rows},
        5,
    )


def as_tiered_png(root, split):
    def encode(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "png")
        return np.frombuffer(buffer.getvalue(), np.uint8)[:, None]

    images, names = part(split)
    dump(root / f"{split}_images_png.pkl", [encode(image) for image in images])
    labels = np.array([PARTS[split].index(name) for name in names])
    dump(root / f"{split}_labels.pkl", {"label_specific": labels, "label_specific_str": PARTS[split]})


def as_tiered_arrays(root, split):
    images, names = part(split)
    np.savez(root / f"{split}_images.npz", images=images[..., ::-1])
    dump(root / f"{split}_labels.pkl", {"labels": [PARTS[split].index(name) for name in names]})


def as_cifar_pickles(root, split):
    images, names = part(split)
    dump(root / f"CIFAR_FS_{split}.pickle", {"data": images, "labels": [NUMBERS[name] for name in names]})


def lay_out(writer, root):
    root.mkdir(parents=True)
    for split in PARTS:
        writer(root, split)
    return root


@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("mini", as_csv),
        ("cub", as_json),
        ("mini", as_mini_pickles),
        ("mini", as_mini_caches),
        ("tiered", as_tiered_png),
    ],
)
def test_the_same_images_in_another_layout_give_the_same_file(tmp_path, name, writer):
    reference = convert(name, lay_out(as_folders, tmp_path / "folders"))
    assert convert(name, lay_out(writer, tmp_path / "other")).path == reference.path
    for split, names in zip(SPLITS, PARTS.values(), strict=True):
        images, labels, classes = (
            reference.read(f"{split}/images"),
            reference.read(f"{split}/labels"),
            reference.read_names(f"{split}/classes"),
        )
        assert sorted(classes) == names
        for label, each in enumerate(classes):
            assert sorted(map(bytes, images[labels == label])) == sorted(map(bytes, pictures(NUMBERS[each], 4)))


@pytest.mark.parametrize(("name", "writer"), [("tiered", as_tiered_arrays), ("cifar-fs", as_cifar_pickles)])
def test_layouts_without_class_names_give_the_same_pixels_and_labels(tmp_path, name, writer):
    reference, other = (
        convert(name, lay_out(as_folders, tmp_path / "folders")),
        convert(name, lay_out(writer, tmp_path / "other")),
    )
    assert other.about["identity"] == reference.about["identity"]
    assert np.array_equal(other.read("base/images"), reference.read("base/images"))


def test_cifar_100_as_torchvisions_files_or_folders_is_split_by_name(tmp_path):
    names = sorted(published_splits("cifar-fs"))
    (batches := tmp_path / "downloads" / "cifar-100-python").mkdir(parents=True)
    dump(batches / "meta", {"fine_label_names": names})
    for index, half in enumerate(("train", "test")):
        images = np.stack([pictures(label, 2, side=32)[index] for label in range(100)])
        dump(batches / half, {"data": images.transpose(0, 3, 1, 2).reshape(100, -1), "fine_labels": list(range(100))})
        for name, image in zip(names, images, strict=True):
            (folder := tmp_path / "folders" / half / name).mkdir(parents=True)
            Image.fromarray(image).save(folder / "0.png")
    for dataset, sizes in (("CIFAR_FS", [64, 16, 20]), ("fc100", [60, 20, 20])):
        file = convert(dataset, batches.parent)
        assert file.path == convert(dataset, tmp_path / "folders").path
        assert [len(file.read(f"{split}/labels")) for split in SPLITS] == [2 * size for size in sizes]
        assert {published_splits(identify(dataset)[0])[name] for name in file.read_names("novel/classes")} == {"novel"}
    for half in ("train", "test"):
        shutil.rmtree(tmp_path / "folders" / half / "whale")
    with pytest.raises(UserError, match="lacks the classes whale"):
        convert("cifar-fs", tmp_path / "folders")


def test_tiered_is_cut_from_imagenet_and_cub_by_position(tmp_path):
    write_classes(tmp_path / "imagenet" / "train", [*published_splits("tiered"), "n00000000"], 1)
    assert [len(convert("tiered", tmp_path / "imagenet").read(f"{split}/labels")) for split in SPLITS] == [351, 97, 160]
    write_classes(tmp_path / "birds" / "CUB_200_2011" / "images", [f"{index + 1:03}.bird" for index in range(200)], 1)
    cub = convert("cub", tmp_path / "birds")
    assert [sorted(cub.read_names(f"{split}/classes"))[:2] for split in SPLITS] == [
        ["001.bird", "003.bird"],
        ["002.bird", "006.bird"],
        ["004.bird", "008.bird"],
    ]


def test_each_omniglot_character_is_four_classes(tmp_path):
    write_classes(tmp_path / "omniglot" / "images_background", published_splits("omniglot"), 1)
    file = convert("omniglot", tmp_path / "omniglot")
    names, images = file.read_names("val/classes"), file.read("val/images")
    assert len(names) == 4 * 172
    assert np.array_equal(images[names.index(names[0].replace("@0", "@90"))], np.rot90(images[0]))


def test_json_lists_find_names_however_their_accents_are_spelled(tmp_path):
    root = write_classes(tmp_path / "own", ["wr\u00e9n"], 1)
    table = {"image_names": ["C:\\data\\wre\u0301n\\000.png"], "image_labels": [4]}
    (root / "novel.json").write_text(json.dumps(table))
    assert convert(root).read_names("novel/classes") == ["wr\u00e9n"]


def test_a_named_set_is_found_again_even_after_its_files_are_gone(tmp_path):
    first = convert("mini", root := lay_out(as_csv, tmp_path / "mini files"))
    written = first.path.stat().st_ino
    assert convert("miniImageNet").path == first.path
    shutil.rmtree(root)
    assert convert("mini").path.stat().st_ino == written
    with pytest.raises(UserError, match=r"--data.*--download.*GB"):
        convert("tiered")


def test_a_changed_image_gives_a_new_file_even_with_its_date_and_size_kept(tmp_path):
    root = write_classes(tmp_path / "own", "ab", 2)
    Image.new("RGB", (16, 16), "red").save(path := root / "a" / "x.bmp")
    first, status = convert(root), path.stat()
    Image.new("RGB", (16, 16), "blue").save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert convert(root).fingerprint != first.fingerprint


def test_an_interrupted_conversion_goes_on_where_it_stopped(tmp_path, workspace, monkeypatch, capsys):
    root = write_classes(tmp_path / "own", "abc", 40)
    expected = images_for(Workspace("fresh"), root, SPEC).fingerprint
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Spool, "arrange", mock.Mock(side_effect=KeyboardInterrupt))
        convert(root)
    [spool] = workspace.glob(".unfinished/*/spool")
    os.truncate(spool, 100 * 768 + 5)
    os.truncate(index := spool.with_name("index"), index.stat().st_size - 7)
    assert convert(root).fingerprint == expected
    assert "own: 20 images" in capsys.readouterr().err


def test_stray_files_are_passed_over_and_nested_classes_are_named_by_their_path(tmp_path):
    names = ["birds/r\u00e9bin", "birds/wren", "fish/cod"]
    clean = convert(write_classes(tmp_path / "a" / "own", names, 2))
    root = write_classes(tmp_path / "b" / "own" / "wrapper", [unicodedata.normalize("NFD", name) for name in names], 2)
    for stray in (".DS_Store", "birds/wren/._000.png", "birds/wren/Thumbs.db", "__MACOSX/birds/x.png", "LICENSE.txt"):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).write_text("stray")
    (root / "fish" / "cod" / "loop").symlink_to(root)
    assert convert(root.parent).path == clean.path
    assert sorted(clean.read_names("novel/classes")) == names


def test_an_unsplit_folder_is_split_by_seed_for_pretraining_and_then_stays_so(tmp_path):
    root = write_classes(tmp_path / "own", [f"kind {index}" for index in range(20)], 3)
    splits = [
        [set(convert(root, split_seed=seed).read_names(f"{split}/classes")) for split in SPLITS] for seed in (0, 1)
    ]
    assert list(map(len, splits[0])) == [10, 5, 5] and len(set.union(*splits[0])) == 20 and splits[0] != splits[1]
    backbone = fslcli.pretrain(root, epochs=1, seed=1, settings=TINY)
    assert set(File(fslcli.extract_features(backbone, dataset=root)).read_names("novel/classes")) == splits[1][2]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, ["no such file for the val split"]),
        (b"", ["val.pickle", "empty"]),
        (b"\n<!DOCTYPE html><title>Not found</title>", ["val.pickle", "web page"]),
        (pickle.dumps({"data": np.zeros((9, 16, 16, 3), np.uint8)})[:-300], ["val.pickle", "not a whole pickle"]),
        (pickle.dumps(Payload()), ["val.pickle", "mkdir", "could run code"]),
        (pickle.dumps(collections.OrderedDict(other=1)), ["val.pickle", "'data'"]),
        (pickle.dumps({"data": np.zeros((2, 5)), "labels": [0, 1]}), ["val.pickle", "uint8"]),
        (pickle.dumps({"data": np.zeros((2, 16, 16, 3), np.uint8), "labels": [0]}), ["val.pickle", "2 images"]),
    ],
    ids=["missing", "empty", "web page", "cut", "code", "foreign", "wrong type", "wrong count"],
)
def test_a_bad_file_is_named(tmp_path, fsl, workspace, content, words):
    path = lay_out(as_cifar_pickles, tmp_path / "data") / "CIFAR_FS_val.pickle"
    path.unlink() if content is None else path.write_bytes(content)
    fsl("pretrain", "--dataset", "cifar-fs", "--data", path.parent).refused(*words)
    assert not (tmp_path / "ran").exists() and not list(workspace.glob("*.h5"))


def test_a_cut_image_or_array_is_named(tmp_path, fsl):
    for writer, name in ((as_folders, "val/dog/val*.PNG"), (as_tiered_arrays, "val_images.npz")):
        path = next((root := lay_out(writer, tmp_path / writer.__name__)).glob(name))
        path.write_bytes(path.read_bytes()[:200])
        fsl("pretrain", "--dataset", "tiered", "--data", root).refused(path.name)


def test_classes_shared_with_the_base_set_are_refused_dropped_or_allowed(lab, tmp_path, fsl):
    other = write_classes(tmp_path / "other", ["train-2", "new-0", "new-1"], 20, first_label=50, side=32)
    fsl("adapt", lab.backbone, "--dataset", other).refused("train-2", "overlap=drop")
    allowed, dropped = (
        File(fsl("extract-features", lab.backbone, "--dataset", other, "--set", f"overlap={choice}").path)
        for choice in ("allow", "drop")
    )
    assert sorted(dropped.read_names("novel/classes")) == ["new-0", "new-1"]
    rows = np.array(allowed.read_names("novel/classes"))[allowed.read("novel/labels")] != "train-2"
    np.testing.assert_allclose(dropped.read("novel/features"), allowed.read("novel/features")[rows], atol=1e-5)
    assert np.array_equal(dropped.read("base/features"), File(lab.features).read("base/features"))
    # With no training, fine-tuning reads the images again and must agree with the probe on the cached features.
    shape = ("--way", 2, "--episodes", 3, *as_flags({"lp.epochs": 30, "lp.firth": 0}))
    probe = File(fsl("adapt", dropped.path, "--method", "cosine", *shape).path)
    tuned = File(fsl("adapt", dropped.path, "--method", "lpft", "--set", "ft.epochs=0", *shape).path)
    assert np.array_equal(probe.read("predicted"), tuned.read("predicted"))


def test_published_overlaps_are_found_even_where_files_only_number_their_classes(tmp_path, fsl):
    backbone = fslcli.pretrain("tiered", data=lay_out(as_tiered_arrays, tmp_path / "tiered"), epochs=1, settings=TINY)
    mini = write_classes(tmp_path / "mini", published_splits("mini"), 1)
    shared = [
        name
        for name, split in published_splits("mini").items()
        if split != "base" and published_splits("tiered").get(name) == "base"
    ]
    fsl("extract-features", backbone, "--dataset", "mini", "--data", mini).refused(
        f"{len(shared)} evaluated classes", min(shared)
    )


def test_glyphs_hold_no_digit_and_no_look_alike():
    characters = set(embedded.distinct_characters())
    assert len(characters) >= 200
    assert not any(unicodedata.category(each).startswith("N") for each in characters)
    for alike in (
        "A\u0391\u0410",
        "Oo\u039f\u03bf\u041e\u043e",
        "Pp\u03a1\u0420\u0440",
        "Cc\u0421\u0441",
        "Xx\u03a7\u0425",
    ):
        assert len(characters & set(alike)) <= 1
    assert not characters & set("\u0417\u0437")  # Cyrillic letters that look like a 3.
    assert collections.Counter(item.split for item in embedded.digits()) == {"novel": 1797}
