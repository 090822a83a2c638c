"""Builds each instruction set, and rates its innermost product loops on llvm-mca's models of cores.

A loop's share is the cycles that its multiplications alone would take, over the cycles that it takes.
Operands are in L1, and it prefetches no next panel. docs/cpus.md says more.
"""

import argparse
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import cross
from disassembly import Blocks, Function, functions

from kp import KpError

# Cores that would choose each path. LLVM has no model of one with SME.
CORES = {
    "aarch64": {
        "neon": ["tsv110", "neoverse-n1"],
        "neon-i8mm": ["neoverse-n2", "neoverse-v2"],
        "sve256": ["neoverse-v1"],
        "sve512": ["a64fx"],
        "sme": [],
        "sve512-sme": [],
    },
    "x86_64": {
        "avx2": ["znver3"],
        "avx-vnni": ["alderlake"],
        "avx512": ["icelake-server"],
        "avx512-bf16": ["znver4"],
        "amx": ["sapphirerapids"],
    },
}
BYTES = re.compile(r"u?sdot|({vex} )?vpdpbusd|vpmaddubsw")
FLOATS = re.compile(r"fmla|fmad|bfdot|vfmadd|vdpbf16ps")
UNIT_BYTES, UNIT_FLOATS = re.compile("usmmla|sumopa|tdpbsud"), re.compile("bfmmla|bfmopa|tdpbf16ps")
UNMODELLED = re.compile(r"\w+mopa|tdp")  # llvm-mca gives AMX's instructions a placeholder's costs
PREFETCH = re.compile("prfm|prfum|prefetch")
VECTOR = re.compile(r"%[xyz]mm|\b[bhsdqvz]\d+\b")
RUNS = 4  # turns of an int8 tile's loop under one scale
TURNS = 100


class Found(NamedTuple):
    name: str
    code: list[str]  # one turn
    products: list[str]
    spills: list[str]


class Tiles:
    """A function's loops that multiply, each as the blocks of one turn. Each shape of tile has its own."""

    def __init__(self, listing: str, multiplies: re.Pattern[str]) -> None:
        self._function, self._multiplies = Function(listing), multiplies
        frame = r"|\bx29\b|%rbp" if re.search(r"mov\w*\s+(%rsp, %rbp|x29, sp)", listing) else ""
        self._spills = re.compile(rf"\bsp\b|%rsp{frame}|^st[rp1u]")  # no tile's loop has a result to store
        turns = filter(self._count, self._function.turns(multiplies.match))
        self._turns = sorted(turns, key=lambda turn: len(self._code(turn)))
        self.innermost = [turn for turn in self._turns if self._around(turn)[0] is turn]

    def full(self) -> Blocks:
        return max(self.innermost, key=self._count)

    def one_row(self) -> Blocks:
        """Tiles of few rows prefetch each line of weights, and this one multiplies it least."""

        def lines(turn: Blocks) -> int:
            return sum(map(bool, map(PREFETCH.match, self._code(turn))))

        return max(self.innermost, key=lambda turn: (lines(turn) / self._count(turn), lines(turn)))

    def with_scaling(self, inner: Blocks) -> Blocks:
        """A turn of the next loop out."""
        outer = self._around(inner)[1]
        first = next(i for i, block in enumerate(outer) if block in inner)
        return outer[:first] + RUNS * inner + [block for block in outer[first:] if block not in inner]

    def found(self, name: str, turn: Blocks) -> Found:
        code = self._code(turn)
        return Found(
            name, code, [*filter(self._multiplies.match, code)], [*filter(self._spills.search, code)]
        )

    def _around(self, turn: Blocks) -> list[Blocks]:
        """The loops that share its multiplications, from the inside out."""
        return [other for other in self._turns if self._count([*{*turn} & {*other}])]

    def _count(self, turn: Blocks) -> int:
        return sum(map(bool, map(self._multiplies.match, self._code(turn))))

    def _code(self, turn: Blocks) -> list[str]:
        return [text for block in turn for text in self._function.code[block]]


