"""Reads one tool call, in any format."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from kp.text.formats import CallFormat, split, to_json
from kp.text.scanner import Reading, Scanner
from kp.text.schema import alternatives, properties, type_of
from kp.text.tools import NAME_CHARACTERS, Tools

_WORD = re.compile(r"\w*")
_ARGUMENTS = "arguments", "parameters"
MEMBERS = ("name", *_ARGUMENTS, "type", "id")  # an object with any other is not a call


class CallReader:
    """A call begins once its name and the start of its arguments are known. Until then it may be text."""

    def __init__(
        self, scanner: Scanner, format: CallFormat, tools: Tools, sink: Callable[[str | None, str], None]
    ) -> None:
        self.begun = False
        self.whole = False  # its arguments have ended as they should
        self._scanner, self._format, self._tools = scanner, format, tools
        self._sink = sink  # takes the name, the first time, and more of the arguments as JSON
        self._name = ""

    def read(self) -> Reading[bool]:
        """False if the text leaves the format. It is then read as far as it fitted."""
        readers = {
            "OBJECT": self._object,
            "NAME": self._plain_name,
            "INDEX": self._index,
            "ARGUMENTS": self._pairs if self._format.pair else self._json_arguments,
        }
        for index, part in enumerate(split(self._format.call)):
            if not (yield from readers[part]() if index % 2 else literal(self._scanner, part)):
                return False
        if not self.whole and (self._format.pair or not self.begun):
            self._write("}" if self.begun else "{}")
            self.whole = True
        return True

    def _write(self, arguments: str) -> None:
        self._sink(None if self.begun else self._name, arguments)
        self.begun = True

    def _plain_name(self) -> Reading[bool]:
        yield from self._scanner.spaces()
        self._name = yield from self._scanner.word(NAME_CHARACTERS)
        return bool(self._name)

    def _index(self) -> Reading[bool]:
        return bool((yield from self._scanner.word(_WORD)))

    def _json_arguments(self) -> Reading[bool]:
        yield from self._scanner.spaces()
        if (yield from self._scanner.peek()) == "{":
            self.whole = yield from self._scanner.json(self._write)
        return True

    def _object(self) -> Reading[bool]:
        scanner, early = self._scanner, None  # arguments that come before the name
        more = yield from literal(scanner, "{")
        while more:
            key = _parsed((yield from self._json()))
            if not (self.begun or key in MEMBERS) or not (yield from literal(scanner, ":")):
                return False
            yield from scanner.spaces()
            if key in _ARGUMENTS and self._name and not self.begun and (yield from scanner.peek()) == "{":
                yield from self._json_arguments()
            elif not (text := (yield from self._json())):
                return False
            elif self.begun:
                pass
            elif key == "name" and not self._accept_name(_parsed(text)):
                return False
            elif key in _ARGUMENTS:
                early = inner if isinstance(inner := _parsed(text), str) else text  # some encode them twice
                if not early.startswith("{"):
                    return False
            if early and self._name and not self.begun:
                self._write(early)
                self.whole = True
            more = yield from literal(scanner, ",")
        return (self.begun if self._format.bare else bool(self._name)) and (yield from literal(scanner, "}"))

    def _accept_name(self, name: Any) -> bool:
        """A marked call may name a tool that does not exist: the caller can then tell the model so."""
        if isinstance(name, str) and NAME_CHARACTERS.fullmatch(name):
            self._name = name if name in self._tools.callable or not self._format.bare else ""
        return bool(self._name)

    def _json(self) -> Reading[str]:
        """The text of a whole value, or none."""
        parts: list[str] = []
        yield from self._scanner.spaces()
        return "".join(parts) if (yield from self._scanner.json(parts.append)) else ""

    def _pairs(self) -> Reading[bool]:
        scanner = self._scanner
        before, _, after, *flagged, _, closing = split(self._format.pair or "")
        first, *others = _words(before)
        key_end, *after_key = _words(after)
        padding = after[len(after.rstrip()) :]  # comes before a value, and is no part of it
        while True:
            yield from scanner.spaces()
            if not (yield from scanner.take(first)):
                return True
            parts: list[str] = []
            if not (
                (yield from literal(scanner, " ".join(others)))
                and (yield from scanner.until([key_end], parts.append))
                and (yield from literal(scanner, " ".join(after_key)))
            ):
                return False
            key = "".join(parts).strip()
            types = self._types(key)
            if flagged:
                types = {"string"} if (yield from scanner.word(_WORD)) == "true" else {None}
                if not (yield from literal(scanner, flagged[1])):
                    return False
            yield from scanner.take(padding)
            self._write(f"{', ' if self.begun else '{'}{to_json(key)}: ")
            if not (yield from self._value((closing.rstrip(), closing.strip()), types)):
                return False

    def _types(self, key: str) -> set[str | None]:
        """The types that the schema gives an argument. None stands for any."""
        schema = self._tools.callable.get(self._name, {})
        types = (one.get("type") for one in alternatives(properties(schema).get(key), schema))
        return {kind if isinstance(kind, str) else None for kind in types}

    def _value(self, closings: tuple[str, str], types: set[str | None]) -> Reading[bool]:
        """Text is passed on as it comes. Anything else is JSON if it parses as one of the types."""
        if types == {"string"}:
            self._write('"')
            if closed := (yield from self._scanner.until(closings, lambda s: self._write(to_json(s)[1:-1]))):
                self._write('"')
            return bool(closed)
        parts: list[str] = []
        closed = yield from self._scanner.until(closings, parts.append)
        value = _parsed(text := "".join(parts))
        kinds = {type_of(value), "number" if type(value) is int else None, None}
        as_json = value is not _BROKEN and (
            "string" not in types or (not isinstance(value, str) and kinds & types)
        )
        self._write(text.strip() if as_json else to_json(text))
        return bool(closed)


def literal(scanner: Scanner, text: str) -> Reading[bool]:
    """Read a format's fixed text, with any white space between its words."""
    for word in _words(text):
        yield from scanner.spaces()
        if not (yield from scanner.take(word, or_cut=True)):
            return False
    return True


@cache
def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"<?[^<\s]+", text))


_BROKEN = object()


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, as JSON does
    except ValueError, RecursionError:
        return _BROKEN
