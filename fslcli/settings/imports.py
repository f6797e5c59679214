"""What a user may say about imported features and predictions."""

from typing import Literal

from fslcli.settings.base import Settings, setting


class FeatureImportSettings(Settings):
    outside_data: Literal["yes", "no", "unknown"] = setting(
        "unknown", "Whether the network was trained on more than the data set's base classes."
    )

    @property
    def has_outside_data(self) -> bool | None:
        return {"yes": True, "no": False, "unknown": None}[self.outside_data]


class PredictionImportSettings(FeatureImportSettings):
    transductive: bool = setting(False, "A query's prediction depended on the other queries.")


class ConcatSettings(Settings):
    normalise: bool = setting(
        False, "Scale each backbone's features to length 1 first. EASY joins them as they are."
    )
