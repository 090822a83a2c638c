"""The `kp` program. Commands import the engine only when they run, so that `kp --help` answers at once."""

import os
import signal
import sys


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin on the workers' cores
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the model is closed
    try:
        from kp.cli.app import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
