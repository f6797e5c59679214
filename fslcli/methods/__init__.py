"""The registry of few-shot methods. docs/methods.md says how to add one."""

from fslcli.engine.method import Method
from fslcli.errors import unknown

CODE, SETTINGS = "fslcli.methods", "fslcli.settings.methods"

# fmt: off
METHODS = {
    "auto": Method(f"{CODE}.auto:fit", f"{SETTINGS}:AutoSettings", {"layers"}, weighs_classes=True, revision=2),
    "ncm": Method(f"{CODE}.ncm:fit", f"{SETTINGS}:NcmSettings", {"base"}),
    "logistic": Method(f"{CODE}.logistic:fit", f"{SETTINGS}:LogisticSettings"),
    "cosine": Method(f"{CODE}.cosine:fit", f"{SETTINGS}:CosineSettings"),
    "firth": Method(f"{CODE}.cosine:fit", f"{SETTINGS}:FirthSettings"),
    "dc": Method(f"{CODE}.dc:fit", f"{SETTINGS}:DcSettings", {"base_classes"}),
    "tim": Method(f"{CODE}.tim:fit", f"{SETTINGS}:TimSettings", {"queries"}),
    "finetune": Method(
        f"{CODE}.lpftfb:Lpftfb", f"{SETTINGS}:FinetuneSettings", {"images", "base_classes"}
    ),
    "lpft": Method(
        f"{CODE}.lpftfb:Lpftfb", f"{SETTINGS}:LpftSettings", {"images", "base_classes"}
    ),
    "lpftfb": Method(
        f"{CODE}.lpftfb:Lpftfb", f"{SETTINGS}:LpftfbSettings", {"images", "base_classes"}
    ),
    "teacher": Method(f"{CODE}.teacher:fit", f"{SETTINGS}:TeacherSettings", {"teacher"}),
    "labelhalluc": Method(
        f"{CODE}.labelhalluc:LabelHallucination", f"{SETTINGS}:HallucinationSettings",
        {"images", "teacher", "base"},
    ),
    "felmi": Method(
        f"{CODE}.felmi:Felmi", f"{SETTINGS}:FelmiSettings", {"images", "teacher", "base"}
    ),
}
# fmt: on


def canonical_name(name: str) -> str:
    """The name in the registry. Case and punctuation do not matter: LP-FT-FB is lpftfb."""

    def simplified(text: str) -> str:
        return "".join(filter(str.isalnum, text)).lower()

    for registered in METHODS:
        if simplified(registered) == simplified(name):
            return registered
    raise unknown("method", name, METHODS)
