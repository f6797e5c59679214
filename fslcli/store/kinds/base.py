"""What the classes of all kinds share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import ValidationError

from fslcli.errors import UserError
from fslcli.methods import METHODS
from fslcli.settings.base import Settings, implied_values
from fslcli.settings.methods import MethodSettings
from fslcli.store.file import File
from fslcli.store.info import Info

InfoT = TypeVar("InfoT", bound=Info)
T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """The arrays below one name in a file, such as a split."""

    file: File
    name: str


class Stored(Generic[T]):
    """An attribute of a file or group that reads the array of its name, each time it is used."""

    def __init__(self, read: Callable[[File, str], T]) -> None:
        self.read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: File | Group, owner_class: type) -> T:
        if isinstance(owner, Group):
            return self.read(owner.file, f"{owner.name}/{self.name}")
        return self.read(owner, self.name)


def optional(read: Callable[[File, str], T]) -> Callable[[File, str], T | None]:
    """For an array that only some files have."""
    return lambda file, name: read(file, name) if file.has(name) else None


class TypedFile(File, Generic[InfoT]):
    KIND: ClassVar[str]
    INFO: type[InfoT]
    REQUIRED_SETTINGS: ClassVar[tuple[str, ...]] = ()
    REQUIRED_INPUTS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, source: str | Path | File) -> None:
        super().__init__(source)
        if self.kind != self.KIND:
            raise wrong_kind(self, [self.KIND])
        try:
            self.info = self.INFO.model_validate(self._stated_info())
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise self.damaged(f"its attribute 'about' has no valid '{field}'") from None
        if model := self._settings_class():
            self.settings = implied_values(model) | self.settings
        for attribute, required in (
            ("settings", self.REQUIRED_SETTINGS),
            ("inputs", self.REQUIRED_INPUTS),
        ):
            if missing := [name for name in required if name not in getattr(self, attribute)]:
                raise self.damaged(f"its attribute '{attribute}' has no '{missing[0]}'")

    def _settings_class(self) -> type[Settings] | None:
        """The class of its settings, which may have gained some since the file was written."""
        return None

    def _stated_info(self) -> dict[str, Any]:
        if not self.stated_fingerprint:
            raise self.damaged("it has no attribute 'fingerprint'")
        return self.about

    @property
    def class_names(self) -> list[str]:
        return self.read_names("classes")


FileT = TypeVar("FileT", bound=TypedFile[Any])


def wrong_kind(file: File, wanted: Iterable[str]) -> UserError:
    def with_article(noun: str) -> str:
        return f"an {noun}" if noun.startswith("i") else f"a {noun}"

    *others, last = wanted
    choices = f"{', '.join(others)} or {last}" if others else last
    return UserError(
        f"{file.path} is {with_article(file.kind)} file. "
        f"This command needs {with_article(choices)} file."
    )


def method_settings(name: str) -> type[Settings]:
    """Of the settings of a user's own method, only those of the episodes are known."""
    return METHODS[name].settings_class() if name in METHODS else MethodSettings
