"""Splits what a model writes into reasoning, text and tool calls, as it comes."""

import secrets
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from kp.request import ToolCallDelta
from kp.text.calls import CallReader, literal
from kp.text.filters import Trimmed, UntilStop
from kp.text.formats import END_THINK, QWEN, THINK, CallFormat
from kp.text.scanner import Reading, Scanner
from kp.text.tools import Tools

# Where the prompt leaves the model: within its reasoning, past it, or free to begin some.
Reasoning = Literal["open", "closed", "possible"]


@dataclass(frozen=True)
class Syntax:
    """What to look for in an answer. By default, nothing."""

    reasoning: Reasoning | None = None
    tools: Tools | None = None
    format: CallFormat = QWEN
    structured: bool = False  # the text obeys a schema, so holds no calls
    verbatim: bool = False  # it obeys a pattern or continues a text, so even its leading white space counts

    @property
    def parallel(self) -> bool:
        return bool(self.tools and self.tools.parallel and self.format.separator is not None)


class Parser:
    """What it finds is added to three lists, and never taken back. Stop strings apply to the text alone."""

    def __init__(self, syntax: Syntax, stop: tuple[str, ...] = ()) -> None:
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.deltas: list[ToolCallDelta] = []
        self.thinking = syntax.reasoning == "open"
        self.done = False  # nothing more will be read
        self.cut = False  # some call's arguments broke off
        self._syntax = syntax
        self._calls = 0
        self._scanner = Scanner()
        self._out = UntilStop(stop, self.text.append)
        self._trimmed = Trimmed(self._out)  # white space around calls is no part of the text
        self._reading = self._read()

    @property
    def stop_string(self) -> str | None:
        return self._out.stopped

    def push(self, text: str, last: bool = False) -> None:
        if not self.done:
            self._scanner.feed(text, last)
            self.done = next(self._reading, True) or bool(self._out.stopped)

    def _read(self) -> Reading[None]:
        syntax, scanner = self._syntax, self._scanner
        say = self._trimmed if syntax.tools else self._out
        space = ""
        if syntax.reasoning in ("open", "possible"):
            space = yield from scanner.spaces()
            self.thinking |= yield from scanner.take(THINK)
        if thought := self.thinking:
            yield from scanner.spaces()
            self.thinking = not (yield from scanner.until([END_THINK], Trimmed(self.reasoning.append)))
        else:
            say(space)
        if (thought or syntax.reasoning == "closed") and not syntax.verbatim:
            yield from scanner.spaces()
        if syntax.tools:
            yield from self._text_and_calls(syntax.tools)
        else:
            yield from scanner.until((), say)
        if not self._calls:
            self._trimmed.flush()
        self._out.flush()

    def _text_and_calls(self, tools: Tools) -> Reading[None]:
        scanner, format, say = self._scanner, self._syntax.format, self._trimmed
        openings = format.openings
        if format.bare or self._syntax.structured:  # calls come first, or not at all
            say((yield from scanner.spaces()))
            for opening in sorted(openings, key=len, reverse=True):
                if (yield from scanner.take(opening)):
                    yield from self._run_of_calls(tools, opening)
                    break
            openings = ()
        while (self._syntax.parallel or not self._calls) and (
            found := (yield from scanner.until(openings, say))
        ):
            yield from self._run_of_calls(tools, found)

    def _run_of_calls(self, tools: Tools, opening: str) -> Reading[None]:
        """What turns out not to be a call goes to the text, markers and all."""
        scanner, format = self._scanner, self._syntax.format
        scanner.record = [opening]
        more = yield from literal(scanner, format.start)
        while more:
            call = CallReader(scanner, format, tools, self._add)
            more = yield from call.read()
            if call.begun and not self._out.stopped:
                self.cut |= not call.whole
                scanner.record = []
            if not (more and self._syntax.parallel):
                break
            yield from scanner.spaces()
            scanner.record = []
            if format.closing and (yield from scanner.take(format.closing.strip())):
                yield from scanner.spaces()
                scanner.record = []
                break
            more = yield from literal(scanner, format.separator or "")
        self._trimmed("".join(scanner.record))
        scanner.record = None

    def _add(self, name: str | None, arguments: str) -> None:
        if self._out.stopped:
            return
        if name:
            self._out.flush()
            self._calls += 1
        call_id = f"call_{secrets.token_hex(12)}" if name else None
        self.deltas.append(ToolCallDelta(self._calls - 1, call_id, name, arguments))


def join_deltas(deltas: list[ToolCallDelta]) -> list[ToolCallDelta]:
    """One for each call."""
    runs = (list(run) for _, run in groupby(deltas, lambda delta: delta.index))
    return [replace(run[0], arguments="".join(delta.arguments for delta in run)) for run in runs]
