"""Times an episode of `--preset fast` beside another version's, through the command line.

    python -m benchmarks.presets WORKSPACE OTHER_CHECKOUT [METHOD ...] [-- ADAPT_FLAG ...]

The workspace holds one features file that both versions can read, with its backbone and images.
Each version works in a copy. The times are those that the results files record, so they include
the teachers and the filling of caches, but not Python's start.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py

THIS_CHECKOUT = Path(__file__).parents[1]
EPISODES = {"lpftfb": (200, 6), "labelhalluc": (16, 1), "felmi": (16, 1)}
"""For this version and for the other, whose episodes share nothing and all take as long."""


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
    arguments = [*sys.argv[1:], "--"]
    end = arguments.index("--")
    (workspace, other, *methods), more_flags = arguments[:end], arguments[end + 1 : -1]
    print("| Method | Shots | This version, s | The other, s | Ratio |\n|---|--:|--:|--:|--:|")
    for method in methods or EPISODES:
        for shot in 1, 5:
            flags = ["--method", method, "--shot", str(shot), *more_flags, "--episodes"]
            ours, theirs = (
                seconds_per_episode(checkout, Path(workspace), [*flags, str(episodes)])
                for checkout, episodes in zip(
                    (THIS_CHECKOUT, Path(other)), EPISODES[method], strict=True
                )
            )
            print(
                f"| `{method}` | {shot} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
