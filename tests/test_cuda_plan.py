"""What can be checked of the GPU's back end without one."""

import json
import os
import random
import struct
from itertools import pairwise

import numpy as np
import pytest
import tiny
from cuda.bindings import nvrtc

from kp import LLM, KpError, SamplingParams
from kp.checkpoint.config import Config
from kp.cpu.layout import Capacity
from kp.cpu.passes import touched
from kp.cuda import batch
from kp.cuda.blueprint import GpuBlueprint, options_for_gpu
from kp.cuda.layout import Layout, operand_of
from kp.cuda.source import converting, sources
from kp.engine.contents import Contents
from kp.engine.options import Options
from kp.engine.sequence import _sampling
from kp.numa.topology import Topology
from kp.ops import Buffer
from kp.step import Chunk

LLAMA2_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "float16",
}


@pytest.fixture
def llama2(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA2_7B))
    return Config.load(tmp_path)


def layout_of(config, weights):
    return Layout(
        Contents(weights, "bf16", False).whole(config), Capacity(64, 8, 256, operand_of(weights), "bf16")
    )


@pytest.mark.parametrize(("weights", "arch"), [("fp16", 90), ("w8a16", 80), ("fp32", 120)])
def test_the_kernels_compile(llama2, weights, arch):
    for source in [*sources(layout_of(llama2, weights)).values(), converting("bf16", weights)]:
        _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernels.cu", 0, [], [])
        [status] = nvrtc.nvrtcCompileProgram(program, 2, [b"--std=c++17", b"--gpu-architecture=sm_%d" % arch])
        nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("granite", {}, r"granitemoe needs: route \(a mixture of experts\)"),
        ("deepseek-v32", {}, "sparse attention.*latent attention"),
        ("llama", {"weights": "int4"}, "no int4 weights"),
        ("llama", {"kv": "int8"}, "no int8 cache"),
        ("llama", {"workers": 2}, "workers is for CPUs"),
        ("llama", {"hosts": ["a", "b"]}, "hosts is for CPUs"),
        ("llama", {"device": "gpu"}, "device.*cpu.*cuda"),
    ],
)
def test_what_the_gpu_lacks_is_refused_by_name(checkpoint, name, options, message):
    with pytest.raises(KpError, match=message):
        LLM(checkpoint(name), **{"device": "cuda"} | options)


def test_a_packed_model_is_refused():
    with pytest.raises(KpError, match="packed for CPUs"):
        LLM(os.path.join(os.path.dirname(__file__), "data/store-v1-tied"), device="cuda")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "no NVIDIA GPU"),
        ("sys.modules['cupy'] = None", "cuda extra"),
    ],
)
def test_a_missing_gpu_or_extra_is_one_line(checkpoint, python, line, message):
    script = f"import os, sys; {line}; from kp.cli import main; main()"
    process = python("-c", script, "bench", checkpoint("llama"), "--device", "cuda")
    [error] = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert message in error


def test_memory_is_planned_from_the_config(llama2):
    def plan(free_bytes, **options):
        topology, options = Topology.read(), options_for_gpu(llama2, Options(**options), None, None)
        return GpuBlueprint(llama2, options, topology, topology.seats(1, 1), free_bytes)

    [footprint] = plan(80 << 30, cache_tokens=4096).footprints()
    assert footprint.weights == pytest.approx(2 * 6_738_415_616, rel=1e-3)  # the published count
    assert footprint.cache == pytest.approx(4096 * 32 * 2 * 4096 * 2, rel=1e-3)
    assert footprint.working < 1.5 * 2**30
    plan(16 << 30).check_memory()
    plan(12 << 30, weights="int8").check_memory()
    with pytest.raises(KpError, match=r"GPU's memory, which has 12\.0 GiB free"):
        plan(12 << 30).check_memory()


@pytest.mark.parametrize("name", ["llama", "qwen2-wide", "qwen3"])
def test_buffers_that_live_together_lie_apart(checkpoint, name):
    layout = layout_of(Config.load(checkpoint(name)), "fp16")
    uses = [set(touched(op.reads | op.writes)) & layout.places.keys() for op in layout.program.ops]
    for index in range(len(uses)):
        live = set().union(*uses[: index + 1]) & set().union(*uses[index:])
        assert all(isinstance(item, Buffer) for item in live)
        spans = sorted((layout.places[item], (64, 8)[item.rows] * layout.row_bytes(item)) for item in live)
        assert all(start + size <= following for (start, size), (following, _) in pairwise(spans))


@pytest.mark.parametrize("seed", range(20))
def test_a_packed_step_reads_back_as_its_chunks(seed):
    draw, chunks = random.Random(seed), []
    for index in range(draw.randint(1, 9)):
        count, position = draw.choice([1, 1, 5, 16, 17, 40]), draw.randrange(200)
        params = SamplingParams(seed=index, logit_bias={index: 1.5}).with_defaults({})
        sampling = _sampling(params, 3)._replace(masks=(b"", draw.randbytes(40)))
        tokens, pages = (np.array(values, np.int32).tobytes() for values in (tiny.prompt(count), [index] * 4))
        chunks.append(Chunk(tokens, position, pages, draw.choice([0, 1, count]), False, sampling))
    shape, data = batch.pack(chunks)
    words = np.frombuffer(data, np.int32)
    rows, outputs = np.split(words[: 4 * (shape.tokens + shape.outputs)].reshape(-1, 4), [shape.tokens])
    draws = struct.iter_unpack("6dQ2q6i", data[shape.draws_at : shape.tiles_at])
    tiles = words[shape.tiles_at // 4 : shape.fixed_bytes // 4].reshape(-1, 2)

    assert len(data) <= batch.most_bytes(shape.tokens, max(shape.outputs, len(chunks)), 256, tiny.VOCAB)
    assert (rows[outputs[:, 3]] == outputs).all()
    tiled = [rows[shape.decoded + first :][:count] for first, count in tiles]
    assert np.concatenate([rows[: shape.decoded], *tiled]).tolist() == rows.tolist()
    assert all(len(set(tile[:, 2])) == 1 and len(tile) <= batch.TILE for tile in tiled)
    for index, chunk in enumerate(chunks):
        mine = rows[words[rows[:, 2]] == index]
        assert mine[:, 0].tobytes() == chunk.tokens
        assert mine[:, 1].tolist() == [*range(chunk.position, chunk.position + len(mine))]
        for row in range(chunk.outputs):
            *_, seed, _, _, _, given, mask, bias, biases, _ = next(draws)
            assert (seed, given, biases, words[bias], words.view(np.float32)[bias + 1]) == (
                index,
                -1,
                1,
                index,
                1.5,
            )
            assert (words[mask:][:10].tobytes() == chunk.sampling.masks[1]) if row == 1 else not mask
