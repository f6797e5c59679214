"""What `--unlabeled` gains: python -m benchmarks.pool SET ...

- Clean: the rest of the set's pool, which is balanced.
- Far strangers: class sizes fall evenly from that to a tenth, and a third of the pool is from the
  other sets.
- Near strangers: the same, but the strangers are a third of the set's own classes.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from benchmarks.photo_sets import PhotoSet, argument_parser, first, load_sets, print_table


def gains(
    photos: PhotoSet, sets: Sequence[PhotoSet], shot: int, draws: int, with_names: bool
) -> dict[str, float]:
    features, random, scores = photos.split.features, np.random.default_rng(0), defaultdict(list)
    others = np.concatenate([other.split.features[::20] for other in sets if other is not photos])
    known = photos.ways - max(1, photos.ways // 3)

    def accuracy(draw: list[np.ndarray], pool: np.ndarray | None = None) -> float:
        names = photos.names[: len(draw)] if with_names else None
        return photos.accuracy(photos.probabilities(photos.fit(first(draw, shot), names, pool)))

    def dirty(draw: list[np.ndarray], strangers: np.ndarray) -> np.ndarray:
        shares = random.permutation(np.geomspace(1, 0.1, len(draw)))
        rest = [rows[shot:] for rows in draw]
        kept = np.concatenate([r[: round(s * len(r))] for r, s in zip(rest, shares, strict=True)])
        return np.concatenate([features[kept], random.permutation(strangers)[: len(kept) // 2]])

    for draw in photos.draws(draws):
        plain, clean = accuracy(draw), features[np.concatenate([rows[shot:] for rows in draw])]
        scores["No pool"].append(plain)
        scores["Clean"].append(accuracy(draw, clean) - plain)
        scores["Far strangers"].append(accuracy(draw, dirty(draw, others)) - plain)
        some, near = draw[:known], features[np.concatenate(draw[known:])]
        scores["Near strangers"].append(accuracy(some, dirty(some, near)) - accuracy(some))
    return {name: float(np.mean(values)) for name, values in scores.items()}


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    sets = load_sets(arguments.sets)
    for with_names in (False, True):
        for shot in (1, 5):
            measure = partial(gains, sets=sets, shot=shot, draws=arguments.draws)
            title = f"{shot}-shot, {'with' if with_names else 'without'} names"
            print_table(title, sets, partial(measure, with_names=with_names))


if __name__ == "__main__":
    main()
