#!/usr/bin/env python3
"""Decode speed with drafts and without, in turn, on tasks that repeat their prompt and on open-ended chat.

    speculation.py MODEL [--batch N] [--peer NAME=URL ...]

A peer is a running llama-server with the same model. It is sent the same token ids and reports its own speed.
"""

import argparse
import colorsys
import inspect
import json
import shlex
import urllib.request
from contextlib import nullcontext
from pydoc_data.topics import topics
from statistics import median
from unittest.mock import patch

from kp import LLM, SamplingParams
from kp.measure.speed import overall_speed

_PROSE = " ".join(topics["exceptions"].split()[1:170])
_ORDERS = [
    f"Order {1041 + 37 * i} was placed on 2026-0{i + 2}-1{i} for {item}, to be sent to {street}."
    for i, (item, street) in enumerate(
        [
            ("two stainless steel water bottles with bamboo lids", "14 Harbour View Road, North Haven"),
            ("a refurbished mechanical keyboard with brown switches", "207 Orchard Lane, West Fairfield"),
            ("six packets of heirloom tomato seeds", "9 Old Mill Crescent, Lower Ashby"),
            ("one waterproof hiking jacket in forest green", "88 Station Approach, Greater Marlow"),
        ]
    )
]
TASKS = {
    "edit code": [
        f"Rename the variable {old} to {new} in this code. Give the whole code again.\n\n```python\n{code}```"
        for old, new, code in (
            ("maxc", "largest", inspect.getsource(colorsys.rgb_to_hls)),
            ("s", "text", inspect.getsource(shlex.quote) + inspect.getsource(shlex.split)),
        )
    ],
    "correct text": [
        "Correct the spelling in this text. Give the whole text again, and nothing else.\n\n"
        + _PROSE.replace("occurred", "ocurred").replace("normal", "normel").replace("division", "divison")
    ],
    "extract fields": [
        "Extract the number, date, item and address of each order as a JSON list.\n\n" + "\n".join(_ORDERS)
    ],
    "open chat": [
        "Write a short story about a lighthouse keeper.",
        "What should I think about before I adopt a dog?",
        "Explain how vaccines work.",
        "Give me ideas for a weekend in a city that I know well.",
    ],
}


def kp_speed(llm: LLM, prompts: list[list[int]], params: SamplingParams, drafts: bool) -> tuple[float, float]:
    """Tokens a second from the first token, and the share of drafted tokens that were accepted."""
    # On one load, since two of the same model differ in speed by where their memory lies.
    with nullcontext() if drafts else patch.object(llm._engine, "_speculation", None):
        usages = [completion.usage for completion in llm.generate(prompts, params)]
    accepted = sum(usage.accepted_tokens for usage in usages) / max(sum(u.drafted_tokens for u in usages), 1)
    return overall_speed(usages), accepted


def peer_speed(url: str, prompt: list[int], tokens: int) -> float:
    body = json.dumps({"prompt": prompt, "n_predict": tokens, "temperature": 0}).encode()
    request = urllib.request.Request(f"{url}/completion", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return float(json.load(reply)["timings"]["predicted_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--task", action="append", choices=TASKS, help="default: all")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=256, help="most in an answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    args = parser.parse_args()
    peers = dict(peer.split("=", 1) for peer in args.peer)
    params = SamplingParams(max_tokens=args.tokens, temperature=0)

    print(f"| Task | {' | '.join([*peers, 'kp, off', 'kp, auto'])} | auto over off | Accepted |")
    with LLM(args.model) as llm:
        for task in args.task or TASKS:
            texts = TASKS[task]
            if args.batch > 1:
                texts = [f"{texts[i % len(texts)]}\n\n(Request {i + 1})" for i in range(args.batch)]
            prompts = [[*llm.prepare([{"role": "user", "content": text}]).token_ids] for text in texts]
            llm.generate(prompts, SamplingParams(max_tokens=1))  # both sides find them cached
            rows = []
            for _ in range(args.rounds):
                for group in [prompts] if args.batch > 1 else ([prompt] for prompt in prompts):
                    theirs = [peer_speed(url, group[0], args.tokens) for url in peers.values()]
                    (off, _), (auto, accepted) = (kp_speed(llm, group, params, on) for on in (False, True))
                    rows.append([*theirs, off, auto, auto / off, accepted])
            *speeds, ratio, accepted = map(median, zip(*rows, strict=True))
            cells = [task, *(f"{speed:.1f}" for speed in speeds), f"{ratio:.3f}", f"{accepted:.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
