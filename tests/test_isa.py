"""The choice among builds of the core, on CPUs and with faults that are made up here."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kp import KpError, isa
from kp.numa.health import Abilities, diagnose
from kp.numa.topology import Topology

PORTABLE = isa.core("portable")
PRODUCTS = np.frombuffer(PORTABLE.sample_products(), np.float32).reshape(9, -1)


def forget():
    for cached in (isa.supported, isa.is_built, isa.available, isa._fault):
        cached.cache_clear()


@pytest.fixture
def xeon(monkeypatch):
    """A CPU with AMX. Its builds are in this dictionary, as the products that they give."""
    builds = {
        "amx": PRODUCTS.copy(),
        "avx512": PRODUCTS.copy(),
        "avx2": PRODUCTS.copy(),
        "portable": PRODUCTS,
    }
    monkeypatch.delenv("KP_ISA", raising=False)
    monkeypatch.setattr(PORTABLE, "runnable", lambda names=tuple(builds): names)
    monkeypatch.setattr(PORTABLE, "may_use_amx", lambda: True)
    monkeypatch.setattr(isa, "find_spec", lambda module: module.split("_")[-1] in builds or None)
    monkeypatch.setattr(
        isa,
        "core",
        lambda name: SimpleNamespace(
            SOURCES=builds.get(f"{name} sources", PORTABLE.SOURCES),
            sample_products=lambda: builds[name].tobytes(),
        ),
    )
    forget()
    yield builds
    forget()


def test_every_build_that_runs_here_passes_its_self_test():
    assert [isa._fault(name) for name in isa.available()] == [None] * len(isa.available())
    assert isa.available() == [name for name in isa.supported() if isa.is_built(name)]
    assert (PRODUCTS.std(axis=1) > 10).all()


def test_the_best_is_chosen_in_silence(xeon, caplog):
    assert isa.chosen() == "amx"
    assert not caplog.text


@pytest.mark.parametrize(("format", "error"), [(0, 1), (2, np.nan), (3, 1), (8, np.inf)])
def test_one_wrong_product_steps_down_with_a_warning(xeon, caplog, format, error):
    xeon["amx"][format, 777] += error

    assert (isa.chosen(), isa.available()) == ("avx512", ["avx512", "avx2", "portable"])
    assert caplog.text.count("not using amx: its products differ") == 1


def test_a_build_left_from_older_sources_steps_down_before_it_is_run(xeon, caplog):
    xeon["amx"], xeon["amx sources"] = None, PORTABLE.SOURCES ^ 1

    assert isa.chosen() == "avx512"
    assert "not using amx: it and the portable build are of different sources" in caplog.text


def test_refused_tiles_step_down_before_any_is_touched(xeon, caplog, monkeypatch):
    monkeypatch.setattr(PORTABLE, "may_use_amx", lambda: False)
    xeon["amx"] = None

    assert isa.chosen() == "avx512"
    assert "not using amx: Linux refused" in caplog.text


@pytest.mark.parametrize(
    ("name", "cause"), [("sme", "has no path"), ("avx512", "not built"), ("avx2", "products differ")]
)
def test_an_impossible_choice_names_its_cause(xeon, monkeypatch, name, cause):
    del xeon["avx512"]
    xeon["avx2"][:] = 0
    monkeypatch.setenv("KP_ISA", name)

    with pytest.raises(KpError, match=f"KP_ISA is '{name}', but .*{cause}.*use amx"):
        isa.chosen()


def test_a_better_set_that_is_not_built_is_a_warning_and_a_finding(xeon, tmp_path, caplog):
    del xeon["amx"], xeon["avx2"]
    abilities = Abilities(True, True, isa.chosen(), isa.available(), ["amx"])
    [warning] = caplog.messages
    assert "not using amx: it is not built" in warning
    assert isa.available() == ["avx512", "portable"]

    [finding] = [found for found in diagnose(Topology.read(), abilities, tmp_path) if found.name == "isa"]

    assert "has amx" in finding.problem
    assert "newer compiler" in finding.remedy


def test_the_build_leaves_out_what_the_compiler_refuses_and_says_so(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *portable.h*|*-dumpmachine*|*-dM*) exec cc "$@";; esac\n'
        "echo 'cc: error: too old' >&2; exit 1\n"
    )
    compiler.chmod(0o755)
    script = (
        "import runpy, setuptools; setuptools.setup = lambda ext_modules, **_: "
        "print(*(module.name for module in ext_modules)); runpy.run_path('setup.py')"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KP_")}

    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=environment | {"CC": str(compiler)},
        capture_output=True,
        text=True,
        check=True,
    )

    assert done.stdout.split() == ["kp._kernels_portable"]
    for name in isa.supported()[:-1]:
        assert (
            f"leaving out {name}, which needs a newer compiler or assembler: cc: error: too old"
            in done.stderr
        )
