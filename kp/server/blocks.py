"""An answer as blocks of reasoning, text and tool calls, which responses and messages both write."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from kp.request import Completion, Piece
from kp.server.call import Call, new_id

Kind = Literal["reasoning", "text", "tool"]


@dataclass
class Block:
    kind: Kind
    index: int
    parts: list[str]
    call_id: str = ""
    name: str = ""
    key: str = field(default_factory=lambda: new_id(""))  # unique

    @property
    def content(self) -> str:
        """A tool call's is its arguments, as JSON."""
        return "".join(self.parts)


def blocks_of(completion: Completion) -> list[Block]:
    blocks: list[Block] = []
    if completion.reasoning:
        blocks.append(Block("reasoning", 0, [completion.reasoning]))
    if completion.text or not (blocks or completion.tool_calls):
        blocks.append(Block("text", len(blocks), [completion.text]))
    for call in completion.tool_calls:
        function = call["function"]
        blocks.append(Block("tool", len(blocks), [function["arguments"]], call["id"], function["name"]))
    return blocks


class BlocksCall(Call):
    """Has one request. Its stream has one block open at a time, the last of `_blocks`."""

    _blocks: list[Block]

    @abstractmethod
    def _begun(self) -> str:
        """The events that start a stream."""

    @abstractmethod
    def _opened(self, block: Block) -> str: ...

    @abstractmethod
    def _grown(self, block: Block, added: str) -> str: ...

    @abstractmethod
    def _closed(self, block: Block, end: Completion | None) -> str:
        """`end` is given for the last block."""

    def opening(self) -> str:
        self._blocks = []
        return self._begun()

    def events(self, index: int, piece: Piece) -> str:
        return "".join(self._events(piece))

    def _events(self, piece: Piece) -> Iterator[str]:
        if piece.reasoning:
            yield from self._add("reasoning", piece.reasoning)
        # Text beside a tool call's end came after that call; beside its start, before.
        text = piece.text
        for call in piece.tool_calls:
            if call.id and text:
                yield from self._add("text", text)
                text = ""
            yield from self._add("tool", call.arguments, call.id or "", call.name or "")
        if text or (piece.completion and not self._blocks):
            yield from self._add("text", text)
        if piece.completion:
            yield self._closed(self._blocks[-1], piece.completion)

    def _add(self, kind: Kind, added: str, call_id: str = "", name: str = "") -> Iterator[str]:
        blocks = self._blocks
        if call_id or not blocks or blocks[-1].kind != kind:
            if blocks:
                yield self._closed(blocks[-1], None)
            blocks.append(Block(kind, len(blocks), [], call_id, name))
            yield self._opened(blocks[-1])
        if added:
            blocks[-1].parts.append(added)
            yield self._grown(blocks[-1], added)
