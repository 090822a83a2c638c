"""Chat templates: a checkpoint's Jinja, run in a sandbox and held to leaving nothing out."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

lazy import jinja2
lazy from jinja2.sandbox import SandboxedEnvironment

from kp.checkpoint.files import read_text
from kp.errors import KpError
from kp.text.formats import to_json
from kp.text.messages import Message

# {% generation %} only marks the assistant's words for training, so it becomes a block that always runs.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_MARK = re.compile(r"kp\d+(?:text|call\d+)mark")

# DeepSeek-V3.2 ships a Python encoder and no template. Its tools and calls reach this one as text.
DEEPSEEK_V32 = r"""
{#- Calls are in ｜DSML｜. Reasoning is kept only since the last question. -#}
{%- set last = namespace(question=-1) -%}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor -%}
<｜begin▁of▁sentence｜>
{%- for m in messages -%}
  {%- set thinks = thinking and loop.index0 >= last.question -%}
  {%- set turn = '<think>' if thinks else '</think>' -%}
  {%- if m.role == 'system' -%}
    {{ m.content }}
  {%- elif m.role == 'user' -%}
    <｜User｜>{{ m.content }}<｜Assistant｜>{{ turn }}
  {%- elif m.role == 'assistant' -%}
    {{ m.get('reasoning_content', '') + '</think>' if thinks else '' }}{{ m.content }}<｜end▁of▁sentence｜>
  {%- elif m.role == 'tool' -%}
    {{ '\n\n<function_results>' if loop.first or loop.previtem.role != 'tool' else '' }}
    {{- '\n<result>' + m.content + '</result>' -}}
    {{ '\n</function_results>\n\n' + turn if loop.last or loop.nextitem.role != 'tool' else '' }}
  {%- endif -%}
{%- endfor -%}
"""


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens  # bos_token and the like, which templates use by name

    @classmethod
    def load(cls, folder: Path, config: Mapping[str, Any], special_tokens: Mapping[str, str]) -> ChatTemplate:
        """From chat_template.jinja, or else from config, the folder's tokenizer_config.json."""
        path = folder / "chat_template.jinja"
        source = read_text(path) if path.exists() else config.get("chat_template")
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next((entry.get("template") for entry in named), None)
        return cls(source if isinstance(source, str) else None, special_tokens)

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """The prompt for the assistant's next turn, from checked messages."""
        if not self.source:
            raise KpError("this model has no chat template; give it a raw prompt (`generate`, or `--raw`).")
        try:
            return self._render_whole(messages, variables)
        except KpError:
            # Beside tool calls, most templates need a string; DeepSeek's show the calls only beside null.
            nulled = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]
            if nulled != messages:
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
            own = deepcopy({**variables, "messages": messages})  # some templates change their lists
            return template.render({**self._special_tokens, **defaults, **own})
        except Exception as error:  # a template is a program, and can fail in any way
            cause = " ".join(str(error).split())
            raise KpError(
                f"this model's chat template refused the messages ({cause}); change them or use a raw prompt."
            ) from error

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self.source or ""
        )
        try:
            return environment.from_string(source, {"raise_exception": _raise, "strftime_now": time.strftime})
        except jinja2.TemplateSyntaxError as error:
            raise KpError(
                f"this model's chat template is broken at line {error.lineno} ({error.message}); "
                "fix it, or use a raw prompt (`generate`, or `--raw`)."
            ) from None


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


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
