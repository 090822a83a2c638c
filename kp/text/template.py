"""Chat templates: a checkpoint's Jinja, run in a sandbox and held to leaving nothing out."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from kp.checkpoint.files import read_text
from kp.errors import KpError

if TYPE_CHECKING:
    import jinja2

Message = dict[str, Any]

# {% generation %} only marks the assistant's words for training, so it becomes a block that always runs.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_MARK = re.compile(r"kp\d+(?:text|call\d+)mark")


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens  # bos_token and the like, which templates use by name

    @classmethod
    def load(
        cls, folder: Path, config: Mapping[str, Any], special_tokens: Mapping[str, str]
    ) -> "ChatTemplate":
        """From chat_template.jinja, or else from config, the folder's tokenizer_config.json."""
        path = folder / "chat_template.jinja"
        source = read_text(path) if path.exists() else config.get("chat_template")
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next((entry.get("template") for entry in named), None)
        return cls(source if isinstance(source, str) else None, special_tokens)

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """The prompt for the assistant's next turn."""
        if not self.source:
            raise KpError("this model has no chat template; give it a raw prompt (`generate`, or `--raw`).")
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise KpError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}].')
        if variables.get("tools") and "tools" not in self.source:
            raise KpError("this model's chat template ignores tools; describe them in a system message.")
        plain = [_plain_message(index, message) for index, message in enumerate(messages)]
        try:
            return self._render_whole(plain, variables)
        except KpError:
            # Beside tool calls, most templates need a string; DeepSeek's show the calls only beside null.
            nulled = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in plain]
            if nulled != plain:
                with suppress(KpError):
                    return self._render_whole(nulled, variables)
            raise

    def _render_whole(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Render, having seen that every text and tool call reaches the prompt.

        Templates may rewrite text (trim it, cut reasoning), so a trial with marks in its place shows that.
        """
        marks: dict[str, str] = {}  # mark -> what it stands for
        trial = [_marked(index, message, marks) for index, message in enumerate(messages)]
        text = self._run(messages, variables)
        seen = set(_MARK.findall(self._run(trial, variables)))
        for mark, what in marks.items():
            if mark not in seen:
                raise KpError(
                    f"this model's chat template would leave out {what}; "
                    "move it into the text of a system, user or assistant message."
                )
        return text

    def _run(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        template = self._compiled
        try:
            return template.render({**self._special_tokens, **defaults, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            cause = " ".join(str(error).split())
            raise KpError(
                f"this model's chat template refused the messages ({cause}); change them or use a raw prompt."
            ) from error

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from jinja2 import TemplateSyntaxError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self.source or ""
        )
        try:
            return environment.from_string(source, {"raise_exception": _raise, "strftime_now": time.strftime})
        except TemplateSyntaxError as error:
            raise KpError(
                f"this model's chat template is broken at line {error.lineno} ({error.message}); "
                "fix it, or use a raw prompt (`generate`, or `--raw`)."
            ) from None


def _plain_message(index: int, message: object) -> Message:
    """A checked copy whose content is one string."""
    where = f"messages[{index}]"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise KpError(f'{where} has no role; give an object such as {{"role": "user", "content": "Hi"}}.')
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content", "" if plain["role"] == "assistant" else None)
    if isinstance(content, list | tuple):
        if not all(_has(part, "text", str) and part.get("type") == "text" for part in content):
            raise KpError(f'{where} has a part that is not text; send only {{"type": "text", "text": ...}}.')
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise KpError(f"{where} has no text as its content; give a string or a list of text parts.")
    if calls := plain.pop("tool_calls", None):  # templates test for the key, so an empty list must go
        if not isinstance(calls, list | tuple) or not all(_has(call, "function", Mapping) for call in calls):
            raise KpError(f'{where} has malformed tool_calls; give a list of {{"function": {{...}}}}.')
        plain["tool_calls"] = calls
    return plain | {"content": content}


def _has(value: object, key: str, kind: type) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get(key), kind)


def _marked(index: int, message: Message, marks: dict[str, str]) -> Message:
    """A copy with a mark for its text and for the name in each tool call, all recorded in marks."""
    trial = dict(message)
    where = f"messages[{index}] (role {message['role']!r})"
    if message["content"]:
        trial["content"] = f"kp{index}textmark"
        marks[trial["content"]] = f"the text of {where}"
    if "tool_calls" in message:
        trial["tool_calls"] = []
        for number, call in enumerate(message["tool_calls"]):
            mark = f"kp{index}call{number}mark"
            marks[mark] = f"a tool call of {where}"
            trial["tool_calls"].append({**call, "id": mark, "function": {**call["function"], "name": mark}})
    return trial


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
