"""Writes what an answer may be, in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. So no fixed text here begins another that may come in
the same place, and free text excludes whatever else may come there.
"""

import re
from collections.abc import Iterable, Mapping

import llguidance

from kp.errors import KpError
from kp.text.calls import MEMBERS
from kp.text.formats import END_THINK, THINK, CallFormat, split, to_json
from kp.text.parser import Syntax
from kp.text.schema import ANNOTATIONS, Schema, alternatives, detached, properties
from kp.text.tools import Tools

_ANY = "/(?s:.*)/"
_SPACE = r"/[ \t\r\n]/"
_SPACES = _SPACE + "*"
_GAP = r"/\n{1,2}/?"
# Models write calls on one line, and answers as they like: held to one line, they write worse ones. White
# space is bounded, since a model can get lost in it.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,64}"}
_MOST_CHARACTERS = 1 << 22  # of rules. Each argument's rule repeats what its schema refers to
_TEXT_KEYWORDS = {"type", "enum", "pattern", "minLength", "maxLength"}
_OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}


def write(syntax: Syntax, schema: Schema | None, regex: str | None) -> str:
    """Reasoning is free. After it comes the text, or the calls, or either."""
    rules, tools = _Rules(syntax.format), syntax.tools
    # Where a model may begin to reason, an answer that begins so would be read as reasoning.
    unthinking = f" & ~({_SPACES} {_quote(THINK)} {_ANY})" if syntax.reasoning == "possible" else ""
    in_atoms = bool(tools and syntax.format.bare and schema is not None)  # a call and JSON begin alike
    answers = []
    if schema is not None:
        answers.append(_checked(_json(schema, True, _ONE_LINE if in_atoms else _INDENTED), "json_schema"))
    if regex is not None:
        answers.append(rules.terminal(_checked(_regex(regex), "regex") + unthinking))
    if tools:
        calls = rules.calls(tools, syntax.parallel, in_atoms)
        marks = _either(_quote(opening) for opening in syntax.format.openings if opening)
        opened = f"{marks}{'?' if syntax.format.bare else ''} {calls}"
        if tools.required:
            answers = [opened]
        elif answers:
            answers.append(opened)
        elif syntax.format.bare:
            answers = [opened, rules.terminal(f"{_ANY} & ~({_bare_start(tools, marks)} {_ANY}){unthinking}")]
        else:
            text_first = rules.lazy(f"({_ANY} {marks}){unthinking}")
            answers = [f"{text_first} {calls}", rules.terminal(_ANY + unthinking)]
    gap = "" if syntax.verbatim or not syntax.reasoning else _GAP
    if syntax.reasoning == "open":
        gap = f"{rules.lazy(f'{_ANY} {_quote(END_THINK)}')} {gap}"
    elif syntax.reasoning == "possible":
        thought = rules.lazy(rf"/\n?/ {_quote(THINK)} {_ANY} {_quote(END_THINK)}")
        gap = f"({thought} {gap})?"
    return rules.grammar(f"{gap} {_either(answers)}")


def refusal(what: str, why: str) -> KpError:
    """`why` may be a report of llguidance's, of which the cause is kept, without the grammar's excerpt."""
    why = re.split(r"\n +\d+ \| ", why)[0]
    why = re.sub(r"(?s)^.*(\nerror|JSON schema|\(in regex\)): |^at \d+\(\d+\): ", "", why)
    return KpError(f"{what} cannot be enforced ({' '.join(why.split())[:200]}); change or drop that part.")


