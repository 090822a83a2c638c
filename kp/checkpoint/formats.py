"""The number format of a stored tensor, told from its dtype and companions: configs do not say reliably."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from kp.errors import KpError

Entries = Mapping[str, Mapping[str, Any]]  # tensor name -> its entry in a safetensors header
Stored = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4"]

DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "BOOL": np.dtype(np.bool_),
}
FLOATS: dict[str, Stored] = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
_SCALE_DTYPES = (*FLOATS, "F64", "F8_E8M0")
_USUAL_BLOCK, _USUAL_GROUP = [128, 128], 32

# What may follow a weight's name, in the names of the tensors that make it up.
_PARTS = ("_packed", "_scale", "_scale_inv", "_shape")
_FOREIGN_PARTS = {
    "_zero_point": "integers with zero points",
    "_g_idx": "integers with reordered groups",
    "_scale_2": "NVFP4",
    "_global_scale": "NVFP4",
    ".absmax": "bitsandbytes 4-bit",
    "_format": "bitsandbytes int8",
}


class Encoding(NamedTuple):
    """Each value is its code times the scale of its block. Blocks at the edges may be partial."""

    format: Stored
    shape: tuple[int, ...]
    codes: str  # the names of entries
    scales: str | None = None
    block: tuple[int, int] = (1, 1)  # rows and columns


class Detector:
    """Tells the encodings of a checkpoint. Its config supplies only the sizes of blocks and groups."""

    def __init__(
        self, entries: Entries, config: Mapping[str, Any], read_integers: Callable[[str], list[int]]
    ) -> None:
        self._entries, self._read_integers = entries, read_integers
        declared = _declaration(config)
        _refuse_transforms(declared)
        block = declared.get("weight_block_size") or _USUAL_BLOCK
        if not (isinstance(block, list) and len(block) == 2 and all(map(_is_size, block))):
            raise KpError(
                f"weight_block_size is {block!r} in config.json; set it to two positive whole numbers."
            )
        self._block: tuple[int, int] = block[0], block[1]
        groups: list[Any] = [scheme.get("group_size") for _, scheme in _weight_schemes(declared)]
        self._groups = [group for group in groups if group not in (None, -1)] or [_USUAL_GROUP]  # -1: a row
        if not all(map(_is_size, self._groups)):
            raise KpError(
                f"group_size is {self._groups} in config.json; set each to a positive whole number."
            )

    def holds(self, name: str) -> bool:
        """True also for a weight in an unreadable format, so that an optional one is not skipped."""
        return any(entry in self._entries for entry in (name, f"{name}_packed", _gptq_name(name)))

    def names(self) -> Iterator[str]:
        """The model's tensors: each entry that is not a part of another, and each packed weight."""
        for entry in self._entries:
            if entry.endswith("_packed"):
                yield entry.removesuffix("_packed")
            elif entry.endswith(".qweight"):
                yield entry.removesuffix("qweight") + "weight"
            elif not self._is_part(entry):
                yield entry

    def parts(self, name: str) -> list[str]:
        return [name + part for part in ("", *_PARTS) if name + part in self._entries]

    def encoding(self, name: str) -> Encoding:
        """Of a tensor that the checkpoint holds. Refuses every format that kp has no reader for."""
        entry = self._entries.get(name)
        if entry and entry["dtype"] in FLOATS:
            return Encoding(FLOATS[entry["dtype"]], tuple(entry["shape"]), name)
        if _gptq_name(name) in self._entries:
            raise unsupported(name, "GPTQ or AWQ")
        for part, format_name in _FOREIGN_PARTS.items():
            if name + part in self._entries:
                raise unsupported(name, format_name)
        if entry is None:
            return self._packed(name)
        dtype, shape = entry["dtype"], tuple(entry["shape"])
        if dtype not in ("I8", "F8_E4M3") or not shape:
            raise unsupported(name, f"FP8 ({dtype})" if dtype.startswith("F8") else dtype)
        format: Stored = "int8" if dtype == "I8" else "fp8"
        if f"{name}_scale_inv" in self._entries:
            return self._scaled(name, Encoding(format, shape, name, f"{name}_scale_inv"), [self._block])
        if format == "fp8":
            raise unsupported(name, "FP8 without block scales (weight_scale_inv)")
        return self._scaled(name, Encoding(format, shape, name, f"{name}_scale"), [(1, shape[-1])])

    def _packed(self, name: str) -> Encoding:
        codes, sizes = self._entries[f"{name}_packed"], self._entries.get(f"{name}_shape")
        if codes["dtype"] != "I32":
            raise unsupported(name, f"packed {codes['dtype']} (FP4)")
        if sizes is None or sizes["dtype"] not in ("I32", "I64") or sizes["shape"] not in ([2], [3]):
            raise unsupported(name, "packed integers without a weight_shape")
        *leading, width = shape = tuple(self._read_integers(f"{name}_shape"))
        if codes["shape"] != [*leading, -(-width // 8)]:
            raise unsupported(name, f"packed integers that are not 4-bit ({codes['shape']} for {[*shape]})")
        # Of the sizes that give as many scales, one that leaves no partial group is the one that was used.
        groups = sorted(self._groups, key=lambda group: width % group > 0)
        encoding = Encoding("int4", shape, f"{name}_packed", f"{name}_scale")
        return self._scaled(name, encoding, [(1, group) for group in (*groups, width)])

    def _scaled(self, name: str, encoding: Encoding, blocks: list[tuple[int, int]]) -> Encoding:
        """With the first of these blocks that accounts for the scales."""
        scales, shape = self._entries.get(encoding.scales or ""), encoding.shape
        if scales is None:
            raise unsupported(name, f"{encoding.format} without a weight_scale")
        if scales["dtype"] not in _SCALE_DTYPES:
            raise unsupported(name, f"{encoding.format} with {scales['dtype']} scales")
        for rows, columns in blocks if min(shape) > 0 else ():
            leading, groups = [*shape[:-2], *(-(-n // rows) for n in shape[-2:-1])], -(-shape[-1] // columns)
            if scales["shape"] == [*leading, groups] or (groups == 1 and scales["shape"] == leading):
                return encoding._replace(block=(rows, columns))
        raise unsupported(
            name,
            f"{encoding.format} with tensor, group or block scales of shape {scales['shape']}, "
            f"not one for each {blocks[0][0]} by {blocks[0][1]} of {[*shape]}",
        )

    def _is_part(self, entry: str) -> bool:
        """Static scales of activations count too: they mean nothing beside other weights."""
        module, _, last = entry.rpartition(".")
        if last in ("input_scale", "input_zero_point"):
            return self.holds(f"{module}.weight")
        parts = (*_PARTS, *_FOREIGN_PARTS)
        return any(entry.endswith(part) and self.holds(entry.removesuffix(part)) for part in parts)


def refuse_download(model: str | os.PathLike[str], config: Mapping[str, Any]) -> None:
    """Of a hub model that kp could not read. In a folder, converters often leave a stale declaration."""
    if not os.path.isdir(os.path.expanduser(model)):
        refuse_declared_format(config)


def refuse_declared_format(config: Mapping[str, Any]) -> None:
    """Refuse, before any download, what a config does say reliably: a method that kp has no reader for."""
    declared = _declaration(config)
    _refuse_transforms(declared)
    method = declared.get("quant_method")
    if method == "fp8":
        if declared.get("fmt") not in (None, "e4m3"):
            raise _declared(f"fp8 {declared['fmt']}")
        if not declared.get("weight_block_size"):
            raise _declared("fp8 without block scales")
    elif method == "compressed-tensors":
        for layout, scheme in _weight_schemes(declared):
            _refuse_scheme(layout, scheme)
    elif method not in (None, "blockwise_int8", "w8a8_int8", "int8"):
        raise _declared(str(method))


def declared_4_bit(config: Mapping[str, Any]) -> Callable[[str], bool] | None:
    """Tells by its name whether the config says that a matrix is 4-bit. None if it says that of none."""
    declared = _declaration(config)
    groups = _section(declared, "config_groups").values()
    targets = [group.get("targets") for group in groups if _section(group, "weights").get("num_bits") == 4]

    def pattern(lists: list[Any]) -> re.Pattern[str]:
        names = (".*" if name == "Linear" else name for names in lists for name in names or ())
        forms = (
            name.removeprefix("re:") if name.startswith(("re:", ".*")) else f"{re.escape(name)}$"
            for name in names
        )
        return re.compile("|".join(f"(?:{form})" for form in forms))

    if declared.get("quant_method") != "compressed-tensors" or not any(targets):
        return None
    try:
        wanted, left = pattern(targets), pattern([declared.get("ignore"), ["re:.*embed_tokens"]])
    except re.error, TypeError, AttributeError:
        raise KpError(
            "quantization_config in config.json has a broken list of targets or ignore; fix it."
        ) from None
    return lambda tensor: bool(wanted.match(name := tensor.removesuffix(".weight")) and not left.match(name))


def unsupported(name: str, format_name: str) -> KpError:
    return KpError(
        f"{name} is stored as {format_name}, which kp cannot read; "
        "use a float, block FP8, channel or block INT8, or symmetric W4A16 release of the model."
    )


def _declared(format_name: str) -> KpError:
    return unsupported("the model, says quantization_config in its config.json,", format_name)


def _section(values: Any, key: str) -> dict[str, Any]:
    section = values.get(key) if isinstance(values, Mapping) else None
    return section if isinstance(section, dict) else {}


def _declaration(config: Mapping[str, Any]) -> dict[str, Any]:
    key = "quantization_config"
    return _section(_section(config, "text_config"), key) or _section(config, key)


def _weight_schemes(declared: Mapping[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each group of a compressed-tensors config that quantises weights: its layout, and its settings."""
    for group in _section(declared, "config_groups").values():
        if scheme := _section(group, "weights"):
            yield group.get("format") or declared.get("format"), scheme


def _refuse_scheme(layout: Any, scheme: Mapping[str, Any]) -> None:
    kind, strategy = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}", scheme.get("strategy")
    if layout == "pack-quantized":
        readable = kind == "int4" and strategy in (None, "group", "channel")
    else:
        readable = layout == "dense" or (kind == "int8" and strategy in (None, "channel"))
    if not readable:
        raise _declared(f"{layout} {kind} with {strategy} scales")
    if scheme.get("symmetric") is False:
        raise _declared(f"{layout} {kind} with zero points")
    if scheme.get("actorder") in ("group", "dynamic", True):
        raise _declared(f"{layout} {kind} with reordered groups")


def _refuse_transforms(declared: Mapping[str, Any]) -> None:
    """These leave no sure trace in the tensors, so even a folder's config is believed."""
    if _section(declared, "transform_config"):
        raise _declared("rotated weights (transform_config)")
    if (layout := _section(declared, "sparsity_config").get("format")) not in (None, "dense"):
        raise _declared(str(layout))


def _gptq_name(name: str) -> str:
    return f"{name.removesuffix('weight')}qweight"


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**30
