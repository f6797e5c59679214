"""The few-shot methods. This registry names their code without importing it, so a cached command loads no torch."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from fslcli.errors import unknown
from fslcli.settings import methods as settings


@dataclass(frozen=True)
class Method:
    code: str
    """A probe's `fit(task, settings) -> Head`, or a fine-tuning method's `Objective`, as module:name."""
    settings: type[settings.MethodSettings]
    fine_tunes: bool = False

    @property
    def taught(self) -> bool:
        """Whether it starts from the teachers in a labels file."""
        return issubclass(self.settings, settings.TeacherSettings)

    def load(self) -> Any:
        return resolve_name(f"{__name__}.{self.code}")


METHODS = {
    "auto": Method("auto:fit", settings.AutoSettings),
    "ncm": Method("ncm:fit", settings.NcmSettings),
    "logistic": Method("logistic:fit", settings.LogisticSettings),
    "cosine": Method("cosine:fit", settings.CosineSettings),
    "firth": Method("cosine:fit", settings.FirthSettings),
    "dc": Method("dc:fit", settings.DcSettings),
    "tim": Method("tim:fit", settings.TimSettings),
    "finetune": Method("lpftfb:Lpftfb", settings.FinetuneSettings, fine_tunes=True),
    "lpft": Method("lpftfb:Lpftfb", settings.LpftSettings, fine_tunes=True),
    "lpftfb": Method("lpftfb:Lpftfb", settings.LpftfbSettings, fine_tunes=True),
    "teacher": Method("teacher:fit", settings.TeacherSettings),
    "labelhalluc": Method("labelhalluc:LabelHallucination", settings.HallucinationSettings, fine_tunes=True),
    "felmi": Method("felmi:Felmi", settings.FelmiSettings, fine_tunes=True),
}


def method_named(name: str) -> tuple[str, Method]:
    """The registered name and its method. Case and punctuation do not matter: LP-FT-FB is lpftfb."""
    plain = "".join(filter(str.isalnum, name)).lower()
    if plain not in METHODS:
        raise unknown("method", name, METHODS)
    return plain, METHODS[plain]
