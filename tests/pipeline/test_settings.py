import tomllib

import pytest

from fslcli.methods import METHODS
from fslcli.settings.base import flatten


def test_flags_win_over_set_and_set_over_config(fsl, tmp_path):
    (tmp_path / "my.toml").write_bytes(
        b"\xef\xbb\xbf[ft]\r\nlr = 0.5\r\nbatch = 2\r\n[episode]\r\nway = 3\r\n"
    )
    shown = fsl(
        "adapt",
        "--method",
        "LP-FT-FB",
        "--config",
        "my.toml",
        "--set",
        "ft.batch=8",
        "--set",
        "episode.way=4",
        "--way",
        7,
        "--show-config",
    ).out
    values = tomllib.loads(shown)
    assert (
        values["ft"]["lr"],
        values["ft"]["batch"],
        values["episode"]["way"],
        values["ft"]["firth"],
    ) == (
        0.5,
        8,
        7,
        -0.001,
    )
    assert "# Learning rate of the backbone and the head.\nft.lr" in shown


@pytest.mark.parametrize(
    "command",
    [
        *(["adapt", "--method", name] for name in METHODS),
        *(["pretrain", "--recipe", name] for name in ("ce", "skd", "ier", "s2m2")),
        *([name] for name in ("extract-features", "pseudolabel", "import")),
    ],
    ids=" ".join,
)
def test_show_config_is_a_config(fsl, tmp_path, workspace, command):
    (tmp_path / "all.toml").write_text(shown := fsl(*command, "--show-config").out)
    assert fsl(*command, "--config", "all.toml", "--show-config").out == shown != ""
    assert not workspace.exists()


@pytest.mark.parametrize(
    ("dataset", "shot", "expected"),
    [
        ("fc100", 5, (288, 1, 1, 1, 1000)),
        ("fc100", 1, (1440, 1, 16, 1, 125)),
        ("cifar-fs", 5, (307, 0.5, 0.1, 0.5, 1000)),
        ("cifar-fs", 1, (921, 1, 0.1, 1, 125)),
        ("mini", 1, (151, 1, 1, 1, 125)),
        ("tiered", 5, (201, 0.5, 0.1, 0.5, 1000)),
        ("cub", 10, (200, 0.5, 0.1, 0.5, 1000)),
    ],
)
def test_felmis_published_settings_follow_the_data_set_and_shot(fsl, dataset, shot, expected):
    values = flatten(
        tomllib.loads(
            fsl(
                "adapt", "--method", "felmi", "--dataset", dataset, "--shot", shot, "--show-config"
            ).out
        )
    )
    assert (
        tuple(
            values[key]
            for key in (
                "student.steps",
                "student.support_weight",
                "mixup.weight",
                "mixup.alpha",
                "mixup.count",
            )
        )
        == expected
    )
    assert values["filter.threshold"] == 1.55
