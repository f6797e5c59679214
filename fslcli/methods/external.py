"""The user's own methods. Their code is imported only here, and only when a command names it."""

import ast
import hashlib
import importlib.util
import inspect
import json
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, create_model

from fslcli.engine.method import Method, Need
from fslcli.errors import UserError, unknown
from fslcli.settings.base import setting
from fslcli.settings.methods import MethodSettings

SIMPLE_TYPES = (bool, int, float, str, type(None))


def import_object(reference: str) -> Any:
    """`reference` is FILE.py:NAME or module:NAME. An error inside the code keeps its traceback."""
    location, _, name = reference.rpartition(":")
    if location.endswith(".py"):
        module = _import_file(Path(location).expanduser().resolve())
    else:
        try:
            module = import_module(location)
        except ModuleNotFoundError as error:
            if not f"{location}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"There is no module {location}. For a file, write {location}.py:{name}."
            ) from None
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise unknown(
            f"name in {location}", name, [key for key in vars(module) if key[0] != "_"]
        ) from None


def _import_file(path: Path) -> Any:
    """Run the file as it is now, as Python runs a script: modules beside it can be imported."""
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    name = f"fsl_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Compiled from the source, since cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def method_from(code: Any) -> tuple[str, Method]:
    """The name and the method for an estimator, its class, or a `fit(task, settings)` function."""
    if isinstance(code, Method):
        return _name_of(code.load()), _checked(code, code.load())
    needs: set[Need] = {"queries"} if getattr(code, "transductive", False) else set()
    if all(callable(getattr(code, name, None)) for name in ("fit", "predict")):
        from fslcli.engine.estimator import fit_estimator

        method = Method(partial(fit_estimator, code), _constructor_settings(code), needs)
    elif inspect.isfunction(code):
        method = Method(code, _annotated_settings(code), needs)
    else:
        raise UserError(
            f"{_name_of(code)} is not a method. Give a class or object with fit(X, y) and "
            "predict(X), a function fit(task, settings), or a fslcli.engine.method.Method."
        )
    return _name_of(code), _checked(method, code)


def _name_of(code: Any) -> str:
    return str(getattr(code, "__name__", type(code).__name__))


def _checked(method: Method, code: Any) -> Method:
    from fslcli.engine.estimator import fit_inductive

    fit = method.load()
    if not method.fine_tunes and "queries" not in method.needs:
        fit = partial(fit_inductive, fit, _name_of(code))
    return replace(method, code=fit, code_hash=_code_hash(code))


def _annotated_settings(fit: Any) -> type[MethodSettings]:
    annotation = inspect.get_annotations(fit, eval_str=True).get("settings")
    return (
        annotation
        if inspect.isclass(annotation) and issubclass(annotation, MethodSettings)
        else MethodSettings
    )


def _from_text(value: Any) -> Any:
    """--set gives text. JSON tells numbers and booleans from words."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads({"None": "null", "True": "true", "False": "false"}.get(value, value))
    if not isinstance(value, SIMPLE_TYPES):
        raise ValueError("it should be a number, a word, true, false or None")
    return "None" if value is None else value  # TOML has no null.


class EstimatorSettings(MethodSettings):
    def arguments(self) -> dict[str, Any]:
        values = self.model_dump(exclude={"episode"})
        return {name: None if value == "None" else value for name, value in values.items()}

    def cost(self, dimension: int) -> tuple[int, int]:
        return super().cost(dimension)[0], 2**31  # Episodes are fitted one by one.


def _constructor_settings(estimator: Any) -> type[MethodSettings]:
    """A setting for each of the constructor's arguments that has a simple value."""
    values = {}
    if inspect.isclass(estimator):
        for name, parameter in inspect.signature(estimator).parameters.items():
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_named and parameter.default is parameter.empty:
                raise UserError(
                    f"{_name_of(estimator)} needs a default value for its argument '{name}'."
                )
            values[name] = parameter.default
    elif hasattr(estimator, "set_params"):
        values = estimator.get_params()
    fields: dict[str, Any] = {
        name: (
            Annotated[Any, BeforeValidator(_from_text)],
            setting("None" if value is None else value, f"An argument of {_name_of(estimator)}."),
        )
        for name, value in values.items()
        if isinstance(value, SIMPLE_TYPES)
        and not name.startswith("_")
        and value not in (float("inf"), -float("inf"))
    }
    return create_model("Settings", __base__=EstimatorSettings, **fields)


def _code_hash(code: Any) -> str:
    """A hash of the code's file, the user's modules that it imports, and its package's version."""
    import joblib

    definition = code if inspect.isclass(code) or inspect.isfunction(code) else type(code)
    module, parts = sys.modules.get(definition.__module__), [definition.__qualname__]
    if not module or module.__name__ == "__main__" or "<locals>" in definition.__qualname__:
        import cloudpickle

        # A notebook has no file, and a local function's result depends on what it encloses.
        parts.append(hashlib.sha256(cloudpickle.dumps(code)).hexdigest())
    elif definition is not code:
        parts.append(joblib.hash(code))
    if module:
        package = sys.modules[module.__name__.partition(".")[0]]
        parts.append(str(getattr(package, "__version__", "")))
        files = _source_files(module)
        parts += sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _source_files(start: Any) -> set[Path]:
    """The module's file, and those of the modules that it reaches outside Python's own folders."""
    installed = [
        Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")
    ]
    installed.append(Path(__file__).resolve().parents[1])
    files, seen, waiting = set(), {start}, [start]
    while waiting:
        module = waiting.pop()
        path = Path(getattr(module, "__file__", None) or "").resolve()
        is_users = path.is_file() and not any(map(path.is_relative_to, installed))
        if is_users or (module is start and path.is_file()):
            files.add(path)
        if is_users:
            reached = set(_imported_modules(module, path)) - seen
            seen |= reached
            waiting += reached
    return files


def _imported_modules(module: Any, path: Path) -> Iterator[Any]:
    """The loaded modules that a file's import statements name."""
    for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.__package__
            )
            names = [source, *(f"{source}.{alias.name}" for alias in node.names)]
        yield from (sys.modules[name] for name in names if name in sys.modules)
