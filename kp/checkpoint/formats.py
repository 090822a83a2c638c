"""The number format of a stored tensor, told from its dtype and companions: configs do not say reliably."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from kp.errors import KpError

Entries = Mapping[str, Mapping[str, Any]]  # tensor name -> its entry in a safetensors header

DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),  # for scales only
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I8": np.dtype(np.int8),
}
_FLOAT_WEIGHTS = ("F32", "F16", "BF16")
_UNREADABLE_METHODS = ("fp8", "blockwise_int8", "gptq", "awq", "pack-quantized", "float-quantized")


def packed_format(name: str, entries: Entries) -> str | None:
    """The format of a weight that is stored under another name than its own."""
    if f"{name}_packed" in entries:
        return "packed int4 (compressed-tensors)"
    if f"{name.removesuffix('weight')}qweight" in entries:
        return "GPTQ or AWQ"
    return None


def scale_name(name: str, entries: Entries) -> str | None:
    """The tensor that holds this one's row scales; None for floats. Refuses every other format."""
    dtype, shape = entries[name]["dtype"], entries[name]["shape"]
    if dtype in _FLOAT_WEIGHTS:
        return None
    if dtype != "I8":
        raise unsupported(name, f"FP8 ({dtype})" if dtype.startswith("F8") else dtype)
    if f"{name}_zero_point" in entries:
        raise unsupported(name, "int8 with zero points")
    if f"{name}_scale_inv" in entries:
        raise unsupported(name, "int8 with block scales")
    scale = entries.get(f"{name}_scale")
    if scale is None:
        raise unsupported(name, "int8 without a weight_scale")
    if scale["shape"] not in (shape[:-1], [*shape[:-1], 1]):
        raise unsupported(name, f"int8 with tensor, group or block scales (of shape {scale['shape']})")
    if scale["dtype"] not in (*_FLOAT_WEIGHTS, "F64"):
        raise unsupported(name, f"int8 with {scale['dtype']} scales")
    return f"{name}_scale"


def refuse_declared_format(config: Mapping[str, Any]) -> None:
    """Refuse, before any download, what a config does say reliably: a method that kp has no reader for."""
    declared = config.get("quantization_config")
    if isinstance(declared, dict):
        method = declared.get("quant_method")
        if method == "compressed-tensors" and declared.get("format") in ("pack-quantized", "float-quantized"):
            method = declared["format"]
        if method in _UNREADABLE_METHODS:
            raise unsupported("the model, says quantization_config in its config.json,", str(method))


def unsupported(name: str, format_name: str) -> KpError:
    return KpError(
        f"{name} is stored as {format_name}, which kp cannot read; "
        "use a BF16, FP16, FP32 or per-channel INT8 release of the model."
    )
