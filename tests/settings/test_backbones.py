import pytest

from fslcli.errors import UserError
from fslcli.settings.backbones import DOWNLOAD_MB, NAMED, full_name
from tests.conftest import shell


def test_names_stand_for_their_members():
    assert full_name("small") == "vit_small_patch14_dinov2.lvd142m"
    assert full_name("default") == full_name("small+vit_base_patch32_clip_224.openai")
    assert full_name("vit_base_patch32_clip_224.openai") == "vit_base_patch32_clip_224.openai"
    assert sum(DOWNLOAD_MB[member] for member in NAMED["default"].members) <= 700
    for name in ("default+clip", "small+"):
        with pytest.raises(UserError, match="each member once"):
            full_name(name)


def test_the_list_needs_no_torch():
    ran = shell("python -X importtime -m fslcli adapt --backbone list")
    assert ran.code == 0 and "693 MB" in ran.out and all(name in ran.out for name in NAMED)
    assert "torch" not in ran.err
