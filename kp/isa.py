"""Chooses the build of the core that suits this CPU."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kp.errors import KpError


def _module(isa: str) -> str:
    checked = "_checked" if os.environ.get("KP_CHECKED") == "1" else ""
    return f"kp._kernels_{isa.replace('-', '_')}{checked}"


@cache
def available() -> list[str]:
    """The instruction sets that are built and that this CPU runs, best first."""
    if not find_spec("kp._kernels_portable"):
        raise KpError("kp's core is not built; run `python setup.py build_ext --inplace`.")
    return [isa for isa in import_module("kp._kernels_portable").runnable() if find_spec(_module(isa))]


def chosen() -> str:
    isa = os.environ.get("KP_ISA") or available()[0]
    if isa not in available():
        raise KpError(f"KP_ISA is {isa!r}, which cannot run here; unset it or use {', '.join(available())}.")
    return isa


def core(isa: str | None = None) -> Any:
    """The compiled module, kp/_kernels.pyx."""
    return import_module(_module(isa or chosen()))
