"""Rotary frequencies and softmax scales, against the published formulas and against transformers."""

import math

import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from kp.checkpoint.config import Config
from kp.models.attention import LatentAttention
from kp.models.rope import rotary
from kp.models.weights import Weights

V3 = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
V3 |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
V2_LITE = V3 | {"mscale": 0.707, "mscale_all_dim": 0.707}
KIMI_K2 = V3 | {"factor": 32, "beta_fast": 1}
LLAMA_31 = tiny.LLAMA3 | {"original_max_position_embeddings": 8192}


def config(theta, scaling, **more):
    return Config({"rope_theta": theta, "rope_scaling": scaling, "max_position_embeddings": 163840} | more)


def plain(theta, width):
    return np.array([theta ** (-2 * i / width) for i in range(width // 2)])


@pytest.mark.parametrize(
    ("theta", "scaling", "low", "high", "scale"),
    [(1e4, V3, 10, 23, 0.135234), (1e4, V2_LITE, 10, 23, 0.114721), (5e4, KIMI_K2, 19, 20, 0.130861)],
    ids=["V3", "V2-Lite", "Kimi-K2"],
)
def test_deepseek_yarn_corrects_the_softmax_and_not_the_rotation(theta, scaling, low, high, scale):
    sizes = {"hidden_size": 7168, "num_attention_heads": 128, "kv_lora_rank": 512}
    sizes |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    attention = LatentAttention(config(theta, scaling, **sizes), Weights())

    ramp = np.clip((np.arange(32) - low) / (high - low), 0, 1)
    assert_allclose(attention.rotary.frequencies, plain(theta, 64) * (1 - ramp + ramp / scaling["factor"]))
    assert attention.rotary.factor == 1
    assert attention.scale == pytest.approx(scale, abs=5e-7)


def test_yarn_without_mscale_corrects_the_rotation():
    assert rotary(config(1e4, tiny.YARN), 64).factor == pytest.approx(1 + 0.1 * math.log(40))


def test_linear_scaling_slows_every_frequency():
    assert_allclose(rotary(config(1e4, {"type": "linear", "factor": 4}), 64).frequencies, plain(1e4, 64) / 4)


def test_llama3_keeps_short_waves_slows_long_ones_and_blends_between():
    expected = []
    for frequency in plain(5e5, 128):
        wavelength = 2 * math.pi / frequency
        if wavelength < 8192 / 4:
            expected.append(frequency)
        elif wavelength > 8192:
            expected.append(frequency / 8)
        else:
            smooth = (8192 / wavelength - 1) / (4 - 1)
            expected.append((1 - smooth) * frequency / 8 + smooth * frequency)
    assert_allclose(rotary(config(5e5, LLAMA_31), 128).frequencies, expected)


@pytest.mark.parametrize("width", [12, 64, 128])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        LLAMA_31,
        V3,
        KIMI_K2,
        V3 | {"mscale_all_dim": 0.707},
        V3 | {"truncate": False},
        V3 | {"attention_factor": 1.3},
        tiny.YARN,
        {"rope_type": "yarn", "factor": 4.0},
    ],
)
def test_frequencies_match_transformers(scaling, width):
    theirs = LlamaRotaryEmbedding(
        LlamaConfig(
            head_dim=width, max_position_embeddings=163840, rope_parameters=scaling | {"rope_theta": 5e4}
        )
    )
    ours = rotary(config(5e4, scaling), width)
    assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-5)  # theirs are fp32 throughout
    assert ours.factor == pytest.approx(theirs.attention_scaling)


def test_attn_factor_multiplies_yarns_correction():
    scaling = tiny.YARN | {"factor": 4.0, "attn_factor": 0.8782488562869419}  # DeepSeek-R1-0528-Qwen3-8B's
    assert rotary(config(1e6, scaling), 128).factor == pytest.approx(1)
