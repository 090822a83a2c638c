"""Quantised checkpoints, against weights that were dequantised independently."""

import json

import ml_dtypes
import numpy as np
import pytest
import quantized
import tiny
from numpy.testing import assert_array_equal
from quantized import DECLARED, compressed, quantize
from safetensors.numpy import save_file
from test_checkpoint import refused

from kp import LLM
from kp.checkpoint.formats import refuse_declared_format
from kp.checkpoint.tensors import Checkpoint

INT8 = np.arange(-16, 16, dtype=np.int8).reshape(4, 8)
FP8 = INT8.astype(ml_dtypes.float8_e4m3fn)
ONES = np.ones((4, 1), np.float32)
PACKED = {"weight_packed": np.ones((4, 1), np.int32), "weight_scale": ONES, "weight_shape": np.int64([4, 8])}
W4 = DECLARED["w4a16"]["config_groups"]["g"]["weights"]


def opened(folder, parts, config):
    save_file(
        {name: np.ascontiguousarray(part) for name, part in parts.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder)


# 192 rows in two blocks are 128 and 64, not 96 each; each matrix of a stack starts a new block.
@pytest.mark.parametrize("shape", [(192, 300), (576, 128), (3, 130, 77), (1, 1)], ids=str)
@pytest.mark.parametrize("format", DECLARED)
def test_any_rectangle_decodes_exactly(tmp_path, format, shape):
    rng = np.random.default_rng(shape)
    weight = (rng.standard_normal(shape) * rng.lognormal(size=(*shape[:-1], 1))).astype(np.float32)
    parts, floats = quantize(weight, format)
    config = {"text_config": {"quantization_config": DECLARED[format]}}
    checkpoint = opened(tmp_path, {f"p.weight{name}": part for name, part in parts.items()}, config)
    floats = floats.reshape(-1, shape[-1])

    checkpoint.check("p.weight", shape)
    assert list(checkpoint.detector.names()) == ["p.weight"]
    cuts = [[sorted(rng.integers(size + 1, size=2).tolist()) for size in floats.shape] for _ in range(20)]
    for (rows, columns), step in zip(
        [[(0, size) for size in floats.shape], *cuts], [1, 1, 2] * 7, strict=True
    ):
        with checkpoint.read("p.weight", range(*rows, step), range(*columns)) as rectangle:
            assert_array_equal(rectangle.floats(), floats[slice(*rows, step), slice(*columns)], strict=True)


def test_four_bit_weights_can_be_had_as_they_are_stored(tmp_path):
    parts, _ = quantize(np.random.default_rng(0).standard_normal((5, 256), np.float32), "w4a16")
    checkpoint = opened(tmp_path, {f"p.weight{name}": part for name, part in parts.items()}, {})

    encoding = checkpoint.encoding("p.weight")
    assert (encoding.format, encoding.shape, encoding.block) == ("int4", (5, 256), (1, 32))
    with checkpoint.read("p.weight", range(1, 4), range(128, 256)) as rectangle:
        assert_array_equal(rectangle.codes, parts["_packed"][1:4], strict=True)
        assert_array_equal(rectangle.scales, parts["_scale"][1:4, 4:].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("name", "format", "workers"),
    [
        ("deepseek", "fp8", 3),
        ("deepseek", "fp8-ue8m0", 1),
        ("deepseek", "block-int8", 1),
        ("deepseek", "channel-int8", 1),
        ("deepseek", "w4a16", 3),
        ("llama", "w8a8", 1),
        ("granite", "fp8", 1),
    ],
)
def test_a_quantised_model_matches_transformers_on_its_floats(checkpoint, tmp_path, name, format, workers):
    stored, floats = quantized.write_pair(checkpoint(name), tmp_path, format)
    tokens = tiny.prompt(40)
    with LLM(stored, "fp32", workers, cache_tokens=128) as llm:
        errors = tiny.row_errors(llm.logits(tokens), tiny.oracle_logits(floats, [tokens])[0])
    assert errors.max() < 1e-4, errors.max()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": FP8, "weight_scale": ONES}, "FP8 without block scales"),
        ({"weight": INT8.astype(ml_dtypes.float8_e5m2), "weight_scale_inv": ONES[:1]}, "F8_E5M2"),
        ({"weight": FP8, "weight_scale_inv": ONES}, "not one for each 128 by 128"),
        ({"weight": FP8, "weight_scale_inv": np.uint8([[127]])}, "U8 scales"),
        ({"weight": INT8, "weight_scale": np.ones((4, 2), np.float32)}, "group or block scales"),
        ({"weight": INT8, "weight_scale": ONES[0]}, "tensor, group or block scales"),
        ({"weight": INT8, "weight_scale": ONES, "weight_zero_point": INT8}, "zero points"),
        ({"weight": INT8}, "without a weight_scale"),
        ({"weight": INT8.view(np.uint8), "weight.absmax": ONES}, "bitsandbytes"),
        ({"weight": INT8.view(np.uint8), "weight_scale": FP8, "weight_scale_2": ONES}, "NVFP4"),
        (PACKED | {"weight_zero_point": INT8}, "zero points"),
        (PACKED | {"weight_g_idx": np.int32([0] * 8)}, "reordered groups"),
        (PACKED | {"weight_packed": np.ones((4, 2), np.int32)}, "not 4-bit"),
        (PACKED | {"weight_packed": np.ones((4, 4), np.uint8)}, "FP4"),
        (PACKED | {"weight_scale": np.ones((4, 2), np.float32)}, "not one for each 1 by 32"),
        ({"weight_packed": PACKED["weight_packed"]}, "without a weight_shape"),
        ({"qweight": np.ones((1, 4), np.int32)}, "GPTQ or AWQ"),
        ({"weight": np.ones((8, 4), np.float32)}, r"\[8, 4\].*implies \[4, 8\]"),
    ],
)
def test_unreadable_tensors_are_refused_by_name(tmp_path, tensors, message):
    checkpoint = opened(tmp_path, {f"p.{name}": tensor for name, tensor in tensors.items()}, {})
    assert "p.weight" in checkpoint and "p.bias" not in checkpoint
    assert list(checkpoint.detector.names()) == ["p.weight"]
    with refused(rf"p\.weight .*{message}"):
        checkpoint.check("p.weight", (4, 8))
    with refused(r"no tensor p\.bias"):
        checkpoint.check("p.bias", (4,))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        *(({"quant_method": name}, name) for name in ("gptq", "awq", "bitsandbytes", "mxfp4", "modelopt")),
        (DECLARED["fp8"] | {"fmt": "e5m2"}, "e5m2"),
        (DECLARED["fp8"] | {"weight_block_size": None}, "fp8 without block scales"),
        (compressed("float-quantized", {"type": "float", "strategy": "channel"}), "float-quantized"),
        (compressed("int-quantized", {"strategy": "tensor"}), "tensor scales"),
        (compressed("pack-quantized", W4 | {"num_bits": 8}), "pack-quantized int8"),
        (compressed("pack-quantized", W4 | {"symmetric": False}), "zero points"),
        (compressed("pack-quantized", W4 | {"actorder": "group"}), "reordered"),
        (DECLARED["w8a8"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_a_config_that_declares_another_format_is_refused(declared, message):
    for config in ({"quantization_config": declared}, {"text_config": {"quantization_config": declared}}):
        with refused(message):
            refuse_declared_format(config)


def test_rotated_weights_are_refused_though_their_tensors_look_readable(tmp_path):
    for declared in DECLARED.values():
        refuse_declared_format({"quantization_config": declared})
    declared = DECLARED["w4a16"] | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}
    with refused("transform_config"):
        opened(tmp_path, PACKED, {"quantization_config": declared})


def test_malformed_sizes_are_not_taken_for_the_usual_ones(tmp_path):
    for key, declared in [
        ("weight_block_size", {"weight_block_size": ["64", "64"]}),
        ("weight_block_size", {"weight_block_size": 64}),
        ("group_size", compressed("pack-quantized", W4 | {"group_size": 0})),
    ]:
        with refused(f"{key} is .* positive whole"):
            opened(tmp_path, PACKED, {"quantization_config": declared})
