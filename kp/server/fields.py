"""Reads a request's JSON objects, so that every mistake is named by its path."""

import difflib
import functools
import logging
import reprlib
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, overload

from kp.errors import KpError
from kp.server.wire import dumps

_NOUNS: dict[type, str] = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_MOST_UNKNOWN = 32  # fields of one object that are examined, since comparing spellings is slow


class Fields:
    """One object. A null field counts as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise KpError(f"{path or 'the body'} is {reprlib.repr(value)}; give a JSON object.")
        self._values = {name: item for name, item in value.items() if item is not None}
        self._prefix = path and f"{path}."
        self._known: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._values)

    def raw(self, name: str) -> Any:
        """A value that the caller or the library will check."""
        self._known.add(name)
        return self._values.get(name)

    def was_read(self, name: str) -> bool:
        return name in self._known

    def present(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := self.raw(name)) is not None}

    @overload
    def get[T](self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def get[T](self, name: str, kind: type[T], default: T) -> T: ...
    def get[T](self, name: str, kind: type[T], default: T | None = None) -> T | None:
        return default if self.raw(name) is None else self.need(name, kind)

    def need[T](self, name: str, kind: type[T]) -> T:
        if type(value := self.raw(name)) is not kind:
            raise self.wrong(name, f"give {_NOUNS[kind]}")
        return value

    def count(self, name: str, low: int, high: int | None = None) -> int | None:
        value = self.get(name, int)
        if value is not None and not low <= value <= (high or value):
            raise self.wrong(name, f"give {low} to {high}" if high else f"give at least {low}")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value = default if self.raw(name) is None else self.raw(name)
        if not isinstance(value, str) or value not in choices:
            raise self.wrong(name, f"kp supports {', '.join(choices)}")
        return value

    def child(self, name: str) -> Fields:
        return Fields(self.get(name, dict, {}), self._prefix + name)

    def children(self, name: str) -> list[Fields]:
        items = enumerate(self.get(name, list, []))
        return [Fields(item, f"{self._prefix}{name}[{index}]") for index, item in items]

    def parts(self, name: str) -> list[Fields]:
        """Content, in which a string stands for one text part."""
        if isinstance(text := self.raw(name), str):
            return [Fields({"type": "text", "text": text}, self._prefix + name)]
        return self.children(name)

    def wrong(self, name: str, remedy: str) -> KpError:
        value = reprlib.repr(self._values[name]) if name in self._values else "missing"
        return KpError(f"{self._prefix}{name} is {value}; {remedy}.")

    def refuse(self, unsupported: Mapping[str, Any]) -> None:
        """Each of these options is accepted only when empty, or at the value given, which changes nothing."""
        for name, neutral in unsupported.items():
            if self.raw(name) not in (None, neutral, "", [], {}):
                other = "" if neutral is None else f", or give {dumps(neutral)}"
                raise self.wrong(name, f"kp does not support that, so leave it out{other}")

    def finish(self, harmless: Collection[str]) -> None:
        """Of the fields that nothing has read, refuse those that misspell an option, and log the others."""
        unknown = (name for name in self._values if name not in self._known and name not in harmless)
        for name in islice(unknown, _MOST_UNKNOWN):
            if meant := difflib.get_close_matches(name[:64].lower(), self._known, 1, 0.85):
                raise KpError(f"{self._prefix}{name} is not an option; write {meant[0]}.")
            _log_unknown(self._prefix + name[:64])


@functools.lru_cache(1024)
def _log_unknown(name: str) -> None:
    logging.getLogger("kp").warning("kp: ignoring the unknown request field %r.", name)
