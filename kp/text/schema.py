"""JSON schemas, as far as kp looks into them itself."""

import json
from collections.abc import Mapping
from typing import Any

from kp.errors import KpError
from kp.text.formats import to_json

MAX_DEPTH = 64  # of objects and lists, one within another
MAX_CHARACTERS = 1 << 20

Schema = dict[str, Any]

# Keywords that say nothing of which values fit.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$id", "$comment", "$defs", "definitions"}
)
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_ALTERNATIVES = 256


def plain_json(value: Any, name: str) -> Any:
    """A copy made of JSON's own types. Refuses what is not JSON, or is past the limits."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        parents, level = level, []
        for parent in parents:
            if isinstance(parent, Mapping | list | tuple):
                level += parent.values() if isinstance(parent, Mapping) else parent
                if (count := count + len(parent)) > MAX_CHARACTERS:
                    raise _too_large(name)
    if level:
        raise KpError(f"{name} nests more than {MAX_DEPTH} deep; flatten it, with $defs for example.")
    try:
        text = to_json(value, allow_nan=False, default=lambda other: dict(other.items()))
        text.encode()
    except AttributeError, TypeError, ValueError:
        raise KpError(f"{name} is not JSON; use only dicts, lists, text, finite numbers and None.") from None
    if len(text) > MAX_CHARACTERS:
        raise _too_large(name)
    return json.loads(text)


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def properties(schema: Schema) -> dict[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value must fit one. Each has a single "type", unless that cannot be told."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):  # references may form a circle
        if not waiting:
            break
        if (one := waiting.pop(0)) is False:
            continue
        one = {k: v for k, v in one.items() if k not in ANNOTATIONS} if isinstance(one, dict) else {}
        match one:
            case {"$ref": str(path)} if len(one) == 1 and (target := _follow(path, root)):
                waiting.append(target)
            case {"anyOf": list(some)} | {"allOf": [_] as some} if len(one) == 1:
                waiting += some
            case {"const": value} if "enum" not in one:
                waiting.append({k: v for k, v in one.items() if k != "const"} | {"enum": [value]})
            case {"type": list(types)}:
                waiting += [one | {"type": kind} for kind in types]
            case {"enum": list(values)} if "type" not in one:
                waiting.append(one | {"type": sorted(set(map(type_of, values)))})
            case {"enum": list(values), "type": "string"} if not any(isinstance(v, str) for v in values):
                pass
            case _:
                found.append(one)
    return [schema] if waiting else found


def detached(schema: Schema, root: Schema) -> Schema:
    """A part of root as a schema of its own, with whatever its references lead to."""
    places: dict[str, int] = {}
    waiting: list[str] = []

    def moved(part: Any) -> Any:
        return json.loads(to_json(part), object_hook=redirect)

    def redirect(part: Schema) -> Schema:
        if not isinstance(path := part.get("$ref"), str) or _follow(path, root) is None:
            return part
        if path not in places:
            places[path] = len(places)
            waiting.append(path)
        return part | {"$ref": f"#/$defs/kp{places[path]}"}

    whole, definitions = moved(schema), {}
    while waiting:
        path = waiting.pop()
        target = _follow(path, root)
        if isinstance(target, dict):
            target = {key: value for key, value in target.items() if key not in ANNOTATIONS}
        definitions[f"kp{places[path]}"] = moved(target)
    return {**whole, "$defs": definitions}


def _follow(path: str, root: Schema) -> Any:
    start, *keys = path.split("/")
    target: Any = root if start == "#" else None
    for key in keys:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _too_large(name: str) -> KpError:
    return KpError(f"{name} is longer than {MAX_CHARACTERS:,} characters as JSON; shorten it.")
