"""Labels and results files, which have a row for each episode."""

import numpy as np

from fslcli.errors import UserError
from fslcli.settings.base import Settings, build
from fslcli.settings.episodes import PADDING, EpisodeSettings, episode_values
from fslcli.settings.methods import LabelSettings, MethodSettings
from fslcli.store.file import File
from fslcli.store.hdf5 import in_blocks
from fslcli.store.info import BackboneInfo, LabelsInfo, ResultsInfo
from fslcli.store.kinds.base import InfoT, Stored, TypedFile, method_settings, optional


def unpadded(values: np.ndarray) -> np.ndarray:
    """One episode's rows or labels, without what fills them up to the longest episode's."""
    return np.asarray(values[values != PADDING])


class EpisodesFile(TypedFile[InfoT]):
    REQUIRED_SETTINGS = tuple(f"episode.{name}" for name in EpisodeSettings.model_fields)
    REQUIRED_INPUTS = ("features",)

    support = Stored(File.map)
    query = Stored(File.map)
    seconds = Stored(File.read)

    @property
    def episode_count(self) -> int:
        return int(self.settings["episode.count"])

    @property
    def split_name(self) -> str:
        """The split of the features file that its rows refer to."""
        return build(MethodSettings, episode_values(self.settings)).episode.classes

    def check_episode(self, episode: int) -> None:
        if not 0 <= episode < self.episode_count:
            raise UserError(
                f"{self.path} has the episodes 0 to {self.episode_count - 1}, and no episode "
                f"{episode}."
            )


class LabelsFile(EpisodesFile[LabelsInfo]):
    KIND, INFO = "labels", LabelsInfo

    episode_classes = Stored(File.map)
    kept = Stored(File.map)

    def _settings_class(self) -> type[Settings]:
        return LabelSettings

    @property
    def backbone(self) -> BackboneInfo:
        return self.info.backbone

    def read_teachers(self, episodes: range) -> tuple[np.ndarray, np.ndarray]:
        """The episodes must have equally many classes."""
        ways = len(unpadded(self.episode_classes[episodes.start]))
        part = slice(episodes.start, episodes.stop), slice(ways)
        return self.read("teacher/weight", part), self.read("teacher/bias", part)


class ResultsFile(EpisodesFile[ResultsInfo]):
    KIND, INFO = "results", ResultsInfo

    predicted = Stored(File.map)
    truth = Stored(File.map)
    confidence = Stored(optional(File.map))
    """float16: the probability that the method gave to the predicted class."""

    def _settings_class(self) -> type[Settings]:
        return method_settings(self.info.method)

    def accuracies(self) -> np.ndarray:
        """Each episode's accuracy, in percent."""
        self.require_intact()
        blocks = zip(in_blocks(self.predicted), in_blocks(self.truth), strict=True)
        return np.concatenate(
            [
                100 * (predicted == truth).mean(1, where=truth != PADDING)
                for predicted, truth in blocks
            ]
        )
