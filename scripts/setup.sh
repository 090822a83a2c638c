#!/usr/bin/env bash
# Bring .venv and the compiled core up to date:  scripts/setup.sh [EXTRA]
#
# A stage writes what it was made from to a stamp in .venv, once it has succeeded. So an up-to-date
# tree starts no Python here, and an interrupted stage runs again. PYTHON picks the interpreter.
set -euo pipefail
exec </dev/null >&2 # stdin and stdout belong to the command that follows
CDPATH='' cd -P -- "$(dirname -- "$0")/.."
extra=${1:-}
python=.venv/bin/python

fail() { echo "kp: $*"; exit 1; }
is_current() { [[ -x $python && -f .venv/$1.stamp && $(<".venv/$1.stamp") == "$2" ]]; }
begin() { echo "kp: $2"; rm -f ".venv/$1.stamp"; }
finish() { echo "$2" >".venv/$1.stamp"; }
pip_install() { $python -m pip install --quiet --disable-pip-version-check "$@"; }
is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }
built_modules() { find kp -maxdepth 1 -name '_kernels_*.so' | LC_ALL=C sort; }

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.15 python}; do
    if is_recent "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  return 1
}

check_toolchain() {
  "$1" - <<'PY'
import os, shutil, sys, sysconfig

compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC")).split()[0]
if not shutil.which(compiler):
    sys.exit(f"kp: the C compiler {compiler} is missing; install it (Debian: build-essential), or set CC.")
if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
    sys.exit("kp: Python's headers are missing; install them (Debian: python3-dev).")
PY
}

ensure_venv() {
  is_recent $python && $python -m pip --version &>/dev/null && return
  local base
  base=$(find_python) || fail "Python 3.15 or newer is missing; install it, or set PYTHON to its path."
  check_toolchain "$base"
  "$base" -c 'import ensurepip, venv' 2>/dev/null ||
    fail "Python's venv module is missing; install it (Debian: python3-venv)."
  "$base" -m venv --clear .venv || fail "could not create $PWD/.venv; see the message above."
}

# Of the build or of the project. The build's stay in .venv, so that rebuilding needs no network.
install_requirements() {
  $python - "$1" "$extra" >".venv/$1.txt" <<'PY'
import sys, tomllib

with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
project = settings["project"]
extra = project["optional-dependencies"][sys.argv[2]] if sys.argv[2] else []
needs = {"build": settings["build-system"]["requires"], "project": project["dependencies"] + extra}
print(*needs[sys.argv[1]], sep="\n")
PY
  pip_install -r ".venv/$1.txt" || fail "pip could not install the dependencies; see its message above."
}

project="$PWD $(cksum pyproject.toml)" # an editable install holds the tree's path
sources=$(find setup.py kp/_kernels.pyx kp/kernels -type f ! -name '*.pyc' -exec cksum {} + | LC_ALL=C sort)

update_packages() {
  install_requirements project
  finish "packages$extra" "$project"
  finish packages "$project" # an extra's packages include the plain ones
}

update_core() {
  # Another CC may build what the last one left out.
  is_current install "$project" && is_current core "$sources$(built_modules)" &&
    { [[ -z ${CC:-} ]] || is_current compiler "$CC"; } && return
  check_toolchain $python
  begin core "compiling the core"
  if is_current install "$project"; then
    $python setup.py --quiet build_ext --inplace
  else
    pip_install --no-build-isolation --no-deps --editable . # this builds in place too
  fi || fail "the core did not compile; see the message above."
  finish install "$project"
  finish compiler "${CC:-}"
  finish core "$sources$(built_modules)"
}

if is_current "packages$extra" "$project"; then
  update_core
else
  ensure_venv
  begin "packages$extra" "installing dependencies into .venv"
  install_requirements build
  update_packages >&2 | update_core # both at once; with &, one would ignore Ctrl-C
fi
