#!/usr/bin/env bash
# Set up .venv with the dev extra, then lint, check types and test. Arguments go to pytest.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "$0")/.."
scripts/setup.sh dev
PATH=$PWD/.venv/bin:$PATH

ruff check
ruff format --check
find kp \( -name '*.pyx' -o -name '*.pxi' \) -exec cython-lint {} +
mypy
mypy scripts
pytest "$@"
