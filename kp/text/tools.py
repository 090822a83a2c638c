"""The tools that a request offers, checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kp.errors import KpError
from kp.text.schema import Schema, plain_json

MAX_TOOLS = 512
NAME_CHARACTERS = re.compile(r"[\w./-]*")
_SHAPE = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class Tools:
    listed: list[dict[str, Any]]  # as the prompt shows them
    callable: dict[str, Schema]  # name -> schema of the arguments
    strict: frozenset[str]  # those whose arguments must fit their schema
    required: bool  # the answer must be a call
    parallel: bool  # it may be several

    @classmethod
    def check(cls, tools: object, choice: object, parallel: object) -> Tools | None:
        """From OpenAI's tools, tool_choice and parallel_tool_calls. None if nothing may be called."""
        if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
            raise KpError(f"tools is not a list of at most {MAX_TOOLS}; give a list of {_SHAPE}.")
        if not isinstance(parallel, bool | None):
            raise KpError(f"parallel_tool_calls is {type(parallel).__name__}; give true or false.")
        listed = plain_json(tools, "tools") if tools else []
        functions: dict[str, dict[str, Any]] = {}
        for index, tool in enumerate(listed):
            tool["function"] = function = _function(tool, f"tools[{index}]")
            if functions.setdefault(function["name"], function) is not function:
                raise KpError(f"two tools are named {function['name']!r}; rename one.")
        match choice:
            case "none":
                return None
            case "auto" | None | "required":
                pass
            case {"type": "function", "function": {"name": str(name)}}:
                if name not in functions:
                    raise KpError(f"tool_choice names {name[:128]!r}, which is not in tools; add it there.")
                functions, parallel = {name: functions[name]}, False
            case _:
                raise KpError(f'tool_choice is not understood; give "auto", "none", "required" or {_SHAPE}.')
        if not functions:
            if choice == "required":
                raise KpError('tool_choice is "required", but there are no tools; give at least one.')
            return None
        no_arguments = {"type": "object", "additionalProperties": False}
        return cls(
            listed,
            {name: function.get("parameters") or no_arguments for name, function in functions.items()},
            frozenset(name for name, function in functions.items() if function.get("strict")),
            required=choice not in ("auto", None),
            parallel=parallel is not False,
        )


def _function(tool: object, where: str) -> dict[str, Any]:
    if (
        not isinstance(tool, Mapping)
        or tool.get("type") != "function"
        or type(tool.get("function")) is not dict
    ):
        raise KpError(f"{where} is not a function; give {_SHAPE}.")
    function = {key: value for key, value in tool["function"].items() if value is not None}
    name = function.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= 128 or not NAME_CHARACTERS.fullmatch(name):
        raise KpError(f"{where} has no usable name; give 1 to 128 letters, digits and any of _ - . /.")
    for key, kind, noun in (
        ("description", str, "text"),
        ("parameters", dict, "a schema"),
        ("strict", bool, "a bool"),
    ):
        if not isinstance(function.get(key, kind()), kind):
            raise KpError(f"{where} has {type(function[key]).__name__} as its {key}; give {noun}.")
    if function.get("parameters", {}).get("type", "object") != "object":
        raise KpError(f'the parameters of {where} are not an object; give a schema of "type": "object".')
    return function
