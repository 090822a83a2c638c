"""A program: the ops that one worker runs for a step, over logical tensors.

Layers emit ops once, at load. Every worker of a host emits the same ops in the same order, some of them
over nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from kp.ops import (
    Block,
    Buffer,
    Cache,
    Format,
    Home,
    Only,
    Op,
    Rotary,
    Routing,
    Rows,
    Stage,
    Table,
    Tensor,
    Weight,
)
from kp.plan import Shard
from kp.request import MAX_LOGPROBS


@dataclass
class Program:
    shard: Shard
    format: Format  # a 4-bit one applies to some matrices, and leaves the others in int8
    trained: Callable[[str], bool] = lambda tensor: False  # which, in trained4
    ops: list[Op] = field(default_factory=list)
    results: dict[str, Tensor] = field(default_factory=dict)  # what is read after the step
    residuals: dict[Tensor, Tensor] = field(default_factory=dict)  # what each partial sum is bound for
    _angles: dict[tuple[Rotary, Rows], Tensor] = field(default_factory=dict)
    _balances: dict[Buffer, Block] = field(default_factory=dict)
    _chosen: Tensor | None = None  # by the last `select`
    _started: set[Buffer] = field(default_factory=set)  # partial sums that hold something

    def new(self, width: int, rows: Rows, home: Home = Home.LOCAL, per_row: int = 1) -> Tensor:
        return Tensor(Buffer(width, rows, home, per_row), width)

    def emit(
        self, kind: str, label: str, out: Tensor, only: Only = Only.ALL, host_wide: bool = False, **reads: Any
    ) -> Tensor:
        if "weight" in reads and (balance := self._balances.get(reads["x"].buffer)):
            reads["weight"] = replace(reads["weight"], balance=balance)
        self.ops.append(Op(kind, label, out.buffer.rows, {"out": out}, reads, only, host_wide))
        return out

    def embed(self, table: Block, factor: float) -> Tensor:
        out = self.new(len(table.columns), Rows.TOKENS, Home.HOST)
        return self.emit("embed", "embed", out, host_wide=True, table=Table(table), factor=factor)

    def embed_following(self) -> Tensor:
        """The same for the token that follows each row, which the step may just have drawn."""
        first = self.ops[0]
        out = self.new(first.out.width, Rows.TOKENS, Home.HOST)
        return self.emit("embed", "embed", out, host_wide=True, **first.reads, drawn=self.results["tokens"])

    def normalise(self, x: Tensor, gain: Block, epsilon: float, out: Tensor, by_source: bool = False) -> None:
        """RMS norm into floats of the host's. `by_source` reads the rows that Chunk.state names."""
        self.emit(
            "normalise", "norm", out, host_wide=True, x=x, gain=gain, epsilon=epsilon, by_source=by_source
        )

    @contextmanager
    def staged(self, stage: Stage) -> Iterator[None]:
        start = len(self.ops)
        if stage is Stage.BOTH:  # a draft step starts here, with rows of its own
            self._angles.clear()
        yield
        for op in self.ops[start:]:
            op.stage = stage

    def norm(self, x: Tensor, gain: Block, epsilon: float) -> Tensor:
        """RMS norm, as the input of products. What the host shares is normalised once, for all."""
        out = self.new(x.width, x.buffer.rows, x.buffer.home)
        return self.emit(
            "norm", "norm", out, host_wide=x.buffer.home is Home.HOST, x=x, gain=gain, epsilon=epsilon
        )

    def balance(self, x: Tensor, by: Block) -> None:
        """Even out x, the norm just emitted, before it is rounded to integers.

        A trained matrix has small columns where its input has outliers. Those inputs are scaled down
        through the norm's gain, and the columns of every matrix that reads x are scaled up to match.
        """
        if self.format_of([by]) == "int8":
            assert self.ops[-1].out is x
            self.ops[-1].reads["balance"] = self._balances[x.buffer] = by

    def outputs_of(self, x: Tensor) -> Tensor:
        """The rows of x whose logits are wanted."""
        out = self.new(x.width, Rows.OUTPUTS, x.buffer.home)
        return self.emit("copy", "copy", out, host_wide=x.buffer.home is Home.HOST, x=x, from_tokens=True)

    def copy(self, x: Tensor, out: Tensor, only: Only) -> None:
        self.emit("copy", "copy", out, only, x=x, from_tokens=False)

    def weight(self, matrices: Sequence[Sequence[Block]], format: Format | None = None) -> Weight:
        sizes = [(sum(b.size[0] for b in blocks), blocks[0].size[1] if blocks else 0) for blocks in matrices]
        format = format or self.format_of([block for blocks in matrices for block in blocks])
        return Weight(format, sizes, matrices.__getitem__)

    def format_of(self, blocks: Sequence[Block], bulk: bool = False) -> Format:
        """`bulk` marks the matrices that hold most of a model's bytes, and that bear rounding best."""
        if self.format == "trained4":
            kept = blocks and all(self.trained(block.tensor) and not block.transposed for block in blocks)
            return "trained4" if kept else "int8"
        return "int8" if self.format == "int4" and not bulk else self.format

    def linear(self, label: str, x: Tensor, blocks: Sequence[Block]) -> Tensor:
        """x times the stacked blocks, for this worker alone."""
        weight = self.weight([blocks])
        out = self.new(weight.sizes[0][0], x.buffer.rows)
        return self.emit("matmul", label, out, x=x, weight=weight, finish="store", factor=1.0)

    def host_linear(
        self,
        label: str,
        x: Tensor,
        blocks: Sequence[Block],
        factor: float = 1.0,
        format: Format | None = None,
    ) -> Tensor:
        """x times the stacked blocks, for all workers. Each holds and computes some of the outputs."""
        out = self.new(sum(len(block.rows) for block in blocks), x.buffer.rows, Home.HOST)
        part = self.shard.share(out.width, unit=16)  # a cache line of results
        held, passed = [], 0
        for block in blocks:
            held.append(block.take_rows(max(part.start - passed, 0), max(part.stop - passed, 0)))
            passed += len(block.rows)
        weight = self.weight([held], format)
        mine = out.columns(part.start, part.stop)
        self.emit("matmul", label, mine, x=x, weight=weight, finish="store", factor=factor)
        return out

    def per_head(self, label: str, x: Tensor, weight: Weight, out: Tensor, only: Only) -> None:
        self.emit("matmul", label, out, only, x=x, weight=weight, finish="store", factor=1.0)

    def partial(self, residual: Tensor) -> Tensor:
        """Where this worker adds its part of a sum, until `reduce`. A lone one adds to the residual."""
        total = self.new(residual.width, residual.buffer.rows, Home.EXPORTED)
        if self.shard.workers == 1:
            total = residual
            self._started.add(total.buffer)
        self.residuals[total] = residual
        return total

    def add_product(
        self,
        label: str,
        x: Tensor,
        weight: Weight,
        total: Tensor,
        factor: float,
        choices: Tensor | None = None,
        only: Only = Only.ALL,
    ) -> None:
        """total += factor * x times the matrix, or times each chosen expert's and its gate.

        Of visitors, only those that chose one of this worker's experts are written.
        """
        clear = total.buffer not in self._started or total.buffer.visitors
        self._started.add(total.buffer)
        self.emit(
            "matmul",
            label,
            total,
            only,
            x=x,
            weight=weight,
            finish="add",
            factor=factor,
            choices=choices,
            clear=clear,
        )

    def reduce(self, total: Tensor, residual: Tensor) -> None:
        if total is not residual and total.buffer in self._started:
            self.emit("reduce", "reduce", residual, host_wide=True, parts=total)

    def gated(
        self, label: str, x: Tensor, weight: Weight, choices: Tensor | None = None, only: Only = Only.ALL
    ) -> Tensor:
        """silu(x G') * (x U'), as the input of a product. The weight's matrices are pairs G, U."""
        widths = [outputs for outputs, _ in weight.sizes[::2] if outputs] or [0]
        per_row = min(choices.width // 2, len(widths)) if choices else 1
        out = Tensor(Buffer(max(widths), x.buffer.rows, Home.LOCAL, per_row, only is Only.LATE), max(widths))
        return self.emit(
            "matmul", label, out, only, x=x, weight=weight, finish="gated", factor=1.0, choices=choices
        )

    def route(self, logits: Tensor, routing: Routing, router: str = "") -> Tensor:
        """Each row's choices among the copies of the router's experts, then their gates."""
        out = self.new(2 * routing.top_k, logits.buffer.rows)
        settings = {name: value for name, value in vars(routing).items() if name != "top_k"}
        copies = self.shard.copies(router, logits.width)
        return self.emit("route", "route", out, logits=logits, router=router, copies=copies, **settings)

    def angles(self, rotary: Rotary, rows: Rows) -> Tensor:
        if (rotary, rows) not in self._angles:
            out = self.new(2 * len(rotary.frequencies), rows)
            self._angles[rotary, rows] = self.emit("angles", "angles", out, **vars(rotary))
        return self._angles[rotary, rows]

    def store(
        self,
        cache: Cache,
        keys: Tensor,
        values: Tensor | None,
        rotary: Rotary,
        gain: Block | None = None,
        epsilon: float = 0.0,
        bias: Block | None = None,
        value_bias: Block | None = None,
    ) -> None:
        """Add the biases, normalise each key if there is a gain, rotate its end, and write the cache.

        A latent's norm leaves out its rotary end.
        """
        angles = self.angles(rotary, Rows.TOKENS)
        reads = {"keys": keys, "values": values, "angles": angles, "gain": gain, "epsilon": epsilon}
        reads |= {"bias": bias, "value_bias": value_bias}
        self.ops.append(
            Op("store", "cache", Rows.TOKENS, {"cache": cache}, reads, host_wide=cache.home is Home.HOST)
        )

    def attend(
        self,
        cache: Cache,
        queries: Tensor,
        out: Tensor,
        rotary: Rotary,
        scale: float,
        only: Only = Only.ALL,
        maps: tuple[Weight, Weight] | None = None,
        gain: Block | None = None,
        epsilon: float = 0.0,
        bias: Block | None = None,
        chosen: Tensor | None = None,
    ) -> None:
        """Treat each query as `store` does a key, and attend. `maps` expand latents to keys and values.

        With `chosen` from `select`, the expanded form takes only the rows that attend to all that they see.
        The absorbed form takes the others, and should be emitted for all rows.
        """
        self.emit(
            "attend",
            "attention",
            out,
            only,
            host_wide=out.buffer.home is Home.HOST,
            cache=cache,
            queries=queries,
            angles=self.angles(rotary, out.buffer.rows),
            scale=scale,
            maps=maps,
            gain=gain,
            epsilon=epsilon,
            bias=bias,
            top_k=chosen.width if chosen else 0,
            chosen=None if maps else chosen,
        )

    def index(
        self, keys: Tensor, gain: Block, bias: Block, epsilon: float, rotary: Rotary, paired: bool
    ) -> Cache:
        """An indexer's cache: the keys under a layer norm, their start rotated in halves or `paired`."""
        cache = Cache(1, keys.width, 0, Home.HOST, index=True)
        reads = {"keys": keys, "gain": gain, "bias": bias, "epsilon": epsilon, "paired": paired}
        reads["angles"] = self.angles(rotary, Rows.TOKENS)
        self.ops.append(Op("index", "cache", Rows.TOKENS, {"cache": cache}, reads, host_wide=True))
        return cache

    def select(
        self, cache: Cache, queries: Tensor, weights: Tensor, rotary: Rotary, paired: bool, top_k: int
    ) -> Tensor:
        """The top_k positions that each row sees, by the weighted sum over heads of relu(query . key)."""
        rows = queries.buffer.rows
        self._chosen = self.emit(
            "select",
            "indexer",
            self.new(top_k, rows, Home.HOST),
            host_wide=True,
            cache=cache,
            queries=queries,
            weights=weights,
            angles=self.angles(rotary, rows),
            paired=paired,
        )
        return self._chosen

    def selected(self, rows: Rows) -> Tensor:
        """What the last `select` chose, for a layer that has no indexer."""
        assert self._chosen
        return self._chosen if self._chosen.buffer.rows is rows else self.outputs_of(self._chosen)

    def sample(self, logits: Tensor) -> None:
        """The results: logits, and each row's token with the likeliest ones, and their logprobs."""
        drawn = {name: self.new(1 + MAX_LOGPROBS, Rows.OUTPUTS, Home.HOST) for name in ("tokens", "logprobs")}
        self.ops.append(Op("sample", "sample", Rows.OUTPUTS, {**drawn}, {"logits": logits}, host_wide=True))
        self.results = {"logits": logits, **drawn}

    def sample_again(self, x: Tensor) -> None:
        """The head and the draw on other rows, with the same weights and into the same results."""
        index = next(index for index, op in enumerate(self.ops) if op.kind == "sample")
        head, draw = self.ops[index - 1 : index + 1]
        self.ops += [replace(head, reads=head.reads | {"x": x}), replace(draw)]
