#!/usr/bin/env bash
# Set up .venv with the dev extra, then lint, check types and test. Arguments go to pytest.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "$0")/.."
scripts/setup.sh dev
PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # the tests start a thousand Pythons, which would each compile kp

# Runs a function in the time that the tests leave idle. Its output and its failure come after theirs.
declare -A asides
aside() {
  set -m # a process group of its own, by which it is ended
  { renice --priority 19 $BASHPID >/dev/null; "$1"; } </dev/null >"build/$1.log" 2>&1 &
  set +m
  asides[$1]=$!
}

clean_up() {
  for group in "${asides[@]}"; do kill -- "-$group" 2>/dev/null || true; done
  wait
  rm -f kp/_kernels_*_{checked,model}.*.so # setup.sh would take them for a change to the core
}

types() {
  find kp \( -name '*.pyx' -o -name '*.pxi' \) -exec cython-lint {} +
  mypy
  mypy scripts
}

# The kernels' tests again under AddressSanitizer, on the best instruction set.
sanitized() {
  KP_BUILD_ISAS=$(python -c 'from kp import isa; print(isa.available()[0])') KP_CHECKED=1 \
    python setup.py --quiet build_ext --inplace --build-lib build/checked
  # An abort would lose a report that pytest had captured by descriptor.
  KP_CHECKED=1 LD_PRELOAD=$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
    pytest --numprocesses 2 --capture=sys tests/kernels
}

# The tests of products over a plain C model of AVX-512 and AMX, where the machine has only the AVX2 that it needs.
modelled() {
  python -c 'from kp import isa; exit("avx2" not in isa.supported() or "amx" in isa.available())' || return 0
  KP_BUILD_ISAS=amx-model python setup.py --quiet build_ext --inplace --build-lib build/model
  KP_TEST_ISA=amx-model pytest tests/kernels/test_kernel_{products,narrow,attention,indexer}.py -k 'not fp'
}

ruff check
ruff format --check
lint-imports --no-cache --no-logo
mkdir -p build
trap clean_up EXIT
aside types
(($#)) || aside sanitized
(($#)) || aside modelled

status=0
pytest --numprocesses 2 --dist loadgroup -rfEs "$@" || status=$?
((status != 2)) || exit 2 # interrupted
for name in "${!asides[@]}"; do
  wait "${asides[$name]}" || { status=1; echo "FAILED: $name"; }
  cat "build/$name.log"
  unset "asides[$name]"
done
exit $status
