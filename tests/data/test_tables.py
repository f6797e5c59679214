import pytest

import fslcli
from fslcli.store.file import File


@pytest.mark.parametrize(
    ("start", "separator", "ending"),
    [
        ("path,label\n", ",", "\n"),
        ("\ufeffMy birds;;\r\n;;\r\nFile Name ; Class;note\r\n", ";", ";\r\n;;\r\n"),
        ("", "\t", "\n"),
    ],
    ids=["plain", "spreadsheet", "no header"],
)
def test_a_table_gives_the_folders_classifier(lab, classifier, photos, start, separator, ending):
    paths = sorted(photos.glob("*/*"), reverse=True)
    rows = (
        f'"{path.parent.name}\\{path.name}"{separator} "{path.parent.name} "{ending}'
        for path in paths
    )
    (photos / "list.csv").write_text(start + "".join(rows), newline="")
    assert (
        File(fslcli.adapt(lab.backbone, support=photos / "list.csv")).fingerprint
        == File(classifier).fingerprint
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b\nx,y\n", ["header", "'label'"]),
        ("path,label\nnone.png,x\n", ["line 2", "none.png"]),
        ("path,label\n=owl/000.png,\n", ["line 2", "label is empty"]),
        ("path,label\n=owl/000.png,tit, blue\n", ["line 2", "more cells"]),
        ("path,label\n=owl/000.png,Owl\n=owl/001.png,owl\n", ["'Owl'", "case"]),
        ("path,label\n=owl/000.png,owl\n", ["from 2 to 1,000", "has 1"]),
        ("path,label\n=owl/000.png,owl\0\n", ["line 2", "control character"]),
        ("path,label\nx.png,wr\u00e9n\n", ["UTF-8"]),
    ],
)
def test_a_bad_table_is_explained(photos, fsl, text, words):
    (photos / "list.csv").write_text(text, encoding="cp1252")
    fsl("adapt", "--support", photos / "list.csv").refused("list.csv", *words)
