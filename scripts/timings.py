"""Time the library, the server and the command line, each row beside its ceiling or another row.

    python scripts/timings.py [PATTERN ...] [--threads N] [--json]

Rows marked `smol` run SmolLM2-135M. The others run two random layers under a vocabulary of DeepSeek's size,
so that what kp does around a model shows; `128 x 32` is 128 requests of 32 new tokens. `CPU` is the front
end's alone. `Over` is a row's time over its reference's: against ten of a smaller row, 1 is linear growth.
"""

import argparse
import asyncio
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from queue import SimpleQueue
from typing import Any, NamedTuple

import make_slice
import psutil
import serve_load
from huggingface_hub import snapshot_download

from kp import LLM, SamplingParams
from kp.measure import speed

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 129_280
SMALL = make_slice.LLAMA3_8B | {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": VOCABULARY,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 32768,
}  # fmt: skip
CACHE_TOKENS = 65536
TEXT = "\n".join(topics.values())
WORDS = sorted(set(re.findall(r" [a-z]{4,}", TEXT)))
BATCH, STEPS = 128, 32

rng = random.Random()
held = ExitStack()
threads: int | None = None


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float | None = None
    ceiling_seconds: float | None = None


class Row(NamedTuple):
    run: Callable[[], Timing]
    reference: str | None = None  # None: its ceiling, if it has one
    scale: float = 1  # its work over the reference's


def timed(work: Callable[[], object], cpu: Callable[[], float] = time.process_time) -> Timing:
    start, used = time.perf_counter(), cpu()
    work()
    return Timing(time.perf_counter() - start, cpu() - used)


# The models and the inputs.


@cache
def scratch() -> Path:
    return Path(held.enter_context(tempfile.TemporaryDirectory()))


@cache
def smol() -> str:
    return snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")


