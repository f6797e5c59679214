"""Finding the images of one set that repeat those of another, also if re-saved or resized.

It compares every pair of images of two whole data sets. `engine.classifier.copies` also finds crops
and turns, but can compare a photo with only a few thousand others.
"""

import numpy as np
from PIL import Image

SIDE, BLOCK_ROWS = 16, 2048
MAX_ERROR = 0.02
"""A copy's squared distance from its original is at most this share of the original's variance."""
MAX_RATIO = 0.05
"""And at most this share of its squared distance from the next image. This tells a copy from
pictures that all look alike, such as those of a fixed camera."""


def sketches(images: np.ndarray) -> np.ndarray:
    """From uint8 [image, side, side, 3] to small grey versions, uint8 [image, 256]."""
    result = np.empty((len(images), SIDE * SIDE), np.uint8)
    for row, pixels in enumerate(images):
        grey = Image.fromarray(pixels).convert("L")
        result[row] = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).ravel()
    return result


def originals_of(images: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each sketch in `images`, the row of the sketch in `known` that it repeats, or -1."""
    # An image that is twice in `known` must not be its own runner-up.
    known, first_rows = np.unique(known, axis=0, return_index=True)
    originals = np.full(len(images), -1)
    for start in range(0, len(images), BLOCK_ROWS):
        block = images[start : start + BLOCK_ROWS].astype(np.float32) - 128
        nearest, distances = _two_nearest(block, known)
        spread = block.var(1) * block.shape[1]
        is_close = distances[0] <= np.minimum(MAX_ERROR * spread, MAX_RATIO * distances[1])
        is_copy = is_close & (spread > 0)
        originals[start : start + BLOCK_ROWS][is_copy] = first_rows[nearest[is_copy]]
    return originals


def _two_nearest(block: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's nearest known row, and its squared distances [2, row] from the nearest two.

    The values are whole numbers from -128 to 127, so float32 holds every sum exactly.
    """
    rows = np.arange(len(block))
    nearest = np.zeros(len(block), int)
    best = np.full((2, len(block)), np.inf, np.float32)
    for start in range(0, len(known), BLOCK_ROWS):
        others = known[start : start + BLOCK_ROWS].astype(np.float32) - 128
        distances = (-2 * block) @ others.T
        distances += np.square(others).sum(1)
        columns = distances.argmin(1)
        first = distances[rows, columns]
        distances[rows, columns] = np.inf
        nearest = np.where(first < best[0], start + columns, nearest)
        best = np.sort([*best, first, distances.min(1)], axis=0)[:2]
    return nearest, best + np.square(block).sum(1)
