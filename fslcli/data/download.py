"""Fetching the data sets that have a public copy."""

import tarfile
from dataclasses import dataclass
from pathlib import Path

from fslcli.data.pickles import check_data_file
from fslcli.errors import UserError
from fslcli.runtime.progress import note, progress

ATTEMPTS = 3
_IMAGENET_TERMS = "ImageNet's terms: non-commercial research and education only"


@dataclass(frozen=True)
class Download:
    urls: tuple[str, ...]
    size: str
    terms: str
    checksum: str | None = None
    """Of the one file, where its publisher gives one."""


_CIFAR = Download(
    ("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",),
    "170 MB",
    "cite Krizhevsky 2009",
    "md5:eb9058c3a382ffc7106e4002c42a8d85",
)
_ZENODO = "https://zenodo.org/record/7978538/files"
DOWNLOADS = {
    "cifar-fs": _CIFAR,
    "fc100": _CIFAR,
    "mini": Download(
        tuple(
            f"{_ZENODO}/mini-imagenet-cache-{split}.pkl"
            for split in ("train", "validation", "test")
        ),
        "about 2 GB",
        _IMAGENET_TERMS,
    ),
    "tiered": Download(
        tuple(
            f"{_ZENODO}/tiered-imagenet-{split}_{part}.pkl"
            for split in ("train", "val", "test")
            for part in ("labels", "images_png")
        ),
        "about 13 GB",
        _IMAGENET_TERMS,
    ),
    "cub": Download(
        ("https://zenodo.org/record/8000562/files/CUB_200_2011.tgz",),
        "about 1.2 GB",
        "non-commercial research only",
    ),
    "omniglot": Download(
        tuple(
            f"https://raw.githubusercontent.com/brendenlake/omniglot/master/python/images_{part}.zip"
            for part in ("background", "evaluation")
        ),
        "16 MB",
        "the MIT licence",
    ),
}


def fetch(download: Download, folder: Path) -> None:
    """Download into `folder` and unpack. Files that arrived whole before are kept."""
    import pooch

    pooch.get_logger().setLevel("ERROR")
    for url in download.urls:
        name = url.rpartition("/")[2]
        for attempt in range(1, ATTEMPTS + 1):
            try:
                path = Path(
                    pooch.retrieve(
                        url, download.checksum, name, folder, downloader=_download_with_progress
                    )
                )
                break
            except (OSError, ValueError) as error:
                if attempt == ATTEMPTS:
                    raise UserError(
                        f"{url} could not be downloaded: {error}\nTry again, or get the set yourself and pass --data."
                    ) from None
                note(f"The download of {name} failed; trying again.")
        _unpack(path, folder)


def _download_with_progress(url: str, target: str, pooch_instance: object) -> None:
    import pooch

    with progress(f"Downloading {url.rpartition('/')[2]}", None, "megabyte") as advance:

        class Bar:
            """The part of tqdm's interface that pooch uses. It counts the whole file again after a reset."""

            total, finished = 0, False

            def update(self, size: int) -> None:
                advance(0 if self.finished else size / 1e6)

            def reset(self) -> None:
                self.finished = True

            def close(self) -> None:
                pass

        pooch.HTTPDownloader(progressbar=Bar(), chunk_size=2**18, timeout=60)(
            url, target, pooch_instance
        )
    try:
        check_data_file(Path(target))
    except UserError:
        raise UserError(
            f"{url} gave a web page or nothing, not the data. Get the set yourself and pass --data."
        ) from None


def _unpack(path: Path, folder: Path) -> None:
    import zipfile

    try:
        if path.name.endswith((".tgz", ".tar.gz")):
            with tarfile.open(path) as archive:
                archive.extractall(
                    folder, filter="data"
                )  # The filter refuses members that lead outside.
        elif path.suffix == ".zip":
            with zipfile.ZipFile(path) as zipped:
                zipped.extractall(folder)  # zipfile drops ".." and leading slashes.
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        path.unlink()
        raise UserError(f"{path.name} is not a sound archive, and was removed: {error}.") from None
