"""The loops of a compiled module, from llvm-objdump's listing. It reads x86-64 and aarch64."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

_BRANCH = re.compile(r"(j\w+|b|b\.\w+|[ct]bn?z) (?:.*, )?0x([0-9a-f]+)$")
_NO_WAY_ON = re.compile(r"(jmp|b|br|ret|brk|ud2)q?( |$)")

Blocks = list[int]  # basic blocks, by address


class Function:
    def __init__(self, listing: str) -> None:
        """`listing` has a line for each instruction: its address, a colon and its text."""
        lines = re.findall(r"^ *([0-9a-f]+):\s+(.*?)\s*(?:<.*|//.*|# .*)?$", listing, re.MULTILINE)
        code = {int(address, 16): " ".join(text.split()) for address, text in lines}
        following = dict(pairwise(code))
        targets = {at: int(found[2], 16) for at, text in code.items() if (found := _BRANCH.match(text))}
        ends = {at for at, text in code.items() if at in targets or _NO_WAY_ON.match(text)}
        starts = {min(code), *targets.values(), *(following.get(at) for at in ends)}
        self.code: dict[int, list[str]] = {}  # by basic block
        self.exits: dict[int, list[int]] = {}
        for at, text in code.items():
            if at in starts:
                block = at
            self.code.setdefault(block, []).append(
                re.sub(r"0x[0-9a-f]+$", ".", text) if at in targets else text
            )
            onwards = targets.get(at), None if _NO_WAY_ON.match(text) else following.get(at)
            self.exits[block] = [to for to in onwards if to is not None and to in code]

    def turns(self, counts: Callable[[str], object]) -> list[Blocks]:
        """For each loop, the way round with the most instructions that count, then the fewest in all."""
        back = set(self._back_edges())
        worth = {block: sum(map(bool, map(counts, code))) for block, code in self.code.items()}

        @cache
        def onwards(block: int, head: int) -> tuple[int, int, Blocks] | None:
            ways = [onwards(to, head) for to in self.exits[block] if (block, to) not in back]
            ways.append((0, 0, []) if (block, head) in back else None)
            if not (best := max(filter(None, ways), default=None)):
                return None
            return best[0] + worth[block], best[1] - len(self.code[block]), [block, *best[2]]

        return [way[2] for head in sorted({head for _, head in back}) if (way := onwards(head, head))]

    def _back_edges(self) -> Iterator[tuple[int, int]]:
        seen: set[int] = set()
        for first in self.code:  # jump tables lead to blocks that no branch names
            path = {} if first in seen else {first: iter(self.exits[first])}
            while path:
                seen.add(block := next(reversed(path)))
                if (to := next(path[block], None)) is None:
                    del path[block]
                elif to in path:
                    yield block, to
                elif to not in seen:
                    path[to] = iter(self.exits[to])


def functions(listing: str) -> dict[str, str]:
    """Each function's part of the listing, by name."""
    _, *parts = re.split(r"^[0-9a-f]+ <(.+)>:$", listing, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))
