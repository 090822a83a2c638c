"""The published number formats, written from their descriptions with NumPy and none of kp's code."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

_W8 = {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "channel"}
_W4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
}


def compressed(layout, weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"g": {"weights": weights}},
    }


DECLARED = {
    "fp8": _FP8,
    "fp8-ue8m0": _FP8 | {"scale_fmt": "ue8m0"},
    "fp8-e8m0-bytes": _FP8 | {"scale_fmt": "ue8m0"},
    "fp8-small-blocks": _FP8 | {"weight_block_size": [48, 20]},
    "channel-int8": None,
    "block-int8": {"quant_method": "blockwise_int8", "weight_block_size": [128, 128]},
    "w8a8": compressed("int-quantized", _W8),
    "w4a16": compressed("pack-quantized", _W4),
    "w4a16-group-128": compressed("pack-quantized", _W4 | {"group_size": 128}),
}


def quantize(weight, format):
    """A weight's entries, by what follows its name, and the floats that they stand for."""
    declared, (rows, columns) = DECLARED[format] or {}, weight.shape[-2:]
    if format.startswith("w4"):
        height, width, limit = 1, declared["config_groups"]["g"]["weights"]["group_size"], 7.49
    else:
        height, width = declared.get("weight_block_size", (1, columns))
        limit = 448 if format.startswith("fp8") else 127
    peaks = np.maximum.reduceat(abs(weight), range(0, rows, height), axis=-2)
    scales = np.maximum.reduceat(peaks, range(0, columns, width), axis=-1) / np.float32(limit)
    if "scale_fmt" in declared:
        scales = np.exp2(np.ceil(np.log2(scales)))
    if format.startswith("w"):
        scales = scales.astype(ml_dtypes.bfloat16)
    spread = scales.astype(np.float32).repeat(height, -2).repeat(width, -1)[..., :rows, :columns]
    if format.startswith("fp8"):
        codes = (weight / spread).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    else:
        codes = (weight / spread).round().clip(-int(limit) - 1, int(limit)).astype(np.int8)
    floats = codes.astype(np.float32) * spread
    if format.startswith("w4"):
        nibbles = np.zeros((*weight.shape[:-1], -(-columns // 8) * 8), np.uint32)
        nibbles[..., :columns] = codes + 8
        words = sum(nibbles[..., k::8] << 4 * k for k in range(8)).view(np.int32)
        return {"_packed": words, "_scale": scales, "_shape": np.int32(weight.shape)}, floats
    scales = scales.astype(ml_dtypes.float8_e8m0fnu) if format == "fp8-e8m0-bytes" else scales
    return {"": codes, "_scale_inv" if "weight_block_size" in declared else "_scale": scales}, floats


def load(folder):
    """Every entry of a folder, parsed by the safetensors library."""
    return {
        name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for path in sorted(folder.glob("*.safetensors"))
        for name, entry in deserialize(path.read_bytes())
    }


def write_pair(source, folder, format):
    """Quantise a model's projections. Returns that model, and an fp32 one of what it stands for.

    Scales go in a file of their own, as they do at the edges of published shards.
    """
    config = json.loads((source / "config.json").read_text())
    stored, plain = {}, load(source)
    for name, weight in plain.items():
        parts = {"": weight}
        if weight.ndim > 1 and ("proj" in name or "_linear" in name):
            parts, plain[name] = quantize(weight, format)
        stored |= {name + part: np.ascontiguousarray(values) for part, values in parts.items()}
    paths = folder / format, folder / f"{format}-floats"
    for path in paths:
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(plain, paths[1] / "model.safetensors", {"format": "pt"})
    homes = {name: f"{'scales' if 'weight_scale' in name else 'codes'}.safetensors" for name in stored}
    for file in set(homes.values()):
        save_file({name: stored[name] for name in stored if homes[name] == file}, paths[0] / file)
    (paths[0] / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    declared = {"quantization_config": DECLARED[format]} if DECLARED[format] else {}
    (paths[0] / "config.json").write_text(json.dumps(config | declared))
    return paths
