"""Made-up images and features of the right sizes, to time work whose inputs do not exist yet."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from fslcli.data.datasets.catalog import CATALOG, published_splits
from fslcli.data.sampling.shares import ranks_in_class
from fslcli.engine.split import LayerGroups, Split, SplitImages
from fslcli.errors import UserError
from fslcli.pipeline.request.class_names import names_in_block
from fslcli.pipeline.request.settings import Config
from fslcli.pipeline.run import Run
from fslcli.settings.images import SPLITS
from fslcli.store import writing
from fslcli.store.chunks import Chunk, ChunkStore
from fslcli.store.info import BackboneInfo, Info
from fslcli.store.kinds import BackboneFile, FeaturesFile, FeatureSplit, ImagesFile, ImageSplit

if TYPE_CHECKING:
    from fslcli.engine.learner import Learner
    from fslcli.engine.task import Names
    from fslcli.engine.task_builder import TaskBuilder
    from fslcli.models.encoder import Encoder

MAX_FEATURE_VALUES = 2**25
"""Classes are cut short to hold a split's made-up features to about this many numbers."""
CUB_CLASS_SIZE = 59
QUERY_SHARE = 0.3
"""Of a fixed split whose features are not there yet. It is the test part's in CoOp's splits."""
CLIP_LOGIT_SCALE = 100.0
LATENT_DIMENSION, CLASS_SEPARATION = 32, 0.6
"""These give a probe about the accuracy that it has on CIFAR-FS."""


@dataclass(frozen=True)
class SplitShape:
    class_sizes: dict[str, int]
    side: int

    def __len__(self) -> int:
        return sum(self.class_sizes.values())

    @property
    def labels(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.class_sizes)), list(self.class_sizes.values()))

    @property
    def images(self) -> np.ndarray:
        """Noise. The images overlap in memory, so that any number of them takes next to none."""
        shape, row = (len(self), self.side, self.side, 3), 3 * self.side
        noise = np.random.default_rng(0).integers(256, size=len(self) + row * self.side, dtype="u1")
        return np.lib.stride_tricks.as_strided(noise, shape, (1, row, 3, 1))

    def cut_to(self, class_size: int) -> "SplitShape":
        sizes = {name: min(size, class_size) for name, size in self.class_sizes.items()}
        return SplitShape(sizes, self.side)


Shapes = dict[str, SplitShape]


def stored_shapes(file: ImagesFile) -> Shapes:
    return {split: _stored_shape(file.split(split), file.side) for split in file.splits}


def extracted_shapes(file: FeaturesFile, side: int) -> Shapes:
    return {split: _stored_shape(file.split(split), side) for split in file.splits}


def _stored_shape(split: ImageSplit | FeatureSplit, side: int) -> SplitShape:
    sizes = np.bincount(split.labels).tolist()
    return SplitShape(dict(zip(split.class_names, sizes, strict=True)), side)


def published_shapes(name: str, side: int) -> Shapes:
    """A catalogued set's published number of images, dealt evenly to its classes."""
    listed, shapes = Counter(published_splits(name).values()), Shapes()
    for split, images in zip(SPLITS, CATALOG[name].images, strict=True):
        classes = listed[split] or images // CUB_CLASS_SIZE  # Only CUB has no list of classes.
        sizes = {f"{split} {label}": len(range(label, images, classes)) for label in range(classes)}
        shapes[split] = SplitShape(sizes, side)
    return shapes


def made_up_features(labels: np.ndarray, dimension: int) -> np.ndarray:
    """Positive, correlated and in overlapping classes, so that solvers need their usual steps."""
    random = np.random.default_rng(0)
    centres = random.standard_normal((labels.max() + 1, LATENT_DIMENSION), np.float32)
    latent = random.standard_normal((len(labels), LATENT_DIMENSION), np.float32)
    latent += CLASS_SEPARATION * centres[labels]
    mixing = random.standard_normal((LATENT_DIMENSION, dimension), np.float32)
    features = latent @ (mixing / LATENT_DIMENSION**0.5)
    features += random.random(features.shape, np.float32)
    return np.maximum(features, 0, out=features)


def store_and_discard(chunk: Chunk) -> None:
    """Go through the work of keeping some results: saving a chunk, and writing it into a file."""
    count = len(next(iter(chunk.values())))
    with TemporaryDirectory() as folder:
        store = ChunkStore(Path(folder))
        store.save(range(count), chunk)
        arrays: writing.Arrays = {name: store.array(name, count) for name in chunk}
        writing.write(Path(folder) / "draft", "results", writing.Content(arrays, Info()))


@dataclass
class StandIn:
    """Takes the place of a features file that is still to be made."""

    run: Run
    backbone: BackboneFile | BackboneInfo
    """A backbone that has no file yet is timed with random weights."""
    shapes: Shapes

    @cached_property
    def encoder(self) -> "Encoder":
        from fslcli.models.encoder import Encoder

        runtime = self.run.runtime()
        if isinstance(self.backbone, BackboneFile):
            return self.backbone.load_encoder(runtime)
        with runtime.seeded(0):
            return Encoder(self.backbone.spec, runtime, download=False)

    def shape(self, split: str) -> SplitShape:
        if split not in self.shapes:
            raise UserError(
                f"The data set has no {split} split. Choose the other with --split. A folder "
                "without splits is all novel."
            )
        return self.shapes[split]

    def load_learner(self, config: Config) -> tuple["Learner", "TaskBuilder"]:
        from fslcli.engine.extraction import Extractor
        from fslcli.engine.learner import Learner
        from fslcli.engine.task_builder import TaskBuilder

        episode, needs = config.settings.episode, config.method.needs
        if config.method.needs_teacher and "base" not in self.shapes:
            raise UserError(
                f"{config.name} labels base images, and the data set has none. "
                "Name any folder with --set base_images=FOLDER."
            )
        extractor = Extractor(self.encoder, middle=config.uses_middle_layers)
        groups = extractor.groups() if "layers" in needs else ()
        split = self._split(episode.classes, episode.shot + episode.queries, groups)
        if episode.fixed_split:
            labels = split.labels
            trained = np.maximum(episode.shot, (1 - QUERY_SHARE) * np.bincount(labels))
            is_query = ranks_in_class(labels) >= trained[labels]
            split = replace(split, parts=is_query * SPLITS.index(episode.split))
        has_base = {"base", "base_classes"} & needs and "base" in self.shapes
        base = self._split("base", 2) if has_base else None
        names = self._names(len(split.class_names)) if "names" in needs else None
        tasks = TaskBuilder(split, base, episode.seed, self.encoder.runtime.device, names)
        return Learner(config.method, config.settings, lambda: self.encoder), tasks

    def _names(self, classes: int) -> "Names | None":
        info = self.backbone.info if isinstance(self.backbone, BackboneFile) else self.backbone
        if info.text_block is None:
            return None
        blocks, block = self.encoder.block_sizes, info.text_block
        vectors = made_up_features(np.arange(classes), blocks[block])
        return names_in_block(vectors, blocks, block, CLIP_LOGIT_SCALE, self.encoder.runtime)

    def _split(self, name: str, least_class_size: int, groups: LayerGroups = ()) -> Split:
        dimension = sum(map(sum, groups)) or self.encoder.dimension
        affordable = MAX_FEATURE_VALUES // (dimension * len(self.shape(name).class_sizes))
        shape = self.shape(name).cut_to(max(least_class_size, affordable))
        features = made_up_features(shape.labels, dimension)
        images = SplitImages(shape.images)
        return Split(features, shape.labels, list(shape.class_sizes), images, groups=groups)
