"""Leaving out of a test the images that a classifier was trained on, and their copies."""

import numpy as np

from fslcli.data.images.batches import decode_in_batches, readable
from fslcli.data.images.decode import open_picture, to_square
from fslcli.data.images.folders import as_text
from fslcli.data.labels.labelled import LabelledImage
from fslcli.errors import counted
from fslcli.pipeline.predict.model import LIKELIEST_CLASS, Model
from fslcli.store.kinds import ClassifierFile

WITHOUT_HASHES = (
    "The classifier knows some photos only by their features, as fsl 1.1.0 stored them, so it may "
    "miss their copies. Give it those photos again with `fsl adapt CLASSIFIER --support FOLDER`."
)


def unseen_images(
    model: Model, images: list[LabelledImage], hashes: list[str]
) -> tuple[list[LabelledImage], list[str]]:
    """The images that can test the classifier, and notes on the others.

    A copy under another label than the classifier learned cannot flatter it, and is tested.
    """
    support = model.file.support if isinstance(model.file, ClassifierFile) else None
    if not (support and (trained := set(support.hashes))):
        name = as_text(model.file.path.name)
        return images, [f"{name} does not record its support images, so none are left out."]
    others = [
        image for image, content in zip(images, hashes, strict=True) if content not in trained
    ]
    notes = []
    if count := len(images) - len(others):
        notes.append(f"Left out {counted(count, 'image')} that the classifier was trained on.")
    if not others:
        return [], notes
    from fslcli.engine.classifier.copies import find_copies

    classes, features = model.classes, None
    labels = [classes[label] for label in support.labels] + [image.label for image in others]
    names = support.names + [image.path for image in others]
    known = support.perceptual_hashes
    new = _perceptual_hashes(model, others)
    if support.without_perceptual_hash and (stored := support.features) is not None:
        notes.append(WITHOUT_HASHES)
        scores = model.score((image.path for image in others), LIKELIEST_CLASS)
        blank = np.zeros(stored.shape[1], np.float32)
        rows = [blank if vector is None else vector for _, _, vector in scores]
        features = np.concatenate([stored, rows])
    groups = find_copies(
        np.concatenate([known, new]), features, list(zip(labels, names, strict=True))
    )
    photos = list(zip(labels, groups.tolist(), strict=True))
    seen = set(photos[: len(known)])
    unseen = [
        image
        for image, photo in zip(others, photos[len(known) :], strict=True)
        if photo not in seen
    ]
    if count := len(others) - len(unseen):
        notes.append(
            f"Left out {counted(count, 'image')}: copies of photos that it was trained on."
        )
    return unseen, notes


def _perceptual_hashes(model: Model, images: list[LabelledImage]) -> np.ndarray:
    """An unreadable image gets zeros. Predicting reports it."""
    from fslcli.engine.classifier.perceptual_hash import HASH_BYTES, SIDE, perceptual_hashes

    backbone, hashes = model.file.backbone, np.zeros((len(images), HASH_BYTES), np.uint8)

    def decode(row: int) -> np.ndarray:
        image = open_picture(images[row].path, backbone.spec.side, decoding=backbone.decoding)
        return to_square(image, SIDE, "squash")

    for batch in readable(decode_in_batches(decode, range(len(images)), 128), left_out=[]):
        rows, thumbnails = map(np.stack, zip(*batch, strict=True))
        hashes[rows] = perceptual_hashes(thumbnails)
    return hashes
