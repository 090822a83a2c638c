"""Tiny random checkpoints, written by transformers, which is also the oracle for their logits."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kp import SamplingParams

torch.set_num_threads(1)  # on a busy machine its threads spin, and small products take ten times as long

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Published configs and templates, a folder for each model. Tests that need them skip without.
PUBLISHED = Path(__file__).parents[2] / "shared/data"

# Bounds on the median of row_errors: the worst rows are those where rounding picks another expert.
# An int8 operand has steps of about 3 sigma / 127, so 0.7% of noise, and a product has 1%. These models
# chain at most 25 products, whose noise adds in squares. bf16 is 4 times finer, and fp16 8 times again.
INT8_BOUND = 0.05
INT4_BOUND = 5 * INT8_BOUND  # ten times int8's noise, in a third of the products
BF16_BOUND = INT8_BOUND / 4
FP16_BOUND = BF16_BOUND / 8
# Between indexer scores, which are near 1. transformers' angles are fp32: 6e-5 off at position 1,000.
CLOSE_CALL = 5e-5

VOCAB = 301
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

_COMMON = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2560,
    "rms_norm_eps": 1e-2,  # large enough to show where it is used and where it is not
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LLAMA = _COMMON | {
    "model_type": "llama",
    "hidden_size": 132,
    "intermediate_size": 301,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
_GRANITE = _COMMON | {
    "model_type": "granitemoe",
    "hidden_size": 150,
    "intermediate_size": 300,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.6,
}
_DEEPSEEK = _COMMON | {
    "model_type": "deepseek_v3",
    "hidden_size": 139,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 411,
    "moe_intermediate_size": 141,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 75,
    "kv_lora_rank": 138,
    "qk_nope_head_dim": 22,
    "qk_rope_head_dim": 12,
    "v_head_dim": 64,  # two heads to a rotation block
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_V2 = _DEEPSEEK | {
    "model_type": "deepseek_v2",
    "hidden_size": 140,
    "num_hidden_layers": 2,
    "topk_method": "greedy",  # which ignores the groups
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_GLM = _DEEPSEEK | {"n_group": 1, "topk_group": 1, "rope_parameters": {"rope_type": "default"}}
_INDEXER = {"index_n_heads": 20, "index_head_dim": 30, "index_topk": 24}
_QWEN = _LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
# Each KV head feeds one rotation block, so up to three workers split the cache by head.
_QWEN_WIDE = _QWEN | {"num_key_value_heads": 3, "head_dim": 64}

# No width is a whole number of rotation blocks unless a comment says so.
CONFIGS = {
    "llama": _LLAMA,
    "llama-linear-tied": _LLAMA
    | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "tie_word_embeddings": True},
    "llama3-head-dim": _LLAMA | {"rope_parameters": LLAMA3 | {"rope_theta": 500000.0}, "head_dim": 50},
    "llama-yarn-mha": _LLAMA | {"rope_parameters": YARN, "num_key_value_heads": 6},
    "granite": _GRANITE,
    # Each KV head feeds one rotation block, so up to five workers split the cache by head.
    "granite-wide": _GRANITE | {"hidden_size": 160, "num_attention_heads": 10, "head_dim": 64},
    "deepseek": _DEEPSEEK,
    "deepseek-lite": _DEEPSEEK
    | {
        "q_lora_rank": None,
        "first_k_dense_replace": 0,
        "num_hidden_layers": 2,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "v_head_dim": 27,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    },
    "deepseek-halves": _DEEPSEEK | {"rope_interleave": False, "rope_parameters": {"rope_type": "default"}},
    "deepseek-v2": _V2 | {"q_lora_rank": None},
    "deepseek-v2-groups": _V2 | {"topk_method": "group_limited_greedy"},
    "glm-lite": _GLM | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["sparse", "dense", "sparse"]},
    "deepseek-v32": _DEEPSEEK | _INDEXER | {"model_type": "deepseek_v32", "num_hidden_layers": 2},
    "glm-dsa": _GLM
    | _INDEXER
    | {"model_type": "glm_moe_dsa", "index_topk_pattern": "FSFS", "num_hidden_layers": 4},
    "qwen2": _QWEN | {"model_type": "qwen2"},
    "qwen2-wide": _QWEN_WIDE | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _QWEN_WIDE | {"model_type": "qwen3", "rope_parameters": YARN},
    "qwen3-moe": _QWEN
    | {
        "model_type": "qwen3_moe",
        "head_dim": 26,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],  # so only layer 1 has experts
        "moe_intermediate_size": 141,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
    },
}


def write(folder, name, dtype=torch.float32, max_shard_size="1GB", **changes):
    """Save a model whose every product has outputs near 1, so that no part's mistake is lost in the sum."""
    config = AutoConfig.for_model(**copy.deepcopy(CONFIGS[name] | changes))
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if "norm" in key:
            tensor.copy_(1 + 0.3 * noise)
        elif key.endswith("e_score_correction_bias"):
            tensor.copy_(0.2 * noise - 0.7)  # some ranks are negative, so masking with 0 would show
        elif key.endswith("bias"):
            tensor.copy_(0.5 * noise)
        else:
            tensor.copy_(noise * (1 if "embed" in key else tensor.shape[-1] ** -0.5))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def write_drafting(folder, name):
    """With a tokenizer, and for DeepSeek with a draft layer: one more layer, and what joins it on."""
    layers, hidden = CONFIGS[name]["num_hidden_layers"], CONFIGS[name]["hidden_size"]
    add_tokenizer(write(folder, name, num_hidden_layers=layers + name.startswith("deepseek")))
    if name.startswith("deepseek"):
        draw, norms = torch.Generator().manual_seed(1), ("enorm", "hnorm", "shared_head.norm")
        extra = {norm: 1 + 0.3 * torch.randn(hidden, generator=draw) for norm in norms}
        extra["eh_proj"] = torch.randn(hidden, 2 * hidden, generator=draw) / hidden**0.5
        named = {f"model.layers.{layers}.{key}.weight": value for key, value in extra.items()}
        edit_tensors(folder, lambda tensors: tensors.update(named))
        kinds = {"layer_types": None, "mlp_layer_types": None, "indexer_types": None}
        edit_json(folder / "config.json", num_hidden_layers=layers, num_nextn_predict_layers=1, **kinds)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    """Rewrite a single-file checkpoint, after `edit` has changed its dict of tensors in place."""
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


