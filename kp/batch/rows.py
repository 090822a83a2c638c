"""What the fields of a record ask for."""

import hashlib
import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from kp.batch.readers import Format, Record
from kp.errors import KpError
from kp.request import SamplingParams, bias_from_json

Id = str | int | float

_SAMPLING = {field.name for field in fields(SamplingParams)}
_CHAT = {"tools", "tool_choice", "parallel_tool_calls", "template_options"}  # keywords of LLM.prepare
_SWITCHES = {"ignore_eos", "skip_special_tokens", "parallel_tool_calls"}  # to the library, "no" is true
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "n_predict": "max_tokens",
    "chat_template_kwargs": "template_options",
    "system_prompt": "system",
}
_NEUTRAL = {"n": 1, "best_of": 1, "num_beams": 1, "stream": False, "echo": False, "logprobs": False}
# Options of other engines that would change an answer, each with its remedy.
_REFUSED = {
    "stream": "results are written whole, so remove it",
    "response_format": "give json_schema, or use OpenAI's Batch format",
    "top_logprobs": "give logprobs as a number",
    "do_sample": "give temperature, which is 0 for greedy",
    **dict.fromkeys(("thinking", "enable_thinking"), 'give template_options, as {"thinking": true}'),
    **dict.fromkeys(("n", "best_of"), "repeat the row, or use OpenAI's Batch format"),
    **dict.fromkeys(("params", "sampling_params"), "put its options in the row itself"),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "grammar"), "give json_schema or regex"),
    **dict.fromkeys(("echo", "suffix", "min_tokens", "num_beams", "reasoning_effort"), "remove it"),
    **dict.fromkeys(("typical_p", "repeat_penalty", "length_penalty", "bad_words", "mirostat"), "remove it"),
}
_KNOWN = {"prompt", "messages", "system", *_SAMPLING, *_CHAT, *_ALIASES, *_REFUSED}
_OPENAI = {"method", "url", "body"}
# What an endpoint calls the command line's options. It refuses by name those that it does not have.
_SPELLINGS = {
    "/v1/responses": {"max_tokens": "max_output_tokens", "system": "instructions"},
    "/v1/messages": {"stop": "stop_sequences"},
}


def digest(value: Any) -> str:
    """Stored in results files, so it must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Settings:
    """What the command line says of every answer."""

    model: str
    weights: str | None
    raw: bool
    system: str | None
    params: SamplingParams

    @property
    def sampling(self) -> dict[str, Any]:
        """Only what is set, so that a new option leaves the digest as it was."""
        unset = asdict(SamplingParams())
        return {name: value for name, value in asdict(self.params).items() if value != unset[name]}

    @property
    def digest(self) -> str:
        folder = os.path.expanduser(self.model)
        model = os.path.realpath(folder) if os.path.isdir(folder) else self.model
        return digest([model, self.weights, self.raw, self.system, self.sampling])


class Row(NamedTuple):
    line: int
    id: Id | None  # None until the ledger gives it one
    asked: dict[str, Any]  # the fields that decide its answer
    fault: str | None

    @property
    def is_openai(self) -> bool:
        return bool(self.asked.keys() & _OPENAI)


def interpret(record: Record, form: Format, settings: Settings) -> tuple[Row, set[str]]:
    """A row, with any fault that shows without the model; and the fields that mean nothing to kp."""
    given = {name: value for name, value in record.fields.items() if value is not None}
    openai = form == "jsonl" and "body" in given and not given.keys() & {"prompt", "messages"}
    asked = {name: value for name, value in given.items() if name in (_OPENAI if openai else _KNOWN)}
    if form == "csv":
        asked = {name: _cell(name, text) for name, text in asked.items()}
    for name, value in asked.items():
        if type(value) is float and value.is_integer():  # as pandas writes a column of counts that has gaps
            asked[name] = int(value)
    ignored = given.keys() - asked.keys() - {"id", "custom_id"}
    row = Row(record.line, None, asked, record.fault)
    try:
        row = row._replace(id=_id(given))
        if not row.fault:
            _check_text([row.id, asked])
            (openai_body if openai else arguments)(asked, settings)
    except KpError as error:
        return row._replace(fault=str(error)), ignored
    return row, ignored


def arguments(asked: dict[str, Any], settings: Settings) -> tuple[Any, SamplingParams, dict[str, Any]]:
    """The prompt, params and keywords of `LLM.prepare`. A row's options win over the command line's."""
    named: dict[str, Any] = {}
    for name, value in asked.items():
        if name in _NEUTRAL and value == _NEUTRAL[name] and type(value) is type(_NEUTRAL[name]):
            continue
        if name in _REFUSED:
            raise KpError(f"{name} is not supported in a row; {_REFUSED[name]}.")
        own = _ALIASES.get(name, name)
        if own in named and named[own] != value:
            raise KpError(f"{own} is given twice, under two names; remove one.")
        if own in _SWITCHES and not isinstance(value, bool):
            raise KpError(f"{name} is {json.dumps(value)[:40]}; give true or false.")
        named[own] = value
    if isinstance(bias := named.get("logit_bias"), dict):
        named["logit_bias"] = bias_from_json(bias)
    sampling = {name: named[name] for name in _SAMPLING & named.keys()}
    params = replace(settings.params, **sampling) if sampling else settings.params
    return _prompt(named, settings), params, {name: named[name] for name in _CHAT & named.keys()}


def openai_body(asked: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The request in a row of OpenAI's Batch format, with the command line's options where it has none."""
    if asked.get("method", "POST") != "POST" or not isinstance(asked.get("url"), str):
        raise KpError('a row with a body needs "method": "POST" and a url, such as /v1/chat/completions.')
    if not isinstance(asked["body"], dict):
        raise KpError("body is not a JSON object; give the request as one.")
    body = {name: value for name, value in asked["body"].items() if value is not None}
    if body.get("stream"):
        raise KpError(f"stream is not supported in a row; {_REFUSED['stream']}.")
    url, flags = asked["url"], settings.sampling
    if settings.raw and url != "/v1/completions":
        raise KpError(f"{url} needs the chat template, which --raw leaves out; drop the flag.")
    if "logit_bias" in flags:
        flags["logit_bias"] = {str(token): add for token, add in flags["logit_bias"].items()}
    top = None if "logprobs" in body else flags.get("logprobs")
    if url == "/v1/chat/completions":
        body["messages"] = _conversation(body.get("messages"), settings.system, raw=False)
        flags |= {} if top is None else {"logprobs": True, "top_logprobs": top}
    elif settings.system is not None:
        flags["system"] = settings.system
    flags = {_SPELLINGS.get(url, {}).get(name, name): value for name, value in flags.items()}
    return flags | body


