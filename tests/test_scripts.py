"""run.sh and the scripts, on stand-ins small enough to be quick."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from typer import Argument

import kp
from kp import KpError, Usage
from kp.cli import app
from kp.cli.options import ModelOptions
from kp.measure.speed import decode_speed

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "scripts"))

import compare  # noqa: E402
import make_slice  # noqa: E402
import speed_report  # noqa: E402

# Stands in for .venv's Python: logs the slow stages, and fails them while a file named `broken` exists.
PYTHON = f"""#!/bin/sh
case "$*" in
  "-m pip --version") exit ;;
  *--editable*) stage=install ;;
  *build.txt) exit ;;
  "-m pip install"*) stage=packages ;;
  *build_ext*) stage=build ;;
  *) exec "{sys.executable}" "$@" ;;
esac
echo $stage | tee -a stages
[ ! -e broken ] && touch kp/_kernels_portable.so
"""
KP = '#!/bin/sh\nprintf "%s\\n" "$PWD" "$@"\n'
# Stands in for llama-batched-bench: a warm-up line, then one with the speeds that it was given.
PEER = """#!/bin/sh
echo "|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |"
echo "|   512 |     64 |    1 |    576 |    9.000 |     1.00 |    9.000 |     1.00 |   18.000 |     1.00 |"
echo "|   512 |     64 |    1 |    576 |    1.000 |       $1 |    1.000 |       $2 |    2.000 |     1.00 |"
"""
SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL_MOE = SMALL | {"num_key_value_heads": 4, "moe_intermediate_size": 128, "n_routed_experts": 16}
SMALL_SHAPES = {
    "v3": make_slice.V3 | SMALL_MOE,
    "v2-lite": make_slice.V2_LITE | SMALL_MOE,
    "llama3-8b": make_slice.LLAMA3_8B | SMALL | {"num_key_value_heads": 2},
}


def write_program(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


class Checkout:
    """The real shell scripts around a stand-in .venv, run from another folder."""

    def __init__(self, outside: Path) -> None:
        self.outside, self.root = outside, outside / "a clone"
        write_program(self.root / ".venv/bin/python", PYTHON)
        write_program(self.root / ".venv/bin/kp", KP)
        for name in "run.sh", "scripts/setup.sh", "pyproject.toml":
            (self.root / name).parent.mkdir(exist_ok=True)
            shutil.copy(ROOT / name, self.root / name)
        (self.root / "kp/kernels").mkdir(parents=True)
        for name in "setup.py", "kp/_kernels.pyx", "kp/kernels/gemm.pxi":
            self.edit(name)

    def edit(self, name: str) -> None:
        with (self.root / name).open("a") as file:
            file.write("# edited\n")

    def run(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        words, env = [str(self.root / "run.sh"), *arguments], {"PATH": os.environ["PATH"], **variables}
        return subprocess.run(words, cwd=self.outside, env=env, capture_output=True, text=True)

    def stages(self, **variables: str) -> list[str]:
        """The slow stages that the next run goes through, some of them at once."""
        log = self.root / "stages"
        log.write_text("")
        self.run("info", **variables)
        return sorted(log.read_text().split())


@pytest.fixture
def checkout(tmp_path: Path) -> Checkout:
    return Checkout(tmp_path)


def test_run_repeats_only_the_stages_that_a_change_needs(checkout: Checkout) -> None:
    assert checkout.stages() == ["install", "packages"]
    assert checkout.stages() == []
    checkout.edit("kp/kernels/gemm.pxi")
    assert checkout.stages() == ["build"]
    (checkout.root / "kp/_kernels_portable.so").unlink()
    assert checkout.stages() == ["build"]
    assert checkout.stages(CC="cc -O2") == ["build"]
    assert checkout.stages(CC="cc -O2") == checkout.stages() == []
    checkout.edit("pyproject.toml")
    assert checkout.stages() == ["install", "packages"]
    assert checkout.stages() == []


def test_run_tries_a_failed_stage_again(checkout: Checkout) -> None:
    checkout.run("info")
    checkout.edit("kp/_kernels.pyx")
    checkout.edit("broken")
    failed = checkout.run("info")
    assert (failed.returncode, failed.stdout) == (1, "")
    (checkout.root / "broken").unlink()
    assert checkout.stages() == ["build"]
    (checkout.root / ".venv/packages.stamp").unlink()
    checkout.edit("broken")
    assert checkout.run("info").returncode == 1
    assert checkout.stages() == ["packages"]


def test_run_passes_arguments_on_from_the_callers_folder(checkout: Checkout) -> None:
    folder, *words = checkout.run("eval", "./model", "Why * ?").stdout.splitlines()
    assert (folder, words) == (str(checkout.outside), ["--from-run-sh", "eval", "./model", "Why * ?"])


def test_run_needs_no_command_model_or_prompt(monkeypatch: pytest.MonkeyPatch) -> None:
    calls = []

    def generate(model: ModelOptions, prompt: Annotated[str, Argument(envvar="KP_PROMPT")], seed: int = 0):
        calls.append((model.model, prompt, seed))

    monkeypatch.setitem(app.COMMANDS, "generate", generate)
    monkeypatch.setenv("KP_PROMPT", "")
    for model, *words in [""], ["my model", "Why?", "--seed", "1"], ["unused", "generate", "named", "Hi"]:
        monkeypatch.setenv("MODEL_PATH", model)
        assert app.run(["--from-run-sh", *words]) == 0
    assert calls[0][0] == "ibm-granite/granite-3.1-1b-a400m-instruct" and calls[0][1].endswith("?")
    assert calls[1:] == [("my model", "Why?", 1), ("named", "Hi", 0)]


@pytest.mark.parametrize(
    ("words", "shown"), [([], True), (["--seed", "1"], True), (["Why?"], False), (["--input", "none"], False)]
)
def test_run_shows_the_prompt_that_it_supplies(
    words: list[str],
    shown: bool,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
    capfd: pytest.CaptureFixture[str],
) -> None:
    monkeypatch.setenv("KP_PROMPT", "Well?")
    monkeypatch.setenv("MODEL_PATH", str(tmp_path))
    assert app.run(["--from-run-sh", *words]) == 1
    assert capfd.readouterr().err.startswith("> Well?\n") == shown


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"PYTHON": "no-python"}, "Python 3.15"), ({"PYTHON": sys.executable, "CC": "no-cc"}, "compiler no-cc")],
)
def test_run_names_a_missing_tool(checkout: Checkout, variables: dict[str, str], cause: str) -> None:
    shutil.rmtree(checkout.root / ".venv")
    done = checkout.run(**variables)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("kp: ") and cause in line


@pytest.mark.parametrize(
    ("shape", "hf_name", "gguf_name", "index"),
    [
        ("v3", "mlp.experts.5.down_proj", "ffn_down_exps", 5),
        ("v2-lite", "mlp.shared_experts.up_proj", "ffn_up_shexp", slice(None)),
        ("llama3-8b", "self_attn.v_proj", "attn_v", slice(None)),
    ],
)
def test_a_slice_loads_and_its_gguf_holds_the_same_weights(
    tmp_path: Path, shape: str, hf_name: str, gguf_name: str, index: int | slice
) -> None:
    make_slice.Slice(SMALL_SHAPES[shape], tmp_path / "slice", with_gguf=True).write()

    shard = load_file(tmp_path / "slice/model-00002-of-00002.safetensors")
    weight = shard[f"model.layers.1.{hf_name}.weight"] * shard[f"model.layers.1.{hf_name}.weight_scale"]
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "slice.gguf").tensors}
    blocks = tensors[f"blk.1.{gguf_name}.weight"]
    np.testing.assert_array_equal(gguf.dequantize(blocks.data, blocks.tensor_type)[index], weight)
    with kp.LLM(str(tmp_path / "slice"), max_context=64) as llm:
        # Unit activations against 256 weights, uniform within 127 * SCALE.
        assert llm.logits([2, 3, 4]).std() == pytest.approx(16 * 127 / 3**0.5 * make_slice.SCALE, rel=0.1)


def test_the_factored_query_costs_a_peer_no_more_than_the_plain_one() -> None:
    rank = make_slice.gguf_query_rank(make_slice.V2_LITE)
    assert 0.9 < rank * (2048 + 3072) / (2048 * 3072) <= 1


def test_batched_decode_counts_only_the_steps_that_all_requests_share() -> None:
    # Prefill steps end at 1, 2 and 3 s. Then come 8 steps of 0.1 s with all four requests, and two of
    # 0.05 s as they leave. Requests of one wave differ by the moment that each was submitted.
    spans = [(1.0, 3.8), (1.001, 3.801), (2.0, 3.85), (3.0, 3.9)]
    usages = [Usage(16, 11, 0, first, last - first) for first, last in spans]
    assert decode_speed(usages) == pytest.approx(4 / 0.1)
    assert decode_speed([Usage(512, 11, 0, 5.0, 2.0)]) == pytest.approx(10 / 2.0)
    with pytest.raises(KpError, match="at once"):
        decode_speed([Usage(16, 11, 0, 1.0, 1.0), Usage(16, 11, 0, 3.0, 1.0)])


def test_the_table_gives_medians_of_each_rounds_ratio(tmp_path: Path) -> None:
    results = speed_report.load(tmp_path / "new.json")
    speeds = [(300, 100, 50), (200, 40, 80), (150, 90, 100)]  # 3, 2.5 and 1.5 times the better peer
    rounds = [speed_report.Round(kp=ours, ceiling=400, peers={"a": a, "b": b}) for ours, a, b in speeds]
    for name in "granite: prefill 512", "granite: decode, batch 128":
        results["rows"][name] = {"threads": 2, "options": {}, "rounds": rounds}
    assert speed_report.table(results).splitlines()[-2:] == [
        "| granite | prefill 512 | 90.0 | 80.0 | 200 | 50% | **2.50x** | 2.0x |",
        "| granite | decode, batch 128 | 90.0 | 80.0 | 200 | 50% | **2.50x** | 3.5x, missed |",
    ]
    speed_report.chart(results, tmp_path / "chart.svg")
    assert {"granite: prefill 512", "2.50x"} <= set(
        ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    )


def test_compare_replaces_only_the_rows_that_it_runs(tmp_path: Path) -> None:
    make_slice.Slice(SMALL_SHAPES["llama3-8b"], tmp_path / "slice", with_gguf=True).write()
    peer = write_program(tmp_path / "peer", PEER)

    def race(*flags: str) -> dict[str, list[dict[str, float]]]:
        words = [sys.executable, compare.__file__, "--model", "smollm2=slice,slice.gguf", "--threads", "1"]
        subprocess.run([*words, *flags], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
        rows = json.loads((tmp_path / "speed.json").read_text())["rows"]
        return {name: [one["peers"] for one in record["rounds"]] for name, record in rows.items()}

    prefill = {"smollm2: prefill 512": [{"a": 70.0, "b": 50.0}] * 2}
    both = race("--peer", f"a={peer} 70 7", "--peer", f"b={peer} 50 9", "--rounds", "2")
    assert both == prefill | {"smollm2: decode, batch 1": [{"a": 7.0, "b": 9.0}] * 2}
    again = race("--peer", f"a={peer} 80 8", "--rounds", "1", "--rows", "decode")
    assert again == prefill | {"smollm2: decode, batch 1": [{"a": 8.0}]}
