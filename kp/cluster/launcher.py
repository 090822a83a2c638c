"""Starts and ends the MPI job."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from kp.errors import KpError

_END_SECONDS = 5  # for the launcher to end by itself, and again once it has been told to
_QUOTED_LINES = 6


def find_launcher() -> list[str]:
    """KP_MPIEXEC, else the site's mpiexec, else the one that the `mpi` extra puts beside this Python."""
    beside = os.path.dirname(sys.executable)
    folders = sorted([*os.get_exec_path(), beside], key=lambda folder: folder == beside)
    name, *flags = shlex.split(os.environ.get("KP_MPIEXEC", "")) or ["mpiexec"]
    if not (program := shutil.which(name, path=os.pathsep.join(folders))):
        raise KpError(
            f"several hosts need MPI, and there is no {name} on the PATH; "
            "load the site's MPI, or install kp with its `mpi` extra."
        )
    return [program, *flags]


class Job:
    """A rank for each name, in their order. Equal names must be neighbours, as launchers make them."""

    def __init__(
        self, hosts: Sequence[str], commands: Mapping[str, Sequence[str]], environment: Mapping[str, str]
    ) -> None:
        """`commands` are by host. Given one for all, Open MPI would number this machine's ranks first."""
        launcher, counts = find_launcher(), Counter(hosts)
        asked = subprocess.run([launcher[0], "--version"], capture_output=True, text=True, errors="replace")
        slots = {name: f"{name}:{count}" for name, count in counts.items()}
        own = {name: ["-n", str(count), "-wdir", "/"] for name, count in counts.items()}
        if "HYDRA" in asked.stdout or "Intel(R) MPI" in asked.stdout:  # MPICH and its kin
            library, flags = "libmpi.so.12", ["-hosts", ",".join(slots.values()), "-bind-to", "none"]
        elif "Open MPI" in asked.stdout or "OpenRTE" in asked.stdout:
            library, flags = "libmpi.so.40", ["--bind-to", "none", "--oversubscribe"]
            flags += ["--allow-run-as-root"] if os.geteuid() == 0 else []
            # By name: a command line would show the values to every user.
            passed = (*environment, "MPI4PY_LIBMPI", *filter(_is_passed_on, os.environ))
            given = [value for flag, value in pairwise(launcher) if flag == "-x"]  # each holds for one part
            exports = [word for one in (*given, *passed) for word in ("-x", one)]
            for name in own:
                own[name] += ["--host", slots[name], *exports]
        else:
            raise KpError(
                f"{launcher[0]} is not the mpiexec of MPICH, MVAPICH or Open MPI; set KP_MPIEXEC to one."
            )
        # The launcher's own library: with another, every rank would think itself alone.
        prefix = Path(launcher[0]).resolve().parents[1]
        libraries = os.pathsep.join([*(str(prefix / lib / library) for lib in ("lib", "lib64")), library])
        parts = [word for name in own for word in (":", *own[name], *commands[name])]
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*launcher, *flags, *parts[1:]],
            env={"MPI4PY_LIBMPI": libraries} | os.environ | dict(environment),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is the front end's to handle, and ssh must fail rather than ask
        )

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        """The end of what the launcher and the ranks have printed, as a clause of a message."""
        size = os.fstat(self._output.fileno()).st_size
        text = os.pread(self._output.fileno(), 4096, max(size - 4096, 0)).decode(errors="replace")
        lines = [line for line in (line.strip("-= \t") for line in text.splitlines()) if line]
        return f" (MPI said: {' / '.join(lines[-_QUOTED_LINES:])})" if lines else ""

    def end(self, leaving: bool) -> None:
        """`leaving` says that the ranks are on their way out. Told to end, a launcher kills its ranks."""
        for ending in (None, signal.SIGTERM, signal.SIGKILL)[not leaving :]:
            if ending and not self.ended:
                (os.kill if ending == signal.SIGTERM else os.killpg)(self._process.pid, ending)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_END_SECONDS)
        self._output.close()


def _is_passed_on(variable: str) -> bool:
    """Open MPI's ranks inherit only what is named; MPICH's inherit everything."""
    return variable.startswith(("KP_", "HF_", "UCX_", "FI_")) or variable == "LD_LIBRARY_PATH"
