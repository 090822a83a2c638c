"""The `kp` program, run as a user runs it, on a real model."""

import inspect
import io
import json
import math
import os
import pty
import re
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import kp
from kp.cli import app
from kp.cli.options import ModelOptions, SamplingOptions
from kp.measure.perplexity import Window, cut_windows

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KP = [sys.executable, "-m", "kp"]
GREEDY = ["--temperature", "0"]
FRANCE = "What is the capital of France?"
TEXT = (
    "The lighthouse stood at the end of a long spit of shingle.\nEvery evening the keeper climbed its "
    "ninety steps, trimmed the wick, and wrote the weather in a book.\nShips passed far out, and none of "
    "their crews ever saw his face, or the café where he bought his bread.\n"
)


def run(*arguments: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
    words = [*KP, *map(str, arguments)]
    return subprocess.run(
        words, input=stdin, capture_output=True, errors="surrogateescape", cwd=ROOT, timeout=600
    )


def succeed(*arguments: object, stdin: str = "") -> tuple[str, str]:
    done = run(*arguments, stdin=stdin)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def start(*arguments: str) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [*KP, *arguments], stdin=pipe, stdout=pipe, stderr=pipe, text=True, cwd=ROOT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    )  # fmt: skip


def turns(stderr: str) -> list[tuple[int, ...]]:
    """The prompt, cached and answer tokens of each answer."""
    counts = re.findall(r"prompt (\d+) tokens, (\d+) cached \| first token [\d.]+ s \| answer (\d+)", stderr)
    return [tuple(map(int, turn)) for turn in counts]


