"""Rotary frequencies: plain, linear, llama3 and YaRN."""

import math

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.config import Config
from kp.models.checks import only, require
from kp.ops import Rotary


def rotary(config: Config, width: int) -> Rotary:
    rope = config.rope
    only(rope, "rope_type", "default", "linear", "llama3", "yarn")
    only(rope, "partial_rotary_factor", 1)
    require(config, width % 2 == 0, f"the rotary width {width} is odd")
    require(rope, rope.number("rope_theta") > 1, "rope_theta is not above 1")
    frequencies = rope.number("rope_theta") ** (-np.arange(0, width, 2) / width)
    kind, gain = rope.text("rope_type"), 1.0
    if kind != "default":
        require(rope, rope.number("factor") > 0, "factor is not positive")
        slowed: float | NDArray[np.float64] = 1.0  # how far each frequency moves to frequency / factor
        if kind == "llama3":
            slowed = _llama3_ramp(rope, frequencies)
        elif kind == "yarn":
            slowed = _yarn_ramp(rope, width, _trained_length(config))
            gain = rope.number(
                "attention_factor", _mscale(rope, "mscale", 1) / _mscale(rope, "mscale_all_dim", 0)
            )
            gain *= rope.number("attn_factor", 1)  # R1-0528's distillation cancels the correction with it
        frequencies = frequencies * (1 - slowed + slowed / rope.number("factor"))
    return Rotary(tuple(frequencies.tolist()), gain)


def softmax_correction(config: Config) -> float:
    """What DeepSeek's YaRN multiplies the whole score by, beside its correction of the rotary part."""
    return _mscale(config.rope, "mscale_all_dim", 0) ** 2 if config.rope.text("rope_type") == "yarn" else 1.0


def _trained_length(config: Config) -> int:
    return config.rope.size("original_max_position_embeddings", config.size("max_position_embeddings"))


def _mscale(rope: Config, key: str, default: float) -> float:
    return 1 + 0.1 * rope.number(key, default) * math.log(max(rope.number("factor"), 1))


def _llama3_ramp(rope: Config, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return np.clip((high - turns) / max(high - low, 1e-9), 0, 1)


def _yarn_ramp(rope: Config, width: int, length: int) -> NDArray[np.float64]:
    def pair_with(turns: float) -> float:
        """The pair of columns that turns this often over the trained length."""
        require(rope, turns > 0, "beta_fast or beta_slow is not positive")
        return width * math.log(length / (2 * math.pi * turns)) / (2 * math.log(rope.number("rope_theta")))

    low, high = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return np.clip((np.arange(width // 2, dtype=np.float64) - low) / (high - low or 0.001), 0, 1)
