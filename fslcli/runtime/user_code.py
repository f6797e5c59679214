"""Importing the code that a command names, and hashing it for a cache key.

Never give `import_object` a name that was read from a file.
"""

import ast
import hashlib
import importlib.util
import inspect
import io
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import cloudpickle

from fslcli.errors import UserError, unknown

CLASS_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "_abc_impl")


@contextmanager
def keeping_traceback() -> Iterator[None]:
    """The command line reports an OSError in one line, which would hide where in the code it is."""
    try:
        yield
    except OSError as error:
        raise RuntimeError(f"Your code failed, with the traceback above: {error}") from error


def import_object(reference: str) -> Any:
    """`reference` is FILE.py:NAME or module:NAME. An error inside the code keeps its traceback."""
    location, _, name = reference.rpartition(":")
    if location.endswith(".py"):
        module = _import_file(Path(location).expanduser().resolve())
    else:
        try:
            with keeping_traceback():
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
    with keeping_traceback():
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def name_of(code: Any) -> str:
    return str(getattr(code, "__name__", type(code).__name__))


def is_local(definition: Any) -> bool:
    """A notebook has no file, and a local function's result depends on what it encloses."""
    module = sys.modules.get(definition.__module__)
    return not module or module.__name__ == "__main__" or "<" in definition.__qualname__


class StableHasher(cloudpickle.Pickler):
    """Hashes an object by pickling it. cloudpickle alone gives each local class a random id."""

    def __init__(self) -> None:
        self.buffer = io.BytesIO()
        self.classes: set[type] = set()
        super().__init__(self.buffer)

    def persistent_id(self, value: Any) -> Any:
        """What is pickled in place of `value`, or None."""
        if type(value) in (set, frozenset) and all(isinstance(item, str) for item in value):
            return sorted(value)  # Their order differs between processes.
        if not (inspect.isclass(value) and is_local(value)):
            return None
        if value in self.classes:
            return value.__qualname__
        self.classes.add(value)
        members = {key: item for key, item in vars(value).items() if key not in CLASS_BOOKKEEPING}
        return value.__qualname__, value.__bases__, members

    def hash(self, value: Any) -> str:
        self.dump(value)
        return hashlib.sha256(self.buffer.getbuffer()).hexdigest()


def code_hash(code: Any) -> str:
    """A hash of the code's file, the user's modules that it imports, and its package's version."""
    import joblib

    definition = code if inspect.isclass(code) or inspect.isfunction(code) else type(code)
    module = sys.modules.get(definition.__module__)
    parts = [definition.__qualname__]
    if is_local(definition):
        parts.append(StableHasher().hash(code))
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
