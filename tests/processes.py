"""Running `fsl` as a process of its own."""

import subprocess
import time

import numpy as np

from fslcli.store.file import File

SLOW = ["--method", "lpftfb", "--episodes", "12", "--set", "lp.epochs=3", "--set", "ft.epochs=3"]


def start(*arguments, **options):
    streams = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    return subprocess.Popen(list(map(str, arguments)), **streams, **options)


def wait_for(process, folder, pattern):
    while not list(folder.glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def same_results(one, other):
    return all(
        np.array_equal(File(one).read(name), File(other).read(name))
        for name in ("support", "query", "predicted")
    )
