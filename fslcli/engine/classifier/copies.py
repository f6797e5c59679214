"""The one test of "the same photo", for folds, test images and pools. NumPy only.

A copy in the training set would give away the answer for a test image. But different parts before
one camera look alike too, so two photos are copies only if they are far closer to each other than
to the photos that resemble them next.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import PurePath

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fslcli.data.vectors import l2_normalize
from fslcli.engine.classifier.perceptual_hash import HashComparison

CANDIDATES, REFERENCE_RANK = 4, 12
"""A photo is aligned with its few nearest. The neighbour of this rank stands for a look-alike."""
MAX_SHARE, SHARES_BY_FEATURES = 0.5, (0.15, 0.6)
"""A copy's distance is at most this share of a look-alike's."""
MAX_COMPARED, BLOCK = 3000, 256
SMALL_CLASS = range(2, 2 * REFERENCE_RANK)
"""A class of such a size has too few look-alikes of its own, so it is checked again by itself."""
ALMOST_EQUAL = 0.02
"""Photos within this distance stay copies, however alike their class is."""
TINY_CLASS, TYPICAL_COPY = 3, 0.05
"""If so few photos all match, nothing shows how alike their class is, and this distance decides."""
MAX_VERSIONS = 12
"""More files than this with one name are different photos, such as downloads called `images`."""
VERSION_MARK = re.compile(
    r"(_[a-z]{3,4})?\.rf\.[0-9a-f]{32}$"
    r"|[ _-]+(copy( \(?\d+\)?)?|flip(ped|lr|tb|[hv])?|mirrored|rot(ated)?_?\d+|\d+deg)$",
    re.IGNORECASE,
)
"""What Roboflow, file managers and augmentation scripts add to the name of a photo."""


def find_copies(
    hashes: np.ndarray,
    features: np.ndarray | None = None,
    names: Sequence[tuple[str, str]] = (),
    uniform: list[str] | None = None,
) -> np.ndarray:
    """[image]: equal for copies. `names` has each image's class and file name, if known.

    A classifier from 1.1.0 has no perceptual hashes. Its rows of `hashes` are 0, and those photos
    are compared by their `features`. `uniform` gets the classes whose photos all look like copies.
    """
    has_hash = np.asarray(hashes.any(1))
    rows = np.flatnonzero(has_hash)
    # The order of the hashes' bytes makes the result independent of the order of the images.
    rows = rows[np.lexsort(hashes[rows].T)]
    labels = np.array([label for label, _ in names] or [""] * len(hashes), object)
    links = [rows[_links_by_hash(hashes[rows], labels[rows])]]
    if features is not None:
        links.append(_links_by_features(features, has_hash, labels))
    groups = _components(len(hashes), np.hstack(links))
    if not names:
        return groups
    for label in sorted(set(labels)):
        rows = np.flatnonzero((labels == label) & has_hash)
        if len(rows) in SMALL_CLASS and (count := len(set(groups[rows]))) < len(rows):
            parts = _within_class(hashes[rows], groups[rows])
            if parts.max() >= count:
                groups[rows] = groups.max() + 1 + parts
                if uniform is not None:
                    uniform.append(label)
    return joined(groups, _named_photos(names))


def joined(*groupings: Iterable[Hashable]) -> np.ndarray:
    """[image]: equal for images that are equal in any of the `groupings`."""
    links = [_links_of_equals(keys) for keys in groupings]
    return _components(links[0].shape[1], np.hstack(links))


def _links_of_equals(keys: Iterable[Hashable]) -> np.ndarray:
    first: dict[Hashable, int] = {}
    links = [(row, first.setdefault(key, row)) for row, key in enumerate(keys)]
    return np.array(links, int).reshape(-1, 2).T


def _components(count: int, links: np.ndarray) -> np.ndarray:
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (count, count))
    return np.asarray(connected_components(graph, directed=False)[1])


def _within_class(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Split the `groups` of a small class where they are no closer than the class is as a whole.

    From a fixed camera, all of its photos are far closer to each other than to other classes'.
    """
    first, second = pairs = np.array(np.triu_indices(len(hashes), 1))
    distances = HashComparison(hashes).distances(first, second)
    limit = max(ALMOST_EQUAL, MAX_SHARE * np.quantile(distances, 0.7))
    if len(hashes) <= TINY_CLASS:
        limit = np.inf if np.ptp(groups) else TYPICAL_COPY
    return _components(
        len(hashes), pairs[:, (groups[first] == groups[second]) & (distances < limit)]
    )


