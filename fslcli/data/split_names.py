"""Recognising the name of a split, such as train, Testing, seg_val or val2017."""

import re
from functools import lru_cache
from typing import NamedTuple

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "base", "support"), "base"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "novel", "query", "holdout"), "novel"),
}
_FILLERS = "set|sets|data|dataset|split|image|images|img|imgs"
_SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_WORDS)})({_FILLERS})?")


class SplitName(NamedTuple):
    split: str
    """base for the training part, val or novel. Empty if the name is not that of a split."""
    rest: str
    """What else the name says: "cats" for cats_train_set."""


def words_of(name: str) -> list[str]:
    """The words and numbers in a name, also where it is written in CamelCase."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


@lru_cache(maxsize=4096)
def parse_split(name: str) -> SplitName:
    splits, rest = set(), []
    for word in words_of(name):
        if match := _SPLIT_WORD.fullmatch(word.lower()):
            splits.add(SPLIT_WORDS[match[1]])
        elif not re.fullmatch(_FILLERS, word.lower()):
            rest.append(word)
    if splits == {"base", "val"}:  # As in train_val.
        splits = {"base"}
    return SplitName(splits.pop() if len(splits) == 1 else "", "_".join(rest))
