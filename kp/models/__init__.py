"""Model families. A family is a file named after its model_type, with a `build(config, weights)`."""

from importlib import import_module

from kp.checkpoint.config import Config
from kp.errors import KpError
from kp.models.decoder import Decoder
from kp.models.weights import Weights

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


def build(config: Config) -> Decoder:
    if config.model_type not in FAMILIES:
        raise KpError(
            f"kp does not run the architecture {config.model_type!r} of {config.source}; "
            f"choose a model of type {', '.join(FAMILIES)}."
        )
    decoder: Decoder = import_module(f"kp.models.{config.model_type}").build(config, Weights())
    return decoder
