#!/usr/bin/env python3
"""Time kp on the GPU beside the card's limits, transformers, and plain loading. Prints a line a figure.

It needs the cuda extra, and transformers on a CUDA build of torch. If FOLDER is missing, it gets a model of
Llama-2-7B's shape in fp16 with random weights: 13.5 GB. Loads are from a warm page cache.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

from kp import LLM
from kp.checkpoint.tensors import Checkpoint
from kp.measure.speed import measure, medians, warm_up

LLAMA2_7B = {"hidden_size": 4096, "intermediate_size": 11008, "max_position_embeddings": 4096}
ROUNDS, PROMPT, STEPS, LONG_PROMPT = 3, 512, 128, 2048


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def write_model(folder: Path) -> None:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**LLAMA2_7B), dtype=torch.float16
        )
    model.save_pretrained(folder, max_shard_size="5GB")


def load_plainly(folder: Path) -> None:
    """Read each tensor into memory, and copy it to the card."""
    checkpoint = Checkpoint(folder)
    held = torch.empty(
        sum(path.stat().st_size for path in checkpoint.paths), dtype=torch.uint8, device="cuda"
    )
    for name, file in checkpoint.files.items():
        dtype, rows, columns, offset = file.extent(name)
        values = np.fromfile(file.path, np.uint8, rows * columns * dtype.itemsize, offset=offset)
        held[: len(values)].copy_(torch.from_numpy(values))
        held = held[len(values) :]


def time_loading(folder: Path) -> None:
    ours, plain = [], []
    for _ in range(ROUNDS):
        plain.append(seconds(lambda: load_plainly(folder)))
        torch.cuda.empty_cache()
        start = time.perf_counter()
        with LLM(folder, device="cuda"):
            ours.append(time.perf_counter() - start)
    print(
        f"loading: {median(ours):.2f} s, plainly {median(plain):.2f} s: {median(plain) / median(ours):.1f}x"
    )


def time_kp(llm: LLM) -> float:
    """Returns the seconds of a decoding step."""
    config, weights = llm.host.blueprint.design.config, llm.host.blueprint.design.weights
    warm_up(llm, [PROMPT])
    result = medians([measure(llm, [PROMPT], STEPS) for _ in range(ROUNDS)])
    decode, bandwidth = result.speeds["decode"], result.limits.bytes_per_second
    print(
        f"{weights} decode after {PROMPT}: {1e3 / decode.tokens_per_second:.2f} ms a token; weights alone "
        f"are {decode.weight_bytes_per_second / bandwidth:.1%} of {bandwidth / 1e9:,.0f} GB/s"
    )
    result = medians([measure(llm, [LONG_PROMPT], 0) for _ in range(ROUNDS + 1)][1:])
    rate, peak = result.speeds["prefill"].tokens_per_second, result.limits.ops(weights)
    hidden, layers = config.size("hidden_size"), config.size("num_hidden_layers")
    # Only what is computed: the causal half of attention, and the last layer's first product.
    layer = 2 * hidden * (4 * hidden + 3 * config.size("intermediate_size") + LONG_PROMPT)
    done = rate * ((layers - 1) * layer + 6 * hidden**2)
    print(
        f"{weights} prefill {LONG_PROMPT}: {1e3 * LONG_PROMPT / rate:.1f} ms, {done / 1e12:.0f} Tflop/s: "
        f"{done / peak:.1%} of {peak / 1e12:.0f}"
    )
    return 1 / decode.tokens_per_second


def time_transformers(folder: Path) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, device_map="cuda")

    def generate(prompt: int, count: int) -> float:
        tokens = torch.randint(model.config.vocab_size, (1, prompt), device="cuda")
        return seconds(
            lambda: model.generate(tokens, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        )

    step = median((generate(PROMPT, 1 + STEPS) - generate(PROMPT, 1)) / STEPS for _ in range(ROUNDS))
    prefill = median(generate(LONG_PROMPT, 1) for _ in range(ROUNDS))
    print(f"transformers: {1e3 * step:.2f} ms a token; prefill {LONG_PROMPT} in {1e3 * prefill:.1f} ms")
    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    print(torch.cuda.get_device_name())
    if not folder.exists():
        write_model(folder)
        torch.cuda.empty_cache()
    time_loading(folder)
    with LLM(folder, device="cuda", prefix_cache=False, speculate="off") as llm:
        ours = time_kp(llm)
    print(f"kp decodes {time_transformers(folder) / ours:.1f}x as fast as transformers")


if __name__ == "__main__":
    main()
