"""Builds the core with any compiler, and gives an x86 Debian machine an aarch64 Python.

Nothing is installed: all of it lies in build/cross, which may be deleted.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from kp import KpError

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build/cross"
ARM_GCC = "aarch64-linux-gnu-gcc"
_PYTHON, _SUITE = "python3.15", "forky"  # the first Debian that has it
_DEBS = f"{_PYTHON}-minimal", f"lib{_PYTHON}-dev", "libstdc++6"
_WHEELS = "ml_dtypes", "numpy", "psutil", "pytest", "safetensors", "tokenizers"  # all that the guests import
_NEVER_IMPORTED = "/(tests?|huggingface_hub|lexers|http[^/]*2|fsspec|anyio|f2py|lib2to3)/"


def run(*command: str | Path, env: Mapping[str, str] = {}, remedy: str = "see its output above") -> str:
    """Returns what it printed, which is shown only if it fails."""
    done = subprocess.run(command, env={**os.environ, **env}, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr, sep="", file=sys.stderr)
        raise KpError(f"{Path(command[0]).name} failed with status {done.returncode}; {remedy}.")
    return done.stdout


def _release() -> str:
    return platform.freedesktop_os_release()["VERSION_CODENAME"]


@contextmanager
def _downloaded(packages: Sequence[str], suite: str, architecture: str, remedy: str) -> Iterator[list[Path]]:
    """Packages from the machine's own mirror. apt keeps its state apart, and installs nothing."""
    CACHE.mkdir(parents=True, exist_ok=True)
    listed = run("apt-get", "indextargets", "--no-release-info", "--format=$(RELEASE) $(REPO_URI)")
    mirrors = {line.split()[1] for line in listed.splitlines() if line.split()[0] == _release()}
    with TemporaryDirectory(dir=CACHE) as state:
        for folder in ("lists", "archives"):
            Path(state, folder, "partial").mkdir(parents=True)
        Path(state, "status").touch()
        Path(state, "sources.list").write_text("".join(f"deb {mirror} {suite} main\n" for mirror in mirrors))
        settings = {"Dir::Etc::SourceList": f"{state}/sources.list", "Dir::Etc::SourceParts": os.devnull}
        settings |= dict.fromkeys(("APT::Architecture", "APT::Architectures"), architecture)
        settings |= {"Dir::State": state, "Dir::State::status": f"{state}/status", "Dir::Cache": state}
        apt = ["apt-get", "--yes", *(f"-o{name}={value}" for name, value in settings.items())]
        run(*apt, "-oAcquire::Languages=none", "update", remedy=remedy)
        run(*apt, "install", "--download-only", "--no-install-recommends", *packages, remedy=remedy)
        yield list(Path(state).glob("archives/*.deb"))


def sysroot() -> Path:
    """Debian's arm64 Python, unpacked."""
    root, unfinished = CACHE / _PYTHON, CACHE / "partial"
    if not root.exists():
        remedy = f"give apt a Debian mirror that has {_SUITE}, and update debian-archive-keyring"
        with _downloaded(_DEBS, _SUITE, "arm64", remedy) as packages:
            for package in packages:
                run("dpkg-deb", "--extract", package, unfinished)
        if not (unfinished / "lib").exists():  # where /usr is merged, base-files would bring this link
            (unfinished / "lib").symlink_to("usr/lib")
        unfinished.rename(root)
    return root


def qemu_version(qemu: str | Path) -> int:
    return int(re.findall(r"version (\d+)", run(qemu, "--version"))[0])


def qemu_for_sme() -> str:
    """Before version 9, three in four sums of SME's int8 products are wrong. Backports have a newer one."""
    qemu = CACHE / "qemu/usr/bin/qemu-aarch64"
    if qemu_version("qemu-aarch64") >= 9:
        return "qemu-aarch64"
    if not qemu.exists():
        qemu.parent.mkdir(parents=True, exist_ok=True)
        remedy = "put qemu-aarch64 9 or newer on the PATH"
        with _downloaded(["qemu-user"], f"{_release()}-backports", "amd64", remedy) as packages:
            unpack = 'dpkg-deb --fsys-tarfile "$0" | tar -x --occurrence -C "$1" ./usr/bin/qemu-aarch64'
            run("sh", "-c", unpack, *packages, CACHE / "qemu")
    return str(qemu)


def arm_python() -> Path:
    return sysroot() / "usr/bin" / _PYTHON


def wheels() -> Path:
    """aarch64 builds of the versions that this Python has."""
    pins = [f"{name}=={version(name)}" for name in _WHEELS]
    site = CACHE / "site"
    stamp = site / "pins"
    if not stamp.exists() or stamp.read_text().split() != pins:
        shutil.rmtree(site, ignore_errors=True)
        tags = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_27", "_2_28")]
        target = "--only-binary=:all:", f"--python-version={arm_python().name.removeprefix('python')}", *tags
        run(sys.executable, "-m", "pip", "install", "--no-compile", f"--target={site}", *target, *pins)
        # If the versions agree, this spares the guest from compiling them ten times more slowly.
        library = sysroot() / "usr/lib" / arm_python().name
        run(sys.executable, "-m", "compileall", "-x", _NEVER_IMPORTED, site, library)
        stamp.write_text("\n".join(pins))
    return site


def architecture(compiler: str) -> str:
    return run(*shlex.split(compiler), "-dumpmachine").split("-")[0]


def build(compiler: str, isas: Sequence[str], quick: bool = False) -> Path:
    """Runs setup.py itself. Returns a folder for PYTHONPATH, whose kp is this tree's with those builds.

    A quick build unrolls nothing, and so compiles several times sooner.
    """
    folder = CACHE / "-".join(re.findall(r"\w+", compiler) + ["quick"] * quick)
    if quick:  # the last level given wins
        compiler = shlex.join(["sh", "-c", f'exec {compiler} "$@" -O1', "cc"])
    # CFLAGS replaces the flags that this Python was built with, which may be for x86 alone.
    env = {"CC": compiler, "LDSHARED": f"{compiler} -shared", "CFLAGS": "-DNDEBUG", "KP_CHECKED": "0"}
    env |= {"KP_BUILD_ISAS": ",".join(isas), "SETUPTOOLS_EXT_SUFFIX": ".so"}
    if architecture(compiler) != platform.machine():
        headers = sysroot() / "usr/include"
        env["CFLAGS"] += " " + shlex.join([f"-I{headers / arm_python().name}", f"-idirafter{headers}"])
    places = f"--build-lib={folder}", f"--build-temp={folder}/objects"
    run(sys.executable, "setup.py", "build_ext", *places, env=env)
    for source in (ROOT / "kp").iterdir():
        if source.suffix != ".so" and not (link := folder / "kp" / source.name).is_symlink():
            link.symlink_to(source)
    return folder
