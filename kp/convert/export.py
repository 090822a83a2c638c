"""What a Hugging Face folder in bf16 or channel int8 holds: every tensor of a source of any family."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from kp.checkpoint.files import INDEX
from kp.checkpoint.tensors import Checkpoint
from kp.convert.writer import Entry, Item, Output, Write, document, verbatim
from kp.cpu.load import pieces
from kp.models.weights import Weights
from kp.ops import Block

# The matrices that DeepSeek publishes in FP8, and their like in other families.
_PROJECTION = re.compile(
    r".*\.(?!eh_proj\.|weights_proj\.)(\w+_proj|kv_a_proj_with_mqa|wq_b|wk|input_linear|output_linear)\.weight"
)
_ROUTER = re.compile(r".*\.(gate|router|router\.layer)\.weight")
_NOT_WEIGHTS = ("F64", "I64", "BOOL")


def output(checkpoint: Checkpoint, config: dict[str, Any], int8: bool) -> Output:
    items = [_item(checkpoint, name, int8) for name in checkpoint.detector.names()]
    entries = [entry for item in items for entry in item.entries]

    def documents(homes: dict[str, str]) -> dict[str, bytes]:
        index = {"metadata": {"total_size": sum(entry.size_bytes for entry in entries)}, "weight_map": homes}
        declared = _compressed_tensors(entries) if int8 else None
        return {INDEX: document(index), "config.json": document(_corrected(config, declared))}

    return Output("model", items, documents)


def _item(checkpoint: Checkpoint, name: str, int8: bool) -> Item:
    """Vectors and routers keep their types, since a model that stores them in fp32 needs that."""
    if checkpoint.entries.get(name, {}).get("dtype") in _NOT_WEIGHTS:
        return verbatim(checkpoint, name)
    encoding = checkpoint.encoding(name)
    matrix = len(encoding.shape) > 1 and math.prod(encoding.shape) > 0
    if int8 and matrix and _PROJECTION.fullmatch(name):
        return decoded(checkpoint, name, "I8")
    narrowed = matrix and not int8 and encoding.format != "bf16" and not _ROUTER.fullmatch(name)
    return decoded(checkpoint, name, "BF16") if encoding.scales or narrowed else verbatim(checkpoint, name)


def decoded(checkpoint: Checkpoint, name: str, dtype: str) -> Item:
    shape = checkpoint.encoding(name).shape
    entries = [Entry(name, dtype, shape)]
    if dtype == "I8":
        entries.append(Entry(f"{name}_scale", "F32", (*shape[:-1], 1)))

    def decode(piece: Block, write: Write) -> None:
        with checkpoint.read(name, piece.rows) as rectangle:
            parts = [*rectangle.channel_int8()] if dtype == "I8" else [rectangle.bf16()]
            for entry, part in zip(entries, parts, strict=True):
                write(entry.name, piece.rows.start * part[0].nbytes, part)

    return Item(entries, lambda: (partial(decode, piece) for piece in pieces(Weights().tensor(name, *shape))))


def _compressed_tensors(entries: Sequence[Entry]) -> dict[str, Any]:
    """W8A8 as compressed-tensors declares it. The tensors themselves are also Meituan's Channel-INT8."""
    names = {entry.name for entry in entries}
    floats = (e.name for e in entries if e.dtype != "I8" and len(e.shape) > 1 and e.name.endswith(".weight"))
    ignored = [name.removesuffix(".weight") for name in floats]
    integers = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": integers | {"strategy": "channel", "dynamic": False},
        "input_activations": integers | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored
        if "lm_head.weight" in names
        else [*ignored, "lm_head"],  # a tied head has no tensor
    }


def _corrected(config: dict[str, Any], declared: dict[str, Any] | None) -> dict[str, Any]:
    """The config with this quantization_config; with none, it is a bf16 model's."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _corrected(config["text_config"], declared)
    if declared:
        return config | {"quantization_config": declared}
    return config | dict.fromkeys(
        [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"], "bfloat16"
    )
