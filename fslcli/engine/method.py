"""A method's entry in the registry. It names code without importing it, so `--help` stays quick."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from fslcli.runtime.user_code import UserCode
    from fslcli.settings.methods import MethodSettings

Need = Literal["images", "base", "base_classes", "teacher", "layers", "names", "pool", "queries"]


@dataclass(frozen=True)
class Method:
    code: str | Callable[..., Any]
    """A probe's `fit(task, settings)` or a fine-tuning `Objective`, or its `module:name`."""
    settings: "str | type[MethodSettings]" = "fslcli.settings.methods:MethodSettings"
    """Its settings class, or that class's `module:name`."""
    needs: Set[Need] = frozenset()
    """What its task holds besides the support set's features:

    - images: the support images, to fine-tune the backbone on.
    - base: the base split or the unlabelled pool, if there is one.
    - base_classes: the base split with its labels. A support folder has none, so it lends its own.
    - teacher: a logistic regression fitted on augmented support images.
    - layers: summaries of the backbone's middle layers, after the usual features.
    - names: the class names' embeddings, if the backbone has a text tower.
    - pool: the features of --unlabeled, if that is given.
    - queries: the queries' features, which makes the method transductive.
    """
    weighs_classes: bool = False
    """The method handles classes of unequal size. Otherwise the engine evens them out for it."""
    has_linear_head: bool = True
    """False if `fit` is known to return another kind of predictor, which no classifier can hold."""
    scores: Literal["logits", "probabilities", "choices"] = "logits"
    """What its predictor's scores are. Mere choices give no calibration error."""
    title: str = ""
    """Its name in papers, for `--layout paper`. It is empty for a method that has no paper."""
    follows_paper: bool = True
    """False if its defaults are our own choice, so that a table marks no change as a departure."""
    has_fast_preset: bool = False
    """`--preset fast` makes it many times quicker, which a long run then says."""
    firth_key: str = "firth"
    """The setting that the key `firth` stands for in --grid and --tune."""
    quick: Mapping[str, Any] = field(default_factory=dict)
    """Settings with which an episode takes milliseconds, for the tests that run every method."""
    revision: int = 1
    """Raise this when the code gives other numbers, so that cached results are not reused."""
    code_hash: str | None = None
    """Set for the user's own code, so that editing it has the same effect."""
    user_code: "UserCode | None" = None
    """Set with `code_hash`. The method must run within its `running`."""

    @property
    def fine_tunes(self) -> bool:
        return "images" in self.needs

    @property
    def needs_teacher(self) -> bool:
        return "teacher" in self.needs

    @property
    def needs_pixels(self) -> bool:
        return self.fine_tunes or self.needs_teacher

    def is_transductive(self, settings: "MethodSettings") -> bool:
        return "queries" in self.needs or settings.transductive

    def load(self) -> Any:
        return resolve_name(self.code) if isinstance(self.code, str) else self.code

    def settings_class(self) -> type["MethodSettings"]:
        return resolve_name(self.settings) if isinstance(self.settings, str) else self.settings
