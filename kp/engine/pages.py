"""Who holds which cache pages, and which finished pages a later prompt may reuse. No tensors."""

from collections import OrderedDict
from itertools import count

Key = tuple[int, bytes]  # the identity of the prefix before a page, and the page's tokens


class PagePool:
    """A finished page is found by its whole prefix, exactly: nothing is hashed down to fewer bits."""

    ROOTS = (0, -1)  # identities of the empty prefix, for two kinds of request that share no pages

    def __init__(self, pages: int) -> None:
        self._holders = [0] * pages
        self._free = list(reversed(range(pages)))
        # Finished and unheld, least recently used first. A dict would search past all that it has evicted.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._finished: dict[Key, tuple[int, int]] = {}  # -> page, identity of the prefix that it ends
        self._keys: dict[int, Key] = {}
        self._identities = count(1)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def reusable(self) -> int:
        return len(self._idle)

    def allocate(self) -> int:
        """An unused page, or else the finished one that has waited longest. The caller checks `available`."""
        if not self._free:
            self.forget(next(iter(self._idle)))
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def find(self, prefix: int, tokens: bytes) -> tuple[int, int] | None:
        """The finished page that follows this prefix, and the longer prefix's identity."""
        return self._finished.get((prefix, tokens))

    def reuse(self, prefix: int, tokens: bytes) -> tuple[int, int] | None:
        """Hold what `find` finds."""
        if found := self.find(prefix, tokens):
            self._holders[found[0]] += 1
            self._idle.pop(found[0], None)
        return found

    def finish(self, page: int, prefix: int, tokens: bytes) -> int:
        """Offer a full page for reuse, unless its equal is on offer. Returns the longer prefix's identity."""
        key = prefix, tokens
        if key not in self._finished:
            self._finished[key] = page, next(self._identities)
            self._keys[page] = key
        return self._finished[key][1]

    def forget(self, page: int) -> None:
        """Withdraw a page from reuse."""
        if page in self._keys:
            del self._finished[self._keys.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._keys:
            self._idle[page] = None
        else:
            self._free.append(page)
