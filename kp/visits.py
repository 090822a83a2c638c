"""The ops that take a layer's rows to the hosts that hold their experts, and bring the sums back."""

from typing import Any

from kp.ops import INTEGER_FORMATS, Buffer, Format, Home, Only, Op, Tensor
from kp.plan import Copies
from kp.program import Program


class Visits:
    """A row goes once to each host that holds one of its choices, and comes back summed.

    Its own host treats it as the others do, rounding included, so its result does not depend on which
    host that is. From a post to its wait, the courier owns the buffers that the two name.
    """

    def __init__(
        self, p: Program, x: Tensor, choices: Tensor, copies: Copies, expert_width: int, format: Format
    ) -> None:
        """Send the rows off."""
        self._p, self._rows, self._experts = p, x.buffer.rows, {"copies": copies, "width": expert_width}
        hosts, width = p.shard.spread.hosts, choices.width + x.width
        self._format: Format = "bf16" if format in INTEGER_FORMATS else "fp32"  # of the sums that travel
        words = -(-x.width // 2) if self._format == "bf16" else x.width
        farthest = min(hosts - 1, choices.width // 2)  # the other hosts that one row may visit
        self._inbox, self._replies = (self._of_visitors(size, Home.HOST) for size in (width, words))
        outbox, self._returns = (p.new(size, self._rows, Home.HOST, farthest) for size in (width, words))
        self._places = p.new(hosts, self._rows, Home.HOST)  # of a row's message to each host, or -1
        self._sent = {"outbox": outbox, "counts": p.new(hosts, self._rows, Home.HOST, per_row=0)}
        # Of the visitors:
        self.choices, self.x = (
            self._inbox.columns(0, choices.width),
            self._inbox.columns(choices.width, width),
        )
        self.sums = self._of_visitors(x.width, Home.EXPORTED)

        writes = {"inbox": self._inbox, "places": self._places, **self._sent}
        self._emit("dispatch", Only.ALL, writes, x=x, choices=choices, copies=copies, format=format)
        self._emit("post", Only.VISITORS, {"inbox": self._inbox}, **self._sent)

    def arrive(self) -> None:
        """Wait for the late visitors."""
        self._emit("wait", Only.VISITORS, {"inbox": self._inbox}, **self._sent)

    def send_back(self) -> None:
        """Once the late visitors' sums are written."""
        self._reply(Only.LATE)
        self._emit("post", Only.VISITORS, {"inbox": self._returns}, outbox=self._replies)

    def combine(self, total: Tensor) -> None:
        """Once the early ones' are too: add every host's sums to the residual, in the order of the hosts."""
        self._reply(Only.EARLY)
        self._emit("wait", Only.VISITORS, {"inbox": self._returns}, outbox=self._replies)
        reads = {"replies": self._replies, "returns": self._returns, "places": self._places}
        self._emit("combine", Only.ALL, {"out": self._p.residuals[total]}, **reads, format=self._format)

    def _reply(self, only: Only) -> None:
        reads = {"parts": self.sums, "choices": self.choices, **self._experts}
        self._emit("reply", only, {"out": self._replies}, **reads, format=self._format)

    def _of_visitors(self, width: int, home: Home) -> Tensor:
        return Tensor(Buffer(width, self._rows, home, visitors=True), width)

    def _emit(self, kind: str, only: Only, writes: dict[str, Any], **reads: Any) -> None:
        label = "other hosts" if kind in ("post", "wait") else kind
        self._p.ops.append(Op(kind, label, self._rows, writes, reads, only, host_wide=True))
