"""Between safetensors files and tensors that may be sharded. One tensor at a time is whole in memory."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from kp.checkpoint.files import INDEX, check_disk
from kp.checkpoint.tensors import Checkpoint
from kp.convert.writer import Entry, Item, Output, Write, document, lay_out, write_files
from kp.train.folder import save_folder
from kp.train.ranks import Ranks


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def assign(tensor: Tensor, whole: Tensor) -> None:
    if isinstance(tensor, DTensor):
        whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(whole)


def read(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Tensor:
    checkpoint.check(name, shape)
    with checkpoint.read(name, range(math.prod(shape[:-1]))) as rectangle:
        return torch.from_numpy(rectangle.floats()).view(shape)


def save(
    folder: Path,
    tensors: Mapping[str, Tensor],
    small: Mapping[str, bytes],
    ranks: Ranks,
    narrow: bool = False,
) -> None:
    """All ranks call it, and the first writes. `narrow` stores matrices in bf16, but for the routers."""

    def gather(entry: Entry, write: Write) -> None:
        tensor = tensors[entry.name].detach()
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        write(
            entry.name,
            0,
            (tensor.bfloat16().view(torch.int16) if entry.dtype == "BF16" else tensor).cpu().numpy(),
        )

    def item(name: str, tensor: Tensor) -> Item:
        narrowed = narrow and tensor.ndim > 1 and not name.endswith(".gate.weight")
        entry = Entry(name, "BF16" if narrowed else "F32", tuple(tensor.shape))
        return Item([entry], lambda: [partial(gather, entry)])

    items = [item(name, tensor) for name, tensor in tensors.items()]
    files = lay_out(Output("model", items, lambda _: {}))
    homes = {entry.name: file.name for file in files for entry in file.entries}
    total_bytes = sum(entry.size_bytes for file in files for entry in file.entries)
    index = document({"metadata": {"total_size": total_bytes}, "weight_map": homes})
    if ranks.index == 0:
        check_disk(folder.name, folder.parent, total_bytes, "make room, and run the same command again")
        # On one thread, so in the other ranks' order.
        save_folder(folder, {**small, INDEX: index}, lambda path: write_files(path, files, 1, lambda _: None))
    else:
        for job in (job for item in items for job in item.jobs()):
            job(lambda *_: None)
