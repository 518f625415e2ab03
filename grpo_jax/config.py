"""ConfigDicts, dotted overrides and config files, and their resolution into checked settings."""

import ast
import dataclasses
import difflib
import functools
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import terminal
from grpo_jax.errors import UsageError
from grpo_jax.recipes import RECIPES
from grpo_jax.settings import flatten
from grpo_jax.training.config import RunConfig

_WORDS = {"true": True, "false": False, "1": True, "0": False}


class _UpdateSection:
    """`config.update` is both a section of ours and a method of ConfigDict. This is either."""

    def __init__(self, config: ConfigDict) -> None:
        vars(self)["_config"] = config

    def __call__(self, *others: Any, **values: Any) -> None:
        ConfigDict.update(self._config, *others, **values)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config["update"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config["update"], name, value)

    def __repr__(self) -> str:
        return repr(self._config["update"])


class _Config(ConfigDict):
    update: Any = property(_UpdateSection)


@functools.cache
def fields() -> dict[str, dataclasses.Field[Any]]:
    """Every setting, by dotted key."""
    found: dict[str, dataclasses.Field[Any]] = {}
    for field in dataclasses.fields(RunConfig):
        if dataclasses.is_dataclass(field.type):
            found |= {f"{field.name}.{f.name}": f for f in dataclasses.fields(field.type)}
        else:
            found[field.name] = field
    return found


def make_config(values: Mapping[str, Any]) -> ConfigDict:
    """The defaults with some values changed, locked against misspelt keys."""
    flat = {key: field.default for key, field in fields().items()} | typed(values)
    return _Config(_nest(flat)).lock()


def resolve(config: ConfigDict, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Applies the recipe and then the overrides, and checks the result."""
    given = typed(flatten(config.to_dict()))
    overrides = typed(overrides or {})
    name = overrides.get("recipe", given.get("recipe"))
    recipe = RECIPES[name].settings if name in RECIPES else {}
    for key, value in recipe.items():
        if key not in overrides and given.get(key, value) not in (value, fields()[key].default):
            _say_once(f"recipe={name} replaces the config's {key}={given[key]!r} with {value!r}")
    return from_flat(given | typed(recipe) | overrides)


def from_dict(nested: Mapping[str, Any]) -> RunConfig:
    """Builds settings that are already resolved, such as those of a `config.json`."""
    return from_flat(flatten(nested))


def from_flat(flat: Mapping[str, Any]) -> RunConfig:
    values = _nest(typed(flat))
    for field in dataclasses.fields(RunConfig):
        if isinstance(section := field.type, type) and dataclasses.is_dataclass(section):
            try:
                values[field.name] = section(**values.get(field.name, {}))
            except ValueError as error:  # its message starts with the field's name
                prefix = "" if str(error).startswith(f"{field.name}.") else f"{field.name}."
                raise UsageError(f"{prefix}{error}") from None
    return RunConfig(**values)


def to_dict(config: RunConfig) -> dict[str, Any]:
    return dataclasses.asdict(config)


def typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Checks keys and types. Text, as flags give it, is parsed as the setting's type."""
    return {key: _convert(key, value) for key, value in values.items()}


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [key for key in known if key.endswith(f".{word}")]
    close = close or difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {close[0]}?" if close else ""


@functools.cache
def _say_once(message: str) -> None:
    terminal.say(message)


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _convert(key: str, value: Any) -> Any:
    if key not in fields():
        raise UsageError(f"{key} is not a setting{suggestion(key, fields())}")
    kind: Any = fields()[key].type
    optional = isinstance(kind, types.UnionType)
    if optional:
        kind = typing.get_args(kind)[0]
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
    try:
        if typing.get_origin(kind) is tuple:
            return _sequence(value, typing.get_args(kind)[0])
        return _scalar(value, kind)
    except (ValueError, KeyError, OverflowError, SyntaxError):
        words = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
        expected = words.get(kind, "a list") + (" or none" if optional else "")
        raise UsageError(f"{key} takes {expected}, got {value!r}") from None


def _scalar(value: Any, kind: type) -> Any:
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is bool:
        return _WORDS[str(value).lower()]
    if kind is str or isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError
    if kind is float:
        return float(value)
    if not float(value).is_integer():
        raise ValueError
    exact = isinstance(value, numbers.Integral) or str(value).isdecimal()
    return int(str(value)) if exact else int(float(value))


def _sequence(value: Any, item: Any) -> tuple[Any, ...]:
    """A list, or text that holds one in Python's or JSON's syntax. Other text is a single item."""
    if isinstance(value, str):
        if value.startswith(("['", '["', "('", '("', "[{", "({")) or value in ("[]", "()"):
            value = ast.literal_eval(value)
        if isinstance(value, str):
            value = [value] if value else []
    if not isinstance(value, list | tuple):
        raise ValueError
    items = tuple(v.to_dict() if isinstance(v, ConfigDict) else v for v in value)
    if not all(isinstance(v, typing.get_origin(item) or item) for v in items):
        raise ValueError
    return items
