#!/usr/bin/env python3
"""The figures of docs/train.md that take too long for the tests.

train_checks.py speed         a step's CPU time in each format, in turn
train_checks.py ranks         two ranks and a killed run, against one undisturbed rank
train_checks.py memory        V3.2's peak memory at 16,384 and 32,768 tokens
train_checks.py serve FILE... what kp makes of finished runs, given what `kp train --json` printed
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
KP = [sys.executable, "-m", "kp"]


def speed(rounds: int = 7) -> None:
    import numpy as np

    from kp.train.origin import Origin
    from kp.train.ranks import join
    from kp.train.settings import Precision, load
    from kp.train.trainer import Trainer

    formats = {
        "fp32": Precision("fp32"),
        "bf16": Precision("bf16"),
        "mxfp8 round-up": Precision("mxfp8"),
        "mxfp8 floor": Precision("mxfp8", "floor"),
        "hif8 delayed": Precision("hif8"),
        "hif8 current": Precision("hif8", scaling="current"),
    }
    settings = load(EXAMPLES / "train-v3-bf16.toml")
    origin, train = Origin(settings), settings.train
    seconds: dict[str, list[float]] = {name: [] for name in formats}
    with join() as ranks:
        trainers = {name: Trainer(origin.config, train, kind, ranks) for name, kind in formats.items()}
        for trainer in trainers.values():
            origin.fill(trainer.weights, [])
        for step in range(1, rounds + 2):
            shape = train.batch, train.sequence_length + 1
            windows = np.random.default_rng(step).integers(
                origin.config["vocab_size"], size=shape, dtype=np.int32
            )
            for name, trainer in trainers.items():
                started = time.process_time()
                trainer.step(step, windows)
                seconds[name] += [time.process_time() - started] if step > 1 else []
    for name, times in seconds.items():
        over = [median(a / b for a, b in zip(times, seconds[base], strict=True)) for base in ("bf16", "fp32")]
        print(f"{name:15} {median(times):.3f} s  {over[0]:.2f} x bf16  {over[1]:.2f} x fp32")


def ranks(steps: int = 20) -> None:
    options = "--json", f"--steps={steps}", "--set=train.save_every=5", "--set=data.held_out_tokens=1024"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    with tempfile.TemporaryDirectory() as scratch:

        def words(output: str) -> list[str]:
            return ["train", str(EXAMPLES / "train-v3-mxfp8.toml"), *options, f"--output={scratch}/{output}"]

        with subprocess.Popen([*KP, *words("killed")]) as process:
            log = Path(scratch, "killed/log.jsonl")
            while process.poll() is None and not (
                log.exists() and log.read_text().count("\n") > steps // 2 + 1
            ):
                time.sleep(0.1)
            process.kill()
        one = _json([*KP, *words("one")])["losses"]
        for name, command in {
            "killed and resumed": [*KP, *words("killed")],
            "two ranks": [*torchrun, "--nproc-per-node=2", "-m", "kp", *words("two")],
        }.items():
            gap = max(abs(a - b) for a, b in zip(_json(command)["losses"], one, strict=True))
            print(f"{name}: the losses of {steps} steps are within {gap:g} of one rank's")


def memory(lengths: tuple[int, ...] = (16384, 32768)) -> None:
    """A whole run of one sparse step, its evaluation and its export."""
    for length in lengths:
        changes = (
            f"train.sequence_length={length}",
            "train.indexer_warmup_steps=0",
            "data.held_out_tokens=1024",
        )
        with tempfile.TemporaryDirectory() as scratch:
            words = [*KP, "train", str(EXAMPLES / "train-v32-32k.toml"), "--steps=1", f"--output={scratch}"]
            process = os.posix_spawn(
                words[0], [*words, *(f"--set={change}" for change in changes)], os.environ
            )
            _, status, usage = os.wait4(process, 0)
        if status:
            sys.exit("kp train failed")
        seconds = usage.ru_utime + usage.ru_stime
        print(f"{length:,} tokens: {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {seconds:.0f} CPU seconds")


def serve(result: dict[str, Any]) -> None:
    from kp import LLM, SamplingParams
    from kp.engine import speculation
    from kp.text.tokenizer import Tokenizer
    from kp.train.data import draft_prompts

    model, text, tokens = result["model"], result["held_out_text"], result["held_out_tokens"]
    settings = json.loads(Path(text).with_name("run.json").read_text())["settings"]
    options = f"--context={settings['train.sequence_length']}", f"--tokens={tokens}", "--reference=none"
    served = _json([*KP, "eval", model, text, *options, "--json"])["perplexity"]
    print(f"{model}: perplexity {served:.2f} served, {result['perplexity']:.2f} in the trainer")

    tokenizer = Tokenizer.load(model)
    assert tokenizer
    ids = tokenizer.encode(Path(text).read_text(), False)[: settings["data.held_out_tokens"] + 1]
    prompts = draft_prompts(tokenizer.encode(""), ids)
    with LLM(model, speculate="mtp") as llm:

        def report(label: str, count: int, max_tokens: int) -> None:
            params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
            usages = [answer.usage for answer in llm.generate(prompts[:count], params)]
            accepted, drafted = sum(u.accepted_tokens for u in usages), sum(u.drafted_tokens for u in usages)
            print(f"  {label}: {accepted:,} of {drafted:,} accepted, {accepted / max(drafted, 1):.1%}")

        print(f"  the trainer's draft accuracy: {result['draft_accuracy']:.1%}")
        # Three tokens leave room for one draft. kp would skip those that it does not expect to save time.
        with (
            patch.object(speculation.Speculation, "_choose", lambda _, offers, *__: [1] * len(offers)),
            patch.object(speculation, "_WORTH_A_LOOK", 0),
        ):
            report("a first draft after each prompt", len(prompts), 3)
        report("answers of 64 tokens, drafting as kp sees fit", 32, 64)


def _json(words: list[str]) -> Any:
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=["speed", "ranks", "memory", "serve"])
    parser.add_argument("results", nargs="*", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # torchrun's default, and sums depend on it
    if arguments.check == "serve":
        for path in arguments.results:
            serve(json.loads(path.read_text()))
    else:
        checks: dict[str, Callable[[], None]] = {"speed": speed, "ranks": ranks, "memory": memory}
        checks[arguments.check]()


if __name__ == "__main__":
    main()
