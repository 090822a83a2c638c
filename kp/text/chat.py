"""From a conversation and its tools to a prompt, making up for what a model's template leaves out."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from kp.errors import KpError
from kp.text import messages as restate
from kp.text.formats import END_THINK, SPACE, THINK, detect
from kp.text.messages import Message
from kp.text.parser import Reasoning
from kp.text.template import ChatTemplate
from kp.text.tools import Tools

SWITCHES = "thinking", "enable_thinking"  # DeepSeek's and Kimi's name, and Qwen's and GLM's
IF_ABLE = "if_able"  # a value of theirs: on, where the model can
_QUESTION = {"role": "user", "content": "Hi"}


class Chat:
    """What a template can show is found by trying it, once."""

    def __init__(self, template: ChatTemplate, added_tokens: Mapping[str, int]) -> None:
        self.template = template
        self._source = template.source or ""
        self.format = detect(self._source, added_tokens)
        self.reasons = THINK in self._source or END_THINK in self._source
        # Tokens that the parser must see, even if they are special.
        self.think_markers = frozenset(added_tokens[t] for t in (THINK, END_THINK) if t in added_tokens)
        self.markers = self.think_markers | {i for t, i in added_tokens.items() if self.format.holds(t)}

    def render(self, messages: object, tools: Tools | None = None, options: object = None) -> str:
        """The prompt for the assistant's next turn. `options` are the template's own variables."""
        variables, thinking = self._variables(options)
        history = self._restated(restate.check(messages))
        if tools and self._shows_tools:
            variables["tools"] = tools.listed
        elif tools:
            history = restate.add_to_system(
                history, self.format.describe([t["function"] for t in tools.listed])
            )
        if thinking == IF_ABLE and self.switches_thinking:
            return self.template.render(history, variables | dict.fromkeys(SWITCHES, True))
        if not isinstance(thinking, bool):
            return self.template.render(history, variables)
        prompt = self.template.render(history, variables | dict.fromkeys(SWITCHES, thinking))
        if not self.switches_thinking and thinking != self.reasons:
            cause = "always reasons" if self.reasons else "does not reason"
            raise KpError(
                f"thinking is {str(thinking).lower()}, but this model {cause}; leave thinking unset."
            )
        off = variables | dict.fromkeys(SWITCHES, False)
        if thinking and self.switches_thinking and prompt == self.template.render(history, off):
            raise KpError(
                "thinking is true, but this model's template cannot turn it on at this point of the "
                "conversation, as after a tool's result; turn thinking off."
            )
        return prompt

    def reasoning_after(self, prompt: str) -> Reasoning | None:
        if not self.reasons:
            return None
        prompt = prompt.rstrip(SPACE)
        return "open" if prompt.endswith(THINK) else "closed" if prompt.endswith(END_THINK) else "possible"

    @cached_property
    def switches_thinking(self) -> bool:
        off, on = (self._trial([_QUESTION], **dict.fromkeys(SWITCHES, value)) for value in (False, True))
        return off != on

    def _variables(self, options: object) -> tuple[dict[str, Any], bool | str | None]:
        if not isinstance(options, Mapping | None):
            raise KpError(f"template_options is {type(options).__name__}; give a dict.")
        variables = dict(options or {})
        wanted = [value for name in SWITCHES if (value := variables.pop(name, None)) is not None]
        if not all((isinstance(value, bool) or value == IF_ABLE) and value == wanted[0] for value in wanted):
            raise KpError(f'thinking, or enable_thinking, is not one bool; give true, false or "{IF_ABLE}".')
        for name in variables:
            if name in ("messages", "tools") or name not in self._words:
                raise KpError(
                    f"{str(name)[:64]!r} is not an option of this model's chat template; leave it out."
                )
        return variables, wanted[0] if wanted else None

    def _restated(self, history: list[Message]) -> list[Message]:
        history = restate.order_results(history)
        if "developer" not in self._words:
            history = restate.developer_as_system(history)
        if self.format.call_id:
            restate.rename_calls(history, self.format.call_id)
        if any("tool_calls" in message for message in history):
            if self._arguments_type is not str:
                restate.parse_arguments(history)
            if self._arguments_type is None:
                restate.calls_as_text(history, self.format)
        # A template that never speaks of tools may print any role, but its model has not met that one.
        return history if "tool" in self._source else restate.results_as_user(history)

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self._source))

    @cached_property
    def _shows_tools(self) -> bool:
        function = {"name": "kptool", "description": "A", "parameters": {"type": "object", "properties": {}}}
        return "kptool" in self._trial([_QUESTION], tools=[{"type": "function", "function": function}])

    @cached_property
    def _arguments_type(self) -> type | None:
        """What the template shows a call's arguments from, encoded once. None if it cannot show calls."""
        for arguments in '{"kpkey": 1}', {"kpkey": 1}:
            call = {"id": "kpid", "type": "function", "function": {"name": "kptool", "arguments": arguments}}
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            text = self._trial([_QUESTION, turn])
            if "kpkey" in text and '\\"kpkey' not in text:
                return type(arguments)
        return None

    def _trial(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self.template.render(messages, variables)
        except KpError:
            return ""
