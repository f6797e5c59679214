"""The rows of a table of results, and the paired differences between them."""

from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from fslcli.errors import unknown
from fslcli.report.statistics import estimate, holm, unpaired_p

SIGNIFICANCE = 0.05
PAIRINGS = ("auto", "first", "previous", "all")
MAX_ROWS_FOR_ALL_PAIRS = 4


@dataclass(frozen=True)
class Row:
    label: str
    method: str
    dataset: str
    backbone: str
    way: int
    shot: int
    split: str
    episodes: int
    accuracy: float
    ci95: float | None
    seconds: float
    """The mean time of an episode, including its teacher."""
    transductive: bool
    outside_data: bool | None
    """None where it is not known, as for imported features."""
    file: str
    settings: dict[str, Any] = field(repr=False)
    published: float | None = None
    published_for: str | None = None
    differs: tuple[str, ...] = ()
    """How this run departs from the published one."""
    preset: str | None = None
    untuned_label: str = ""
    """Set if `label` holds values that --tune chose, which may differ from one shot to another."""
    best: bool = False
    """A t-test cannot tell it from the best row of the same data, shape and kind of inference."""


@dataclass(frozen=True)
class Outcome:
    row: Row
    accuracies: np.ndarray
    """Each episode's accuracy, in percent."""
    series: str
    """Equal for results on the same episodes, even if one has more of them."""
    features: str
    """The fingerprint of the features file."""


@dataclass(frozen=True)
class Difference:
    """The accuracy of `method` minus that of `baseline`, in percentage points."""

    method: str
    baseline: str
    dataset: str
    way: int
    shot: int
    episodes: int
    difference: float
    ci95: float | None
    p: float | None
    p_holm: float | None
    rows: tuple[int, int]
    """The positions of the method's and the baseline's rows."""


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    differences: list[Difference]
    title: str = ""
    notes: list[str] = field(default_factory=list)


def varying_settings(rows: list[Row]) -> list[str]:
    """The settings that tell apart rows of one method on the same data and shape."""
    alike: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        alike.setdefault((row.method, row.dataset, row.backbone, row.way, row.shot), []).append(row)
    keys = (
        key
        for group in alike.values()
        for key in group[0].settings
        if len({str(row.settings.get(key)) for row in group}) > 1
    )
    return list(dict.fromkeys(keys))


def _labelled(rows: list[Row]) -> list[Row]:
    """Rows that have no label yet are named after their method and whatever tells them apart."""
    labelled = []
    for row in rows:
        peers = [other for other in rows if other.method == row.method and not other.label]
        words, presets = [row.method], {other.preset for other in peers}
        if None not in presets and len(presets) > 1 and varying_settings(peers):
            words.append(f"({row.preset})")
            peers = [other for other in peers if other.preset == row.preset]
        words += [
            f"{key}={row.settings.get(key)}"
            for key in varying_settings(peers)
            if key != "episode.count"
        ]
        labelled.append(replace(row, label=row.label or " ".join(words)))
    return labelled


def _paired_gains(one: Outcome, other: Outcome) -> np.ndarray:
    """By how much `one` beats `other` in each of the episodes that both have."""
    count = min(one.row.episodes, other.row.episodes)
    return np.asarray(one.accuracies[:count] - other.accuracies[:count])


def _with_best_marked(rows: list[Row], outcomes: list[Outcome]) -> list[Row]:
    def group_of(row: Row) -> tuple[object, ...]:
        return row.dataset, row.split, row.way, row.shot, row.transductive

    leaders = {
        group_of(outcome.row): outcome
        for outcome in sorted(outcomes, key=lambda outcome: outcome.row.accuracy)
    }
    marked = []
    for row, outcome in zip(rows, outcomes, strict=True):
        leader = leaders[group_of(row)]
        if outcome.series == leader.series:
            p = estimate(_paired_gains(leader, outcome)).p
        else:
            p = unpaired_p(leader.accuracies, outcome.accuracies)
        marked.append(replace(row, best=p is None or p >= SIGNIFICANCE))
    return marked


def _with_distinct_backbones(outcomes: list[Outcome]) -> list[Row]:
    """If one backbone name covers several features files, add the start of each fingerprint."""
    files: dict[tuple[str, str], set[str]] = {}
    for outcome in outcomes:
        files.setdefault((outcome.row.backbone, outcome.row.dataset), set()).add(outcome.features)
    return [
        replace(outcome.row, backbone=f"{outcome.row.backbone} {outcome.features[:6]}")
        if len(files[outcome.row.backbone, outcome.row.dataset]) > 1
        else outcome.row
        for outcome in outcomes
    ]


def compare(
    outcomes: list[Outcome], against: str = "auto", title: str = "", notes: list[str] | None = None
) -> Comparison:
    if against not in PAIRINGS:
        raise unknown("choice of pairs", against, PAIRINGS)
    rows, notes = (
        _with_best_marked(_labelled(_with_distinct_backbones(outcomes)), outcomes),
        list(notes or []),
    )
    groups: dict[str, list[int]] = {}
    for position, outcome in enumerate(outcomes):
        groups.setdefault(outcome.series, []).append(position)

    def name(row: Row, other: Row) -> str:
        return row.label if row.backbone == other.backbone else f"{row.label} on {row.backbone}"

    differences = []
    for members in groups.values():
        if against == "all" or (against == "auto" and len(members) <= MAX_ROWS_FOR_ALL_PAIRS):
            pairs = list(combinations(members, 2))
        else:
            pairs = (
                list(pairwise(members))
                if against == "previous"
                else [(members[0], other) for other in members[1:]]
            )
        for first, second in pairs:
            baseline, row = rows[first], rows[second]
            gains = _paired_gains(outcomes[second], outcomes[first])
            gain, count = estimate(gains), len(gains)
            differences.append(
                Difference(
                    name(row, baseline),
                    name(baseline, row),
                    row.dataset,
                    row.way,
                    row.shot,
                    count,
                    gain.mean,
                    gain.ci95,
                    gain.p,
                    None,
                    (second, first),
                )
            )
    corrected = iter(holm([pair.p for pair in differences if pair.p is not None]))
    differences = [
        pair if pair.p is None else replace(pair, p_holm=next(corrected)) for pair in differences
    ]

    shapes = [
        (rows[members[0]].dataset, rows[members[0]].way, rows[members[0]].shot)
        for members in groups.values()
    ]
    notes += [
        f"Not all {way}-way {shot}-shot rows on {dataset} are paired: they come from "
        "different episodes. Use the same images, --seed, --queries and --split for all."
        for dataset, way, shot in dict.fromkeys(shapes)
        if shapes.count((dataset, way, shot)) > 1
    ]
    if any(row.dataset == "glyphs" for row in rows):
        notes.append("glyphs is synthetic data. Its accuracies say nothing about real images.")
    return Comparison(rows, differences, title, notes)