def _named_photos(names: Sequence[tuple[str, str]]) -> list[Hashable]:
    stems = [(label, PurePath(name).stem) for label, name in names]
    keys = [(label, VERSION_MARK.sub("", stem)) for label, stem in stems]
    marked = {key for key, stem in zip(keys, stems, strict=True) if key != stem}
    sizes = Counter(keys)
    return [
        key if key in marked and sizes[key] <= MAX_VERSIONS else row for row, key in enumerate(keys)
    ]


def _links_by_hash(hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    count = len(hashes)
    if count < 3:  # Nothing says how alike different photos are.
        return _links_of_equals(map(bytes, hashes))
    comparison = HashComparison(hashes)
    neighbours = _neighbours(comparison, labels)
    first = np.arange(count).repeat(neighbours.shape[1])
    found = comparison.distances(first, neighbours.ravel()).reshape(neighbours.shape)
    look_alike = found[:, -2:].mean(1)
    # Where everything looks alike, chance brings different photos relatively closer.
    # So it does for a few strokes on a flat ground.
    textured = np.abs(comparison.signs).mean((1, 2))
    limits = look_alike * np.minimum(look_alike + 0.1, MAX_SHARE) * textured**1.5 - 0.002
    links = np.array([first, neighbours.ravel()])
    links = links[:, found.ravel() < limits[links].min(0)]

    # Links alone would chain the frames of a slow video, so each must be close to its group's hub.
    kept = [np.zeros((2, 0), int)]
    while links.size:
        groups, degrees = _components(count, links), np.bincount(links.ravel(), minlength=count)
        order = np.lexsort([-degrees, groups])
        hubs = order[np.searchsorted(groups[order], groups)]
        rows = np.flatnonzero(hubs != np.arange(count))
        rows = rows[comparison.distances(rows, hubs[rows]) < limits[hubs[rows]]]
        kept.append(np.array([rows, hubs[rows]]))
        links = links[:, ~np.isin(links, [*rows, *hubs[degrees > 0]]).any(0)]
    return np.hstack(kept)


def _neighbours(comparison: HashComparison, labels: np.ndarray) -> np.ndarray:
    """[image, rank]: each image's candidates, and then two look-alikes."""
    count = len(comparison.signs)
    reference = min(REFERENCE_RANK, (count - 1) // 2)
    ranks = [
        *range(min(CANDIDATES, reference)),
        reference,
        reference + (count > 2 * REFERENCE_RANK),
    ]
    # In a large set, a photo is compared only with those near it in this order: its own class's,
    # and of a large class those with about as many changes of sign.
    down, across = (np.abs(np.diff(comparison.signs, axis=axis)).sum((1, 2)) for axis in (1, 2))
    order = np.lexsort([down + across, np.unique(labels, return_inverse=True)[1]])
    neighbours = np.empty((count, len(ranks)), int)
    for start in range(0, count, 2 * BLOCK):
        rows = order[start : start + 2 * BLOCK]
        low = max(0, min(start + BLOCK - MAX_COMPARED // 2, count - MAX_COMPARED))
        others = order[low : low + MAX_COMPARED]
        similarities = comparison.rough_similarities(rows, others)
        similarities[rows[:, None] == others] = -np.inf
        neighbours[rows] = others[np.argsort(-similarities, axis=1, kind="stable")[:, ranks]]
    return neighbours


def _links_by_features(
    features: np.ndarray, has_hash: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Link each image to the nearest photo without a hash, if the others are much further."""
    old, new, links = np.flatnonzero(~has_hash), np.flatnonzero(has_hash), [np.zeros((2, 0), int)]
    if len(old) < 2:
        return links[0]
    known, sizes = l2_normalize(features[old]), Counter(labels[old])
    # Beside a class of one or two photos, any new photo of that class is much closer than others.
    shares = np.array(
        [SHARES_BY_FEATURES[sizes[label] > 2 and bool(label)] for label in labels[old]]
    )
    for rows in np.split(new, range(BLOCK, len(new), BLOCK)):
        distances = 1 - l2_normalize(features[rows]) @ known.T
        nearest, ranked = distances.argmin(1), np.sort(distances)
        # The runner-up may be another copy.
        further = ranked[:, min(CANDIDATES, len(old) - 1)]
        limits = np.maximum(shares[nearest] * ranked[:, 1], SHARES_BY_FEATURES[0] * further)
        links.append(np.array([rows, old[nearest]])[:, ranked[:, 0] < limits])
    return np.hstack(links)
