"""Which split each class of a data set belongs to."""

import hashlib
import re
from collections.abc import Collection, Iterable

from fslcli.data.datasets.catalog import CATALOG, published_splits
from fslcli.errors import UserError, short_list

CUB_CLASSES, CUB_CYCLE = 200, ("base", "val", "base", "novel")
"""CUB's published split deals its sorted classes out in this order."""


def assign_splits(
    found: Collection[tuple[str, str]], name: str | None, seed: int | None, where: object
) -> dict[str, str]:
    """Each class's split, given the files' (split, class) pairs. Other classes are left out.

    The user's own unsplit classes are split by `seed`, or are all novel without one.
    """
    stated: dict[str, set[str]] = {}
    for split, class_name in found:
        stated.setdefault(class_name, set()).add(split)
    repeated = sorted(class_name for class_name, splits in stated.items() if len(splits) > 1)
    is_split = not repeated and all(split for split, _ in found)
    published = published_splits(name) if name else {}

    if published and published.keys() <= stated.keys():
        return published
    if is_split:
        return {class_name: split for split, class_name in found}
    if published:
        lacking = sorted(published.keys() - stated.keys())
        raise UserError(
            f"{where} is not all of {name}: it lacks the classes {short_list(lacking)}."
        )
    if name == "cub":
        if len(stated) != CUB_CLASSES:
            raise UserError(
                f"{where} has {len(stated)} class folders, and CUB has 200, under images/."
            )
        return {bird: CUB_CYCLE[index % 4] for index, bird in enumerate(sorted(stated))}
    # train/ and test/ with the same classes divide images, not classes, and are pooled.
    if repeated and len(repeated) <= len(stated) / 2:
        raise UserError(
            f"In {where}, {short_list(repeated)} are in more than one split. "
            "Keep each class in one."
        )
    if seed is None:
        return dict.fromkeys(stated, "novel")
    return _split_by_seed(list(stated), seed, where)


def has_other_split_sizes(name: str, counts: tuple[int, ...]) -> bool:
    """Whether the splits hold as many images as the published set, but in other shares."""
    published = CATALOG[name].images
    return sum(counts) == sum(published) and counts != published


def misplaced_classes(name: str, found: Iterable[tuple[str, str]]) -> list[str]:
    """Of these (split, class) pairs, the classes that the published split puts elsewhere."""

    def published_split(class_name: str) -> str | None:
        if name == "cub" and (number := re.match(r"(\d{3})\.", class_name)):
            return CUB_CYCLE[(int(number[1]) - 1) % 4]
        return published_splits(name).get(class_name.partition("@")[0])

    return sorted(
        class_name
        for split, class_name in found
        if split and published_split(class_name) not in (split, None)
    )


def _split_by_seed(classes: list[str], seed: int, where: object) -> dict[str, str]:
    if len(classes) < 6:
        raise UserError(
            f"{where} has {len(classes)} classes, and pretraining needs 6 or more to split. "
            "To classify these with a pretrained backbone, use `fsl adapt --support`."
        )
    order = sorted(classes, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    least = min(5, len(classes) // 3)
    novel, val = (max(least, round(share * len(classes))) for share in (0.2, 0.16))
    return {
        name: "novel" if index < novel else "val" if index < novel + val else "base"
        for index, name in enumerate(order)
    }


def splits_share_classes(found: Collection[tuple[str, str]]) -> bool:
    """Whether some class of these distinct (split, class) pairs is in several splits."""
    return len(found) > len({class_name for _, class_name in found})
