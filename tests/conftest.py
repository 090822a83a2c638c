import functools
import os
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import network
import psutil
import pytest

os.environ.setdefault("KP_SHARED_CORES", "1")  # with the other tests
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch's large tensors take huge pages, and far fewer faults


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests run in one process, to share its fixtures. So do the files that need gigabytes."""
    for item in items:
        large = item.path.stem in ("test_accuracy", "test_memory", "test_models")
        item.add_marker(pytest.mark.xdist_group("large" if large else item.path.stem))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of one of tiny.CONFIGS. It is shared: copy it before changing it."""
    import tiny  # torch takes seconds to import, and most test files do not need it

    return functools.cache(lambda name: tiny.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def drafting(tmp_path_factory):
    """The same with a tokenizer, and with a draft layer if its family has them."""
    import tiny

    return functools.cache(lambda name: tiny.write_drafting(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def eager(monkeypatch):
    """Every request drafts a random length, whatever it may gain."""
    draw = random.Random(0)

    def choose(self, offers, batch, room):
        return [draw.randint(0, min(len(offer.chances), 7)) for offer in offers]

    monkeypatch.setattr("kp.engine.speculation.Speculation._choose", choose)
    for threshold in ("_WORTH_A_LOOK", "_HOPELESS"):
        monkeypatch.setattr(f"kp.engine.speculation.{threshold}", 0)
    monkeypatch.setenv("KP_MPIEXEC", network.MPICH)


@pytest.fixture
def python():
    """Starts a Python that imports this checkout's kp, and ends it after the test."""
    processes = []

    def start(*arguments):
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def tamper(tmp_path, monkeypatch):
    """Runs a line of Python before kp starts, in each worker or rank where a condition holds."""

    def install(condition, line):
        (tmp_path / "sitecustomize.py").write_text(f"import os, sys\nif {condition}: {line}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture
def leftovers():
    """A function that lists the children and the shared segments that this process has gained in the test."""

    def holdings():
        held = {f"process {child.pid}" for child in psutil.Process().children()}
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "memfd:kp-" in line:
                held.add("mapping " + " ".join(line.split()[4:]))
        for link in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                if "memfd:kp-" in (name := os.readlink(link)):
                    held.add(f"descriptor {link.stat().st_ino} {name}")
        return held

    before = holdings()
    return lambda: holdings() - before
