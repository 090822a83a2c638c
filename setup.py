"""Builds the core once for each instruction set of this architecture, in parallel.

KP_BUILD_ISAS=a,b builds only those. KP_CHECKED=1 builds them under AddressSanitizer, as separate modules.
"""

import os
import platform
import zlib
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512vnni"]
ISAS = {  # name -> (header, compiler flags)
    "x86_64": {
        "avx512-bf16": ("avx512.h", [*AVX512, "-mavx512bf16"]),
        "avx512": ("avx512.h", AVX512),
        "avx2": ("avx2.h", AVX2),
    },
    "aarch64": {"neon": ("neon.h", ["-march=armv8.2-a+dotprod"])},
}.get(platform.machine(), {}) | {"portable": ("portable.h", [])}

CHECKED = os.environ.get("KP_CHECKED") == "1"
SANITIZE = ["-fsanitize=address,bounds", "-fno-sanitize-recover=all"] if CHECKED else []
FLAGS = [
    *(["-O1", "-g1", "-DKP_CHECKED", *SANITIZE] if CHECKED else ["-O3", "-g0"]),
    "-ffp-contract=off",  # only v_fma fuses, so vector loops and their scalar tails round alike
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-wrapv",
    "-DCYTHON_INLINE=inline __attribute__((always_inline))",
    "--param=max-completely-peeled-insns=4000",  # tiles must unroll to stay in registers
    "--param=max-completely-peel-times=32",
    "-Wno-unused-command-line-argument",
]
DEPENDS = ["setup.py", *(str(path) for path in Path("kp/kernels").rglob("*.h"))]
# By which hosts tell that they run the same core.
SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path("kp/kernels").rglob("*.*"))))


def extension(isa: str, source: Path) -> Extension:
    """Each module compiles a stub that includes the one generated C file, so their objects do not collide."""
    header, flags = ISAS[isa]
    name = f"_kernels_{isa.replace('-', '_')}{'_checked' if CHECKED else ''}"
    stub = source.with_name(f"{name}.c")
    if not stub.exists():
        stub.write_text(f'#define PyInit__kernels PyInit_{name}\n#include "{source.name}"\n')
    return Extension(
        f"kp.{name}",
        [str(stub)],
        include_dirs=["kp/kernels/simd"],
        depends=[str(source), *DEPENDS],
        extra_compile_args=[*FLAGS, *flags, f'-DKP_ISA_HEADER="{header}"', f"-DKP_SOURCES={SOURCES}u"],
        extra_link_args=SANITIZE,
        libraries=["m"],
    )


[core] = cythonize(
    Extension("kp._kernels", ["kp/_kernels.pyx"], depends=[]),
    build_dir="build/cython",
    compiler_directives={"boundscheck": True, "wraparound": False},
    quiet=True,
)
chosen = os.environ.get("KP_BUILD_ISAS", ",".join(ISAS)).split(",")
setup(
    ext_modules=[extension(isa, Path(core.sources[0])) for isa in chosen],
    options={"build_ext": {"parallel": len(os.sched_getaffinity(0))}},
)
