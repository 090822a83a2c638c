"""`kp numa-test`: several workers, checked against one."""

from dataclasses import asdict, replace
from typing import Any

from kp.cli.options import DefaultModelOptions, JsonFlag
from kp.cli.output import format_cpus, note, write, write_json, write_table
from kp.errors import KpError, format_bytes
lazy from kp.checkpoint.config import Config
lazy from kp.checkpoint.hub import locate
lazy from kp.checkpoint.store import stored_weights
lazy from kp.llm import LLM
lazy from kp.measure import agreement
lazy from kp.numa.topology import Topology


def numa_test(model: DefaultModelOptions, as_json: JsonFlag = False) -> None:
    """Check several workers against one: by default one a node and at least two, in fp32 if that fits."""
    if model.workers is not None and model.workers < 2:
        raise KpError(f"--workers is {model.workers}, which leaves nothing to compare; give 2 or more.")

    def several(topology: Topology) -> int:
        return model.workers or max(2, len(topology.nodes))

    here = Topology.read()
    plans = [here.seats(workers, model.threads) for workers in (1, several(here))]
    cache_tokens = model.cache_tokens or max(agreement.CACHE_TOKENS, model.max_context or 0)
    config = Config.load(folder := locate(model.model))
    weights = stored_weights(folder, model.weights)
    model = replace(model, weights=weights, cache_tokens=cache_tokens, prefix_cache=False)
    if not (weights or model.hosts) and agreement.fits_in_fp32(config, model.memory_options(), here, plans):
        model = replace(model, weights="fp32")

    note("Running one worker...")
    with model.load(workers=1) as llm:
        reference, topology = agreement.ask(llm), llm.host.blueprint.topology  # with hosts, one of theirs
    count = several(topology)
    note(f"Running {count} workers...")
    with model.load(workers=count) as llm:
        answers, workers, design = agreement.ask(llm), _workers(llm), llm.host.blueprint.design
    checks = agreement.compare(reference, answers, exact=design.weights == design.capacity.kv == "fp32")
    passed, simulated = all(check.passed for check in checks), count > len(topology.nodes)

    if as_json:
        setting = {"model": model.model, "weights": design.weights, "placement": design.placement}
        verdict = {"checks": [*map(asdict, checks)], "passed": passed}
        write_json(setting | {"simulated": simulated, "workers": workers} | verdict)
    else:
        where = ", on every host" if model.hosts else ""
        write(f"{model.model} in {design.weights}: {count} workers against one{where}")
        if simulated:
            write("The nodes are simulated: there are more workers than NUMA nodes.")
        _write_workers(workers)
        for check in checks:
            write(
                f"{check.phase}, {check.tokens} tokens: {check.measure} {check.value:.2g}, "
                f"bound {check.bound:g}: {'ok' if check.passed else 'MISMATCH'}"
            )
    if not passed:
        raise KpError(f"{count} workers disagree with one; use --workers 1, and report this with `kp info`.")


def _workers(llm: LLM) -> list[dict[str, Any]]:
    return [asdict(worker) for host in llm.describe_workers() for worker in host]


def _write_workers(workers: list[dict[str, Any]]) -> None:
    def placement(pages: dict[int, int]) -> str:
        shares = (
            f"{count / sum(pages.values()):.0%} on node {node}" for node, count in sorted(pages.items())
        )
        return ", ".join(shares) or "unknown"

    write("")
    write_table(
        ["worker", "node", "CPUs", "planned", "measured", "placed by", "own pages", "its part of the shared"],
        (
            [
                index,
                worker["node"],
                format_cpus(worker["cpus"]),
                *map(format_bytes, (worker["planned_bytes"], worker["pss_bytes"])),
                "binding" if worker["bound"] else "first touch",
                *map(placement, (worker["page_nodes"], worker["host_page_nodes"])),
            ]
            for index, worker in enumerate(workers)
        ),
    )
    write("")
