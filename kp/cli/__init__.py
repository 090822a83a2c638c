"""The `kp` program. Commands import the engine only when they run, so that `kp --help` answers at once."""

import sys


def main() -> None:
    try:
        from kp.cli.app import run

        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
