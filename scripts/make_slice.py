#!/usr/bin/env python3
"""Write a benchmark model: a published model's widths, a few layers, random weights.

FOLDER gets a channel-int8 Hugging Face checkpoint with no tokenizer, and FOLDER.gguf the same weights
as Q8_0. Each takes about 7 GB for v3, 1 GB for llama3-8b and 3 GB for v2-lite. v32-attention is one
layer of V3.2's attention with next to nothing around it: 0.2 GB, and no GGUF.
"""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

Config = dict[str, Any]
Array = NDArray[Any]

SCALE = 2.0**-13  # exact in fp16, so both files hold the same values

COMMON: Config = {
    "hidden_act": "silu", "vocab_size": 4096, "bos_token_id": 0, "eos_token_id": 1,
    "tie_word_embeddings": False, "torch_dtype": "bfloat16",
}  # fmt: skip
V3: Config = COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3",
    "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
    "num_hidden_layers": 4, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0,
    "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "n_routed_experts": 32, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "n_group": 8, "topk_group": 4, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
    "norm_topk_prob": True, "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-6, "rope_theta": 10000, "max_position_embeddings": 163840,
}  # fmt: skip
V2_LITE: Config = V3 | {  # routed as Moonlight is: sigmoid scores, one group
    "hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408,
    "num_hidden_layers": 6, "first_k_dense_replace": 1,
    "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None,
    "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1,
}  # fmt: skip
LLAMA3_8B: Config = COMMON | {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama",
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "rms_norm_eps": 1e-5, "rope_theta": 500000, "max_position_embeddings": 8192,
}  # fmt: skip
V32_ATTENTION: Config = V3 | {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32",
    "num_hidden_layers": 1, "first_k_dense_replace": 1, "intermediate_size": 128, "vocab_size": 256,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
}  # fmt: skip
SHAPES = {"v3": V3, "v32-attention": V32_ATTENTION, "llama3-8b": LLAMA3_8B, "v2-lite": V2_LITE}


def gguf_query_rank(config: Config) -> int:
    """The rank of MLA's query in the GGUF.

    llama.cpp and ik_llama.cpp tell an unfactored query from the layer count (26 or 27). So a slice with
    one gets two factors of its own in the GGUF, with slightly fewer weights than the matrix they replace.
    """
    inputs = config["hidden_size"]
    outputs = config["num_attention_heads"] * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    return int(config["q_lora_rank"] or inputs * outputs // (inputs + outputs) // 128 * 128)


def gguf_fields(config: Config) -> dict[str, Any]:
    """The config in GGUF's words: each key names an `add_` method of its writer."""
    import gguf

    c = config
    fields = {
        "block_count": c["num_hidden_layers"], "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"], "feed_forward_length": c["intermediate_size"],
        "head_count": c["num_attention_heads"], "head_count_kv": c["num_key_value_heads"],
        "layer_norm_rms_eps": c["rms_norm_eps"], "rope_freq_base": float(c["rope_theta"]),
    }  # fmt: skip
    if c["model_type"] == "llama":
        fields |= {"rope_dimension_count": c["head_dim"], "vocab_size": c["vocab_size"]}
    else:
        rope, latent = c["qk_rope_head_dim"], c["kv_lora_rank"]
        fields |= {
            "head_count_kv": 1, "rope_dimension_count": rope,
            "leading_dense_block_count": c["first_k_dense_replace"], "vocab_size": c["vocab_size"],
            "q_lora_rank": gguf_query_rank(c), "kv_lora_rank": latent,
            "key_length": latent + rope, "value_length": latent,
            "key_length_mla": c["qk_nope_head_dim"] + rope, "value_length_mla": c["v_head_dim"],
            "expert_feed_forward_length": c["moe_intermediate_size"], "expert_count": c["n_routed_experts"],
            "expert_used_count": c["num_experts_per_tok"], "expert_shared_count": c["n_shared_experts"],
            "expert_weights_scale": c["routed_scaling_factor"], "expert_weights_norm": c["norm_topk_prob"],
            "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
            "expert_group_count": c["n_group"], "expert_group_used_count": c["topk_group"],
        }  # fmt: skip
    return fields | {"file_type": gguf.LlamaFileType.MOSTLY_Q8_0, "tokenizer_model": "no_vocab"}


class NoGguf:
    """Drops the tensors that it is handed."""

    def floats(self, name: str, values: Array) -> None: ...
    def q8(self, name: str, weight: Array, scale: float = SCALE) -> None: ...
    def close(self) -> None: ...