class _Rules:
    """Each method returns an expression, and keeps the rules that it refers to."""

    def __init__(self, format: CallFormat) -> None:
        self._format = format
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._characters = 0  # asked for, so that this bounds the time taken too

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def terminal(self, body: str) -> str:
        return self._define("T", body)

    def lazy(self, body: str) -> str:
        """Ends at its first match."""
        return self._define("r", self.terminal(body), "[lazy]")

    def calls(self, tools: Tools, parallel: bool, in_atoms: bool) -> str:
        """All that follows an opening. With in_atoms, each JSON token is a lexeme, as in a schema's JSON."""
        format, choices = self._format, []
        for name, schema in tools.callable.items():
            strict, trial = name in tools.strict, _Rules(format)
            try:
                why = _problem(trial.grammar(trial._arguments(schema, strict)))
            except _Unenforceable as error:
                why = f"{error}, in this model's format"
            if why and strict:
                raise refusal(f"the schema of the strict tool {name!r}", why)
            if why:
                schema = {}
            rules = {"INDEX": "/[0-9]{1,4}/", "ARGUMENTS": self._arguments(schema, strict)}
            choices.append(_sequence(format.whole_call, {"NAME": name}, rules, in_atoms))
        call = self._define("r", _either(choices))
        more = f"({_quote(format.separator or '')} {call})*" if parallel else ""
        return f"{_quote(format.start)} {call} {more} {_quote(format.closing)}"

    def _define(self, prefix: str, body: str, options: str = "") -> str:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise KpError("the tools' schemas are too large to enforce; shorten them, or offer fewer tools.")
        if (key := (prefix, body, options)) not in self._names:
            self._names[key] = f"{prefix}{len(self._lines)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def _arguments(self, schema: Schema, strict: bool) -> str:
        """A tool that lists its arguments gets no others, unless it asks for them and they are JSON."""
        required = schema.get("required")
        needed = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        others = schema.get("additionalProperties", True)
        known = properties(schema) | {key: others for key in needed if key not in properties(schema)}
        unknown = schema.keys() - _OBJECT_KEYWORDS
        if self._format.pair is None:
            if known and not unknown and "additionalProperties" not in schema:
                schema = schema | {"properties": known, "additionalProperties": False}
            return _json(schema | {"type": "object"}, strict)
        if strict and (unknown or (not known and isinstance(others, dict))):
            raise _Unenforceable(min(unknown, default="additionalProperties"))
        if not known:
            return '""' if others is False else self._pair(None, [{}], strict, schema) + "*"
        return " ".join(
            self._pair(key, alternatives(value, schema), strict, schema) + ("" if key in needed else "?")
            for key, value in known.items()
        )

    def _pair(self, key: str | None, schemas: list[Schema], strict: bool, root: Schema) -> str:
        head, _, closing = (self._format.pair or "").partition("VALUE")
        flagged = "IS_TEXT" in head
        texts = [one for one in schemas if one.get("type") == "string" or not one]
        if strict and flagged:  # JSON can say what text cannot
            texts = [one for one in texts if one.keys() <= _TEXT_KEYWORDS]
        values = [one for one in schemas if one not in texts or (flagged and not one)]
        if strict and not flagged:
            # Nothing says whether a value is text, so text could pass for a value that breaks its rules.
            unsafe = [one.keys() - _TEXT_KEYWORDS for one in texts]
            if any("enum" not in one for one in texts):
                unsafe += [one.keys() - {"type"} for one in values]
            if any(unsafe):
                raise _Unenforceable(f"{min(set().union(*unsafe))}, in {key!r}")
        free = f"~({_ANY} {_quote(closing.strip())} {_ANY})"
        ends = {
            "true": [self.terminal(f"({_text(one)} & {free}) {_quote(closing)}") for one in texts],
            "false": [
                self._define("r", f"{_json(detached(v, root), strict)} {_quote(closing)}") for v in values
            ],
        }
        named = {} if key is None else {"KEY": key}
        choices = [
            f"{_sequence(head, named | {'IS_TEXT': flag}, {'KEY': '/[a-zA-Z0-9_-]{1,64}/'})} {_either(end)}"
            for flag, end in ends.items()
            if end
        ]
        return self._define("r", _either(choices) if choices else r"/[^\s\S]/")


class _Unenforceable(Exception):
    """A keyword that arguments written one by one cannot be held to."""


def _sequence(pattern: str, texts: dict[str, str], rules: dict[str, str], in_atoms: bool = False) -> str:
    """A format's pattern, whose fields are these texts, or else these expressions."""
    parts: list[str] = []
    fixed = ""
    for index, part in enumerate([*split(pattern), None]):
        if part is not None and (index % 2 == 0 or part in texts):
            fixed += texts[part] if index % 2 else part
            continue
        parts += map(_quote, re.findall(r'"[^"]*"|[:,] |.', fixed) if in_atoms else [fixed])
        parts.append(rules[part] if part else "")
        fixed = ""
    return " ".join(parts)


def _bare_start(tools: Tools, marks: str) -> str:
    """How an answer begins if the parser may find a call in it."""
    names = _either(_quote(to_json(name)) for name in tools.callable)
    members = _either(_quote(to_json(member)) for member in MEMBERS if member != "name")
    named = f'{_quote(to_json("name"))} {_SPACES} ":" {_SPACES} {names}'
    return f'({_SPACE} | {marks} | "{{" {_SPACES} ({members} | {named}))'


def _text(schema: Schema) -> str:
    low, high = (schema.get(key) for key in ("minLength", "maxLength"))
    limits = [f"/(?s:.{{{low if type(low) is int else 0},{high if type(high) is int else ''}}})/"]
    if isinstance(pattern := schema.get("pattern"), str):
        limits.append(_regex(pattern))
    if isinstance(values := schema.get("enum"), list):
        limits.append(_either(to_json(value) for value in values if isinstance(value, str)))
    return " & ".join(limits)


def _json(schema: Schema, strict: bool, layout: Mapping[str, object] = _ONE_LINE) -> str:
    return "%json " + to_json(schema | {"x-guidance": {**layout, "lenient": not strict}})


def _regex(pattern: str) -> str:
    # The empty group keeps an empty pattern from reading as a comment, and a last backslash from vanishing.
    return f"/{llguidance.regex_to_lark(pattern + '(?:)', 'dw')}/"


def _quote(text: str) -> str:
    return to_json(text) if text else ""


def _either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _checked(expression: str, what: str) -> str:
    if why := _problem(f"start: {expression}"):
        raise refusal(what, why)
    return expression


def _problem(grammar: str) -> str:
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else ""
