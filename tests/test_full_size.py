"""All of DeepSeek-V3 as sparse files: the real names, types and sizes, with holes for weights.

Run as a script, it writes that stand-in to a folder, or opens and plans one and prints what that took.
"""

import json
import math
import resource
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from kp.checkpoint.config import Config
from kp.checkpoint.tensors import Checkpoint
from kp.engine.options import Options
from kp.engine.spreading import Machine, first_fit
from kp.numa.topology import Topology

V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163840,
    "num_nextn_predict_layers": 1,
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}
SIZES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
FILE_BYTES = 4_400_000_000  # so that most files have offsets past 2**32


def layer_tensors(layer):
    floats = {"input_layernorm": [7168], "post_attention_layernorm": [7168]}
    floats |= {"self_attn.q_a_layernorm": [1536], "self_attn.kv_a_layernorm": [512]}
    fp8 = {
        "self_attn.q_a_proj": [1536, 7168],
        "self_attn.q_b_proj": [24576, 1536],
        "self_attn.kv_a_proj_with_mqa": [576, 7168],
        "self_attn.kv_b_proj": [32768, 512],
        "self_attn.o_proj": [7168, 16384],
    }
    mlps, width = ["mlp"], 18432
    if layer >= 3:
        mlps, width = ["mlp.shared_experts", *(f"mlp.experts.{e}" for e in range(256))], 2048
        floats["mlp.gate"] = [256, 7168]
        yield "mlp.gate.e_score_correction_bias", "F32", [256]
    if layer == 61:
        floats |= {name: [7168] for name in ("enorm", "hnorm", "shared_head.norm")}
        floats |= {
            "eh_proj": [7168, 14336],
            "embed_tokens": [129280, 7168],
            "shared_head.head": [129280, 7168],
        }
    for mlp in mlps:
        fp8 |= {f"{mlp}.{side}_proj": [width, 7168] for side in ("gate", "up")}
        fp8[f"{mlp}.down_proj"] = [7168, width]
    yield from ((f"{name}.weight", "BF16", shape) for name, shape in floats.items())
    for name, shape in fp8.items():
        yield f"{name}.weight", "F8_E4M3", shape
        yield f"{name}.weight_scale_inv", "F32", [-(-size // 128) for size in shape]


def write_stand_in(folder):
    """Returns how many tensors and bytes it has, and where in which file each tensor starts."""
    tensors = [(f"{name}.weight", "BF16", [129280, 7168]) for name in ("model.embed_tokens", "lm_head")]
    tensors.append(("model.norm.weight", "BF16", [7168]))
    tensors += [(f"model.layers.{n}.{name}", *rest) for n in range(62) for name, *rest in layer_tensors(n)]
    headers, end = [{}], 0
    for name, dtype, shape in tensors:
        if end > FILE_BYTES:
            headers.append({})
            end = 0
        start, end = end, end + SIZES[dtype] * math.prod(shape)
        headers[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    places, total_bytes = {}, 0
    for number, header in enumerate(headers):
        text, file_name = json.dumps(header).encode(), f"model-{number + 1:05}.safetensors"
        data_bytes = max(entry["data_offsets"][1] for entry in header.values())
        with (folder / file_name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + data_bytes)
        places |= {name: (file_name, 8 + len(text) + e["data_offsets"][0]) for name, e in header.items()}
        total_bytes += data_bytes
    index = {"weight_map": {name: file_name for name, (file_name, _) in places.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(V3))
    return total_bytes, places


def open_and_plan(folder):
    """What one of 16 hosts does before its workers load."""
    started = time.perf_counter()
    topology = Topology.described(16, 38, 64 << 30)
    config, machine = Config.load(folder), Machine(topology, topology.seats())
    blueprint = first_fit(config, Options(), [machine] * 16, partial(machine.fit, config, Options(), 0))
    checkpoint = Checkpoint(folder)
    assert blueprint.for_files(checkpoint) is blueprint
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return {
        "tensors": len(checkpoint.entries),
        "weights_bytes": [footprint.weights for footprint in blueprint.footprints()],
        "peak_bytes": int(peak.split()[1]) << 10,
        "seconds": time.perf_counter() - started,
    }


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v3")
    total_bytes, places = write_stand_in(folder)
    assert (len(places), total_bytes) == (91_991, 688_574_839_360)
    yield folder, places
    for path in folder.iterdir():  # a backup that knows nothing of holes would copy them
        path.unlink()


def test_all_of_v3_is_indexed_checked_and_planned_in_a_gigabyte(stand_in, python):
    output, errors = python(__file__, "plan", stand_in[0]).communicate()
    assert output, errors
    report = json.loads(output)

    assert report["tensors"] == 91_991 and report["peak_bytes"] < 10**9
    assert len(report["weights_bytes"]) == 16
    held = 682.5e9 - 58 * 240 * 3 * 7168 * 2048  # all but the other hosts' experts; the draft layer is 11.5e9
    assert held < sum(report["weights_bytes"]) < 1.05 * held  # a byte a weight, and the scales


def test_codes_and_scales_are_read_from_past_four_gib(stand_in):
    folder, places = stand_in
    name = next(n for n, (_, at) in places.items() if at > 2**32 and n.endswith("down_proj.weight"))
    last = {name: (7168 * 2048 - 2, bytes([0x38, 0xC4])), f"{name}_scale_inv": (4 * 895, np.float32(0.25))}
    for entry, (offset, data) in last.items():
        with (folder / places[entry][0]).open("r+b") as file:
            file.seek(places[entry][1] + offset)
            file.write(data)

    with Checkpoint(folder).read(name, range(7167, 7168), range(2045, 2048)) as rectangle:
        assert rectangle.floats().tolist() == [[0, 0.25, -0.75]]


if __name__ == "__main__":
    command, folder = sys.argv[1], Path(sys.argv[2])
    if command == "write":
        folder.mkdir()
        write_stand_in(folder)
    else:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))  # fewer than it has files
        print(json.dumps(open_and_plan(folder)))