class Gguf:
    """Keeps tensors in a temporary file until `close`, since the header lists them all."""

    def __init__(self, path: str, config: Config) -> None:
        import gguf

        family = "llama" if config["model_type"] == "llama" else "deepseek2"
        self.writer = gguf.GGUFWriter(path, family, use_temp_file=True)
        self.q8_0 = gguf.GGMLQuantizationType.Q8_0
        for name, value in gguf_fields(config).items():
            getattr(self.writer, f"add_{name}")(value)

    def floats(self, name: str, values: Array) -> None:
        self.writer.add_tensor(name, values)

    def q8(self, name: str, weight: Array, scale: float = SCALE) -> None:
        blocks = np.empty((weight.size // 32, 34), np.uint8)  # an fp16 scale, then 32 weights
        blocks[:, :2] = np.array([scale], np.float16).view(np.uint8)
        blocks[:, 2:] = np.ascontiguousarray(weight).view(np.uint8).reshape(-1, 32)
        self.writer.add_tensor(f"{name}.weight", blocks.reshape(*weight.shape[:-1], -1), raw_dtype=self.q8_0)

    def close(self) -> None:
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


class Slice:
    """Draws each tensor once and hands it to both files. `hf` and `gg` are its names in each."""

    def __init__(self, config: Config, folder: Path, with_gguf: bool) -> None:
        self.config, self.folder = config, folder
        self.hidden, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.rng = np.random.default_rng(0)
        self.shard: dict[str, Array] = {}  # the layer being drawn
        self.gguf = Gguf(f"{folder}.gguf", config) if with_gguf else NoGguf()

    def integers(self, rows: int, cols: int) -> Array:
        return np.frombuffer(self.rng.bytes(rows * cols), np.int8).clip(-127).reshape(rows, cols)

    def linear(self, hf: str, rows: int, cols: int) -> Array:
        self.shard[f"{hf}.weight"] = weight = self.integers(rows, cols)
        self.shard[f"{hf}.weight_scale"] = np.full((rows, 1), SCALE, np.float32)
        return weight

    def table(self, hf: str, gg: str, scale: float) -> None:
        weight = self.integers(self.config["vocab_size"], self.hidden)
        self.shard[f"{hf}.weight"] = (weight * np.float32(scale)).astype(ml_dtypes.bfloat16)
        self.gguf.q8(gg, weight, scale)

    def norm(self, hf: str, gg: str, size: int) -> None:
        self.shard[f"{hf}.weight"] = np.ones(size, ml_dtypes.bfloat16)
        self.gguf.floats(f"{gg}.weight", np.ones(size, np.float32))

    def grouped_attention(self, hf: str, gg: str) -> None:
        dim, kv_heads = self.config["head_dim"], self.config["num_key_value_heads"]
        for part, heads in ("q", self.heads), ("k", kv_heads):
            # GGUF rotates neighbouring rows; Hugging Face rotates the two halves of a head.
            halves = self.linear(f"{hf}.{part}_proj", heads * dim, self.hidden).reshape(
                heads, 2, dim // 2, -1
            )
            self.gguf.q8(f"{gg}_{part}", halves.swapaxes(1, 2).reshape(heads * dim, -1))
        self.gguf.q8(f"{gg}_v", self.linear(f"{hf}.v_proj", kv_heads * dim, self.hidden))
        self.gguf.q8(f"{gg}_output", self.linear(f"{hf}.o_proj", self.hidden, self.heads * dim))

    def latent_attention(self, hf: str, gg: str) -> None:
        c, hidden, heads, q8 = self.config, self.hidden, self.heads, self.gguf.q8
        nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
        rank, latent, queries = gguf_query_rank(c), c["kv_lora_rank"], heads * (nope + rope)
        if c["q_lora_rank"]:
            self.norm(f"{hf}.q_a_layernorm", f"{gg}_q_a_norm", rank)
            q_a = self.linear(f"{hf}.q_a_proj", rank, hidden)
            q_b = self.linear(f"{hf}.q_b_proj", queries, rank)
        else:
            self.gguf.floats(f"{gg}_q_a_norm.weight", np.ones(rank, np.float32))
            self.linear(f"{hf}.q_proj", queries, hidden)
            q_a, q_b = self.integers(rank, hidden), self.integers(queries, rank)
        self.norm(f"{hf}.kv_a_layernorm", f"{gg}_kv_a_norm", latent)
        q8(f"{gg}_q_a", q_a)
        q8(f"{gg}_q_b", q_b)
        q8(f"{gg}_kv_a_mqa", self.linear(f"{hf}.kv_a_proj_with_mqa", latent + rope, hidden))
        q8(f"{gg}_output", self.linear(f"{hf}.o_proj", hidden, heads * value))
        kv_b = self.linear(f"{hf}.kv_b_proj", heads * (nope + value), latent).reshape(heads, -1, latent)
        q8(f"{gg}_k_b", kv_b[:, :nope].transpose(0, 2, 1))
        q8(f"{gg}_v_b", kv_b[:, nope:])
        if "index_topk" in c:
            self.indexer(f"{hf}.indexer")

    def indexer(self, hf: str) -> None:
        heads, width = self.config["index_n_heads"], self.config["index_head_dim"]
        self.linear(f"{hf}.wq_b", heads * width, self.config["q_lora_rank"])
        self.linear(f"{hf}.wk", width, self.hidden)
        self.linear(f"{hf}.weights_proj", heads, self.hidden)
        self.shard[f"{hf}.k_norm.weight"] = np.ones(width, np.float32)
        self.shard[f"{hf}.k_norm.bias"] = np.zeros(width, np.float32)

    def mlp_part(self, hf: str, part: str, width: int) -> Array:
        shape = (self.hidden, width) if part == "down" else (width, self.hidden)
        return self.linear(f"{hf}.{part}_proj", *shape)

    def mlp(self, hf: str, gg: str) -> None:
        for part in "gate", "up", "down":
            self.gguf.q8(f"{gg}.ffn_{part}", self.mlp_part(hf, part, self.config["intermediate_size"]))

    def moe(self, hf: str, gg: str) -> None:
        count, width = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
        router = self.integers(count, self.hidden) * np.float32(SCALE)
        self.shard[f"{hf}.gate.weight"] = router.astype(ml_dtypes.bfloat16)
        self.shard[f"{hf}.gate.e_score_correction_bias"] = bias = np.zeros(count, np.float32)
        self.gguf.floats(f"{gg}.ffn_gate_inp.weight", router)
        self.gguf.floats(f"{gg}.exp_probs_b.bias", bias)
        for part in "gate", "up", "down":
            experts = [self.mlp_part(f"{hf}.experts.{index}", part, width) for index in range(count)]
            self.gguf.q8(f"{gg}.ffn_{part}_exps", np.stack(experts))
            shared = self.mlp_part(f"{hf}.shared_experts", part, width * self.config["n_shared_experts"])
            self.gguf.q8(f"{gg}.ffn_{part}_shexp", shared)

    def write(self) -> None:
        layers: int = self.config["num_hidden_layers"]
        dense_layers = self.config.get("first_k_dense_replace", layers)
        attention = self.latent_attention if "kv_lora_rank" in self.config else self.grouped_attention
        weight_map: dict[str, str] = {}
        self.folder.mkdir(parents=True, exist_ok=True)
        self.table("model.embed_tokens", "token_embd", 2.0**-4)  # large: tokens spread over experts
        self.table("lm_head", "output", SCALE)
        self.norm("model.norm", "output_norm", self.hidden)
        for layer in range(layers):
            hf, gg = f"model.layers.{layer}", f"blk.{layer}"
            self.norm(f"{hf}.input_layernorm", f"{gg}.attn_norm", self.hidden)
            self.norm(f"{hf}.post_attention_layernorm", f"{gg}.ffn_norm", self.hidden)
            attention(f"{hf}.self_attn", f"{gg}.attn")
            (self.mlp if layer < dense_layers else self.moe)(f"{hf}.mlp", gg)
            file = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
            save_file(self.shard, self.folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(self.shard, file)
            self.shard = {}
        index = {"metadata": {}, "weight_map": weight_map}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (self.folder / "config.json").write_text(json.dumps(self.config, indent=1))
        self.gguf.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--no-gguf", action="store_true", help="write the folder alone")
    args = parser.parse_args()
    args.no_gguf |= "index_topk" in SHAPES[args.shape]
    if not args.no_gguf and importlib.util.find_spec("gguf") is None:
        parser.error("the gguf package is missing; `pip install gguf`, or give --no-gguf")
    try:
        Slice(SHAPES[args.shape], args.folder.absolute(), with_gguf=not args.no_gguf).write()
    except OSError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
