"""The registry of few-shot methods. docs/contributing.md says how to add one."""

from typing import Any, NamedTuple

from fslcli.engine.method import Method
from fslcli.errors import UserError, unknown

CODE, SETTINGS = "fslcli.methods", "fslcli.settings.methods"
BASELINES, PHOTOS = "fslcli.settings.baselines", "fslcli.settings.auto"

QUICK_PROBE, QUICK_DC, QUICK_TEACHER = {"lp.epochs": 5}, {"dc.samples": 20}, {"teacher.rows": 10}
QUICK_TUNING = QUICK_PROBE | QUICK_DC | {"ft.epochs": 2}
QUICK_STUDENT = QUICK_TEACHER | {
    "student.steps": 3,
    "student.base_batch": 8,
    "student.support_batch": 10,
}

# fmt: off
METHODS = {
    "auto": Method(
        f"{CODE}.auto:fit", f"{PHOTOS}:AutoSettings", {"layers", "names", "pool"},
        weighs_classes=True, revision=4,
    ),
    "tip-adapter": Method(
        f"{CODE}.tip_adapter:fit", f"{PHOTOS}:TipAdapterSettings", {"names"},
        has_linear_head=False, title="Tip-Adapter", follows_paper=False,
    ),
    "zero-shot": Method(
        f"{CODE}.zero_shot:fit", f"{PHOTOS}:NameSettings", {"names"},
        weighs_classes=True, title="Zero-shot", follows_paper=False,
    ),
    "gda": Method(
        f"{CODE}.gda:fit", f"{PHOTOS}:GdaSettings", {"names"}, title="GDA", follows_paper=False
    ),
    "ncm": Method(f"{CODE}.ncm:fit", f"{SETTINGS}:NcmSettings", {"base"}, title="SimpleShot"),
    "logistic": Method(f"{CODE}.logistic:fit", f"{SETTINGS}:LogisticSettings", title="RFS"),
    "cosine": Method(
        f"{CODE}.cosine:fit", f"{SETTINGS}:CosineSettings", title="Baseline++", quick=QUICK_PROBE
    ),
    "firth": Method(
        f"{CODE}.cosine:fit", f"{SETTINGS}:FirthSettings",
        title="FBR", firth_key="lp.firth", quick=QUICK_PROBE,
    ),
    "dc": Method(
        f"{CODE}.dc:fit", f"{SETTINGS}:DcSettings", {"base_classes"},
        title="DC", firth_key="dc.firth", quick=QUICK_DC,
    ),
    "tim": Method(
        f"{CODE}.tim:fit", f"{SETTINGS}:TimSettings", {"queries"}, title="TIM", quick={"steps": 10}
    ),
    "alpha-tim": Method(
        f"{CODE}.tim:fit", f"{BASELINES}:AlphaTimSettings", {"queries"},
        title="alpha-TIM", quick={"steps": 10},
    ),
    "protonet": Method(f"{CODE}.protonet:fit", title="ProtoNet"),
    "ptmap": Method(
        f"{CODE}.ptmap:fit", f"{BASELINES}:PtMapSettings", {"queries"},
        scores="probabilities", title="PT-MAP", quick={"steps": 10},
    ),
    "bdcspn": Method(
        f"{CODE}.bdcspn:fit", f"{BASELINES}:BdcspnSettings", {"queries", "base"},
        title="BD-CSPN", revision=2,
    ),
    "laplacianshot": Method(
        f"{CODE}.laplacianshot:fit", f"{BASELINES}:LaplacianShotSettings", {"queries", "base"},
        title="LaplacianShot", quick={"steps": 10}, revision=2,
    ),
    "finetune": Method(
        f"{CODE}.lpftfb:Lpftfb", f"{SETTINGS}:FinetuneSettings", {"images", "base_classes"},
        title="Fine-tuning", has_fast_preset=True, quick=QUICK_TUNING,
    ),
    "lpft": Method(
        f"{CODE}.lpftfb:Lpftfb", f"{SETTINGS}:LpftSettings", {"images", "base_classes"},
        title="LP-FT", has_fast_preset=True, quick=QUICK_TUNING,
    ),
    "lpftfb": Method(
        f"{CODE}.lpftfb:Lpftfb", f"{SETTINGS}:LpftfbSettings", {"images", "base_classes"},
        title="LP-FT-FB", has_fast_preset=True, firth_key="lp.firth", quick=QUICK_TUNING,
    ),
    "lora": Method(
        f"{CODE}.lora:Lora", f"{SETTINGS}:LoraSettings", {"images"},
        title="LoRA", follows_paper=False, firth_key="lp.firth",
        quick=QUICK_PROBE | {"ft.epochs": 2},
    ),
    "teacher": Method(
        f"{CODE}.teacher:fit", f"{SETTINGS}:TeacherSettings", {"teacher"}, quick=QUICK_TEACHER
    ),
    "labelhalluc": Method(
        f"{CODE}.labelhalluc:LabelHallucination", f"{SETTINGS}:HallucinationSettings",
        {"images", "teacher", "base"},
        title="Label Hallucination", has_fast_preset=True, quick=QUICK_STUDENT,
    ),
    "felmi": Method(
        f"{CODE}.felmi:Felmi", f"{SETTINGS}:FelmiSettings", {"images", "teacher", "base"},
        title="FeLMi", has_fast_preset=True,
        quick=QUICK_STUDENT | {"mixup.count": 12, "mixup.anchors": 3},
    ),
}
# fmt: on

ALIASES = {"simpleshot": "ncm", "rfs": "logistic", "baseline++": "cosine"}
ENTRY_POINTS = "fslcli.methods"


def _simplified(name: str) -> str:
    return "".join(
        character for character in name.lower() if character.isalnum() or character == "+"
    )


def canonical_name(name: str) -> str:
    """The name of a built-in method. Case and hyphens do not matter: LP-FT-FB is lpftfb."""
    for known in (*METHODS, *ALIASES):
        if _simplified(known) == _simplified(name):
            return ALIASES.get(known, known)
    raise unknown("method", name, [*METHODS, *ALIASES])


class NamedMethod(NamedTuple):
    name: str
    method: Method


def find_method(wanted: Any) -> NamedMethod:
    """A method by its name, as FILE.py:NAME or module:NAME, or from a Python object.

    This may run the user's code. Never give it a name that was read from a file.
    """
    if isinstance(wanted, NamedMethod):
        return wanted
    if isinstance(wanted, str) and ":" not in wanted:
        return _registered_method(wanted)
    from fslcli.methods.external import own_method

    name, method = own_method(wanted)
    # Tables and plots take a built-in method's name for that method.
    return NamedMethod(f"{name} (own)" if name in METHODS else name, method)


def _registered_method(wanted: str) -> NamedMethod:
    """A built-in method, or else one that a package registers under this name."""
    try:
        name = canonical_name(wanted)
        return NamedMethod(name, METHODS[name])
    except UserError:
        from importlib.metadata import entry_points

        if not (registered := entry_points(group=ENTRY_POINTS, name=wanted)):
            raise
    from fslcli.methods.external import own_method

    entry = registered[wanted]
    return NamedMethod(wanted, own_method(f"{entry.module}:{entry.attr}")[1])