def test_help_imports_no_engine() -> None:
    words = [sys.executable, "-X", "importtime", "-m", "kp", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert all(command in done.stdout for command in ("generate", "chat", "eval", "bench", "numa-test"))
    assert "kp.cli.app" in imported
    assert not imported & {"numpy", "tokenizers", "huggingface_hub", "kp.llm"}


def test_the_version_is_the_packages() -> None:
    assert f'version = "{succeed("--version")[0].split()[1]}"' in (ROOT / "pyproject.toml").read_text()


def test_every_library_option_is_a_flag() -> None:
    defaults = {name: parameter.default for name, parameter in inspect.signature(kp.LLM).parameters.items()}
    del defaults["_uniform_routing"]  # a flag of `kp bench` alone
    assert {
        name: flag.default for name, flag in inspect.signature(ModelOptions).parameters.items()
    } == defaults
    assert {*vars(SamplingOptions()), "logprobs", "prompt_logprobs"} == {
        field.name for field in fields(kp.SamplingParams)
    }
    assert SamplingOptions().params() == kp.SamplingParams()
    assert SamplingOptions(logit_bias=["7=-1.5", "9=2"]).params().logit_bias == {7: -1.5, 9: 2.0}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generat"], "generat"),
        (["generate"], "MODEL"),
        (["generate", "./absent", "hi"], "absent"),
        (["chat", "tests"], "no tokenizer.json"),
        # The model is absent below too: these must be found before it is looked for.
        (["generate", "./absent"], "prompt is empty"),
        (["generate", "./absent", "caf\udce9"], "not UTF-8"),
        (["generate", "./absent", "hi", "--[/red]"], "--[/red]"),
        (["generate", "./absent", "hi", "--weights", "int3"], "int3"),
        (["generate", "./absent", "hi", "--top-p", "2"], "top_p is 2.0"),
        (["generate", "./absent", "hi", "--logit-bias", "7"], "--logit-bias"),
        (["generate", "./absent", "hi", "--raw", "--system", "Be brief."], "--system"),
        (["chat", "./absent", "--max-tokens", "0"], "max_tokens is 0"),
        (["eval", "./absent", "absent.txt"], "cannot read absent.txt"),
        (["eval", "./absent", sys.executable], "not UTF-8"),
        (["eval", "./absent", "LICENSE", "--context", "1"], "--context"),
        (["eval", "./absent", "LICENSE", "--max-context", "64"], "--max-context 64"),
        (["eval", MODEL, os.devnull], "fewer than two tokens"),
        (["bench", "./absent", "--batch", "1,x"], "--batch is '1,x'"),
        (["bench", "./absent", "--batch", "129"], "from 1 to 128"),
        (["bench", MODEL, "--max-context", "64"], "raise max_context"),
        (["plan", "absent.json"], "absent.json"),
        (["plan", "./absent", "--nodes", "0"], "--nodes is 0"),
        (["plan", "./absent", "--bandwidth", "nan"], "--bandwidth is nan"),
        (["plan", MODEL, "--context", "9000"], "8,192 tokens at most"),
        (["numa-test", "./absent", "--workers", "1"], "nothing to compare"),
    ],
)
def test_a_mistake_is_one_line(
    arguments: list[str], cause: str, capfd: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    status = app.run(arguments)
    out, errors = capfd.readouterr()
    lines = errors.splitlines()
    assert status != 0 and out == ""
    assert lines[-1].startswith("kp: ") and cause in lines[-1]
    assert len(lines) == 1 or MODEL in arguments  # which may show its download first


def test_a_mistake_ends_the_program_with_that_line() -> None:
    done = run("generate", "./absent", "caf\udce9")
    assert (done.returncode, done.stdout) == (1, "") and re.fullmatch("kp: .*not UTF-8.*\n", done.stderr)


def test_only_a_terminal_is_spared_control_characters() -> None:
    words = [
        sys.executable,
        "-c",
        r"from kp.cli.output import write; write('[red]a\x1b]0;b\x07\r\x9b\tc', '')",
    ]
    assert subprocess.check_output(words, cwd=ROOT) == "[red]a\x1b]0;b\x07\r\x9b\tc".encode()
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stdout:
        subprocess.run(words, stdout=stdout, cwd=ROOT, check=True)
        assert shown.read(100) == b"[red]a]0;b\tc"


def test_generate_streams_the_answer_that_json_reports() -> None:
    streamed, notes = succeed("generate", MODEL, *GREEDY, "--max-tokens", 8, stdin=f"{FRANCE}\n")
    result = json.loads(succeed("generate", MODEL, FRANCE, *GREEDY, "--max-tokens", 8, "--json")[0])
    assert "Paris" in streamed
    assert streamed == result["text"] + "\n"
    assert turns(notes) == [(result["usage"]["prompt_tokens"], 0, len(result["token_ids"]))]


def test_raw_continues_the_prompt_and_reports_a_cut() -> None:
    answer, notes = succeed("generate", MODEL, "1, 2, 3, 4,", "--raw", *GREEDY, "--max-tokens", 6)
    assert answer == " 5, 6,\n"
    assert "cut at 6 tokens" in notes


def test_a_closed_pipe_ends_generate_quietly() -> None:
    with start("generate", MODEL, FRANCE) as process:
        assert process.stdout and process.stderr
        process.stdout.close()
        notes = process.stderr.read()
    assert process.returncode == 1
    assert not re.search("Traceback|Broken|kp: ", notes)


def test_chat_remembers_clears_and_outlives_a_full_context() -> None:
    lines = [FRANCE, "", "And of Italy?", "word " * 300, "clear", FRANCE, "quit", "Never read."]
    system = "You answer questions on geography in one short sentence. " * 6  # only whole pages are reused
    flags = [*GREEDY, "--max-tokens", 8, "--max-context", 256, "--system", system]
    answers, notes = succeed("chat", MODEL, *flags, stdin="\n".join(lines))
    first, second, after_clear = turns(notes)
    assert re.fullmatch(r"(.*Paris.*\n).*Rome.*\n\1", answers)
    assert first[1] == 0 < second[1] and second[0] > first[0] + first[2]
    assert after_clear[0] == first[0]
    assert re.search(r"^kp: .*256.*`clear`", notes, re.MULTILINE)


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on() -> None:
    with start("chat", MODEL, *GREEDY, "--ignore-eos", "--stop", "Paris") as process:
        assert process.stdin and process.stdout
        print("Tell me a long story about a fox.", file=process.stdin, flush=True)
        process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        _, notes = process.communicate(f"{FRANCE}\n", timeout=600)
    assert process.returncode == 0 and "[stopped]" in notes
    ((prompt, _, _),) = turns(notes)
    assert prompt > 56  # the two questions take that many with nothing between them


def test_windows_score_each_token_once_after_the_start_token() -> None:
    assert cut_windows([0], [5, 6, 7, 8], context=3) == [Window([0, 5, 6], [6, 7]), Window([0, 7], [8])]


def test_eval_matches_transformers(tmp_path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(TEXT)[:57])
    oracle = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        logits = torch.cat([oracle(window[None]).logits[0] for window in ids[:-1].split(32)])
    expected = math.exp(torch.nn.functional.cross_entropy(logits.double(), ids[1:]))
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")

    report, notes = succeed("eval", MODEL, path, "--context", 32, "--tokens", 56, "--json")

    result = json.loads(report)
    assert result["tokens"] == 56 and "cut after 56" in notes
    assert result["reference_perplexity"] == pytest.approx(expected, rel=1e-3)  # fp32 on both sides
    # int8 is about 0.004 nats a token from fp32 on this model.
    assert result["perplexity"] == pytest.approx(expected, rel=0.05)
    assert 0 < result["kl_standard_error"] < result["kl_divergence"] < 0.02
    assert result["top1_agreement"] > 0.8
