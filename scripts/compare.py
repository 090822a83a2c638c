#!/usr/bin/env python3
"""Time kp and its peers in turn on the same work, and print the speed table as Markdown.

    compare.py --model granite=FOLDER,granite.gguf --peer llama.cpp='llama-batched-bench -fa on'

Prompts are random tokens and the prefix cache is off. A peer must feed random tokens too: with one
token throughout, every request goes to the same experts. Results are saved as they come, and replace
only the rows that were run. With no --model, the table is printed from the saved results.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import speed_report
from speed_report import Record, Results, Round
from speed_rows import MODELS, ROWS, Row, Run

import kp
from kp import KpError
from kp.measure.speed import WARM_UP_TOKENS, Phase, measure, warm_up


def time_kp(folder: str, options: dict[str, Any], rows: list[Row]) -> dict[Row, tuple[float, float]]:
    """Each row's speed and ceiling, from one load."""
    measured = {}
    with kp.LLM(folder, **options) as llm:
        for run, its_rows in by_run(rows).items():
            warm_up(llm, run.prompts)
            speeds = measure(llm, run.prompts, run.steps).speeds
            for row in its_rows:
                measured[row] = speeds[row.phase].tokens_per_second, speeds[row.phase].ceiling
    return measured


def time_peer(command: list[str], gguf: str, threads: int, run: Run) -> dict[Phase, float]:
    prompt = run.mean_prompt
    context = run.batch * (prompt + run.steps + 256)  # each sequence's share is rounded to 256
    prompts = f"{min(prompt, WARM_UP_TOKENS)},{prompt}"  # a line of output each; the first warms up
    shape = f"-t {threads} -c {context} -npp {prompts} -ntg {run.steps} -npl {run.batch}"
    words = [*command, "-m", os.path.abspath(gguf), *shape.split()]
    with tempfile.TemporaryDirectory() as scratch:  # ik_llama.cpp leaves a log where it runs
        done = subprocess.run(
            words, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
    # | PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s | T s | S t/s |
    lines = re.findall(r"^\| *\d+ \|.*", done.stdout, re.MULTILINE)
    if done.returncode or len(lines) != 2:
        last_words = " ".join(done.stdout.splitlines()[-3:])
        raise KpError(f"`{shlex.join(words)}` gave no result (status {done.returncode}): {last_words}")
    cells = lines[1].split("|")
    return {"prefill": float(cells[6]), "decode": float(cells[8])}


def by_run(rows: list[Row]) -> dict[Run, list[Row]]:
    return {row.run: [other for other in rows if other.run == row.run] for row in rows}


def race(args: argparse.Namespace, results: Results, rows: list[Row], folder: str, gguf: str) -> None:
    """Measure one model's rows, saving them after each run."""
    options = {"threads": args.threads, "prefix_cache": False, "speculate": "off"} | args.options
    records = {row: Record(threads=args.threads, options=args.options, rounds=[]) for row in rows}
    for _ in range(args.rounds):
        with ProcessPoolExecutor(1) as fresh:  # kp's pinning and memory must not reach the peers
            ours = fresh.submit(time_kp, folder, options, rows).result()
        for run, its_rows in by_run(rows).items():
            theirs = {name: time_peer(command, gguf, args.threads, run) for name, command in args.peer}
            for row in its_rows:
                speed, ceiling = ours[row]
                peers = {name: speeds[row.phase] for name, speeds in theirs.items()}
                latest = Round(kp=round(speed, 2), ceiling=round(ceiling, 2), peers=peers)
                records[row]["rounds"].append(latest)
                results["rows"][row.name] = records[row]
                print(f"{row.name}: {speed_report.ratio([latest]):.2f}x {latest}", file=sys.stderr)
            speed_report.save(results, args.results)


def peer(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    words = shlex.split(command)
    if not words or not (program := shutil.which(words[0])):
        raise argparse.ArgumentTypeError(f"{text!r} names no program; give NAME='BIN FLAGS'")
    return name, [os.path.abspath(program), *words[1:]]


def model(text: str) -> tuple[str, tuple[str, str]]:
    name, _, paths = text.partition("=")
    folder, _, gguf = paths.partition(",")
    if name not in MODELS:
        raise argparse.ArgumentTypeError(f"{name!r} has no rows; choose from {', '.join(MODELS)}")
    if not Path(gguf).is_file():
        raise argparse.ArgumentTypeError(f"{gguf!r} is not a file; give NAME=FOLDER,GGUF")
    return name, (folder, gguf)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peer", type=peer, action="append", default=[], metavar="NAME='BIN FLAGS'", help="the best counts")
    add(
        "--model", type=model, action="append", default=[], metavar="NAME=FOLDER,GGUF", help=", ".join(MODELS)
    )
    add("--rows", action="append", metavar="TEXT", help="only rows whose 'model: work' has this; repeatable")
    add("--threads", type=int, default=2, help="on every side (default: %(default)s)")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--options", type=json.loads, default={}, metavar="JSON", help="keyword arguments for LLM")
    add("--results", type=Path, default="speed.json", metavar="FILE", help="default: %(default)s")
    add("--chart", type=Path, metavar="FILE", help="write an SVG chart too")
    args = parser.parse_args()
    if args.model and not args.peer:
        parser.error("give at least one --peer")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if not isinstance(args.options, dict):
        parser.error("--options must be a JSON object")
    return args


def main() -> None:
    args = parse_arguments()
    results = speed_report.load(args.results)
    if models := dict(args.model):
        rows = [
            row for row in ROWS if row.model in models and any(part in row.name for part in args.rows or [""])
        ]
        if not rows:
            raise KpError(f"--rows matches no row of these models; rows have names like {ROWS[0].name!r}.")
        if results["cpu"] != speed_report.cpu_name():
            raise KpError(f"{args.results} was measured on {results['cpu']}; give another --results file.")
        speed_report.save(results, args.results)  # a bad path fails now, not after the first run
        for name in dict.fromkeys(row.model for row in rows):
            race(args, results, [row for row in rows if row.model == name], *models[name])
    if not results["rows"]:
        raise KpError(f"{args.results} holds no results yet; give --model and --peer.")
    print(speed_report.table(results))
    if args.chart:
        speed_report.chart(results, args.chart)


if __name__ == "__main__":
    try:
        main()
    except (KpError, OSError) as error:
        sys.exit(f"compare.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
