"""Finds users' code by name, names it, and fingerprints it.

A name is `file.py:name` or `package.module:name`. An object that cannot be imported, such as a
notebook's function, gets the name `python:NAME-HASH`, which holds only in this process.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.settings import is_plain

_MODULE_PREFIX = "grpo_jax_user_"
# Before a colon, these are no module's name.
_RESERVED = ("hf", "model", "python", "reasoning_gym", "tfds")
_OBJECTS: dict[str, Any] = {}


def find(name: str) -> Any:
    """Returns what a name stands for, importing its file or module."""
    if name.startswith("python:"):
        if name not in _OBJECTS:
            raise UsageError(f"{name} was a Python object of another process, and is not here.")
        return _OBJECTS[name]
    place, _, attribute = (part.strip() for part in name.rpartition(":"))
    is_module = all(part.isidentifier() for part in place.split("."))
    if not (place.endswith(".py") or is_module) or not attribute.isidentifier():
        raise UsageError(f"write {name!r} as file.py:name or package.module:name.")
    module = load_module(place) if place.endswith(".py") else _import(place)
    if not hasattr(module, attribute):
        defined = [
            key
            for key, value in vars(module).items()
            if not key.startswith("_")
            and (isinstance(value, dict) or getattr(value, "__module__", None) == module.__name__)
        ]
        listed = ", ".join(defined) or "nothing"
        raise UsageError(f"{place} has no {attribute!r}. It defines: {listed}.")
    return getattr(module, attribute)


def name_of(value: Any) -> str:
    """Returns a name that `find` turns back into this function or dictionary."""
    module = sys.modules.get(getattr(value, "__module__", None) or "__main__")
    attribute = getattr(value, "__name__", "")
    if module and module.__name__ != "__main__" and getattr(module, attribute, None) is value:
        place = module.__name__
        if place.startswith(_MODULE_PREFIX) and hasattr(module, "__source__"):
            file = Path(str(module.__file__))
            place = str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
        if not place.startswith(_MODULE_PREFIX) and "," not in place and place not in _RESERVED:
            return f"{place}:{attribute}"
    if isinstance(value, Mapping):
        word, content, bound = "recipe", repr(sorted(value.items())), []
    else:
        word = re.sub(r"\W", "_", function_name(value))
        content, bound = source_fingerprint(value), _parts(value)[1]
    while True:
        content = _digest(content)
        name = f"python:{word}-{content[:6]}"
        # Two closures over arrays have one fingerprint, and must not get one name.
        if _OBJECTS.get(name, value) is value or all(map(is_plain, bound)):
            _OBJECTS[name] = value
            return name


def label(name: str) -> str:
    """The short form of a name: `f` for `my.py:f` and for `python:f-HASH`."""
    return without_hashes(name).rpartition(":")[2].strip()


def without_hashes(value: Any) -> Any:
    """A setting's value with each Python object's hash, which an edit changes, left out."""
    return (
        re.sub(r"\b(python:\w+)-[0-9a-f]{6}\b", r"\1", value) if isinstance(value, str) else value
    )


def load_module(file: str) -> types.ModuleType:
    """Runs a file, once for each version of its text. It can import the modules beside it."""
    path = Path(file).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from error
    name = _MODULE_PREFIX + hashlib.blake2b(bytes(path) + source, digest_size=8).hexdigest()
    if name in sys.modules:
        return sys.modules[name]
    # Compiled here, because cached bytecode misses an edit made within a second of the last run.
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(__file__=str(path), __source__=source.replace(b"\r\n", b"\n"))
    module.__package__ = _package(path.parent)
    try:
        exec(compile(source, str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UsageError(f"Loading {file} failed with {describe_error(error)}") from error
    return module


def _package(folder: Path) -> str:
    """Makes a folder's modules importable, and returns the package for its relative imports."""
    root = folder
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    sys.path += [
        place for place in dict.fromkeys(map(str, (folder, root))) if place not in sys.path
    ]
    if root != folder:
        return ".".join(folder.relative_to(root).parts)
    package = types.ModuleType(_MODULE_PREFIX + _digest(str(folder)))
    package.__path__ = [str(folder)]
    return sys.modules.setdefault(package.__name__, package).__name__


def _import(name: str) -> types.ModuleType:
    if os.getcwd() not in sys.path:  # as `python -m` has it
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()  # a notebook may have written the module just now
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {name} failed with {describe_error(error)}") from error


def function_name(function: Callable[..., Any]) -> str:
    """Returns the name of a function, of the function in a partial, or of an object's class."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def location(function: Callable[..., Any]) -> str:
    """Returns where a callable is defined, such as `my.py, line 3`."""
    target = _parts(function)[0]
    with contextlib.suppress(OSError, TypeError):  # compiled code has no source
        code = getattr(target, "__code__", None)
        line = code.co_firstlineno if code else inspect.getsourcelines(target)[1]
        return f"{Path(inspect.getfile(target)).name}, line {line}"
    return "no source"


def source_fingerprint(function: Callable[..., Any]) -> str:
    """Returns 16 hex digits that change with a callable's code, and not with its location.

    For a function from `load_module` they cover its whole file, helpers included. Otherwise they
    cover its own source. Plain values bound by a partial, a closure or an object count too.
    """
    target, bound = _parts(function)
    plain = map(repr, filter(is_plain, bound))
    return _digest("\0".join([function_name(function), _source(target), *plain]))


def describe_error(error: BaseException) -> str:
    """Returns one line with an exception's type, its text and where in user code it arose."""
    text = f"{type(error).__name__}: {error}"
    ours = str(Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((ours, sys.prefix, sys.base_prefix, "<frozen")):
            return f"{text} ({Path(frame.filename).name}, line {frame.lineno})"
    return text


def _parts(function: Callable[..., Any]) -> tuple[Any, list[object]]:
    """The function or class that holds a callable's code, and the values bound to it."""
    bound: list[object] = []
    while isinstance(function, functools.partial):
        bound += [*function.args, *sorted(function.keywords.items())]
        function = function.func
    target: Any = inspect.unwrap(function)
    bound += _bound_to(target) + (_bound_to(function) if function is not target else [])
    is_object = not inspect.isroutine(target) and not inspect.isclass(target)
    return type(target) if is_object else target, bound


def _bound_to(function: Any) -> list[object]:
    if inspect.isfunction(function):
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            values += [cell.cell_contents for cell in function.__closure__ or ()]
        return values
    if inspect.isclass(function):
        return [function]
    if hasattr(function, "__dict__") and not inspect.ismethod(function):
        return list(vars(function).items())
    return [getattr(function, "__self__", function)]


def _source(target: Any) -> str:
    module, code = getattr(target, "__module__", None) or "", getattr(target, "__code__", None)
    apart = _compiled(code) if code and code.co_name == "<lambda>" else ""  # several on a line
    if hasattr(sys.modules.get(module), "__source__"):
        return f"{sys.modules[module].__source__!r}{apart}"
    try:
        return f"{inspect.getsource(target)}{apart}"
    except (OSError, TypeError):  # typed at a prompt, or built in
        return _compiled(code) if code else module


def _compiled(value: Any) -> str:
    """Describes a code object, or one of its constants, the same way in every process."""
    if isinstance(value, types.CodeType):
        constants = list(map(_compiled, value.co_consts))
        return repr((value.co_code, value.co_names, value.co_varnames, constants))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
