"""Tests every Arm path, and the choice among x86's, under qemu on an x86 Debian machine.

    sudo apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    .venv/bin/python scripts/emulate.py [--compiler COMMAND] [PYTEST ARGUMENTS]

The tests are tests/test_emulated.py, of which pytest alone runs a short form.
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

import cross


def arm_python(folder: Path, qemu: str, tree: Path) -> Path:
    """An aarch64 Python with the kp that cross.build left in `tree`, on the CPU that QEMU_CPU names."""
    root, python, site = cross.sysroot(), cross.arm_python(), cross.wheels()
    # OpenBLAS would choose SVE or SME itself, which costs more to emulate.
    env = {"PYTHONHOME": f"{root}/usr", "PYTHONPATH": f"{tree}:{site}", "OPENBLAS_CORETYPE": "ARMV8"}
    return _launcher(folder, env, qemu, "-L", str(root), str(python))


def x86_python(folder: Path) -> Path:
    """This Python and this kp, on the CPU that QEMU_CPU names."""
    env = {"PYTHONHOME": sys.base_prefix, "PYTHONPATH": os.pathsep.join([str(cross.ROOT), *sys.path])}
    return _launcher(folder, env, "qemu-x86_64", os.path.realpath(sys.executable))


def _launcher(folder: Path, env: dict[str, str], qemu: str, *arguments: str) -> Path:
    """The guest takes it for sys.executable, so that its workers are emulated too."""
    path = folder / "python"
    settings = [f"{name}={value}" for name, value in (env | {"OPENBLAS_NUM_THREADS": "1"}).items()]
    command = shlex.join(["env", "-u", "PYTHONDONTWRITEBYTECODE", *settings, qemu])
    path.write_text(f'#!/bin/sh\nexec {command} -0 "$0" {shlex.join(arguments)} "$@"\n')
    path.chmod(0o755)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--compiler", default=cross.ARM_GCC, help="or 'clang-19 --target=aarch64-linux-gnu'")
    arguments, rest = parser.parse_known_args()
    os.environ["KP_EMULATE_WITH"] = arguments.compiler
    tests = str(cross.ROOT / "tests/test_emulated.py")
    os.execv(sys.executable, [sys.executable, "-m", "pytest", "--verbose", "--durations=0", tests, *rest])


if __name__ == "__main__":
    main()