def store_as_int8(tensors):
    for name, weight in list(tensors.items()):
        if weight.ndim > 1 and "gate.weight" not in name:
            scale = weight.abs().amax(-1, keepdim=True) / 127
            tensors[name], tensors[f"{name}_scale"] = (weight / scale).round().to(torch.int8), scale


def restore_from_int8(tensors):
    for name in [name for name in tensors if f"{name}_scale" in tensors]:
        tensors[name] = tensors[name] * tensors.pop(f"{name}_scale")


def add_tokenizer(folder):
    """Ids below 256 are bytes, so random output splits characters. 256 is the end token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>"])
    backend.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role + ': ' + m.content }}\n{% endfor %}assistant:"
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "</s>", "chat_template": template})
    )


def oracle_logits(folder, sequences):
    """transformers' fp32 logits for each list of token ids."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    with torch.inference_mode():
        return [model(torch.tensor([tokens]), use_cache=False).logits[0].numpy() for tokens in sequences]


@contextmanager
def close_calls(reversed_rows):
    """Yields the (sequence length, row) pairs at which the oracle's indexers keep one position over another
    by less than fp32's rounding. Either choice is right there; in `reversed_rows` the other one is made."""
    found = set()

    def select(scores, budget):
        best, order = scores[0].sort(descending=True, stable=True)
        if len(best) > budget:
            for row in (best[:, budget - 1] - best[:, budget] < CLOSE_CALL).nonzero()[:, 0].tolist():
                found.add((len(best), row))
                if (len(best), row) in reversed_rows:
                    order[row, budget - 1] = order[row, budget]
        return order.masked_fill(best == -torch.inf, -1)[None, :, :budget]

    where = "transformers.models.{0}.modeling_{0}.select_topk_indices".format
    with patch(where("deepseek_v32"), select), patch(where("glm_moe_dsa"), select):
        yield found


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(VOCAB, size=length).tolist()


def params(max_tokens, **changes):
    """Sampled, since greedy decoding of a random model soon repeats itself."""
    settings = {"temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": 20}
    return SamplingParams(max_tokens=max_tokens, **settings | changes)


def row_errors(actual, expected):
    """Each row's largest difference, relative to the largest logit."""
    return np.abs(actual - expected).max(axis=1) / np.abs(expected).max()


def decode_errors(completion, logits):
    """The same for reported logprobs, given the logits of the prompt followed by the completion."""
    rows = logits[completion.usage.prompt_tokens - 1 : -1]
    expected = torch.log_softmax(torch.tensor(rows, dtype=torch.float64), dim=1).numpy()
    errors = [
        max(
            abs(logprob - row[token]) for token, logprob in (step.top | {step.token_id: step.logprob}).items()
        )
        for step, row in zip(completion.logprobs, expected, strict=True)
    ]
    return np.array(errors) / np.abs(rows).max()
