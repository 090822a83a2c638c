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
"$root/scripts/setup.sh" $extra

case ${1:-} in
  generate | chat | serve | convert | bench | eval | info | plan | numa-test | -h | --help) ;;
  *)
    export KP_PROMPT=${KP_PROMPT:-"In two sentences, what is a mixture-of-experts language model?"}
    (($#)) || echo "> $KP_PROMPT" >&2
    set -- generate "${MODEL_PATH:-ibm-granite/granite-3.1-1b-a400m-instruct}" "$@"
    ;;
esac
exec "$root/.venv/bin/kp" "$@"
