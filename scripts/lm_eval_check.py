"""Score one local task with lm-eval twice: through a running `kp serve MODEL`, and through transformers.

    python scripts/lm_eval_check.py MODEL http://127.0.0.1:8000 TEXT

The task is cut from TEXT: given 24 words, pick the next 3 among those of three other passages.
Needs `lm-eval[api]` and `accelerate`. Exits non-zero if a score differs by more than 0.01.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT_WORDS, ENDING_WORDS, CHOICES = 24, 3, 4
METRICS = ("acc", "acc_norm")


def write_task(folder: Path, words: list[str], questions: int) -> None:
    rng = random.Random(0)
    rows = []
    for _ in range(questions):
        starts = rng.sample(range(CONTEXT_WORDS, len(words) - ENDING_WORDS), CHOICES)
        label = rng.randrange(CHOICES)
        context = " ".join(words[starts[label] - CONTEXT_WORDS : starts[label]])
        endings = [" ".join(words[start : start + ENDING_WORDS]) for start in starts]
        rows.append(json.dumps({"context": context, "endings": endings, "label": label}))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "metric_list": [{"metric": metric} for metric in METRICS],
    }
    (folder / "endings.yaml").write_text(json.dumps(task))  # JSON is YAML


def score(folder: Path, backend: str, settings: str) -> tuple[dict[str, float], list[float]]:
    """The task's scores, and every ending's log likelihood."""
    output = folder / backend
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        "--model",
        backend,
        "--model_args",
        settings,
        "--device",
        "cpu",
    ]
    command += ["--tasks", "endings", "--include_path", str(folder), "--batch_size", "16"]
    subprocess.run([*command, "--log_samples", "--output_path", output], stdout=sys.stderr, check=True)
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]["endings"]
    samples = map(json.loads, next(output.rglob("samples_*.jsonl")).read_text().split("\n")[:-1])
    likelihoods = [float(value) for sample in samples for value, _ in sample["filtered_resps"]]
    return {metric: results[f"{metric},none"] for metric in METRICS}, likelihoods


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("url")
    parser.add_argument("text", type=Path)
    parser.add_argument("--questions", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder, options.text.read_text().split(), options.questions)
        served = f"model={options.model},base_url={options.url}/v1/completions,tokenizer_backend=huggingface"
        ours, our_values = score(folder, "local-completions", served)
        theirs, their_values = score(folder, "hf", f"pretrained={options.model},dtype=float32")
    gaps = [abs(a - b) for a, b in zip(our_values, their_values, strict=True)]
    gap = {"mean": sum(gaps) / len(gaps), "largest": max(gaps)}
    print(json.dumps({"kp": ours, "transformers": theirs, "log_likelihood_gap": gap}))
    sys.exit(any(round(abs(ours[metric] - theirs[metric]), 9) > 0.01 for metric in METRICS))


if __name__ == "__main__":
    main()
