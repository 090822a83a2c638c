"""`kp bench`: prefill and decode speed."""

import os
from dataclasses import asdict
from typing import Annotated

from typer import Option

from kp.cli.options import JsonFlag, ModelOptions
from kp.cli.output import format_limits, note, write, write_json, write_table
from kp.errors import KpError, format_bytes
lazy from kp.engine.blueprint import STEP_OUTPUTS
lazy from kp.engine.host import pss_bytes
lazy from kp.measure.speed import Round, measure, medians, warm_up

_SPARE_TOKENS = 128  # for each request: the rest of its last page, and the page that the scheduler keeps free


def bench(
    model: ModelOptions,
    prompt: Annotated[int, Option(min=1, help="Tokens in each prompt.")] = 512,
    generate: Annotated[int, Option(min=1, help="Tokens to decode for each request.")] = 64,
    batch: Annotated[
        list[str] | None, Option(metavar="N,...", show_default="1", help="Requests at once; repeatable.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Runs to take the median of.")] = 3,
    profile: Annotated[bool, Option("--profile", help="Also give the time of each kind of op.")] = False,
    uniform_routing: Annotated[
        bool, Option("--uniform-routing", help="Use every expert equally, which the model itself would not.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure prefill and decode speed on random tokens, none of them prefilled from the prefix cache."""
    hosts = model.host_count
    sizes = _batch_sizes(batch or ["1"], hosts)
    if uniform_routing and model.record_load:
        raise KpError("--uniform-routing would record a load that is not the model's; drop --record-load.")
    apart = profile or max(sizes) > 1
    needed = max(-(-max(sizes) // hosts) * (prompt + generate + _SPARE_TOKENS), model.max_context or 0)
    results = {}
    with model.load(
        prefix_cache=apart, cache_tokens=model.cache_tokens or needed, _uniform_routing=uniform_routing
    ) as llm:
        for size in sizes:
            note(f"Timing batch {size}...")
            warm_up(llm, [prompt] * size)
            results[size] = medians([measure(llm, [prompt] * size, generate, apart) for _ in range(rounds)])
        weights, reports = llm.host.blueprint.design.weights, llm.describe_workers()
        host_bytes = [sum(worker.pss_bytes for worker in host) for host in reports]
        memory_bytes = pss_bytes(os.getpid()) + sum(host_bytes)

    workers, threads = sum(map(len, reports)), sum(len(worker.cpus) for host in reports for worker in host)
    if as_json:
        runs = [
            {"batch": size, "limits": asdict(result.limits)}
            | {"drafted_tokens": result.drafted_tokens, "accepted_tokens": result.accepted_tokens}
            | {phase: asdict(speed) for phase, speed in result.speeds.items()}
            | ({"profile": result.profiles} if profile else {})
            for size, result in results.items()
        ]
        setting = {"model": model.model, "weights": weights, "workers": workers, "threads": threads}
        setting |= {"hosts": hosts, "uniform_routing": uniform_routing, "host_bytes": host_bytes}
        work = {"prompt": prompt, "generate": generate, "rounds": rounds}
        write_json(setting | work | {"memory_bytes": memory_bytes, "runs": runs})
        return
    crew = f"{f'hosts {hosts}, ' if model.hosts else ''}workers {workers}, threads {threads}"
    write(f"{model.model} in {weights}: {crew}, {format_bytes(memory_bytes)}")
    if uniform_routing:
        write("Routing is forced to be uniform: these are not the speeds of the model's own answers.")
    write(
        f"Limits{' of a host' if model.hosts else ''}: {format_limits(medians([*results.values()]).limits)}\n"
    )
    _write_speeds(results, {"prefill": prompt, "decode": generate})
    for size, result in results.items() if profile else ():
        _write_profiles(size, result)


def _batch_sizes(flags: list[str], hosts: int) -> list[int]:
    most = hosts * STEP_OUTPUTS
    words = [word.strip() for word in ",".join(flags).split(",")]
    if not all(word in map(str, range(1, most + 1)) for word in words):
        raise KpError(f"--batch is {','.join(flags)!r}; give numbers from 1 to {most}, such as 1,32.")
    return list(dict.fromkeys(map(int, words)))


def _write_speeds(results: dict[int, Round], tokens: dict[str, int]) -> None:
    write_table(
        ["work", "batch", "tokens/s", "ceiling", "share", "weights read", "drafts accepted"],
        (
            [
                f"{phase} {tokens[phase]}",
                size,
                f"{speed.tokens_per_second:,.1f}",
                f"{speed.ceiling:,.1f}",
                f"{speed.share_of_ceiling:.0%}",
                f"{speed.weight_bytes_per_second / 1e9:,.1f} GB/s" if phase == "decode" else "",
                f"{result.accepted_tokens:.0f} of {result.drafted_tokens:.0f}" if phase == "decode" else "",
            ]
            for size, result in results.items()
            for phase, speed in result.speeds.items()
        ),
    )


def _write_profiles(size: int, result: Round) -> None:
    for phase, seconds in result.profiles.items():
        total = sum(seconds.values())
        ranked = [*sorted(seconds.items(), key=lambda item: -item[1]), ("total", total)]
        write("")
        write_table(
            [f"{phase}, batch {size}", "ms a step" if phase == "decode" else "ms", "share"],
            ([op, f"{spent * 1e3:,.3f}", f"{spent / total:.1%}"] for op, spent in ranked),
        )
