"""Times an episode of `--preset fast` beside another version's, through the command line.

    python -m benchmarks.presets WORKSPACE OTHER_CHECKOUT METHOD ... [--shots K ...] [--episodes N]

The workspace holds one features file that both versions can read, with its backbone and images.
Each version works in a copy. The times are those that the results files record, so they include
the teachers and the filling of caches, but not Python's start.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py

from benchmarks.tables import print_header, print_row

THIS_CHECKOUT = Path(__file__).parents[1]
OTHER_EPISODES = {"lpftfb": 4, "labelhalluc": 1, "felmi": 1}
"""The episodes of release 1.0.0 share nothing, so few are enough."""


def seconds_per_episode(checkout: Path, workspace: Path, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(workspace, folder, dirs_exist_ok=True)
        [features] = Path(folder).glob("features-*.h5")
        command = [sys.executable, "-m", "fslcli", "adapt", features, "--preset", "fast", *flags]
        results = subprocess.run(
            [*command, "--workspace", folder],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout.strip()
        with h5py.File(results) as file:
            return float(file["seconds"][:].mean())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workspace", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("methods", nargs="+", choices=OTHER_EPISODES)
    parser.add_argument("--shots", nargs="+", default=["1", "5"])
    parser.add_argument("--episodes", type=int, default=200, help="of this version")
    given = parser.parse_args()
    print_header("Method", "Shots", "This version, s", "The other, s", "Ratio")
    for method in given.methods:
        for shot in given.shots:
            flags = ["--method", method, "--shot", shot, "--episodes"]
            sides = (THIS_CHECKOUT, given.episodes), (given.other, OTHER_EPISODES[method])
            ours, theirs = (
                seconds_per_episode(checkout, given.workspace, [*flags, str(episodes)])
                for checkout, episodes in sides
            )
            print_row(method, shot, f"{ours:.3f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
