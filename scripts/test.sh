#!/usr/bin/env bash
# Set up .venv with the dev extra, then lint, check types and test. Arguments go to pytest.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "$0")/.."
scripts/setup.sh dev
PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # the tests start a thousand Pythons, which would each compile kp

# Without arguments, the kernels' tests run again under AddressSanitizer, on the best instruction set.
# That build uses the core that the checks below leave idle.
if (($# == 0)); then
  best=$(python -c 'from kp import isa; print(isa.available()[0])')
  trap 'wait; rm -f kp/_kernels_*_checked.*.so' EXIT # setup.sh would take it for a change to the core
  KP_CHECKED=1 KP_BUILD_ISAS=$best python setup.py --quiet build_ext --inplace --build-lib build/checked &
  checked_build=$!
fi

ruff check
ruff format --check
find kp \( -name '*.pyx' -o -name '*.pxi' \) -exec cython-lint {} +
lint-imports --no-cache --no-logo
mypy
mypy scripts
pytest --numprocesses 2 --dist loadgroup "$@"

if (($# == 0)); then
  wait "$checked_build"
  # An abort would lose a report that pytest had captured by descriptor.
  KP_CHECKED=1 LD_PRELOAD=$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
    pytest --numprocesses 2 --capture=sys tests/kernels
fi
