"""This process among those that torchrun started. Alone, it needs no process group."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import fully_shard

from kp.errors import KpError
from kp.numa.topology import Topology

_PATIENCE = timedelta(hours=6)  # the first rank may be downloading; torchrun notices one that dies


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1

    def reduce(self, tensor: Tensor, largest: bool = False) -> Tensor:
        """Sum over the ranks, in place."""
        if self.count > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX if largest else distributed.ReduceOp.SUM)
        return tensor

    def first[T](self, job: Callable[[], T]) -> T:
        """Run a job on the first rank. All wait for it, and get its result or its failure."""
        outcome: list[Any] = [None]
        if self.index == 0:
            try:
                outcome[0] = job()
            except (KpError, OSError) as error:
                outcome[0] = error
        if self.count > 1:
            distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast(T, outcome[0])

    def shard(self, modules: list[nn.Module]) -> None:
        """With FSDP2. Each module is gathered as a whole, and the last holds the others."""
        if self.count > 1:
            mesh = init_device_mesh(self.device.type, (self.count,))
            for module in modules:
                sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True)
                # Summed, not averaged: what HiF8's scales see of a gradient must not depend on the ranks.
                sharded.set_gradient_divide_factor(1.0)
                sharded.set_force_sum_reduction_for_comms(True)

    def free_bytes(self) -> int:
        """The memory that this rank may count on."""
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        topology = Topology.read()
        seats = topology.seats()
        return topology.spare_bytes(seats, [0] * len(seats)) * len(seats) // _neighbours()


def _neighbours() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@contextmanager
def join() -> Iterator[Ranks]:
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        if _neighbours() > gpus:
            raise KpError(
                f"{_neighbours()} ranks were started for {gpus} GPUs; "
                "start one for each, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:  # torch's own count ignores a container's quota
        torch.set_num_threads(sum(len(seat.cpus) for seat in Topology.read().seats()))
    if not distributed.is_torchelastic_launched():
        yield Ranks(device)
        return
    distributed.init_process_group("nccl" if gpus else "gloo", timeout=_PATIENCE)
    yield Ranks(device, distributed.get_rank(), distributed.get_world_size())
    distributed.destroy_process_group()
