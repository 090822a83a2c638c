"""The flags that describe a machine to `kp plan`, in place of the one that it runs on."""

from dataclasses import astuple, dataclass
from typing import Annotated, Any

from typer import Option

from kp.request import check_number
lazy from kp.engine.cost import Limits, measure_limits
lazy from kp.numa.topology import Seat, Topology

# About one socket of a current server.
_NODES, _CORES, _MEMORY_GIB, _BANDWIDTH_GB, _INT8_GOPS = 1, 32, 256, 200, 300


def _machine(text: str, default: int) -> Any:
    panel = "Another machine (with none of these, this one is measured)"
    return Option(help=text, show_default=str(default), rich_help_panel=panel)


@dataclass(frozen=True)
class MachineOptions:
    nodes: Annotated[int | None, _machine("NUMA nodes.", _NODES)] = None
    cores: Annotated[int | None, _machine("Physical cores of a node.", _CORES)] = None
    memory: Annotated[float | None, _machine("GiB of a node.", _MEMORY_GIB)] = None
    bandwidth: Annotated[float | None, _machine("GB/s that a node reads.", _BANDWIDTH_GB)] = None
    int8_rate: Annotated[float | None, _machine("Gop/s of a core in int8.", _INT8_GOPS)] = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                whole = isinstance(value, int)
                check_number(f"--{name.replace('_', '-')}", value, type(value), 1 if whole else 0.001, 10**6)

    @property
    def described(self) -> bool:
        return any(astuple(self))

    def topology(self, workers: int | None) -> Topology:
        if not self.described:
            return Topology.read()
        size_bytes = int((self.memory or _MEMORY_GIB) * 2**30)
        return Topology.described(self.nodes or workers or _NODES, self.cores or _CORES, size_bytes)

    def limits(self, seats: list[Seat]) -> Limits:
        cpus, nodes = {cpu for seat in seats for cpu in seat.cpus}, {seat.node for seat in seats}
        if not self.described:
            return measure_limits([*cpus])
        bandwidth, rate = self.bandwidth or _BANDWIDTH_GB, self.int8_rate or _INT8_GOPS
        return Limits.described(len(nodes) * bandwidth * 1e9, len(cpus) * rate * 1e9)