def find_loops(listing: str) -> Iterator[Found]:
    parts = functions(listing)

    def tiles(name: str, multiplies: re.Pattern[str]) -> Tiles | None:
        listings = (text for symbol, text in parts.items() if re.search(name, symbol))
        return next((found for text in listings if (found := Tiles(text, multiplies)).innermost), None)

    if not (integers := tiles("multiply_int8", BYTES)):
        raise KpError("the module has no loop of int8 products; teach this script its instructions.")
    many = tiles("multiply_signed8", BYTES) or integers  # the one for many rows, where there are two
    yield many.found("int8", many.full())
    yield many.found("int8 with scaling", many.with_scaling(many.full()))
    yield integers.found("int8, one row", integers.one_row())
    for name, function, multiplies in (
        ("bf16", "multiply_bf16", FLOATS),
        ("fp32", "multiply_fp32", FLOATS),
        ("unit int8", "unit_(int8|multiply)", UNIT_BYTES),
        ("unit bf16", "unit_(bf16|multiply)", UNIT_FLOATS),
    ):
        if others := tiles(function, multiplies):
            yield others.found(name, others.full())


def llvm(tool: str) -> str:
    """Debian and Ubuntu name them by version. Older ones lack some of the cores."""
    names = [*(f"{tool}-{version}" for version in range(30, 18, -1)), tool]
    if not (name := next(filter(shutil.which, names), None)):
        raise KpError(f"{tool} is missing; install LLVM 19 or newer (Debian: llvm-19).")
    return name


def model(code: Sequence[str], architecture: str, core: str) -> tuple[float, float]:
    """Cycles a turn: as simulated, and if only the core's pipes and its width limited it."""
    with NamedTemporaryFile("w", suffix=".s") as file:
        print(*code, sep="\n", file=file, flush=True)
        target = f"-mtriple={architecture}", f"-mcpu={core}", *["-mattr=+all"] * (architecture == "aarch64")
        report = cross.run(llvm("llvm-mca"), *target, f"-iterations={TURNS}", file.name)
    cycles, limit = re.findall(r"(?:Total Cycles|Block RThroughput): +([\d.]+)", report)
    return float(cycles) / TURNS, float(limit)


def rows(module: Path, architecture: str, isa: str, show: bool) -> Iterator[str]:
    listing = cross.run(llvm("llvm-objdump"), "--disassemble", "--no-show-raw-insn", module)
    for name, code, products, spills in find_loops(listing):
        shares = [
            f"{core} {model(products, architecture, core)[1] / model(code, architecture, core)[0]:.0%}"
            for core in CORES[architecture][isa]
            if not UNMODELLED.match(products[0])
        ]
        vectors = sum(bool(VECTOR.search(text)) for text in spills)
        counts = len(code), len(products), vectors, len(spills) - vectors
        yield f"| {isa} | {name} | {' | '.join(map(str, counts))} | {', '.join(shares) or 'no model'} |"
        if show:
            yield from (f"    {text}" for text in code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("isas", nargs="*", help="by default, all of the compiler's architecture")
    parser.add_argument("--compiler", default="gcc", help="such as 'clang-19 --target=aarch64-linux-gnu'")
    parser.add_argument("--show", action="store_true", help="print the loops too")
    arguments = parser.parse_args()
    architecture = cross.architecture(arguments.compiler)
    isas = arguments.isas or list(CORES[architecture])
    if unknown := set(isas) - set(CORES[architecture]):
        raise KpError(f"{architecture} has no {unknown.pop()}; choose from {', '.join(CORES[architecture])}.")
    folder = cross.build(arguments.compiler, isas)
    print("| Path | Loop | Instructions | Multiply | Vector spills | Scalar spills | Share of the limit |")
    print("|---|---|--:|--:|--:|--:|---|")
    for isa in isas:
        module = folder / f"kp/_kernels_{isa.replace('-', '_')}.so"
        print(*rows(module, architecture, isa, arguments.show), sep="\n", flush=True)


if __name__ == "__main__":
    try:
        main()
    except KpError as error:
        sys.exit(f"kp: {error}")
