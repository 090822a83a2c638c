"""Chooses the build of the core that suits this CPU."""

import logging
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from kp.errors import KpError


def _module(isa: str) -> str:
    checked = "_checked" if os.environ.get("KP_CHECKED") == "1" else ""
    return f"kp._kernels_{isa.replace('-', '_')}{checked}"


@cache
def supported() -> list[str]:
    """The instruction sets that this CPU has, best first."""
    if not find_spec("kp._kernels_portable"):
        raise KpError("kp's core is not built; run `python setup.py build_ext --inplace`.")
    return list(import_module("kp._kernels_portable").runnable())


@cache
def is_built(isa: str) -> bool:
    return find_spec(_module(isa)) is not None


@cache
def _fault(isa: str) -> str | None:
    """Why a build that this CPU should run is not to be used."""
    portable = import_module("kp._kernels_portable")
    if not is_built(isa):
        return "it is not built (name a newer compiler in CC, and build again)"
    if core(isa).SOURCES != portable.SOURCES:  # as when another compiler built it, which this one cannot
        return "it and the portable build are of different sources (build both again, with the same CC)"
    if isa == "amx" and not portable.may_use_amx():
        return "Linux refused this process the tile registers, which takes version 5.16 or later"
    if isa != "portable":
        actual, expected = (np.frombuffer(one.sample_products(), np.float32) for one in (core(isa), portable))
        if not np.allclose(actual, expected, rtol=5e-4, atol=0.02):  # the least wrong term would add 1
            return "its products differ from the portable ones: the compiler, the CPU or kp is at fault"
    return None


@cache
def available() -> list[str]:
    """Those of them that are built, from the best one that works.

    A better one that is not built is named here, since pip hides what the build says.
    """
    isas = [*supported()]
    while isas[1:] and (fault := _fault(isas[0])):
        if not os.environ.get("KP_ISA"):  # as in workers, whose front end has said it
            logging.getLogger("kp").warning("kp: not using %s: %s.", isas[0], fault)
        del isas[0]
    return [*filter(is_built, isas)]


def chosen() -> str:
    isa = os.environ.get("KP_ISA") or available()[0]
    if fault := _fault(isa) if isa in supported() else "this CPU has no path of that name":
        raise KpError(f"KP_ISA is {isa!r}, but {fault}; unset it or use {', '.join(available())}.")
    return isa


def core(isa: str | None = None) -> Any:
    """The compiled module, kp/_kernels.pyx."""
    return import_module(_module(isa or chosen()))
