#!/usr/bin/env bash
# Install the last commit as users do, each way in a new venv, and use it:  scripts/check_install.sh [WAY...]
#
# The ways are wheel, source and git. Each compiles the core, so KP_BUILD_ISAS=avx2,portable saves minutes.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
model=HuggingFaceTB/SmolLM2-135M-Instruct
question="What is the capital of France?"
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND" >&2' ERR
set -E
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
git clone --quiet "$root" clone
"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet build mypy

cat >user.py <<'PY'
from typing import assert_type

import kp

with kp.LLM("model", weights="int8") as llm:
    [answer] = llm.generate("Hello", kp.SamplingParams(max_tokens=1))
    assert_type(answer.token_ids, list[int])
    assert_type(next(llm.stream("Hello")), kp.Piece)
# mypy --strict also fails on an ignore that is not needed.
kp.LLM("model", weights="int3")  # type: ignore[arg-type]
kp.Misspelt  # type: ignore[attr-defined]
PY

package() { tools/bin/python -m build --outdir "dist-$1" "${@:2}" clone >build.log 2>&1 || { cat build.log; false; }; }

answers() { venv/bin/kp generate "$model" "$question" --temperature 0 --max-tokens 12 "$@" | grep Paris; }

serves() {
  : >server.log
  venv/bin/kp serve "$model" --port 0 2>server.log &
  until grep --quiet 'kp: ready' server.log; do kill -0 $! || { cat server.log; false; }; sleep 0.2; done
  venv/bin/python - "$(grep --only-matching 'http://[0-9.:]*' server.log)" "$question" <<'PY'
import json, sys
from urllib.request import urlopen

url, question = sys.argv[1:]
body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 12}
assert b"Paris" in urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()).read()
assert b"<html" in urlopen(url).read()
PY
  kill $!
  wait $!
}

(($#)) || set -- wheel source git
for way; do
  echo "== $way"
  case $way in
    wheel) package wheel; from=file://$(echo "$PWD"/dist-wheel/*.whl) ;; # built from the source package
    source) package source --sdist; from=file://$(echo "$PWD"/dist-source/*.tar.gz) ;;
    git) from=git+file://$PWD/clone ;;
    *) echo "kp: there is no way called $way; choose from wheel, source and git." >&2; exit 1 ;;
  esac
  "${PYTHON:-python3}" -m venv --clear venv
  venv/bin/pip install --quiet "$from"

  # The package is kp/ with its core compiled, and without the core's sources.
  diff <(git -C clone ls-files kp | grep -v -e ^kp/kernels/ -e '\.pyx$' | LC_ALL=C sort) \
    <(venv/bin/pip show --files kp | sed -n 's/^  //p' | grep -v -e '\.so$' -e '\.pyc$' -e dist-info/ -e bin/kp$ | LC_ALL=C sort)
  venv/bin/python -c 'from importlib.util import find_spec as f; assert not (f("torch") or f("transformers"))'
  tools/bin/mypy --strict --python-executable venv/bin/python user.py
  answers
  answers --workers 2
  serves
  venv/bin/pip install --quiet 'kp[mpi]' # kp itself is there, so this adds only the extra
  KP_MPIEXEC=$PWD/venv/bin/mpiexec answers --hosts localhost,localhost
done
echo "Every install works."
