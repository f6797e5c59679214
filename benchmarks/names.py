"""What class names gain or cost: python -m benchmarks.names SET ...

Each set also needs `translated.csv`, a table of class and description in another language. Names
that are numbers are not embedded at all, so they give exactly the result of no names.
"""

from collections import defaultdict
from functools import partial

import numpy as np
import torch

from benchmarks.photo_sets import PhotoSet, argument_parser, first, load_sets, print_table
from fslcli.engine.task import Names


def gains(
    photos: PhotoSet, translated: dict[str, Names], shot: int, draws: int
) -> dict[str, float]:
    random, scores = np.random.default_rng(0), defaultdict(list)
    for draw in photos.draws(draws):
        variants = {
            "No names": None,
            "True": photos.names,
            "Shuffled": photos.names[torch.from_numpy(random.permutation(photos.ways))],
            "Translated": translated[photos.name],
        }
        for variant, names in variants.items():
            result = photos.fit(first(draw, shot), names)
            scores[variant].append(photos.accuracy(photos.probabilities(result)))
    plain = float(np.mean(scores.pop("No names")))
    return {"No names": plain} | {name: np.mean(values) - plain for name, values in scores.items()}


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    sets = load_sets(arguments.sets)
    translated = {
        folder.name: PhotoSet.load(folder, descriptions=folder / "translated.csv").names
        for folder in arguments.sets
    }
    for shot in (1, 5):
        measure = partial(gains, translated=translated, shot=shot, draws=arguments.draws)
        print_table(f"{shot}-shot", sets, measure)


if __name__ == "__main__":
    main()
