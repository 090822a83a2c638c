"""Where a model comes from: its config.json and its first weights, from a seed or a trimmed checkpoint."""

import re
import tempfile
import zlib
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kp import models
from kp.checkpoint.config import Config
from kp.checkpoint.files import INDEX
from kp.checkpoint.formats import refuse_download
from kp.checkpoint.hub import locate, shards_of
from kp.checkpoint.store import read_manifest
from kp.checkpoint.tensors import Checkpoint
from kp.errors import KpError
from kp.models.checks import only, require
from kp.train import tensors
from kp.train.settings import Settings

_FAMILIES = {"deepseek_v3": "deepseek_v3", "kimi_k2": "deepseek_v3", "deepseek_v32": "deepseek_v32"}
_ARCHITECTURES = {"deepseek_v3": "DeepseekV3ForCausalLM", "deepseek_v32": "DeepseekV32ForCausalLM"}
_FIXED = {"hidden_act": "silu", "scoring_func": "sigmoid", "topk_method": "noaux_tc", "dtype": "bfloat16"}
_INDEXER = ("index_n_heads", "index_head_dim", "index_topk")
_TRIMMED = ("num_hidden_layers", "first_k_dense_replace", "n_routed_experts")
# What may differ from a checkpoint's, beside those: none of them is a side of one of its tensors.
_FREE = (
    *("model_type", "num_nextn_predict_layers", "num_experts_per_tok", "n_group", "topk_group"),
    *("routed_scaling_factor", "rope_theta", "max_position_embeddings", "initializer_range", "index_topk"),
)
_LAYER = re.compile(r"(?<=^model\.layers\.)\d+")


