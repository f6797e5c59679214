import shutil

import h5py
import numpy as np


def test_nan_is_never_a_score(lab, fsl, tmp_path):
    fsl("adapt", lab.features, "--method", "firth", "--set", "lp.lr=1e30", "--episodes", 2).refused(
        "Episode 0", "learning rate"
    )
    fsl(
        "adapt", lab.features, "--method", "lpftfb", "--set", "ft.lr=1e6", "--set", "ft.epochs=2"
    ).refused("episode 0", "ft.lr")
    shutil.copy(lab.features, "nan.h5")
    with h5py.File("nan.h5", "r+") as file:
        file["novel/features"][17, 3] = np.nan
    fsl("adapt", "nan.h5").refused("nan.h5", "row 17", "NaN")
