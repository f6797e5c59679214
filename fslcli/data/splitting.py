"""Which split each class of a data set belongs to."""

import hashlib
from collections.abc import Collection

from fslcli.data.catalog import published_splits
from fslcli.errors import UserError, short_list


def assign_splits(
    found: Collection[tuple[str, str]], name: str | None, seed: int | None, where: object
) -> dict[str, str]:
    """Each class's split, given the (split, class) pairs in the files. Classes left out are not part of the set.

    The user's own unsplit classes are split by `seed`, or are all novel without one.
    """
    stated: dict[str, set[str]] = {}
    for split, each in found:
        stated.setdefault(each, set()).add(split)
    repeated = sorted(each for each, splits in stated.items() if len(splits) > 1)
    is_split = not repeated and all(split for split, _ in found)
    published = published_splits(name) if name else {}

    if published and published.keys() <= stated.keys():
        return published
    if is_split:
        return {each: split for split, each in found}
    if published:
        lacking = sorted(published.keys() - stated.keys())
        raise UserError(
            f"{where} is not all of {name}: it lacks the classes {short_list(lacking)}."
        )
    if name == "cub":
        if len(stated) != 200:
            raise UserError(
                f"{where} has {len(stated)} class folders, and CUB has 200, under images/."
            )
        return {
            each: ("base", "val", "base", "novel")[index % 4]
            for index, each in enumerate(sorted(stated))
        }
    # train/ and test/ with the same classes divide images, not classes, and are pooled.
    if repeated and len(repeated) <= len(stated) / 2:
        raise UserError(
            f"In {where}, {short_list(repeated)} stand in more than one split. Keep each class in one."
        )
    return (
        dict.fromkeys(stated, "novel")
        if seed is None
        else _split_by_seed(list(stated), seed, where)
    )


def _split_by_seed(classes: list[str], seed: int, where: object) -> dict[str, str]:
    if len(classes) < 6:
        raise UserError(
            f"{where} has {len(classes)} classes, and pretraining needs 6 or more to split. "
            "To classify these with a pretrained backbone, use `fsl adapt --support`."
        )
    order = sorted(classes, key=lambda each: hashlib.sha256(f"{seed} {each}".encode()).digest())
    least = min(5, len(classes) // 3)
    novel, val = (max(least, round(share * len(classes))) for share in (0.2, 0.16))
    return {
        each: "novel" if index < novel else "val" if index < novel + val else "base"
        for index, each in enumerate(order)
    }