@cache
def small() -> str:
    """Its tokenizer is SmolLM2's, with made-up words added."""
    folder, draw = scratch() / "small", random.Random(0)
    make_slice.Slice(SMALL, folder, with_gguf=False).write()
    shutil.copy(Path(smol(), "tokenizer_config.json"), folder)
    tokenizer = json.loads(Path(smol(), "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words = [token for token in vocabulary if token.isalpha() and len(token) < 6]
    endings = [word for word in words if word.isascii()]
    while len(vocabulary) < VOCABULARY:
        if "".join(pair := (draw.choice(words), draw.choice(endings))) not in vocabulary:
            vocabulary["".join(pair)] = len(vocabulary)
            merges.append(" ".join(pair))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


def library(workers: int = 1) -> LLM:
    return _library(workers)


@cache
def _library(workers: int) -> LLM:
    llm = LLM(small(), workers=workers, threads=threads and max(threads, workers), cache_tokens=CACHE_TOKENS)
    speed.warm_up(held.enter_context(llm), [4] * BATCH)
    llm.prepare([1], SamplingParams(regex="a"))  # the first grammar has a row of its own
    return llm


@cache
def limits() -> Any:
    return library().measure_limits()


def ids(count: int) -> list[int]:
    return rng.choices(range(100, 40_000), k=count)


def text(tokens: int) -> str:
    """About this long, and in no cache."""
    start = rng.randrange(len(TEXT) - 5 * tokens)
    return library().tokenizer.decode(
        ids(1) + library().tokenizer.encode(TEXT[start:][: 5 * tokens])[:tokens]
    )


def chat(messages: int = 1, words: int = 8) -> list[dict[str, str]]:
    roles = ["user", "assistant"] * messages
    return [{"role": role, "content": "".join(rng.choices(WORDS, k=words))} for role in roles[:messages]]


def record(fields: int) -> dict[str, Any]:
    kinds = [{"type": "string"}, {"type": "string", "maxLength": 40}, {"enum": ["low", "high"]}]
    properties = {word.strip(): rng.choice(kinds) for word in rng.sample(WORDS, fields)}
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def tools(count: int, fields: int = 5) -> list[dict[str, Any]]:
    about = {"description": "".join(WORDS[:12]), "strict": True}
    functions = ({"name": f"tool{i}", "parameters": record(fields), **about} for i in range(count))
    return [{"type": "function", "function": function} for function in functions]


def sampling(max_tokens: int = STEPS, **options: Any) -> dict[str, Any]:
    """The bias ends a string about as soon as a trained model would."""
    quote = {library().tokenizer.encode('"')[0]: 10.0}
    return {"max_tokens": max_tokens, "temperature": 1.0, "ignore_eos": True, "logit_bias": quote} | options


# The library.


@cache
def smol_round(prompt: int, **options: Any) -> dict[str, Timing]:
    with LLM(smol(), threads=threads, speculate="off", cache_tokens=2048, **options) as llm:
        speed.warm_up(llm, [64])
        speeds = speed.measure(llm, [prompt], STEPS).speeds
    counts = {"prefill": prompt, "decode": STEPS}
    return {
        p: Timing(counts[p] / s.tokens_per_second, None, counts[p] / s.ceiling) for p, s in speeds.items()
    }


def smol_phase(phase: str, prompt: int, **options: Any) -> Timing:
    return smol_round(prompt, **options)[phase]


def smol_copies(count: int) -> Timing:
    with LLM(smol(), threads=threads) as llm:
        speed.warm_up(llm, [64])
        return timed(partial(llm.generate, [ids(300)] * count, SamplingParams(max_tokens=1)))


def generate(
    count: int, length: int, steps: int, workers: int = 1, shared: int = 0, **options: Any
) -> Timing:
    """`shared` tokens come before each prompt, and are cached."""
    llm, params, prefix = library(workers), SamplingParams(**sampling(steps, **options)), ids(shared)
    if shared:
        llm.generate([prefix], SamplingParams(max_tokens=1))
    timing = timed(partial(llm.generate, [prefix + ids(length) for _ in range(count)], params))
    batch = min(count, BATCH)
    least = length / llm.ceiling(limits(), batch, shared, length)
    least += (steps - 1) / llm.ceiling(limits(), batch, shared + length + steps // 2, 1)
    return timing._replace(ceiling_seconds=count * least)


def converse(count: int, params: dict[str, Any], **options: Any) -> Timing:
    """Streams, each prepared by itself as a server's are."""
    llm, ends = library(), SimpleQueue[Any]()

    def work() -> None:
        for messages in chats:
            request = llm.prepare(messages, SamplingParams(**params), **options)
            llm.submit(request, lambda piece: ends.put(None) if piece.completion else None, ends.put)
        for _ in chats:
            if error := ends.get():
                raise error

    chats = [chat() for _ in range(count)]
    return timed(work)


def prepare(prompt: Any, schema: Any = None, **options: Any) -> Timing:
    library().prepare(chat(), tools=tools(1))  # compiles the template
    return timed(partial(library().prepare, prompt, SamplingParams(json_schema=schema), **options))


def first_grammar() -> Timing:
    with LLM(small(), threads=threads) as llm:
        return timed(partial(llm.prepare, [1], SamplingParams(json_schema=record(5))))


# The server and the command line.


def command(*words: object) -> list[str]:
    return [
        sys.executable,
        "-P",
        "-m",
        "kp",
        *map(str, words),
        *([f"--threads={threads}"] if threads else []),
    ]


def run(*words: object, stdin: str = "") -> Timing:
    work = partial(subprocess.run, command(*words), input=stdin.encode(), check=True, capture_output=True)
    return Timing(timed(work).seconds)


@cache
def server() -> tuple[str, psutil.Process]:
    words = command("serve", small(), "--port=0", f"--cache-tokens={CACHE_TOKENS}")
    process = held.enter_context(subprocess.Popen(words, stderr=subprocess.PIPE, text=True))
    held.callback(process.terminate)
    assert process.stderr
    url = next(found[0] for line in process.stderr if (found := re.search(r"http://[\d.:]+", line)))
    next(line for line in process.stderr if "ready" in line)
    asyncio.run(post(url, {"messages": chat(), "n": BATCH, "regex": "a+", "max_tokens": 2}))
    return url, psutil.Process(process.pid)


async def post(url: str, body: dict[str, Any], path: str = "/v1/chat/completions") -> None:
    connection = await serve_load.Connection.open(url + path, json.dumps(body).encode())
    await connection.ended.wait()
    if connection.status != 200 or b'{"error":' in connection.body[-500:]:
        raise ConnectionError(bytes(connection.body[-500:]))


def http(count: int, steps: int, tokens: int = 0, beside: int = 0, **options: Any) -> Timing:
    """All at once, while one more client has a chat of `beside` messages tokenized over and over."""
    url, process = server()
    body, long_chat = sampling(steps, **options), {"messages": chat(beside)}
    chats = [[{"role": "user", "content": text(tokens)}] if tokens else chat() for _ in range(count)]

    async def clients() -> None:
        answers = asyncio.gather(*(post(url, body | {"messages": messages}) for messages in chats))
        while beside and not answers.done():
            await post(url, long_chat, "/tokenize")
        await answers

    return timed(lambda: asyncio.run(clients()), lambda: sum(process.cpu_times()[:2]))


def answer_one(tokens: int) -> Timing:
    return run("generate", small(), "--raw", "--max-tokens=1", stdin=text(tokens))


def answer_file(rows: int) -> Timing:
    source = scratch() / f"{rows}.jsonl"
    source.write_text("".join(json.dumps({"messages": chat()}) + "\n" for _ in range(rows)))
    return run("generate", small(), "--input", source, "--max-tokens=2")


def convert(*flags: str) -> Timing:
    """With no flags, a plain copy."""
    with tempfile.TemporaryDirectory() as folder:
        if not flags:
            return Timing(timed(partial(shutil.copytree, smol(), folder, dirs_exist_ok=True)).seconds)
        return run("convert", smol(), folder, *flags)


def evaluate(tokens: int, reference: str) -> Timing:
    (source := scratch() / "text.txt").write_text(TEXT)
    return run("eval", smol(), source, f"--tokens={tokens}", f"--reference={reference}")


def table() -> dict[str, Row]:
    rows = {"smol prefill 1": Row(partial(smol_phase, "prefill", 1))}
    formats = [("weights", name) for name in ("int8", "int4", "w8a16", "bf16", "fp16", "fp32")]
    for option, name in (*formats, ("kv", "int8"), ("kv", "fp32")):
        for phase, size in ("prefill", 512), ("decode", STEPS):
            rows[f"smol {phase} {size}, {option} {name}"] = Row(
                partial(smol_phase, phase, 512, **{option: name})
            )

    def grow(name: str, work: Callable[[int], Timing], *sizes: int) -> None:
        for size, smaller in zip(sizes, (0, *sizes), strict=False):
            reference = name.format(smaller) if smaller else None
            rows[name.format(size)] = Row(partial(work, size), reference, size / (smaller or size))

    def vary(name: str, work: Callable[..., Timing], reference: str | None, variants: dict[str, Any]) -> None:
        """A variant's options are made when it runs."""
        rows[name] = Row(work, reference)
        for variant, options in variants.items():
            rows[f"{name}, {variant}"] = Row(partial(lambda options: work(**options()), options), name)

    rows["smol 1 prompt of 300"] = Row(partial(smol_copies, 1))
    rows["smol 8 copies of it"] = Row(partial(smol_copies, 8), "smol 1 prompt of 300")
    for length in 1, 3200, 32_000:
        rows[f"prompt of {length:,}"] = Row(partial(generate, 1, length, 1))
    rows["prompt of 4,096, scored"] = Row(partial(generate, 1, 4096, 1, prompt_logprobs=5), "128 x 32")
    grow("answer of {:,}", lambda size: generate(1, 16, size), 400, 4000)
    grow("{:,} requests", lambda size: generate(size, 30, 2), 100, 1000, 10_000)
    schema = {"schema": lambda: {"json_schema": record(30)}}
    calls = {"8 tools": lambda: {"tools": tools(8), "tool_choice": "required"}}
    penalties = {"penalties": lambda: {"repetition_penalty": 1.1, "frequency_penalty": 0.1}}
    vary("128 x 32", partial(generate, BATCH, 30, STEPS), None, schema | penalties | {
        "regex": lambda: {"regex": r"([a-z]+ ){200}"},
        "top_p": lambda: {"temperature": 0.03, "top_p": 0.95, "logit_bias": None},
        "20 logprobs": lambda: {"logprobs": 20},
        "1,024 biases": lambda: {"logit_bias": dict.fromkeys(ids(1024), 0.1)},
        "4 stops": lambda: {"stop": [f"{word}:" for word in rng.sample(WORDS, 4)]},
        "256 stops": lambda: {"stop": [f"{word}:" for word in rng.sample(WORDS, 256)]},
    })  # fmt: skip
    vary("128 x 32 on 2 workers", partial(generate, BATCH, 30, STEPS, 2), "128 x 32", schema)
    vary("128 x 16 after 32,000", partial(generate, BATCH, 1, 16, shared=32_000), None, penalties)
    vary("128 streams", lambda **options: converse(BATCH, sampling(), **options), "128 x 32", calls | {
        "a tool allowed": lambda: {"tools": tools(1)},
    })  # fmt: skip
    vary("1,000 streams", lambda **options: converse(1000, sampling(2, **options)), "1,000 requests", schema)
    grow("prepare {:,} tokens", lambda size: prepare(text(size)), 3200, 32_000)
    grow("prepare {:,} messages", lambda size: prepare(chat(size)), 200, 2000)
    grow("prepare {:,} tools", lambda size: prepare(chat(), tools=tools(size, 2)), 20, 200)
    grow("prepare {:,} fields", lambda size: prepare(chat(), record(size)), 100, 1000)
    rows["prepare the first grammar"] = Row(first_grammar)

    rows["HTTP prompt of 1"] = Row(partial(http, 1, 1, 1), "prompt of 1")
    rows["HTTP prompt of 32,000"] = Row(partial(http, 1, 1, 32_000), "prompt of 32,000")
    rows["HTTP 1,000 requests"] = Row(partial(http, 1000, 2), "1,000 requests")
    rows["HTTP n of 128"] = Row(partial(http, 1, STEPS, n=BATCH), "128 x 32")
    vary("HTTP 128 streams", partial(http, BATCH, STEPS, stream=True), "128 x 32", schema | calls | {
        "20 logprobs": lambda: {"logprobs": True, "top_logprobs": 20},
    })  # fmt: skip
    crowded = partial(http, BATCH, 8, beside=2000, stream=True)
    vary("HTTP 128 streams of 8 beside long chats", crowded, None, schema)

    rows["smol load"] = Row(lambda: timed(lambda: LLM(smol(), threads=threads).close()))
    rows["smol CLI prompt of 1"] = Row(
        lambda: run("generate", smol(), "a", "--raw", "--max-tokens=1"), "smol load"
    )
    rows["CLI prompt of 1"] = Row(partial(answer_one, 1))
    rows["CLI prompt of 32,000"] = Row(partial(answer_one, 32_000), "prompt of 32,000")
    grow("CLI file of {:,}", answer_file, 1000, 10_000)
    rows["smol copy"] = Row(convert)
    for flag in "--weights=int8", "--weights=int4", "--to=channel-int8":
        rows[f"smol convert {flag}"] = Row(partial(convert, flag), "smol copy")
    rows["smol eval 2,048"] = Row(partial(evaluate, 2048, "none"), "smol prefill 512, weights int8", 4)
    rows["smol eval 2,048 against fp32"] = Row(
        partial(evaluate, 2048, "fp32"), "smol prefill 512, weights fp32", 4
    )
    return rows


def main() -> None:
    global threads
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="run the rows whose names match one")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--json", action="store_true", help="an object a line, in place of Markdown")
    options, rows = parser.parse_args(), table()
    threads = options.threads
    if not (names := [name for name in rows if re.search("|".join(options.patterns), name)]):
        parser.error("no row matches; they are:\n" + "\n".join(rows))

    @cache
    def measure(name: str) -> Timing:
        rng.seed(name)
        return rows[name].run()

    if not options.json:
        print("| Row | Seconds | CPU | Reference | Its seconds | Over |\n|---|--:|--:|---|--:|--:|")
    with held, suppress(KeyboardInterrupt):
        for name in names:
            (_, reference, scale), (seconds, cpu, least) = rows[name], measure(name)
            against = "ceiling" if least else None
            if reference:
                least = scale * measure(reference).seconds
                against = reference if scale == 1 else f"{scale:g} x ({reference})"
            cells = name, seconds, cpu, against, least, least and seconds / least
            if options.json:
                keys = "row", "seconds", "cpu_seconds", "reference", "reference_seconds", "over"
                print(json.dumps(dict(zip(keys, cells, strict=True))), flush=True)
            else:
                shown = (f"{cell:.3g}" if isinstance(cell, float) else cell or "" for cell in cells)
                print(f"| {' | '.join(shown)} |", flush=True)


if __name__ == "__main__":
    main()
