"""How each family of models writes tool calls. The parser, the grammars and the prompts all follow this."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

THINK, END_THINK = "<think>", "</think>"
SPACE = " \t\r\n"

_FIELD = re.compile(r"(OBJECT|NAME|INDEX|ARGUMENTS|KEY|IS_TEXT|VALUE)")

_GUIDE = """# Tools

You can call these functions. Each is given with the JSON schema of its arguments.

TOOLS

To call one, write the call in exactly this form. Its result will be sent to you.

EXAMPLE"""

# The next two are the words that DeepSeek trained these models with.
_V31_GUIDE = """## Tools
You have access to the following tools:

TOOLS
IMPORTANT: ALWAYS adhere to this exact format for tool use:
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments\
<｜tool▁call▁end｜>{{additional_tool_calls}}<｜tool▁calls▁end｜>

Where:

- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces
"""
_V32_GUIDE = """## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your \
reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and \
objects should use JSON format. The "string" attribute should be set to "true" for string type parameters \
and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a \
thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
TOOLS
</functions>
"""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A turn's calls are an opening, calls joined by the separator, and the closing. Capitals are fields."""

    signs: tuple[str, ...]  # a template that holds all of these belongs to this format
    openings: tuple[str, ...]  # any may be read, and the first is written
    start: str = ""  # follows the opening
    call: str  # NAME, ARGUMENTS and INDEX, the call's number in the conversation; or an OBJECT
    separator: str | None  # None: one call a turn
    closing: str = ""
    # A JSON object, whose members a model may write in another order.
    object: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    # If set, ARGUMENTS is one of these for each: text as it is, and other values as JSON. Else it is JSON.
    pair: str | None = None
    lead: str = ""  # between a turn's text and its calls
    call_id: str | None = None  # what the model expects of the ids in its history
    # For templates that ignore tools: the system text, and each of its TOOLS.
    guide: str = _GUIDE
    entry: str = "FUNCTION"

    @property
    def bare(self) -> bool:
        """Whether nothing need mark a call, so that it can only be the whole answer."""
        return "" in self.openings

    @property
    def whole_call(self) -> str:
        return fill(self.call, OBJECT=self.object)

    def holds(self, token: str) -> bool:
        """Whether a token is a marker of this format, or part of one."""
        return any(token in text for text in (*self.openings, self.call, self.closing, self.pair or ""))

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]], first_index: int = 0) -> str:
        """A turn's calls, each a name and its arguments, as the model would write them."""
        written = (
            fill(self.whole_call, NAME=name, INDEX=str(index), ARGUMENTS=self._arguments(arguments))
            for index, (name, arguments) in enumerate(calls, first_index)
        )
        separator = "\n" if self.separator is None else self.separator
        return self.lead + self.openings[0] + self.start + separator.join(written) + self.closing

    def describe(self, functions: Sequence[Mapping[str, Any]]) -> str:
        entries = (
            fill(
                self.entry,
                FUNCTION=to_json(function),
                NAME=function["name"],
                DESCRIPTION=function.get("description", ""),
                PARAMETERS=to_json(function.get("parameters", {})),
            )
            for function in functions
        )
        example = self.write([("function_name", {"argument_name": "value"})])
        return fill(self.guide, TOOLS="\n".join(entries), EXAMPLE=example)

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.pair is None:
            return to_json(arguments)
        return "".join(
            fill(
                self.pair,
                KEY=key,
                IS_TEXT=to_json(isinstance(value, str)),
                VALUE=value if isinstance(value, str) else to_json(value),
            )
            for key, value in arguments.items()
        )


DEEPSEEK_V3 = CallFormat(  # and R1
    signs=("<｜tool▁sep｜>", "```json"),
    openings=("<｜tool▁calls▁begin｜>",),
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = CallFormat(
    signs=("<｜tool▁sep｜>",),
    openings=("<｜tool▁calls▁begin｜>",),
    call="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    separator="",
    closing="<｜tool▁calls▁end｜>",
    guide=_V31_GUIDE,
    entry="### NAME\nDescription: DESCRIPTION\n\nParameters: PARAMETERS\n",
)
DEEPSEEK_V32 = CallFormat(
    signs=("｜DSML｜",),
    openings=("<｜DSML｜function_calls>",),
    call='\n<｜DSML｜invoke name="NAME">ARGUMENTS\n</｜DSML｜invoke>',
    pair='\n<｜DSML｜parameter name="KEY" string="IS_TEXT">VALUE</｜DSML｜parameter>',
    separator="",
    closing="\n</｜DSML｜function_calls>",
    lead="\n\n",
    guide=_V32_GUIDE,
)
KIMI = CallFormat(
    signs=("<|tool_calls_section_begin|>",),
    openings=("<|tool_calls_section_begin|>",),
    call="<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    separator="",
    closing="<|tool_calls_section_end|>",
    call_id="functions.NAME:INDEX",
)
GLM_47 = CallFormat(
    signs=("</arg_key><arg_value>",),
    openings=("<tool_call>",),
    call="NAMEARGUMENTS</tool_call>",
    pair="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    separator="<tool_call>",
)
GLM_45 = CallFormat(  # and 4.6
    signs=("<arg_key>",),
    openings=("<tool_call>",),
    call="NAME\nARGUMENTS</tool_call>",
    pair="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    separator="\n<tool_call>",
)
QWEN_CODER = CallFormat(
    signs=("<tool_call>", "<parameter="),
    openings=("<tool_call>",),
    call="\n<function=NAME>ARGUMENTS\n</function>\n</tool_call>",
    pair="\n<parameter=KEY>\nVALUE\n</parameter>",
    separator="\n<tool_call>",
)
QWEN = CallFormat(
    signs=("<tool_call>",),
    openings=("<tool_call>",),
    call="\nOBJECT\n</tool_call>",
    separator="\n<tool_call>",
)
GRANITE = CallFormat(
    signs=("<|start_of_role|>",),
    openings=("<|tool_call|>", "<tool_call>"),  # its template asks for the first; 3.1 writes the second
    start="[",
    call="OBJECT",
    separator=", ",
    closing="]",
)
LLAMA_3 = CallFormat(
    signs=("<|start_header_id|>",),
    openings=("", "<|python_tag|>"),
    call="OBJECT",
    object='{"name": "NAME", "parameters": ARGUMENTS}',
    separator=None,
)

# In the order in which they are tried.
FORMATS = DEEPSEEK_V32, DEEPSEEK_V3, DEEPSEEK_V31, KIMI, GLM_47, GLM_45, QWEN_CODER, QWEN, GRANITE, LLAMA_3


def detect(template: str, added_tokens: Collection[str]) -> CallFormat:
    """By the template, or else by the vocabulary. A model that has no format of its own is taught Qwen's."""
    by_template = [format for format in FORMATS if all(sign in template for sign in format.signs)]
    by_tokens = [format for format in (DEEPSEEK_V3, KIMI) if format.openings[0] in added_tokens]
    return [*by_template, *by_tokens, QWEN][0]


def fill(pattern: str, **fields: str) -> str:
    """In one pass, since a value may spell a field's name."""
    return re.sub("|".join(fields), lambda field: fields[field[0]], pattern)


def split(pattern: str) -> list[str]:
    """Literal texts, perhaps empty, with the name of a field between each two."""
    return _FIELD.split(pattern)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """JSON as models were trained on it: not escaped for HTML or ASCII, and with keys in their own order."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