class Origin:
    def __init__(self, settings: Settings) -> None:
        """Reads no weights. `config` is the model's config.json, but for what the tokenizer decides."""
        self._settings, values = settings, asdict(settings.model)
        self._name = values.pop("start_from")
        given = {key: values[key] for key in settings.given & values.keys()}
        self._source = _published(self._name, values) if self._name else {}
        values |= {"norm_topk_prob": True, "rms_norm_eps": 1e-6} | self._source | given
        if values["model_type"] == "deepseek_v3":
            if key := next((key for key in _INDEXER if key in given), None):
                raise KpError(
                    f'model.{key} is for V3.2; set model.model_type = "deepseek_v32", or remove it.'
                )
            if settings.train.indexer_warmup_steps:
                raise KpError("train.indexer_warmup_steps is for V3.2, and V3 has no indexer; remove it.")
            values = {key: value for key, value in values.items() if key not in _INDEXER}
        values["first_k_dense_replace"] = min(values["first_k_dense_replace"], values["num_hidden_layers"])
        rope = values.pop("rope", {"rope_type": "default"})
        self.config: dict[str, Any] = values | _FIXED
        self.config |= {
            "architectures": [_ARCHITECTURES[values["model_type"]]],
            "rope_parameters": rope | {"rope_theta": values["rope_theta"]},
            "q_lora_rank": values["q_lora_rank"] or None,
            "num_key_value_heads": values["num_attention_heads"],
            "max_position_embeddings": max(values["max_position_embeddings"], settings.train.sequence_length),
            "tie_word_embeddings": False,
        }
        self._check()

    def _check(self) -> None:
        """What kp could not serve is not trained."""
        values, source = self.config, self._source
        for key in source.keys() & self._settings.given - set(_FREE):
            if values[key] != (source[key] or None) and key not in _TRIMMED:
                raise KpError(
                    f"model.{key} is {values[key]}, and {source[key]} in {self._name}; "
                    "remove it, since only layers and experts can be trimmed."
                )
        for what, held in _counts(source).items() if source else ():
            if (asked := _counts(values)[what]) > held:
                raise KpError(f"[model] asks for {asked} {what}, and {self._name} has {held}; ask for fewer.")
        config = Config(values, source=f"[model] of {self._settings.source}")
        try:
            require(
                config,
                values["n_routed_experts"] >= 2 * values["n_group"],
                "n_group leaves one expert a group",
            )
            models.build(config)
        except KpError as error:
            raise KpError(f"{str(error).partition('; ')[0]}; change it there.") from None

    def fetch(self, names: Collection[str]) -> list[Path]:
        """The files that hold these tensors. Of a model on the hub, no others are downloaded."""
        if not self._name:
            return []
        stems = {_stem(self._source_name(name)) for name in names}

        def wanted(name: str) -> bool:
            return _stem(name) in stems

        folder = locate(self._name, weights=wanted)
        if not (folder / INDEX).exists():
            return Checkpoint(folder).paths
        files = shards_of(folder, [INDEX], wanted)
        if absent := next((file for file in files if not (folder / file).exists()), None):
            raise KpError(f"{folder} has no {absent}, which holds a layer that is kept; download it.")
        return [folder / file for file in files]

    def fill(self, state: Mapping[str, Tensor], files: list[Path]) -> list[str]:
        """Give a model its first weights. Returns the names of those that a checkpoint lacked."""
        if not files:
            for name, tensor in state.items():
                tensors.assign(tensor, self._drawn(name, tuple(tensor.shape)))
            return []
        with tempfile.TemporaryDirectory() as view:  # a checkpoint of these files alone
            for path in (*files, locate(self._name) / "config.json"):
                Path(view, path.name).symlink_to(path.absolute())
            checkpoint, lacking = Checkpoint(view), []
            draft = f"model.layers.{self.config['num_hidden_layers']}."
            has_draft = self._source_name(f"{draft}eh_proj.weight") in checkpoint
            for name, tensor in state.items():
                stored, shape = self._source_name(name), tuple(tensor.shape)
                new_indexer = ".indexer." in name and "index_topk" not in self._source
                if new_indexer or (name.startswith(draft) and not has_draft):
                    lacking.append(name)
                    whole = self._drawn(name, shape)
                elif stored not in checkpoint:
                    raise KpError(f"{self._name} has no tensor {stored}; download the model again.")
                elif ".mlp.gate." in name:
                    whole = tensors.read(checkpoint, stored, (self._source["n_routed_experts"], *shape[1:]))
                else:
                    whole = tensors.read(checkpoint, stored, shape)
                tensors.assign(tensor, whole[: shape[0]])
        return lacking

    def _source_name(self, name: str) -> str:
        """The first layers of each kind are kept, and the draft layer."""

        def layer(match: re.Match[str]) -> str:
            index, dense = int(match[0]), self.config["first_k_dense_replace"]
            if index == self.config["num_hidden_layers"]:
                return str(self._source["num_hidden_layers"])
            return str(index if index < dense else index - dense + self._source["first_k_dense_replace"])

        return _LAYER.sub(layer, name)

    def _drawn(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Keyed by name, so that no tensor depends on the others or on the ranks."""
        if len(shape) == 1:
            return torch.full(shape, 0.0 if name.endswith("bias") else 1.0)
        generator = np.random.default_rng([self._settings.train.seed, zlib.crc32(name.encode())])
        spread: float = self.config["initializer_range"]
        return torch.from_numpy(generator.standard_normal(shape, np.float32)).mul_(spread)


def _counts(values: Mapping[str, Any]) -> dict[str, int]:
    dense = min(values["first_k_dense_replace"], layers := values["num_hidden_layers"])
    return {
        "dense layers": dense,
        "layers with experts": layers - dense,
        "experts": values["n_routed_experts"],
    }


def _stem(entry: str) -> str:
    """What a weight's name has in common with those of its scales."""
    return entry.rpartition(".weight")[0] or entry


def _published(name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's values for the keys of [model], and for the few that only a checkpoint sets."""
    folder = locate(name)
    config = Config.load(folder)
    if read_manifest(folder):
        raise KpError(f"{name} is a packed store, which cannot be trained; give the original model.")
    if config.model_type not in _FAMILIES:
        raise KpError(
            f"{name} is a {config.model_type} model; start from one of type {', '.join(_FAMILIES)}."
        )
    refuse_download(name, config.values)
    models.build(config)
    for key, value in {
        "tie_word_embeddings": False,
        "rope_interleave": True,
        "indexer_rope_interleave": False,
    }.items():
        only(config, key, value)
    absent = {"q_lora_rank": 0, "num_nextn_predict_layers": 0, "n_group": 1, "topk_group": 1}
    keys = [*defaults, "norm_topk_prob", "rms_norm_eps"]
    values = absent | {key: config.values[key] for key in keys if config.values.get(key) is not None}
    return values | {
        "model_type": _FAMILIES[config.model_type],
        "n_shared_experts": config.size("n_shared_experts"),
        "num_nextn_predict_layers": min(values["num_nextn_predict_layers"], 1),
        "rope": dict(config.rope.values),
        "rope_theta": config.rope.number("rope_theta"),
    }
