"""`kp info`: this machine, as kp sees it."""

from dataclasses import asdict

from kp.cli.options import JsonFlag
from kp.cli.output import format_cpus, format_limits, write, write_json, write_table
from kp.errors import format_bytes
lazy from kp.engine.cost import measure_limits
lazy from kp.numa.health import Abilities, diagnose
lazy from kp.numa.topology import Topology


def info(as_json: JsonFlag = False) -> None:
    """Show this machine's nodes, instruction set and measured limits, and what is misconfigured."""
    topology = Topology.read()
    nodes = topology.nodes
    abilities = Abilities.probe(nodes[0].id)
    findings = diagnose(topology, abilities)
    cpus = [cpu for seat in topology.seats() for cpu in seat.cpus]
    limits = measure_limits(cpus)
    alone = [measure_limits(node.cores[: topology.cpu_quota]) for node in nodes] if nodes[1:] else [limits]

    if as_json:
        measured = [asdict(node) | {"limits": asdict(own)} for node, own in zip(nodes, alone, strict=True)]
        figures = {"nodes": measured, "limits": asdict(limits), "findings": [*map(asdict, findings)]}
        write_json(asdict(topology) | asdict(abilities) | figures)
        return
    write_table(
        ["node", "cores", "CPUs", "memory", "available", "GB/s", "int8 Gop/s"],
        (
            [
                node.id,
                len(node.cores),
                format_cpus(node.cores),
                *map(format_bytes, (node.total_bytes, node.available_bytes)),
                f"{own.bytes_per_second / 1e9:,.1f}",
                f"{own.int8_ops / 1e9:,.0f}",
            ]
            for node, own in zip(nodes, alone, strict=True)
        ),
    )
    for reason in topology.skipped:
        write(f"Skipped {reason}.")
    write(f"\nInstruction set: {abilities.isa} (available: {', '.join(abilities.isas)})")
    write(f"On all {len(cpus)} threads: {format_limits(limits)}\n")
    for finding in findings:
        write(f"Problem: {finding.problem}.\n Remedy: {finding.remedy}.")
    if not findings:
        write("Nothing is misconfigured.")
