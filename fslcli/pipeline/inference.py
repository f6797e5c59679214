"""A classifier file, loaded once, that answers for batches of images."""

import threading

import numpy as np

from fslcli.engine.numpy_head import NumpyHead, Outputs
from fslcli.engine.split import SplitImages
from fslcli.pipeline.run import Run
from fslcli.store.kinds import ClassifierFile


class LoadedClassifier:
    """It never reads its file again, and is safe to share between threads."""

    def __init__(self, file: ClassifierFile, run: Run) -> None:
        from fslcli.engine.extraction import Extractor

        self.extractor = Extractor(
            file.load(run.runtime()).extractor.encoder, middle=len(file.info.transform.blocks) > 1
        )
        self.head = NumpyHead(file.read_group("head"), **file.info.transform.model_dump())
        self.batch_size = self.extractor.encoder.batch_size
        self._lock = threading.Lock()

    def __call__(self, images: np.ndarray) -> Outputs:
        """`images` is uint8 [image, side, side, 3]."""
        with self._lock:
            features = self.extractor(SplitImages(images), range(len(images)))
        return self.head(features)
