"""Model families. A family is a file named after its model_type, with a `build(config, weights)`."""

from importlib import import_module

from kp.checkpoint.config import Config
from kp.checkpoint.formats import declared_4_bit
from kp.errors import KpError
from kp.models.decoder import Decoder
from kp.models.weights import Weights
from kp.ops import Format

FAMILIES = (
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "granitemoe",
    "kimi_k2",
    "kimi_k25",
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)


def choose_format(config: Config, asked: Format | None, trained: bool = True) -> Format:
    """Unless more bits are asked for, 4-bit tensors stay as they were trained."""
    return (
        "trained4"
        if trained and asked in (None, "int4") and declared_4_bit(config.values)
        else asked or "int8"
    )


def build(config: Config) -> Decoder:
    if config.model_type not in FAMILIES:
        raise KpError(
            f"kp does not run the architecture {config.model_type!r} of {config.source}; "
            f"choose a model of type {', '.join(FAMILIES)}."
        )
    decoder: Decoder = import_module(f"kp.models.{config.model_type}").build(config, Weights())
    return decoder
