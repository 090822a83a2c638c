"""`kp plan`: whether a model fits a machine, where its parts go, and how fast it will run."""

import os
from collections import Counter
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kp.cli.machine import MachineOptions
from kp.cli.options import JsonFlag, ModelOptions
from kp.cli.output import format_limits, note, write, write_json, write_table
from kp.engine.options import MOST_HOSTS, host_names
from kp.errors import KpError, format_bytes
from kp.request import check_number
lazy from kp import models
lazy from kp.checkpoint.config import Config
lazy from kp.checkpoint.files import read_json, weight_files
lazy from kp.checkpoint.formats import refuse_declared_format
lazy from kp.checkpoint.hub import locate
lazy from kp.checkpoint.store import stored_weights
lazy from kp.checkpoint.tensors import Checkpoint
lazy from kp.engine import forecast
lazy from kp.engine.blueprint import STEP_OUTPUTS, Blueprint
lazy from kp.engine.contents import check_files
lazy from kp.engine.cost import Limits, Load
lazy from kp.engine.spreading import Machine, fullest
lazy from kp.engine.traffic import Link, traffic
lazy from kp.numa.topology import Topology

_TOKENS = 512  # in the prompt and the context, unless a request holds fewer


def plan(
    model: ModelOptions,
    machine: MachineOptions,
    batch: Annotated[int, Option(min=1, help="Requests that decode at once.")] = 1,
    context: Annotated[
        int | None, Option(min=1, help="Tokens that each of them has cached.", show_default=str(_TOKENS))
    ] = None,
    prompt: Annotated[
        int | None, Option(min=1, help="Tokens in the prompt to prefill.", show_default=str(_TOKENS))
    ] = None,
    link_speed: Annotated[float, Option(min=0.001, help="With --hosts: Gbit/s each way at a host.")] = 100,
    link_latency: Annotated[float, Option(min=0, help="With --hosts: microseconds for a message.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a model fits, where each part goes, and how fast it will be.

    MODEL may be a config.json, and --hosts a number of equal machines.
    """
    folder, config = _read_config(model.model)
    longest = model.max_context or models.build(config).max_context
    context, prompt = (tokens or min(_TOKENS, longest) for tokens in (context, prompt))
    if max(context, prompt) > longest:
        raise KpError(
            f"a request holds {longest:,} tokens at most; give a --context and a --prompt within that."
        )
    hosts, sharing = _count_hosts(model.hosts)
    topology = machine.topology(model.workers).part(0, sharing, with_cores=True)
    seats = topology.seats(model.workers, model.threads)
    options = replace(model.memory_options(), weights=stored_weights(folder, model.weights))
    blueprint = fullest(config, options, Machine(topology, seats), hosts)
    blueprint, refusal = _with_files(blueprint, folder)
    needed = max(min(prompt + 1, longest), min(-(-batch // hosts), STEP_OUTPUTS) * context)
    enough = blueprint
    if needed > blueprint.cache_tokens:
        enough = fullest(config, replace(options, cache_tokens=needed), Machine(topology, seats), hosts)
        enough = enough.holding(
            blueprint.contents._replace(mtp=blueprint.contents.mtp and enough.contents.mtp)
        )
    link = Link(link_speed * 1e9 / 8, link_latency / 1e6)
    limits = machine.limits(seats)
    report = {
        "model": model.model,
        "described": machine.described,
        **_memory(blueprint, forecast.front_end_bytes(folder)),
        "needed_cache": {
            "tokens": needed,
            "fits": enough.spare_bytes() >= 0,
            "draft_layer": enough.contents.mtp,
        },
        "refusal": refusal,
        "limits": asdict(limits),
        "prompt": prompt,
        "batch": batch,
        "context": context,
        "prefill_tokens_per_second": forecast.prefill_speed(blueprint, limits, prompt, link),
        "decode_tokens_per_second": forecast.decode_speed(blueprint, limits, batch, context, link),
        "hosts": hosts,
        "link": link._asdict(),
        "prefill_traffic": traffic(blueprint, Load(1, 0, prompt, hosts))._asdict(),
        "decode_traffic": traffic(blueprint, forecast.decode_load(blueprint, batch, context))._asdict(),
    }
    if as_json:
        write_json(report)
    else:
        _write(report, topology, limits)
    if refusal:  # the plan holds for every other release of the model
        note(f"kp: a load would be refused: {refusal}")


def _count_hosts(given: str | None) -> tuple[int, int]:
    """How many there are, and the fewest that share one machine."""
    if given and given.isdecimal():
        check_number("--hosts", int(given), Integral, 1, MOST_HOSTS)
        return int(given), 1
    names = Counter(["localhost"] if given is None else host_names(given))
    return names.total(), min(names.values())


def _with_files(blueprint: Blueprint, folder: Path) -> tuple[Blueprint, str | None]:
    """The one that holds the weights, if they are all here, and what a load would refuse."""
    config = blueprint.design.config
    try:
        config.check_generation()
        names, _ = weight_files(folder, os.listdir(folder))
        if names and all((folder / name).exists() for name in names):
            checkpoint = Checkpoint(folder)
            blueprint = blueprint.holding(blueprint.found_in(checkpoint))
            check_files(checkpoint, config, blueprint.whole)
        else:
            refuse_declared_format(config.values)
    except KpError as error:
        return blueprint, str(error)
    return blueprint, None


def _read_config(model: str) -> tuple[Path, Config]:
    if (path := Path(model).expanduser()).suffix == ".json" and not path.is_dir():
        return path.parent, Config(read_json(path), source=str(path))
    folder = locate(model)
    return folder, Config.load(folder)


def _memory(blueprint: Blueprint, front_end_bytes: int) -> dict[str, Any]:
    footprints, design = blueprint.footprints(), blueprint.design
    spare = blueprint.spare_bytes()
    return {
        "weights": design.weights,
        "kv": design.capacity.kv,
        "placement": design.placement,
        "draft_layer": design.spread.mtp,
        "fits": spare >= 0,
        "shortfall_bytes_per_worker": max(-spare, 0),
        "workers": [
            {"node": seat.node, "threads": len(seat.cpus), **asdict(forecast.holding(layout))}
            | {
                f"{part}_bytes": size
                for part, size in (asdict(footprint) | {"total": footprint.total}).items()
            }
            for seat, layout, footprint in zip(blueprint.seats, blueprint.layouts, footprints, strict=True)
        ],
        "front_end_bytes": front_end_bytes,
        "total_bytes": front_end_bytes + sum(footprint.total for footprint in footprints),
        "cache_tokens": blueprint.pages * blueprint.page_tokens,
        "room_tokens": blueprint.room_tokens(),
    }


def _write(report: dict[str, Any], topology: Topology, limits: Limits) -> None:
    nodes = topology.nodes
    drafts = ", with the draft layer" if report["draft_layer"] else ""
    write("{model}: weights in {weights}, cache in {kv}".format_map(report) + drafts)
    write(
        f"{'Described' if report['described'] else 'This'} machine: nodes {len(nodes)}, "
        f"cores {sum(len(node.cores) for node in nodes)}, "
        f"{format_bytes(sum(node.available_bytes for node in nodes))} available"
    )
    if (hosts := report["hosts"]) > 1:
        write(f"Hosts: {hosts} of those, with {report['placement']} experts. Below is the fullest.")
    write(f"Limits: {format_limits(limits)}\n")
    parts = ["weights", "cache", "working", "total"]
    write_table(
        ["worker", "node", "threads", "heads", "experts", "slice width", *parts],
        (
            [
                index,
                worker["node"],
                worker["threads"],
                "shared" if worker["heads"] is None else worker["heads"],
                worker["experts"] or "-",
                "/".join(map(str, worker["slice_widths"])) or "-",
                *(format_bytes(worker[f"{part}_bytes"]) for part in parts),
            ]
            for index, worker in enumerate(report["workers"])
        ),
    )
    total, front_end, short = (
        format_bytes(report[key]) for key in ("total_bytes", "front_end_bytes", "shortfall_bytes_per_worker")
    )
    write(f"\nMemory: {total}, of which the front end takes {front_end}")
    if report["fits"]:
        write("It fits.")
    else:
        remedy = "Add memory, nodes or hosts, or choose smaller --weights"
        if report["room_tokens"]:
            remedy = "The weights alone fit, so lower --cache-tokens and --max-context"
        write(f"It does not fit: a worker lacks {short}. {remedy}.")
    beside = " beside the draft layer" if report["draft_layer"] else ""
    write("Cache: {cache_tokens:,} tokens, with room for {room_tokens:,}".format_map(report) + beside)
    if (needed := report["needed_cache"])["tokens"] > report["cache_tokens"]:
        verdict = "fits" if needed["fits"] else "does not fit"
        if needed["fits"] and report["draft_layer"] and not needed["draft_layer"]:
            verdict += " without the draft layer"
        write(f"This prompt and batch need --cache-tokens {needed['tokens']}, which {verdict}.")
    write("Prefill of {prompt:,} tokens: about {prefill_tokens_per_second:,.1f} tokens/s".format_map(report))
    decode = "Decode at batch {batch}, context {context:,}: about {decode_tokens_per_second:,.1f} tokens/s"
    write(decode.format_map(report))
    for phase, name in (("prefill", "that prefill"), ("decode", "a decode step")) if hosts > 1 else ():
        moved = report[f"{phase}_traffic"]
        size = moved["total_bytes"] / 1e6
        write(f"Between hosts, in {name}: {size:,.2f} MB in {moved['exchanges']} exchanges")
