#!/usr/bin/env bash
# Set up .venv and build, where that is still to do, then run kp.
#
#   ./run.sh [PROMPT] [FLAGS]   answer with $MODEL_PATH, or with the default model
#   ./run.sh COMMAND ...        any kp command
#
# HOSTS=a,b,c runs the model across those hosts.
set -euo pipefail
root=$(dirname -- "$(readlink -f -- "$0")")
extra=
if [[ -n ${HOSTS:-} ]]; then
  export KP_HOSTS=$HOSTS
  [[ -n ${KP_MPIEXEC:-} ]] || command -v mpiexec >/dev/null || extra=mpi # the site's MPI comes first
fi
[[ ${1:-} != train ]] || extra=train
"$root/scripts/setup.sh" $extra

exec "$root/.venv/bin/kp" --from-run-sh "$@"
