"""Loads, calls and fingerprints the functions that a user names as `file.py:function`."""

import asyncio
import contextlib
import functools
import hashlib
import inspect
import sys
import threading
import traceback
import types
from collections.abc import Awaitable, Callable, Container, Mapping
from pathlib import Path
from typing import Any

from grpo_jax.errors import UsageError

_MODULE_PREFIX = "grpo_jax_user_"
_LOOP_LOCK = threading.Lock()


def load_function(spec: str) -> Callable[..., Any]:
    """Returns the callable that `file.py:name` names.

    The file runs once per version of its text, and can import the modules beside it.
    """
    file, _, name = (part.strip() for part in spec.rpartition(":"))
    if not file.endswith(".py") or not name.isidentifier():
        raise UsageError(f"{spec!r} does not name a function: write it as file.py:function.")
    module = load_module(file)
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise UsageError(f"{file} has no {name!r}. It defines: {', '.join(defined) or 'nothing'}.")
    function = getattr(module, name)
    if not callable(function):
        raise UsageError(f"{spec} is a {type(function).__name__}, not a function.")
    return function


class Keywords:
    """The keyword arguments that a callable takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # compiled code need not have a signature
            parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def missing(self, available: Container[str]) -> str | None:
        """The first required argument that is not available."""
        required = (p.name for p in self._named if p.default is p.empty)
        return next((name for name in required if name not in available), None)

    def taken(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._takes_all:
            return arguments
        return {p.name: arguments[p.name] for p in self._named if p.name in arguments}


def settle(pending: Awaitable[Any]) -> Callable[[], tuple[Any, BaseException | None]]:
    """Starts awaiting. The result waits for what was returned or raised."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await pending, None
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # the loop outlives them
            return None, error

    with _LOOP_LOCK:
        return asyncio.run_coroutine_threadsafe(outcome(), _event_loop()).result


def awaited(returned: Any) -> Any:
    """The result of a function that may be `async`."""
    if not inspect.isawaitable(returned):
        return returned
    result, error = settle(returned)()
    if error is not None:
        raise RuntimeError("cancelled") if isinstance(error, asyncio.CancelledError) else error
    return result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop of all async functions.

    It has its own thread, since a notebook's is already running one, and it is never closed, since
    a function may keep a client that is bound to it.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async user code", daemon=True).start()
    return loop


def function_name(function: Callable[..., Any]) -> str:
    """Returns the name of a function, of the function in a partial, or of an object's class."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def source_fingerprint(function: Callable[..., Any]) -> str:
    """Returns 16 hex digits that change with a callable's code, and not with its location.

    For a function from `load_function` they cover its whole file, helpers included. Otherwise they
    cover its own source. Plain values bound by a partial, a closure or an object count too.
    """
    bound: list[object] = []
    while isinstance(function, functools.partial):
        bound += [*function.args, *sorted(function.keywords.items())]
        function = function.func
    target: Any = inspect.unwrap(function)
    if inspect.isfunction(target):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            bound += [cell.cell_contents for cell in target.__closure__ or ()]
    elif not inspect.isroutine(target) and not inspect.isclass(target):
        bound += getattr(target, "__dict__", {}).items()
        target = type(target)
    parts = [function_name(function), _source(target), *map(repr, filter(_is_plain, bound))]
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=8).hexdigest()


def describe_error(error: BaseException) -> str:
    """Returns one line with an exception's type, its text and where in user code it arose."""
    text = f"{type(error).__name__}: {error}"
    ours = str(Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((ours, sys.prefix, sys.base_prefix, "<frozen")):
            return f"{text} ({Path(frame.filename).name}, line {frame.lineno})"
    return text


def load_module(file: str) -> types.ModuleType:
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
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UsageError(f"Loading {file} failed with {describe_error(error)}") from error
    return module


def _source(target: Any) -> str:
    module = getattr(target, "__module__", None) or ""
    if module.startswith(_MODULE_PREFIX) and module in sys.modules:
        return repr(sys.modules[module].__source__)
    try:
        return inspect.getsource(target)
    except (OSError, TypeError):  # typed at a prompt, or built in
        code = getattr(target, "__code__", None)
        if code is None:
            return module
        return repr((code.co_code, code.co_names, list(filter(_is_plain, code.co_consts))))


def _is_plain(value: object) -> bool:
    """Whether a value is immutable and has the same repr in every process."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