def _id(given: dict[str, Any]) -> Id | None:
    value = given.get("custom_id", given.get("id"))
    if value is None or value == "":
        return None
    if type(value) in (str, int) or (type(value) is float and math.isfinite(value)):
        return value  # type: ignore[no-any-return]
    raise KpError(f"the id is {json.dumps(value)[:40]}; give a string or a number.")


def _cell(name: str, text: str) -> Any:
    """A table holds only text, so an option there is written as in JSON, or as a spreadsheet's TRUE."""
    if name in ("prompt", "system", "system_prompt", "regex") or (
        _ALIASES.get(name, name) == "stop" and text[0] != "["
    ):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text in ("TRUE", "FALSE", "True", "False") else text)
    return text


def _check_text(value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise KpError("the row is not UTF-8 text; save the file as UTF-8 (in Excel, CSV UTF-8).") from None


def _prompt(named: dict[str, Any], settings: Settings) -> Any:
    prompt, system = named.get("prompt"), named.get("system", settings.system)
    if not isinstance(system, str | None):
        raise KpError("system is not a string; give the system message as one.")
    if "messages" in named:
        if prompt is not None:
            raise KpError("the row has both prompt and messages; remove one.")
        return _conversation(named["messages"], system, settings.raw)
    if prompt is None:
        raise KpError("the row has no prompt; fill in `prompt` or `messages`.")
    if not isinstance(prompt, str | list):
        raise KpError(f"prompt is {json.dumps(prompt)[:40]}; give a string, in quotes.")
    if not prompt or (isinstance(prompt, str) and not settings.raw and not prompt.strip()):
        raise KpError("the prompt is empty; fill it in, or remove the row.")
    if isinstance(prompt, str) and not settings.raw:
        return _conversation([{"role": "user", "content": prompt}], system, raw=False)
    if isinstance(prompt, list) and isinstance(prompt[0], dict):  # as in many data sets
        return _conversation(prompt, system, settings.raw)
    if system is not None:
        raise KpError("a system message needs the chat template, which raw text and token ids skip; drop it.")
    return prompt


def _conversation(messages: Any, system: str | None, raw: bool) -> list[dict[str, Any]]:
    if raw:
        raise KpError("messages need the chat template, which --raw leaves out; drop the flag.")
    if not isinstance(messages, list) or not messages or not all(isinstance(turn, dict) for turn in messages):
        raise KpError('messages is not a list of messages; give [{"role": "user", "content": "Hello"}].')
    if system is None or messages[0].get("role") in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]
