"""Plain Python functions as an environment: the model calls them until it answers."""

import ast
import contextlib
import functools
import inspect
import itertools
import json
import os
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.tasks.calls import awaited
from grpo_jax.tasks.environment import Stage, Step
from grpo_jax.tasks.example import digest
from grpo_jax.tasks.reply import Reply
from grpo_jax.user_code import source_fingerprint

CALL_FORMAT = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
MOST_CALLS = 16  # in one turn

_TAGGED = re.compile(r"<(tool_call|function_calls)>(.*?)(?:</\1>|\Z)", re.DOTALL)
# Llama 3 writes the object alone, and Mistral a list of them after a special token.
_BARE = re.compile(r'\s*(?:\{\s*"(?:name|type)"\s*:|\[\{"name": "\w+", "arguments":)')
_FUNCTION = re.compile(r"\s*<function=([^>]*)>(.*)</function>\s*", re.DOTALL)  # Qwen3.5's form
_PARAMETER = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ONE_PARSER = threading.Lock()  # episodes run in threads, which share the filters of warnings
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}

Takes = Callable[[str, str, Any], bool]  # whether a tool's parameter accepts a value


class _MalformedError(Exception):
    """Its text is for the model."""


def describe_tools(schemas: Sequence[dict[str, Any]]) -> str:
    """For a model whose chat template says nothing of tools."""
    lines = [json.dumps(schema["function"], ensure_ascii=False) for schema in schemas]
    intro = f"You can call these tools, by writing {CALL_FORMAT}"
    return "\n".join([intro, *lines]) if lines else ""


def with_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Adds what TRL's messages have: a turn's `tool_calls`, and the `name` of each answer."""
    for i, (message, after) in enumerate(itertools.pairwise(messages)):
        if (message["role"], after["role"]) == ("assistant", "tool"):
            with contextlib.suppress(_MalformedError):
                calls = _calls(Reply(message["content"]).answer, lambda *_: False)
                message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
                for call, answer in zip(calls, messages[i + 1 :], strict=False):
                    if answer["role"] != "tool":  # one error answers all the calls
                        break
                    answer["name"] = call["name"]
    return messages


def describe(functions: Sequence[Callable[..., Any]], key: str) -> tuple[dict[str, Any], ...]:
    """The JSON schemas of the tools that a setting gave."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers.utils import get_json_schema

    schemas: dict[str, dict[str, Any]] = {}
    for function in functions:
        try:
            schema = get_json_schema(function)
        except Exception as error:  # its own two kinds, and whatever evaluating a hint raises
            raise UsageError(
                f"{key}: a tool needs type hints, and a docstring with an `Args:` section, "
                f"to be described to the model. {error}"
            ) from None
        if (name := schema["function"]["name"]) in schemas:
            raise UsageError(f"{key} has two tools named {name}.")
        schemas[name] = schema
    return tuple(schemas.values())


def stage(functions: Sequence[Callable[..., Any]]) -> Stage:
    schemas = describe(functions, "task.tools")
    box, version = Toolbox(functions, schemas), digest("".join(map(source_fingerprint, functions)))
    return Stage(lambda *_: box, version, "tool", schemas, stateless=True, answers_only=True)


class Toolbox:
    def __init__(
        self, functions: Sequence[Callable[..., Any]], schemas: Sequence[dict[str, Any]]
    ) -> None:
        pairs = zip(functions, schemas, strict=True)
        self.tools = {schema["function"]["name"]: (function, schema) for function, schema in pairs}

    def step(self, action: str) -> Step:
        """A turn without a call is the answer. Nothing runs unless all its calls are sound."""
        try:
            calls = [self._bound(**call) for call in _calls(action, self._takes)]
        except _MalformedError as error:
            return Step(f"error: {error}", malformed=True)
        return Step([_as_text(self.run(call)) for call in calls]) if calls else Step(done=True)

    def run(self, call: Callable[[], Any]) -> Any:
        return awaited(call())

    def _takes(self, name: str, key: str, value: Any) -> bool:
        known = self.tools[name][1]["function"]["parameters"] if name in self.tools else {}
        return _fits(value, known.get("properties", {}).get(key, {}))

    def _bound(self, name: Any, arguments: Any) -> Callable[[], Any]:
        if not isinstance(name, str) or name not in self.tools:
            raise _MalformedError(f"the name must be one of {', '.join(self.tools)}")
        function, schema = self.tools[name]
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError:
            raise _MalformedError(f"{name} takes {inspect.signature(function)}") from None
        for key, described in schema["function"]["parameters"]["properties"].items():
            if key in arguments and not _fits(arguments[key], described):
                raise _MalformedError(f"{key} must be {described.get('enum') or described['type']}")
        return functools.partial(function, **arguments)


def _calls(action: str, takes: Takes) -> list[dict[str, Any]]:
    """The `name` and `arguments` of each call in a turn."""
    texts = _TAGGED.findall(action) or ([("", action)] if _BARE.match(action) else [])
    calls, requests = [], []
    for tag, text in texts:
        python = tag == "function_calls"
        requests += _python(text) if python else _xml(text, takes) or _requests(text)
    for request in requests:
        fields = request if isinstance(request, dict) else {}
        arguments = fields.get("arguments", fields.get("parameters", {}))
        if isinstance(arguments, str):  # as in OpenAI's messages
            arguments = _requests(arguments)[0]
        calls.append({"name": fields.get("name"), "arguments": arguments})
    if len(calls) > MOST_CALLS:
        raise _MalformedError(f"a turn may make at most {MOST_CALLS} calls")
    return calls


def _xml(text: str, takes: Takes) -> list[Any]:
    """Qwen3.5 writes every value bare. One that the tool does not take as text is read as JSON."""
    if not (function := _FUNCTION.fullmatch(text)):
        return []
    name, arguments = function[1], dict(_PARAMETER.findall(function[2]))
    for key, value in arguments.items():
        if not takes(name, key, value):
            with contextlib.suppress(ValueError, RecursionError):
                arguments[key] = json.loads(_PYTHON_WORDS.get(value, value))
    return [{"name": name, "arguments": arguments}]


def _python(text: str) -> list[Any]:
    """OLMo 3 writes `name(key=value)` on each line. The values are literals, and are never run."""
    requests = []
    try:
        with _ONE_PARSER, warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            lines = ast.parse(text.strip()).body
        for line in lines:
            match _JsonWords().visit(line):
                case ast.Expr(ast.Call(ast.Name(name), [], keywords)):
                    values = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
                    requests.append({"name": name, "arguments": json.dumps(values)})
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        requests = []
    if not requests or len(requests) < len(lines):
        raise _MalformedError("write each call on a line of its own, as NAME(KEY=VALUE, ...)")
    return requests


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in _PYTHON_WORDS.values() else node


def _requests(text: str) -> list[Any]:
    """SmolLM2 writes a list of calls between one pair of tags."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise _MalformedError(f"write a call as {CALL_FORMAT}") from None
    return value if isinstance(value, list) and value else [value]


def _fits(value: Any, described: dict[str, Any]) -> bool:
    if value is None and described.get("nullable"):
        return True
    if "enum" in described:
        return value in described["enum"]
    kinds = described.get("type", [])
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if not kinds or not set(kinds) <= _JSON_TYPES.keys():
        return True
    return any(type(value) in _JSON_TYPES[kind] for kind in kinds)


def _as_text(result: Any) -> str:
    plain = isinstance(result, dict | list)
    return json.dumps(result, ensure_ascii=False, default=str) if plain else str(result)
