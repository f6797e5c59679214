import re
import shutil

import pytest

import fslcli
from tests.conftest import ROOT, shell

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def glyphs(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("glyphs")
    fslcli.pretrain(workspace=workspace)
    return workspace


def documented(language):
    """Blocks fenced as sh or python need no outside data. Those that do are indented instead."""
    return [
        pytest.param(block, id=f"{page.name} {index}")
        for page in PAGES
        for index, block in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
        )
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("block", documented("sh"))
def test_documented_commands_run(glyphs, monkeypatch, block):
    monkeypatch.setenv("FSL_WORKSPACE", str(glyphs))
    ran = shell(f"set -e\n{block}")
    assert ran.code == 0 and ran.out, ran.err


@pytest.mark.parametrize("block", documented("python"))
def test_documented_python_runs(glyphs, tmp_path, monkeypatch, capsys, block):
    # A copy, since a block may add a backbone, and the others count on there being one.
    monkeypatch.setenv("FSL_WORKSPACE", str(shutil.copytree(glyphs, tmp_path / "workspace")))
    exec(block, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "word"),
    [
        ("own-method.sh", "ShrunkenMeans"),
        ("demo.sh", "felmi"),
        ("across-domains.sh", "digits"),
        ("tune-firth.sh", "firth.html"),
    ],
)
def test_examples_run(glyphs, monkeypatch, script, word):
    monkeypatch.setenv("FSL_WORKSPACE", str(glyphs))
    ran = shell(f"EPISODES=1 bash {ROOT / 'examples' / script}")
    assert ran.code == 0 and word in ran.out, ran.err
