"""Conversations in OpenAI's shape: checking them, and restating what a template cannot show."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from kp.errors import KpError
from kp.text.formats import CallFormat, fill, to_json
from kp.text.schema import plain_json

Message = dict[str, Any]


def check(messages: object) -> list[Message]:
    """Copies in which each content and each call's arguments are one string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise KpError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}].')
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def order_results(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place says which call a result answers."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if is_result and ordered else ()
        places = {call.get("id"): place for place, call in enumerate(calls)}
        run = list(group)
        if len(places) == len(calls) > 1:
            run.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        ordered += run
    return ordered


def rename_calls(messages: list[Message], pattern: str) -> None:
    """Give calls and their results the ids that a model would have written."""
    count, renamed = 0, {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            new = fill(pattern, NAME=call["function"]["name"], INDEX=str(count))
            renamed[call.get("id")], call["id"], count = new, new, count + 1
        if message["role"] == "tool" and message.get("tool_call_id") in renamed:
            message["tool_call_id"] = renamed[message.get("tool_call_id")]


def developer_as_system(messages: list[Message]) -> list[Message]:
    """Many templates take one system message, so a run of instructions becomes one."""
    restated = []
    for instructs, group in groupby(messages, lambda message: message["role"] in ("system", "developer")):
        run = list(group)
        if instructs and any(message["role"] == "developer" for message in run):
            run = [{"role": "system", "content": "\n\n".join(message["content"] for message in run)}]
        restated += run
    return restated


def parse_arguments(messages: list[Message]) -> None:
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        try:
            parsed = json.loads(function["arguments"])
        except ValueError, RecursionError:
            parsed = None
        if not isinstance(parsed, dict):
            raise KpError(
                f"the arguments of an earlier call of {function['name']!r} are not a JSON object, "
                "which this model's format needs; repair or remove that call."
            )
        function["arguments"] = parsed


def calls_as_text(messages: list[Message], format: CallFormat) -> None:
    count = 0
    for message in messages:
        if calls := message.pop("tool_calls", None):
            named = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            message["content"] += format.write(named, count)
            count += len(calls)


def results_as_user(messages: list[Message]) -> list[Message]:
    restated = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            restated.append({"role": "user", "content": "\n".join(results)})
        else:
            restated += run
    return restated


def add_to_system(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _plain(message: object, where: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise KpError(f'{where} has no role; give an object such as {{"role": "user", "content": "Hi"}}.')
    plain = {key: value for key, value in message.items() if value is not None}
    for key in ("function_call", "audio"):
        if plain.get(key):
            raise KpError(f"{where} has {key}, which no template shows; give tool_calls or content instead.")
    content = plain.get("content", plain.get("refusal", "") if plain["role"] == "assistant" else None)
    if isinstance(content, list | tuple):
        if not all(_has(part, "text", str) and part.get("type") == "text" for part in content):
            raise KpError(f'{where} has a part that is not text; send only {{"type": "text", "text": ...}}.')
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise KpError(f"{where} has no text as its content; give a string or a list of text parts.")
    for key in ("reasoning_content", "tool_call_id"):
        if not isinstance(plain.get(key, ""), str):
            raise KpError(f"{where} has {type(plain[key]).__name__} as its {key}; give a string.")
    if calls := plain.pop("tool_calls", None):  # templates test for the key, so an empty list must go
        if plain["role"] != "assistant":
            raise KpError(f"{where} has tool_calls; only the assistant's messages may.")
        if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
            raise KpError(
                f'{where} has malformed tool_calls; give a list of {{"function": {{"name": ...}}}}.'
            )
        plain["tool_calls"] = [_plain_call(call, where) for call in calls]
    return plain | {"content": content}


def _is_call(call: Any) -> bool:
    return _has(call, "id", str | None) and _has(call.get("function"), "name", str)


def _plain_call(call: Mapping[str, Any], where: str) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = to_json(plain_json(arguments, f"a call's arguments in {where}"))
    return {**call, "type": "function", "function": {**call["function"], "arguments": arguments}}


def _has(value: object, key: str, kind: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get(key), kind)
