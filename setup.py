"""Builds the core, in parallel, once for each instruction set that the compiler knows of its architecture.

KP_BUILD_ISAS=a,b builds only those. KP_CHECKED=1 builds them under AddressSanitizer, as separate modules.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup


def headers(vectors: str, unit: str = "") -> list[str]:
    return [f'-DKP_ISA_HEADER="{vectors}"', *([f'-DKP_UNIT_HEADER="{unit}"'] if unit else [])]


def sve(bits: int, extensions: str = "") -> list[str]:
    return [f"-march=armv8.2-a+sve{extensions}", f"-msve-vector-bits={bits}"]


AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512vnni"]
MATRIX = "+dotprod+i8mm+bf16"
COMPILER = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
if not shutil.which(COMPILER[0]):
    sys.exit(f"kp: the C compiler {COMPILER[0]} is missing; install it (Debian: build-essential), or set CC.")
ARCHITECTURE = subprocess.check_output([*COMPILER, "-dumpmachine"], text=True).split("-")[0]
ISAS = {  # name -> compiler flags
    "x86_64": {
        "amx": [*headers("avx512.h", "amx.h"), *AVX512, "-mavx512bf16"],
        "avx512-bf16": [*headers("avx512.h"), *AVX512, "-mavx512bf16"],
        "avx512": [*headers("avx512.h"), *AVX512],
        "avx-vnni": [*headers("avx2.h"), *AVX2, "-mavxvnni"],
        "avx2": [*headers("avx2.h"), *AVX2],
    },
    "aarch64": {
        "sve512-sme": [*headers("sve.h", "sme.h"), *sve(512, MATRIX)],
        "sme": [*headers("neon.h", "sme.h"), f"-march=armv8.2-a{MATRIX}"],
        "sve512": [*headers("sve.h"), *sve(512)],
        "sve256": [*headers("sve.h", "mmla.h"), *sve(256, MATRIX)],
        "neon-i8mm": [*headers("neon.h", "mmla.h"), f"-march=armv8.2-a{MATRIX}"],
        "neon": [*headers("neon.h"), "-march=armv8.2-a+dotprod"],
    },
}.get(ARCHITECTURE, {}) | {"portable": headers("portable.h")}
# Built only by name, and loaded only by tests.
MODELS = {"amx-model": [*headers("amx_model.h", "amx.h"), *AVX2, "-Itests/kernels", "-O2", "-Wno-psabi"]}

CHECKED = os.environ.get("KP_CHECKED") == "1"
SANITIZE = ["-fsanitize=address,bounds", "-fno-sanitize-recover=all"] if CHECKED else []
UNROLL = (  # tiles must unroll to stay in registers
    ["-mllvm", "-unroll-threshold=4000"]
    if "__clang__" in subprocess.check_output([*COMPILER, "-dM", "-E", "-x", "c", os.devnull], text=True)
    else ["--param=max-completely-peeled-insns=4000", "--param=max-completely-peel-times=32"]
)
FLAGS = [
    *(["-O1", "-g1", "-DKP_CHECKED", *SANITIZE] if CHECKED else ["-O3", "-g0"]),
    "-ffp-contract=off",  # only v_fma fuses, so vector loops and their scalar tails round alike
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-wrapv",
    "-DCYTHON_INLINE=inline __attribute__((always_inline))",
    *UNROLL,
    "-Ikp/kernels/simd",
]
DEPENDS = ["setup.py", *(str(path) for path in Path("kp/kernels").rglob("*.h"))]
# By which hosts tell that they run the same core.
SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path("kp/kernels").rglob("*.*"))))


# Uses every instruction that only assembly or a flag brings in.
TRIAL = """#include "vector.h"
vi trial(vi v, const Block *b) {
    vw word = v_word(b->x);
    unit_open(), unit_multiply(b->rows, b), unit_close();
    return dot_strip((vi *)b->sums, (const vi *)b->w, word), (vi)v_dot_bf16((vf)v, v, word);
}"""


def compiles(isa: str) -> bool:
    command = [*COMPILER, *FLAGS, *ISAS[isa], "-c", "-x", "c", "-o", os.devnull, "-"]
    trial = subprocess.run(command, input=TRIAL, capture_output=True, text=True, check=False)
    if trial.returncode:
        reason = next((line for line in trial.stderr.splitlines() if "rror" in line), "")
        print(f"kp: leaving out {isa}, which needs a newer compiler or assembler: {reason}", file=sys.stderr)
    return not trial.returncode


def extension(isa: str, source: Path) -> Extension:
    """Each module compiles a stub that includes the one generated C file, so their objects do not collide."""
    name = f"_kernels_{isa.replace('-', '_')}{'_checked' if CHECKED else ''}"
    stub = source.with_name(f"{name}.c")
    if not stub.exists():
        stub.write_text(f'#define PyInit__kernels PyInit_{name}\n#include "{source.name}"\n')
    return Extension(
        f"kp.{name}",
        [str(stub)],
        depends=[str(source), *DEPENDS],
        extra_compile_args=[*FLAGS, *(ISAS | MODELS)[isa], f"-DKP_SOURCES={SOURCES}u"],
        extra_link_args=SANITIZE,
        libraries=["m"],
    )


[core] = cythonize(
    Extension("kp._kernels", ["kp/_kernels.pyx"], depends=[]),
    build_dir="build/cython",
    compiler_directives={"boundscheck": True, "wraparound": False},
    quiet=True,
)
if named := os.environ.get("KP_BUILD_ISAS"):
    chosen = named.split(",")
    if unknown := set(chosen) - {*ISAS, *MODELS}:
        sys.exit(f"kp: KP_BUILD_ISAS names {', '.join(unknown)}; {ARCHITECTURE} has {', '.join(ISAS)}.")
else:
    chosen = [isa for isa in ISAS if isa == "portable" or compiles(isa)]
setup(
    ext_modules=[extension(isa, Path(core.sources[0])) for isa in chosen],
    options={"build_ext": {"parallel": len(os.sched_getaffinity(0))}},
)
