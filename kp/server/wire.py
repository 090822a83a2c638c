"""Strict JSON in both directions, and server-sent events."""

import json
import math
from typing import Any

from kp.errors import KpError

Json = dict[str, Any]

MAX_DEPTH = 128  # of a whole body, with the schemas in it
_TOO_DEEP = f"the body nests more than {MAX_DEPTH} levels deep; flatten it."

# Escaping all but ASCII keeps an event on one line for every client's idea of a line.
dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


def loads(source: bytes | str) -> Any:
    try:
        value = json.loads(source, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise KpError(_TOO_DEEP) from None
    except ValueError as error:
        raise KpError(f"the body is not JSON ({error}); send one JSON object, in UTF-8.") from None
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return value
    raise KpError(_TOO_DEEP)


def event(data: Json) -> str:
    return f"data: {dumps(data)}\n\n"


def named_event(name: str, /, **data: Any) -> str:
    return f"event: {name}\n{event({'type': name, **data})}"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number")
    return number
